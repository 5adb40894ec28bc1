# From the repository's root: docker build -f infra/Dockerfile -t evalsweep .
# The host needs a driver for CUDA 13, and torch's wheels bring the libraries.
# The full image has the compiler that Triton needs, and wget for KubeRay's probes.
FROM python:3.11-bookworm

COPY pyproject.toml README.md /src/
COPY orchestrator /src/orchestrator
COPY src /src/src
COPY tasks /src/tasks
COPY workers /src/workers
# Ray's `default` extra takes submitted jobs.
RUN pip install --no-cache-dir "/src[vllm]" "vllm==0.35.0" "ray[default]==2.61.0" && rm -r /src
# A first run would otherwise download FlashInfer's kernels, and the sentence splitter of RULER and IFEval.
RUN FLASHINFER_DISABLE_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels \
    && python -c "import nltk; nltk.download('punkt_tab', '/usr/local/share/nltk_data', raise_on_error=True)"

ENV DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Without this file in its home folder, a Ray head queries cloud metadata addresses.
RUN useradd --create-home --uid 1000 evalsweep && echo '{}' > /home/evalsweep/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/evalsweep
CMD ["evalsweep", "--help"]
