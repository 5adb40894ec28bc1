"""Runs the checks of `evalsweep verify` in their order."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from evalsweep.orchestrator import versions
from evalsweep.orchestrator.single.process import EngineProcess
from evalsweep.orchestrator.single.verify import engine_side, reference
from evalsweep.orchestrator.single.verify.checks import TURNED_OFF, Check, OutputChecker, make_check
from evalsweep.orchestrator.single.verify.engine_side import Measurement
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
class VerificationReport:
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
    """Wraps a function as a call for the engine's process."""

    function: Callable[[], T]

    def run(self) -> T:
        return self.function()


@dataclass(slots=True)
class _EngineOutput:
    """Holds what the engine gave. A step that failed leaves its field, and those after it, empty."""

    fallbacks: Mapping[Shortcut, str]
    choices: Measurement | None = None
    answers: list[Measurement] = field(default_factory=list)
    longest: Measurement | None = None
    swapped: tuple[Measurement, Measurement] | None = None
    swap_seconds: float = 0


class Verification:
    def __init__(self, process: EngineProcess, announce: Callable[[str], None]) -> None:
        """Raises `InputError` for a checkpoint or a setting that cannot be verified."""
        job = self._job = process.job
        if job.checkpoint.kind != "folder" or job.serving:
            raise InputError("verify compares an engine with transformers.", "Name a folder that hf or vllm can load.")
        self._process = process
        self._announce = announce
        self._on_gpus = bool(devices.gpu_names()) and job.arguments.engine_args.get("device") != "cpu"
        process.choose_engine((_GPU_WINDOW if self._on_gpus else _CPU_WINDOW) - 1)
        self._settings = settings = job.engine.settings
        is_quantised = bool(job.facts.quantization or job.engine.identity.keys() & {"quantization", "kv_cache_dtype"})
        self._checker = OutputChecker(job.engine.name, settings.dtype, is_quantised=is_quantised)
        self._report = VerificationReport(job.checkpoint.label, job.engine.name, settings.dtype, settings.window)
        self._checks = self._report.checks

    def run(self) -> VerificationReport:
        untested = " ".join(versions.untested())
        # Other versions are no failure, since the checks that follow are the test of them.
        self._checks.append(Check("versions", True, untested or "All are within the tested ranges."))
        if self._check_device():
            questions = _GPU_QUESTIONS if self._on_gpus else _CPU_QUESTIONS
            workload = self._call(make_workload, self._job.tokenizer, self._settings.window, questions)
            folder, other_folder = self._link(), self._link()
            if output := self._ask_engine(workload, folder, other_folder):
                self._process.restart()  # transformers needs the memory that the engine holds.
                self._compare(output, workload, folder, other_folder)
        self._checks.sort(key=lambda check: _ORDER.index(check.name) if check.name in _ORDER else len(_ORDER))
        return self._report

    def _check_device(self) -> bool:
        wanted = self._job.engine.gpus
        if self._on_gpus:
            self._process.restart()  # Reading the config may have started CUDA, which fixes the GPUs that it sees.
        usable, fault = self._call(engine_side.take_gpus, wanted)
        self._on_gpus = usable > 0
        names = ", ".join(dict.fromkeys(devices.gpu_names())) or "of an unknown kind"
        detail = f"It runs on {usable} GPU(s), {names}." if usable else "It runs on the CPU, so no GPU is checked."
        self._checks.append(Check("device", not fault, fault.on_one_line() if fault else detail))
        if wanted > 1 and usable < wanted and not fault:
            detail = f"A worker needs {wanted} GPUs, but there are {usable}."
            self._checks.append(make_check("tensor_parallel", False, detail, "Lower tensor_parallel_size."))
        return self._report.ok

    def _ask_engine(self, workload: Workload, folder: Path, other_folder: Path) -> _EngineOutput | None:
        name = self._job.engine.name
        output = None
        with self._step("load", f"starting {name}"):
            seconds, fallbacks = self._call(engine_side.start, name, folder, self._settings)
            self._checks.append(Check("load", True, f"The engine started in {seconds:.1f} s."))
            output = _EngineOutput(fallbacks)
        if output:
            # An engine that has failed may be in any state, so it is asked nothing more.
            with contextlib.suppress(_Failed):
                self._exercise(output, workload, folder, other_folder)
        return output

    def _exercise(self, output: _EngineOutput, workload: Workload, folder: Path, other_folder: Path) -> None:
        def measure(requests: list[Request]) -> Measurement:
            return self._call(engine_side.measure, requests)

        with self._step("loglikelihoods", "scoring choices", is_last=True):
            output.choices = measure(workload.choices)
        with self._step("greedy_text", "writing answers", is_last=True):
            output.answers = [measure([request]) for request in workload.answers]
        with self._step("prefix_sharing", "timing with shared prefixes", is_last=True):
            timed = measure(workload.timed)
            is_on = self._settings.arguments.get("enable_prefix_caching", True)
            reason_off = output.fallbacks.get("prefix_sharing") if is_on else TURNED_OFF
            self._checks.append(self._checker.prefix_sharing(timed, reason_off))
            self._report.tokens_per_s["shortcuts"] = timed.unshared / timed.seconds
        with self._step("long_prompt", f"reading a prompt of {self._settings.window - 1:,} tokens", is_last=True):
            output.longest = measure([workload.longest])
            self._note_memory()
        with self._step("weight_swap", "swapping weights", is_last=True, remedy="Sweep with --no-swap."):
            self._swap(output, workload, folder, other_folder)
            self._note_memory()
        with self._step("plain_path", "timing without shared prefixes", is_last=True):
            plain = self._call(engine_side.measure_without_sharing, workload.timed)
            self._report.tokens_per_s["plain"] = plain.unshared / plain.seconds

    def _swap(self, output: _EngineOutput, workload: Workload, folder: Path, other_folder: Path) -> None:
        job = self._job
        obstacle = job.swap_obstacle if engine_class(job.engine.name).swaps else "the engine has no swap"
        weights = [name for name in job.layout.large if name.startswith(f"{ADAPTER}/")] or job.layout.weights
        candidates = [other_folder / name for name in weights if name.endswith(".safetensors")]
        if obstacle or not candidates:
            reason = obstacle or "its adapter is not safetensors"
            self._checks.append(Check("weight_swap", True, f"It is not tried: {reason}."))
            return
        # One file from the middle has whole layers, and spares copying a large model.
        self._call(reference.weaken, candidates[len(candidates) // 2])
        output.swap_seconds = self._call(engine_side.swap, other_folder)
        there = self._call(engine_side.measure, workload.choices)
        self._call(engine_side.swap, folder)
        output.swapped = there, self._call(engine_side.measure, workload.choices)

    def _note_memory(self) -> None:
        gpus, process = self._call(engine_side.peak_memory)
        self._report.peak_memory = {"gpu_bytes": gpus, "process_bytes": process}

    def _compare(self, output: _EngineOutput, workload: Workload, folder: Path, other_folder: Path) -> None:
        if not output.choices:
            return
        checker = self._checker
        add = self._checks.append
        unloadable = "Without transformers' numbers to compare with, the engine's are not verified."
        with contextlib.suppress(_Failed):
            with self._step("loglikelihoods", "asking transformers", is_last=True, remedy=unloadable):
                self._call(engine_side.take_gpus, self._job.engine.gpus)
                self._call(reference.load, folder, self._settings)
                add(scores := checker.loglikelihoods(output.choices, self._call(reference.score, workload.choices)))
            self._check_parallel(scores)
            if output.answers:
                with self._step("greedy_text"):
                    pairs = zip(workload.answers, output.answers, strict=True)
                    expected = [self._call(reference.write, request, answer.written) for request, answer in pairs]
                    add(checker.greedy_text(output.answers, expected))
            if output.longest:
                with self._step("long_prompt", remedy="Verify a smaller window, with --engine-arg max_model_len."):
                    (value,) = self._call(reference.score, [workload.longest])
                    reason_whole = output.fallbacks.get("chunked_prefill")
                    add(checker.long_prompt(output.longest, value, self._settings.window, reason_whole))
            if output.swapped:
                with self._step("weight_swap"):
                    self._call(reference.load, other_folder, self._settings)
                    logprobs = self._call(reference.score, workload.choices)
                    fault = checker.weight_swap(output.choices, *output.swapped, logprobs)
                    detail = f"A swap took {output.swap_seconds:.1f} s. There and back, it gave the right numbers."
                    add(make_check("weight_swap", not fault, fault or detail, "Sweep with --no-swap."))

    def _check_parallel(self, scores: Check) -> None:
        wanted = self._job.engine.gpus
        gpu_bytes = self._report.peak_memory["gpu_bytes"]
        if wanted > 1 and gpu_bytes:
            detail = (
                f"The model is on {sum(map(bool, gpu_bytes))} of {wanted} GPUs, with {', '.join(map(size, gpu_bytes))}."
            )
            detail += "" if scores.ok else " Its numbers are wrong."
            ok = scores.ok and sum(map(bool, gpu_bytes)) == wanted
            self._checks.append(make_check("tensor_parallel", ok, detail, "Verify with a lower tensor_parallel_size."))

    def _link(self) -> Path:
        files.link(self._job.layout.files, folder := links_folder(self._process.scratch, self._job.digests))
        return folder

    def _call(self, function: Callable[P, T], *arguments: P.args, **settings: P.kwargs) -> T:
        return self._process.run(_Call(functools.partial(function, *arguments, **settings)))

    @contextlib.contextmanager
    def _step(self, name: str, activity: str = "", *, is_last: bool = False, remedy: str = "") -> Iterator[None]:
        """Turns an error within it into a failure of the named check. With `is_last`, no later step runs."""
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
