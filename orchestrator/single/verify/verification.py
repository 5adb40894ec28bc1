"""Runs the checks of `evalsweep verify` in their order."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from evalsweep.orchestrator import versions
from evalsweep.orchestrator.single.process import Trial
from evalsweep.orchestrator.single.verify import engine_side, reference
from evalsweep.orchestrator.single.verify.checks import TURNED_OFF, Check, Judge, judged
from evalsweep.orchestrator.single.verify.engine_side import Measured
from evalsweep.orchestrator.single.verify.workload import Workload, make_workload
from evalsweep.orchestrator.text import size
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request
from evalsweep.workers import devices
from evalsweep.workers.checkpoint import files
from evalsweep.workers.checkpoint.links import links_folder
from evalsweep.workers.engines import engine_class
from evalsweep.workers.engines.base import ADAPTER, Shortcut

T = TypeVar("T")
P = ParamSpec("P")

# These keep it to about five minutes. A max_model_len that the user gives is checked whole.
_GPU_WINDOW, _CPU_WINDOW = 32_768, 8192
_GPU_QUESTIONS, _CPU_QUESTIONS = 128, 6
_ORDER = ("versions", "device", "load", "loglikelihoods", "greedy_text", "prefix_sharing", "weight_swap", "long_prompt")


@dataclass(slots=True)
class Verdict:
    checkpoint: str
    engine: str
    dtype: str
    window: int
    checks: list[Check] = field(default_factory=list)
    tokens_per_s: dict[str, float | None] = field(default_factory=lambda: {"shortcuts": None, "plain": None})
    peak_memory: dict[str, Any] = field(default_factory=lambda: {"gpu_bytes": [], "process_bytes": None})
    versions: dict[str, str] = field(default_factory=devices.versions)
    hardware: dict[str, Any] = field(default_factory=devices.hardware)

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok} | asdict(self)


@dataclass(frozen=True, slots=True)
class _Call(Generic[T]):
    """A call that calls a function in the trial's process."""

    function: Callable[[], T]

    def run(self) -> T:
        return self.function()


@dataclass(slots=True)
class _Answers:
    """What the engine gave. A step that failed leaves its field, and those after it, empty."""

    fallbacks: Mapping[Shortcut, str]
    choices: Measured | None = None
    answers: list[Measured] = field(default_factory=list)
    longest: Measured | None = None
    swapped: tuple[Measured, Measured] | None = None
    swap_seconds: float = 0


