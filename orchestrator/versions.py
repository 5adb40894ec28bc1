"""Compares the installed libraries with the ranges that evalsweep declares, which are the tested ones."""

from importlib import metadata

from packaging.requirements import Requirement

from evalsweep.workers import devices


def untested() -> list[str]:
    """Returns a sentence for each library that is installed outside its range, with the command that mends it."""
    sentences = []
    for requirement in _requirements():
        installed = devices.version(requirement.name)
        if installed and not requirement.specifier.contains(installed, prereleases=True):
            # Lower bounds come first, as people write them.
            tested = ",".join(sorted(map(str, requirement.specifier), reverse=True))
            sentences.append(
                f"{requirement.name} {installed} is outside the tested range: "
                f'run `pip install "{requirement.name}{tested}"`.'
            )
    return sentences


def _requirements() -> list[Requirement]:
    """Returns what every run needs, and vLLM. The other extras take no part in a score."""
    declared = map(Requirement, metadata.requires("evalsweep") or ())
    return [needed for needed in declared if needed.marker is None or needed.marker.evaluate({"extra": "vllm"})]
