"""Holds one checkpoint's engine in a child process, whose output goes to the log."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from evalsweep.orchestrator.forks import CallFailed
from evalsweep.orchestrator.plan import precision
from evalsweep.orchestrator.plan.engine_choice import engine_name, window_of
from evalsweep.orchestrator.plan.inspection import Inspector
from evalsweep.orchestrator.plan.jobs import about
from evalsweep.orchestrator.plan.preparer import Preparer
from evalsweep.orchestrator.plan.selection import Candidate
from evalsweep.orchestrator.single.calls import Generate, LoadEngine, RenderPrompt, Reply
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.task_process import Call, TaskProcess
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request
from evalsweep.workers import devices

T = TypeVar("T")

_STREAM_SECONDS = 0.05


@contextlib.contextmanager
def temporary_store() -> Iterator[tuple[Database, Path]]:
    """Gives a store and a log for a command that should leave nothing behind. Only a failure leaves its log."""
    with tempfile.TemporaryDirectory(prefix="evalsweep-") as folder:
        with contextlib.closing(Database(Path(folder), create=True)) as database:
            yield database, (log := Path(folder).with_suffix(".log"))
        log.unlink(missing_ok=True)


class EngineProcess:
    """Inspects, loads and asks one checkpoint. Every fault is raised as an `InputError` that names the checkpoint."""

    def __init__(self, candidate: Candidate, database: Database, log: Path, notice: Callable[[str], None]) -> None:
        self._checkpoint = candidate.checkpoint
        self._database = database
        self._log = log
        self._notice = notice
        self._trust_remote_code = candidate.arguments.trust_remote_code
        self._process = TaskProcess(log, trust_remote_code=self._trust_remote_code)
        self._scratch = tempfile.TemporaryDirectory(prefix="evalsweep-")
        self.scratch = Path(self._scratch.name)
        self.versions: dict[str, str] = {}
        preparer = Preparer(Memory(database), database.folder, self._process, None, lambda _: None, force=False)
        try:
            with self._naming_checkpoint():
                self.job = Inspector(database, preparer, notice).inspect(candidate)
        except BaseException:
            self.close()
            raise
        self.window = window_of(self.job.arguments, self.job.facts)

    def render(
        self,
        request: Request,
        messages: list[dict[str, str]] | None = None,
        think: bool | None = None,
        length: int | None = None,
    ) -> tuple[Request, list[int]]:
        return self.run(
            RenderPrompt(request, self.job.tokenizer, self.window, self.job.limits, messages, think, length)
        )

    def hash_weights(self) -> None:
        with self._naming_checkpoint():
            self.job.digests |= Memory(self._database).digest(self.job.layout.large)

    def choose_engine(self, longest: int) -> None:
        job = self.job
        with self._naming_checkpoint():
            job.choose_engine(engine_name(job.checkpoint, job.needs_transformers, devices.can_run_vllm), longest)
        if precision.is_float32_by_default(job) and devices.gpu_names():
            self._notice(precision.float32_notice(job))

    def load(self, longest: int, *, timing: bool = False) -> None:
        self.choose_engine(longest)
        job = self.job
        settings = dataclasses.replace(job.engine.settings, timing=timing)
        call = LoadEngine(job.engine.name, settings, job.layout.files, job.digests, self.scratch)
        notices, self.versions = self.run(call)
        for text in notices:
            self._notice(text)

    def answer(self, request: Request) -> Reply:
        return self.run(Generate(request, math.inf))

    def stream(self, request: Request) -> Iterator[Reply]:
        yield (reply := self.run(Generate(request, _STREAM_SECONDS)))
        while not reply.finish_reason:
            yield (reply := self.run(Generate(None, _STREAM_SECONDS)))

    def restart(self) -> None:
        """Ends the process, with its engine. The next call starts another."""
        self._process.close()
        self._process = TaskProcess(self._log, trust_remote_code=self._trust_remote_code)

    def close(self) -> None:
        self._process.close()
        self._scratch.cleanup()

    def run(self, call: Call[T]) -> T:
        with self._naming_checkpoint():
            return self._process.submit(call).result()

    @contextlib.contextmanager
    def _naming_checkpoint(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise about(self._checkpoint, error) from None
        except CallFailed as error:
            failure = InputError(f"its engine failed ({error}).", f"The log {self._log} has the details.")
            raise about(self._checkpoint, failure) from None
