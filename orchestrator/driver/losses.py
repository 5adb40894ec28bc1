"""Deals with a lost worker: has its requests sent again, applies `Recovery`'s verdict, and tells the user.

`Scheduler.requeue` puts the requests back at the front of their job's queue, and the loop's next `Send` hands them to
another engine. After a crash they go by way of `Recovery.crashed`, which first looks for a request that is to blame.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.orchestrator.driver.jobs import JobState
from evalsweep.orchestrator.driver.progress import Progress
from evalsweep.orchestrator.driver.workers import WorkerStates
from evalsweep.orchestrator.scheduler.recovery import Recovery, Verdict
from evalsweep.orchestrator.scheduler.scheduler import Scheduler
from evalsweep.tasks.errors import InputError
from evalsweep.workers.messages import Lost

_LEFT_TO_OTHERS = "leaving the work to the others"


@dataclass(frozen=True, slots=True)
class Damage:
    """This is what a loss costs its job. Usually it costs nothing."""

    failures: dict[int, str] = field(default_factory=dict)
    """It has the reason for each request that is given up, by its number."""
    fatal: InputError | None = None
    """If it is set, the job is given up with this error."""
    of_input: bool = False
    """It is set if what the user gave is to blame, and not the machine."""


@dataclass(frozen=True, slots=True)
class Losses:
    scheduler: Scheduler
    recovery: Recovery
    workers: WorkerStates
    progress: Progress
    notice: Callable[[str], None]
    log: Path
    sample_of: Callable[[JobState, int], int]
    """It finds the sample that a job's request is of."""

    def engine_lost(self, state: JobState, event: Lost) -> Damage:
        worker = event.worker
        if event.cause == "hang":
            lines = self.workers.last_log_lines(worker, self.log)
            tail = "\n  ".join(["Its log ends:", *lines]) if lines else "It logged nothing."
            self.notice(f"worker {worker} hung on {state.label} ({_reason(event)}), and was killed. {tail}")
        # A bystander is a load that was on its way to a worker when the engine before it failed.
        if event.cause in ("node", "bystander"):
            self.scheduler.requeue(worker)
            if event.cause == "node":
                self.notice(f"worker {worker} lost its node; its work on {state.label} goes to others.")
        elif event.during == "load":
            self.scheduler.requeue(worker)
            return self._refused(state, event) if event.cause == "refused" else self._not_loaded(state, event)
        elif event.during == "swap":
            self.scheduler.requeue(worker)
            self.notice(f"{state.label} could not be swapped in ({_reason(event)}); starting a new engine.")
            self.progress.fell_back("weight_swap", state.label, _reason(event))
        elif event.cause == "memory" and self._try_with_less_memory(state, event):
            self.scheduler.requeue(worker)
        else:
            return self._crashed(state, event)
        return Damage()

    def not_hashed(self, state: JobState, fault: InputError, node: str | None) -> Damage:
        if (worker := self.scheduler.unhashed(state.number)) is None:
            return Damage()
        if self._is_hopeless(state, worker, node):
            return Damage(fatal=fault, of_input=True)
        self.notice(f"worker {worker} could not read {state.label} ({fault.cause.rstrip('.')}); trying another.")
        return Damage()

    def _crashed(self, state: JobState, event: Lost) -> Damage:
        verdict, blamed = self.recovery.crashed(state.faults, event.worker)
        reason = _reason(event)
        if verdict == Verdict.give_up:
            cause = f"its engine failed {state.faults.crashes} times ({reason})."
            return Damage(fatal=InputError(cause, f"See {self.log}, then run again."))
        if event.cause != "hang":
            next_step = _LEFT_TO_OTHERS if verdict == Verdict.suspend else "starting another"
            self.notice(f"worker {event.worker} failed on {state.label} ({reason}); {next_step}.")
        return Damage(
            {number: f"sample {self.sample_of(state, number)} ends the engine: {reason}" for number in blamed}
        )

    def _refused(self, state: JobState, event: Lost) -> Damage:
        self.scheduler.forbid_joining(state.number)
        if self.scheduler.is_loaded(state.number):  # Its files may have been deleted since another engine read them.
            next_step = "the engines that have it finish it"
        elif self._is_hopeless(state, event.worker, event.node):
            return Damage(fatal=InputError(event.reason, event.remedy), of_input=True)
        else:
            next_step = _LEFT_TO_OTHERS
        self.notice(f"worker {event.worker} could not load {state.label} ({_reason(event)}); {next_step}.")
        return Damage()

    def _is_hopeless(self, state: JobState, worker: int, node: str | None) -> bool:
        """Tells whether a job that one node has refused is to be given up, rather than tried on another."""
        if state.job.is_gone():
            return True
        return self.recovery.could_not_take(state.faults, worker, node, attempts=1) == Verdict.give_up

    def _not_loaded(self, state: JobState, event: Lost) -> Damage:
        # One worker without memory may only have lost its GPU to another program.
        job_is_too_large = (
            event.cause == "memory"
            and (self.scheduler.available < 2 or state.faults.failed_nodes)
            and not self.scheduler.is_loaded(state.number)
        )
        if job_is_too_large and self._try_with_less_memory(state, event):
            self.recovery.resume_workers(state.number)
            return Damage()
        verdict = self.recovery.could_not_take(state.faults, event.worker, event.node)
        if verdict == Verdict.give_up:
            remedy = f"{_load_remedy(event)} The log {self.log} has the details.".lstrip()
            error = InputError(f"it could not be loaded ({_reason(event)}).", remedy)
            return Damage(fatal=error, of_input=event.cause != "hang")
        if event.cause != "hang":
            next_step = _LEFT_TO_OTHERS if verdict == Verdict.suspend else "trying again"
            self.notice(f"worker {event.worker} could not load {state.label} ({_reason(event)}); {next_step}.")
        return Damage()

    def _try_with_less_memory(self, state: JobState, event: Lost) -> bool:
        """Changes the memory plan of the job's engines. Returns False if there is no other plan to try."""
        setup_key = state.job.setup_key
        if not self.recovery.lacked_memory(setup_key, self.workers[event.worker].memory, event.shortage):
            return False
        batch = f"1/{2 ** self.recovery.memory_plans[setup_key].shrink} of the batch"
        plan = {
            "work": batch,
            "cache": f"{batch}, to leave room for vLLM's cache",
            "taken": "a smaller share of its GPU, which is partly taken",
        }[event.shortage]
        self.notice(f"worker {event.worker} ran out of memory on {state.label}; trying {plan}.")
        return True


def _load_remedy(event: Lost) -> str:
    if event.cause == "memory" and event.shortage == "taken":
        return "End what else runs on the GPU, or lower gpu_memory_utilization."
    if event.cause == "memory":
        return "Raise tensor_parallel_size, or lower max_model_len."
    return "Raise --load-timeout." if event.cause == "hang" else ""


def _reason(event: Lost) -> str:
    return event.reason.rstrip(".")
