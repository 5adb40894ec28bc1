"""Finds the dtype of a checkpoint whose config names none, and says what float32 costs on a GPU."""

from collections import Counter

from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint import heads
from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.checkpoint.weights import values_by_dtype
from evalsweep.workers.errors import explain

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def saved_dtype(weights: File, memory: Memory) -> str | None:
    """Returns the dtype of most of the file's unquantised values. A pickle has no header to tell it from."""
    if not weights.path.endswith(".safetensors"):
        return None
    counts = _remote_counts(weights, memory) if weights.repo else values_by_dtype(weights.locate())
    floats = Counter({dtype: counts[code] for code, dtype in _FLOATS.items() if counts.get(code)})
    return floats.most_common(1)[0][0] if floats else None


def _remote_counts(weights: File, memory: Memory) -> dict[str, int]:
    """Fetches the header alone, since a dry run downloads no weights and a driver may not have room for them."""
    counts: dict[str, int] | None = memory.recall(key := ["values by dtype", weights.id])
    if counts is None:
        if weights.object or weights.is_here():
            with heads.readable([weights]) as paths:
                counts = values_by_dtype(paths[0])
        else:
            counts = _fetch_counts(weights)
        memory.remember(key, counts)
    return counts


def _fetch_counts(weights: File) -> dict[str, int]:
    from huggingface_hub import HfApi

    assert weights.repo
    try:
        header = HfApi().parse_safetensors_file_metadata(weights.repo, weights.path, revision=weights.commit)
    except Exception as error:
        raise InputError(
            f"its config names no dtype, and {weights.path} could not be read from the hub ({explain(error)}).",
            "Give one, such as --engine-arg dtype=bfloat16.",
        ) from error
    return {str(code): count for code, count in header.parameter_count.items()}


def is_float32_by_default(job: Job) -> bool:
    """Tells whether the job would run at float32 on a GPU without the user having asked for that."""
    return job.arguments.dtype == "auto" and job.engine.settings.dtype == "float32" and job.engine.gpus > 0


def float32_notice(job: Job) -> str:
    return (
        f"{job.checkpoint.model} runs at float32, as it was saved. On a GPU that takes twice the memory, and is slower "
        "without FlashAttention.\nAdd --engine-arg dtype=bfloat16, which changes scores slightly."
    )
