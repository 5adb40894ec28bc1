"""Words the refusals that the hub may give for any repository, whether it holds a model's folder or GGUF files."""

from evalsweep.tasks.errors import InputError


def gated(repo: str) -> InputError:
    remedy = f"Accept its terms at https://huggingface.co/{repo} and set HF_TOKEN."
    return InputError(f"the model {repo} is gated.", remedy)


def no_revision(repo: str, revision: str) -> InputError:
    return InputError(f"{repo} has no revision '{revision}'.", "Name a branch, tag or commit of it.")