class Verification:
    def __init__(self, trial: Trial, announce: Callable[[str], None]) -> None:
        """Raises `InputError` for a checkpoint or a setting that cannot be verified."""
        job = self._job = trial.job
        if job.checkpoint.kind != "folder" or job.serving:
            raise InputError("verify compares an engine with transformers.", "Name a folder that hf or vllm can load.")
        self._trial, self._announce = trial, announce
        self._on_gpus = bool(devices.gpu_names()) and job.arguments.engine_args.get("device") != "cpu"
        trial.choose_engine((_GPU_WINDOW if self._on_gpus else _CPU_WINDOW) - 1)
        self._settings = settings = job.engine.settings
        is_quantised = bool(job.facts.quantization or job.engine.identity.keys() & {"quantization", "kv_cache_dtype"})
        self._judge = Judge(job.engine.name, settings.dtype, is_quantised=is_quantised)
        self._verdict = Verdict(job.checkpoint.label, job.engine.name, settings.dtype, settings.window)
        self._checks = self._verdict.checks

    def run(self) -> Verdict:
        untested = " ".join(versions.untested())
        # Other versions are no failure, since the checks that follow are the test of them.
        self._checks.append(Check("versions", True, untested or "All are within the tested ranges."))
        if self._check_device():
            questions = _GPU_QUESTIONS if self._on_gpus else _CPU_QUESTIONS
            workload = self._call(make_workload, self._job.tokenizer, self._settings.window, questions)
            folder, other = self._link(), self._link()
            if found := self._ask_engine(workload, folder, other):
                self._trial.restart()  # transformers needs the memory that the engine holds.
                self._compare(found, workload, folder, other)
        self._checks.sort(key=lambda check: _ORDER.index(check.name) if check.name in _ORDER else len(_ORDER))
        return self._verdict

    def _check_device(self) -> bool:
        wanted = self._job.engine.gpus
        if self._on_gpus:
            self._trial.restart()  # Reading the config may have started CUDA, which fixes the GPUs that it sees.
        usable, fault = self._call(engine_side.take_gpus, wanted)
        self._on_gpus = usable > 0
        names = ", ".join(dict.fromkeys(devices.gpu_names())) or "of an unknown kind"
        finding = f"It runs on {usable} GPU(s), {names}." if usable else "It runs on the CPU, so no GPU is checked."
        self._checks.append(Check("device", not fault, fault.replace("\n", " ") if fault else finding))
        if wanted > 1 and usable < wanted and not fault:
            finding = f"A worker needs {wanted} GPUs, but there are {usable}."
            self._checks.append(judged("tensor_parallel", False, finding, "Lower tensor_parallel_size."))
        return self._verdict.ok

    def _ask_engine(self, workload: Workload, folder: Path, other: Path) -> _Answers | None:
        found, name = None, self._job.engine.name
        with self._step("load", f"starting {name}"):
            seconds, fallbacks = self._call(engine_side.start, name, folder, self._settings)
            self._checks.append(Check("load", True, f"The engine started in {seconds:.1f} s."))
            found = _Answers(fallbacks)
        if found:
            # An engine that has failed may be in any state, so it is asked nothing more.
            with contextlib.suppress(_Failed):
                self._exercise(found, workload, folder, other)
        return found

    def _exercise(self, found: _Answers, workload: Workload, folder: Path, other: Path) -> None:
        def measure(requests: list[Request]) -> Measured:
            return self._call(engine_side.measure, requests)

        with self._step("loglikelihoods", "scoring choices", is_last=True):
            found.choices = measure(workload.choices)
        with self._step("greedy_text", "writing answers", is_last=True):
            found.answers = [measure([request]) for request in workload.answers]
        with self._step("prefix_sharing", "timing with shared prefixes", is_last=True):
            timed = measure(workload.timed)
            is_on = self._settings.arguments.get("enable_prefix_caching", True)
            reason_off = found.fallbacks.get("prefix_sharing") if is_on else TURNED_OFF
            self._checks.append(self._judge.prefix_sharing(timed, reason_off))
            self._verdict.tokens_per_s["shortcuts"] = timed.unshared / timed.seconds
        with self._step("long_prompt", f"reading a prompt of {self._settings.window - 1:,} tokens", is_last=True):
            found.longest = measure([workload.longest])
            self._note_memory()
        with self._step("weight_swap", "swapping weights", is_last=True, remedy="Sweep with --no-swap."):
            self._swap(found, workload, folder, other)
            self._note_memory()
        with self._step("plain_path", "timing without shared prefixes", is_last=True):
            plain = self._call(engine_side.measure_without_sharing, workload.timed)
            self._verdict.tokens_per_s["plain"] = plain.unshared / plain.seconds

    def _swap(self, found: _Answers, workload: Workload, folder: Path, other: Path) -> None:
        job = self._job
        obstacle = job.swap_obstacle if engine_class(job.engine.name).swaps else "the engine has no swap"
        weights = [name for name in job.layout.large if name.startswith(f"{ADAPTER}/")] or job.layout.weights
        candidates = [other / name for name in weights if name.endswith(".safetensors")]
        if obstacle or not candidates:
            reason = obstacle or "its adapter is not safetensors"
            self._checks.append(Check("weight_swap", True, f"It is not tried: {reason}."))
            return
        # One file from the middle has whole layers, and spares copying a large model.
        self._call(reference.weaken, candidates[len(candidates) // 2])
        found.swap_seconds = self._call(engine_side.swap, other)
        there = self._call(engine_side.measure, workload.choices)
        self._call(engine_side.swap, folder)
        found.swapped = there, self._call(engine_side.measure, workload.choices)

    def _note_memory(self) -> None:
        gpus, process = self._call(engine_side.peak_memory)
        self._verdict.peak_memory = {"gpu_bytes": gpus, "process_bytes": process}

    def _compare(self, found: _Answers, workload: Workload, folder: Path, other: Path) -> None:
        if not found.choices:
            return
        judge, add = self._judge, self._checks.append
        unloadable = "Without transformers' numbers to compare with, the engine's are not verified."
        with contextlib.suppress(_Failed):
            with self._step("loglikelihoods", "asking transformers", is_last=True, remedy=unloadable):
                self._call(engine_side.take_gpus, self._job.engine.gpus)
                self._call(reference.load, folder, self._settings)
                add(scores := judge.loglikelihoods(found.choices, self._call(reference.score, workload.choices)))
            self._check_parallel(scores)
            if found.answers:
                with self._step("greedy_text"):
                    pairs = zip(workload.answers, found.answers, strict=True)
                    expected = [self._call(reference.write, request, answer.written) for request, answer in pairs]
                    add(judge.greedy_text(found.answers, expected))
            if found.longest:
                with self._step("long_prompt", remedy="Verify a smaller window, with --engine-arg max_model_len."):
                    (value,) = self._call(reference.score, [workload.longest])
                    reason_whole = found.fallbacks.get("chunked_prefill")
                    add(judge.long_prompt(found.longest, value, self._settings.window, reason_whole))
            if found.swapped:
                with self._step("weight_swap"):
                    self._call(reference.load, other, self._settings)
                    fault = judge.weight_swap(
                        found.choices, *found.swapped, self._call(reference.score, workload.choices)
                    )
                    finding = f"A swap took {found.swap_seconds:.1f} s. There and back, it gave the right numbers."
                    add(judged("weight_swap", not fault, fault or finding, "Sweep with --no-swap."))

    def _check_parallel(self, scores: Check) -> None:
        wanted, held = self._job.engine.gpus, self._verdict.peak_memory["gpu_bytes"]
        if wanted > 1 and held:
            finding = f"The model is on {sum(map(bool, held))} of {wanted} GPUs, with {', '.join(map(size, held))}."
            finding += "" if scores.ok else " Its numbers are wrong."
            ok = scores.ok and sum(map(bool, held)) == wanted
            self._checks.append(judged("tensor_parallel", ok, finding, "Verify with a lower tensor_parallel_size."))

    def _link(self) -> Path:
        files.link(self._job.layout.files, folder := links_folder(self._trial.scratch, self._job.digests))
        return folder

    def _call(self, function: Callable[P, T], *arguments: P.args, **settings: P.kwargs) -> T:
        return self._trial.run(_Call(functools.partial(function, *arguments, **settings)))

    @contextlib.contextmanager
    def _step(self, name: str, activity: str = "", *, is_last: bool = False, remedy: str = "") -> Iterator[None]:
        """An error within it fails the check of this name. With `is_last`, it also ends the steps that follow."""
        if activity:
            self._announce(activity)
        try:
            yield
        except InputError as error:
            sentences = [
                line if line.endswith((".", "?")) else f"{line}." for line in (error.cause, error.remedy) if line
            ]
            self._checks.append(Check(name, False, " ".join([*sentences, remedy]).strip()))
            if is_last:
                raise _Failed from None


class _Failed(Exception):
    """A check has failed in such a way that those after it cannot run."""
