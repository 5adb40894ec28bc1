"""Builds a test environment in which the makers' vLLM runs its GPU model runner on a CPU.

    python infra/gpu_runner.py .venv-runner --beside .venv-vllm

It unpacks the Python of the CUDA wheel, and compiles nothing. The environment of the CPU build lends it the compiled
kernels and all other packages, and Triton's interpreter runs the runner's own kernels. So the arguments, the scheduler,
the prefix cache, reloading and LoRA are those that users get. CUDA's kernels and graphs, NCCL and GPU memory are not.
"""

import argparse
import compileall
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from install import GPU_VLLM, ROOT, pinned, pip_sources, site_packages

# The newest that this vLLM admits, which is what pip gives its users.
TRANSFORMERS = "transformers==5.25.1"
# vLLM imports it to read the class of a model that also takes images.
TORCHVISION = "torchvision==0.28.0"

_VARIABLES = {"TRITON_INTERPRET": "1", "VLLM_TARGET_DEVICE": "cpu"}
_PATCHES = [
    # Without a driver, vLLM concludes that it has no Triton, and takes the CPU's runner.
    ("triton_utils/importing.py", "\nif not HAS_TRITON:\n", "\nif not (HAS_TRITON := True):\n"),
    # A GPU schedules the next step while it computes this one.
    ("platforms/cpu.py", "scheduler_config.async_scheduling = False", "pass"),
    # The interpreter would take minutes to go through a real vocabulary for each token in pieces of this size.
    ("v1/worker/gpu/sample/logprob.py", "BLOCK_SIZE=1024,", "BLOCK_SIZE=triton.next_power_of_2(vocab_size),"),
]


def build(folder: Path, cpu_environment: Path) -> None:
    venv.create(folder, clear=True, symlinks=True)
    site, lender = site_packages(folder), cpu_environment / "bin" / "python"
    install = [str(lender), "-m", "uv", "pip", "install", "-q", "--python", str(folder / "bin" / "python")]
    install += pip_sources(lender)
    subprocess.run([*install, TRANSFORMERS, pinned("numpy")], check=True)
    # pytest and evalsweep are installed again for their commands, which must start this environment's Python.
    subprocess.run([*install, "--no-deps", TORCHVISION, pinned("pytest"), "-e", str(ROOT)], check=True)
    # These describe its compiled operators, which a CPU build of torch cannot load.
    for name in ("_autograd_registrations.py", "_meta_registrations.py"):
        (site / "torchvision" / name).unlink()  # uv links it to the copy in its cache.
        (site / "torchvision" / name).touch()
    _unpack_vllm(lender, site)
    for library in (site_packages(cpu_environment) / "vllm").glob("*.so"):
        (site / "vllm" / library.name).symlink_to(library)
    compileall.compile_dir(site, quiet=2, workers=0)

    # vLLM keeps notes on each model's class in its cache, which two releases must not share.
    variables = _VARIABLES | {"VLLM_CACHE_ROOT": str(folder / "cache")}
    settings = [f"import os; os.environ.setdefault({name!r}, {value!r})" for name, value in variables.items()]
    (site / "gpu_runner.pth").write_text("\n".join([str(site_packages(cpu_environment)), *settings, ""]))


def _unpack_vllm(python: Path, site: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        download = ["download", "-q", "--no-deps", "--only-binary=:all:", "--dest", scratch, GPU_VLLM]
        subprocess.run([str(python), "-m", "pip", *download], check=True)
        (wheel,) = Path(scratch).iterdir()
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.namelist():
                if Path(member).suffix != ".so" and Path(member).name != "vllm-rs":
                    archive.extract(member, site)
    for name, before, after in _PATCHES:
        module = site / "vllm" / name
        if (source := module.read_text()).count(before) != 1:
            sys.exit(f"error: {module} is not as expected.\n       Adapt the patches in {__file__} to {GPU_VLLM}.")
        module.write_text(source.replace(before, after))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--beside", type=Path, required=True, help="the environment that `make setup-vllm` built")
    arguments = parser.parse_args()
    try:
        build(arguments.folder.absolute(), arguments.beside.absolute())
    except subprocess.CalledProcessError:
        sys.exit(f"error: {arguments.folder} could not be built; the cause is above.")


if __name__ == "__main__":
    main()
