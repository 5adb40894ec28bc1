"""Defines a job, which is one checkpoint with all that the sweep wants of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.checkpoints.layout import Layout, fingerprint
from evalsweep.orchestrator.plan.engine_choice import BITSANDBYTES, Arguments, EngineChoice, choose_engine, window_of
from evalsweep.orchestrator.plan.limits import Limits
from evalsweep.orchestrator.plan.prepare import Prepared
from evalsweep.orchestrator.plan.probe import Facts, TokenizerSource
from evalsweep.orchestrator.plan.serving import Serving
from evalsweep.orchestrator.text import relative
from evalsweep.tasks.definitions import Group, Task
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest
from evalsweep.tasks.options import Options
from evalsweep.workers.checkpoint.files import Digest, File, Stamp
from evalsweep.workers.engines import engine_class
from evalsweep.workers.messages import Hash

if TYPE_CHECKING:
    from evalsweep.orchestrator.plan.prepare_dialogue import PreparedDialogue
    from evalsweep.orchestrator.plan.speakers import Speaker
    from evalsweep.tasks.dialogues.protocol import Role

_SWAPPABLE = {"engine", "revision", "dtype", "add_bos_token", "max_model_len", "hf_overrides", "attn_implementation"}
_SWAPPABLE |= {"corrections"}


@dataclass(frozen=True, slots=True, eq=False)
class DialoguePlan:
    """Holds what a dialogue needs to be run."""

    task: Task
    prepared: "PreparedDialogue"
    options: Options
    data_dir: Path | None
    speakers: Mapping["Role", "Speaker"]
    partners: Mapping["Role", "Job"]
    """These are the jobs of its judge and its baseline, which have no results of their own."""
    recorded: str | None
    """If the checkpoint is gone, this file of an earlier result has its answers."""


@dataclass(frozen=True, slots=True, eq=False)
class PlannedResult:
    """This is one result that a job is to have: a task's, or a group's average."""

    task: Task | Group
    task_hash: str
    variant: str
    options: dict[str, Any]
    prepared: Prepared | None = None
    """It is set for a task whose requests are all known, and lie in shards."""
    members: tuple["PlannedResult", ...] = ()
    dialogue: DialoguePlan | None = None

    @property
    def frozen(self) -> Prepared | None:
        """Describes the samples of either kind of task. A group has none."""
        return self.dialogue.prepared if self.dialogue else self.prepared

    @property
    def requests(self) -> int:
        return self.frozen.requests if self.frozen else 0

    @property
    def window(self) -> int | None:
        if self.prepared:
            return self.prepared.window
        return next((member.window for member in self.members if member.window), None)

    @property
    def keys(self) -> tuple[str, str]:
        return self.task_hash, self.variant


@dataclass(eq=False)
class Job:
    """This is what is planned for one checkpoint. How far a run has come with it is in the driver's `JobState`."""

    checkpoint: Checkpoint
    arguments: Arguments
    layout: Layout
    digests: dict[str, Digest]
    """These are the digests known so far. The weights are hashed just before the job's turn."""
    facts: Facts
    tokenizer: TokenizerSource
    serving: Serving | None = None
    limits: Limits = field(default_factory=Limits)
    results: list[PlannedResult] = field(default_factory=list)
    """Every group follows its members."""
    engine: EngineChoice = field(init=False)
    wrapper: str = ""
    """Its tensors' names have this prefix, such as torch.compile's `_orig_mod.`."""
    originals: dict[str, tuple[File, Stamp]] = field(default_factory=dict)
    """For each file that is staged, it has the original, and the stamp that this had just afterwards."""
    secured: dict[str, tuple[int, int]] = field(default_factory=dict)
    """If it was submitted to a session, its files had these sizes and times then."""

    @property
    def hashed(self) -> bool:
        return self.digests.keys() >= self.layout.files.keys()

    @property
    def rewritten(self) -> list[str]:
        """Returns the files that were not hashed as they were submitted. A link does not guard against that."""
        return [name for name, stamp in self.secured.items() if self.digests[name].stamp[:2] != stamp]

    @cached_property
    def fingerprint(self) -> str:
        assert self.hashed
        return fingerprint(self.digests)

    @property
    def response_keys(self) -> tuple[str, str]:
        """Jobs that have these in common share their responses, as the copies of a checkpoint do."""
        return self.fingerprint, self.engine.key

    @property
    def requests(self) -> int:
        return sum(planned.requests for planned in self.results)

    @property
    def tokens(self) -> int:
        return sum(planned.prepared.tokens for planned in self.results if planned.prepared)

    @property
    def is_recorded(self) -> bool:
        """Tells whether the checkpoint is gone, and only its stored answers are to be judged."""
        return any(planned.dialogue and planned.dialogue.recorded for planned in self.results)

    @property
    def longest(self) -> int:
        """Returns the most tokens that a request may take. A dialogue's, and so a judge's, may fill the window."""
        if not self.results or any(planned.dialogue for planned in self.results):
            return window_of(self.arguments, self.facts)
        return max(planned.prepared.longest for planned in self.results if planned.prepared)

    @cached_property
    def setup_key(self) -> str:
        """It is equal for checkpoints that differ only in their weights."""
        small = {name: self.digests[name].sha256 for name in self.layout.small}
        return digest([self.engine.key, repr(self.engine.settings), small])

    @cached_property
    def swap_key(self) -> str | None:
        """It is equal for hashed checkpoints that one live engine is known to swap between correctly."""
        if not engine_class(self.engine.name).swaps or self.swap_obstacle:
            return None
        if self.layout.adapter:
            return digest([self.setup_key, [self.digests[name].sha256 for name in self.layout.weights]])
        return self.setup_key

    @property
    def swap_obstacle(self) -> str | None:
        """Says why an engine that can swap weights must be started afresh for this checkpoint."""
        engine, adapter = self.engine, self.layout.adapter
        if not engine_class(engine.name).swaps:
            return None
        if adapter:
            return None if adapter.is_plain else "its adapter does more than plain LoRA"
        unusual = sorted(engine.identity.keys() - _SWAPPABLE)
        if engine.settings.arguments.get("cpu_offload_gb"):
            unusual.append("cpu_offload_gb")
        if unusual:
            return f"a swap is not known to be right with {unusual[0]}"
        if self.facts.quantization:
            return "a swap is not known to be right for quantised weights"
        is_safetensors = all(name.endswith(".safetensors") for name in self.layout.weights)
        return None if is_safetensors else "its weights are not safetensors"

    @property
    def needs_transformers(self) -> bool:
        return self.layout.needs_transformers or self.facts.quantization == BITSANDBYTES or bool(self.wrapper)

    def names(self) -> dict[str, Any]:
        """Returns what each of its results is stored under."""
        checkpoint = self.checkpoint
        names = {
            "model": checkpoint.model,
            "checkpoint": checkpoint.name,
            "step": checkpoint.step,
            "path": checkpoint.path,
        }
        return names | {"fingerprint": self.fingerprint, "engine_key": self.engine.key}

    def choose_engine(self, name: str, longest: int) -> None:
        """`longest` is the most tokens that any request takes, with its answer."""
        if self.wrapper and name == "vllm":
            raise InputError(
                f"its tensors' names have the prefix {self.wrapper} which vLLM does not take off.",
                "Use --engine hf, or save the model without its wrapper.",
            )
        given = name, self.arguments, self.facts, longest, self.layout.adapter, self.serving
        self.engine = choose_engine(*given, has_tokenizer=bool(self.layout.tokenizer))

    def is_gone(self) -> bool:
        """Tells whether the driver, too, no longer finds its weights."""
        return not all(file.repo or Path(file.path).exists() for file in self.layout.large.values())

    def hash_command(self, number: int, worker: int) -> Hash:
        unknown = {name: file for name, file in self.layout.large.items() if name not in self.digests}
        unknown |= self.layout.in_bucket
        remote = tuple(file for file in self.layout.weights.values() if file.repo)
        return Hash(worker, number, unknown, remote, self.facts.tensors if remote else None, self.facts.prefix)


def about(checkpoint: Checkpoint, error: InputError) -> InputError:
    """Returns the error with the checkpoint's name, if it does not have that already."""
    is_named = checkpoint.path in str(error) or checkpoint.origin in str(error)
    cause = error.cause if is_named else f"{checkpoint.path}: {error.cause}"
    return InputError(relative(cause), relative(error.remedy))
