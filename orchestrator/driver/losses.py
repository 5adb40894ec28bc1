"""Deals with a lost engine: applies the recovery's verdict, and puts it into words."""

from dataclasses import dataclass, field
from pathlib import Path

from evalsweep.orchestrator.driver.progress import Tally
from evalsweep.orchestrator.driver.workers import Crew
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.scheduler.recovery import Recovery, Verdict
from evalsweep.orchestrator.scheduler.scheduler import Scheduler
from evalsweep.tasks.requests import Failure
from evalsweep.workers.messages import Lost


@dataclass(frozen=True, slots=True)
class Damage:
    failures: list[Failure] = field(default_factory=list)
    fatal: str | None = None
    """Why the job is given up."""
    of_input: bool = False


@dataclass(frozen=True, slots=True)
class Losses:
    scheduler: Scheduler
    recovery: Recovery
    crew: Crew
    log: Path
    tally: Tally

    def notice(self, text: str) -> None:
        self.tally.display.notice(text)

    def handle(self, number: int, job: Job, event: Lost) -> Damage:
        worker, label = event.worker, job.checkpoint.label
        cause = _cause(event.reason)
        if event.cause == "hang":
            words = self.crew.last_words(worker, self.log)
            tail = "\n  ".join(["Its log ends:", *words]) if words else "It logged nothing."
            self.notice(f"worker {worker} hung on {label} ({cause}), and was killed. {tail}")
        if event.during == "load" and event.cause not in ("node", "bystander"):
            return self._not_loaded(number, job, event, cause)
        if event.cause == "bystander":
            self.scheduler.lost(worker)
        elif event.cause == "node":
            self.scheduler.lost(worker)
            self.notice(f"worker {worker} lost its node; its work on {label} goes to others.")
        elif event.during == "swap":
            self.scheduler.lost(worker)
            self.notice(f"{label} could not be swapped in ({cause}); starting a new engine.")
            self.tally.fell_back("weight_swap", label, cause)
        elif event.cause == "memory" and self._replan(job, event):
            self.scheduler.lost(worker)
        else:
            return self._crashed(number, job, event, cause)
        return Damage()

    def _crashed(self, number: int, job: Job, event: Lost, cause: str) -> Damage:
        verdict, convicted = self.recovery.crashed(number, event.worker)
        if verdict == Verdict.give_up:
            times = self.recovery.crashes[number]
            return Damage(fatal=f"its engine failed {times} times ({cause}).\nSee {self.log}, then run again.")
        if event.cause != "hang":
            then = "leaving the work to the others" if verdict == Verdict.bench else "starting another"
            self.notice(f"worker {event.worker} failed on {job.checkpoint.label} ({cause}); {then}.")
        return Damage([Failure(unit.key, f"sample {unit.sample} ends the engine: {cause}") for unit in convicted])

    def unread(self, number: int, job: Job, fault: str, node: str | None) -> Damage:
        """For a job whose files could not be hashed."""
        if (worker := self.scheduler.unhashed(number)) is None:
            return Damage()
        if job.is_gone() or self.recovery.could_not_take(number, worker, node, 1) == Verdict.give_up:
            return Damage(fatal=fault, of_input=True)
        self.notice(f"worker {worker} could not read {job.checkpoint.label} ({_cause(fault)}); trying another.")
        return Damage()

    def _refused(self, number: int, job: Job, event: Lost, cause: str) -> Damage:
        worker, then = event.worker, "leaving the work to the others"
        self.scheduler.bar_joining(number)
        if self.scheduler.is_served(number):  # Such as a checkpoint that has been deleted since.
            then = "the engines that have it finish it"
        elif job.is_gone() or self.recovery.could_not_take(number, worker, event.node, 1) == Verdict.give_up:
            return Damage(fatal=event.reason, of_input=True)
        self.notice(f"worker {worker} could not load {job.checkpoint.label} ({cause}); {then}.")
        return Damage()

    def _not_loaded(self, number: int, job: Job, event: Lost, cause: str) -> Damage:
        worker, label = event.worker, job.checkpoint.label
        self.scheduler.lost(worker)
        if event.cause == "refused":
            return self._refused(number, job, event, cause)
        # One worker without memory may only have lost its GPU to another program.
        doubted = self.scheduler.available < 2 or self.recovery.failed_on[number]
        if event.cause == "memory" and doubted and not self.scheduler.is_served(number) and self._replan(job, event):
            self.recovery.failed(number)
            return Damage()
        verdict = self.recovery.could_not_take(number, worker, event.node)
        if verdict == Verdict.give_up:
            remedies = {
                "memory": "Raise tensor_parallel_size, or lower max_model_len. ",
                "hang": "Raise --load-timeout. ",
            }
            if event.shortage == "taken":
                remedies["memory"] = "End what else runs on the GPU, or lower gpu_memory_utilization. "
            remedy = f"{remedies.get(event.cause, '')}The log {self.log} has the details."
            return Damage(fatal=f"it could not be loaded ({cause}).\n{remedy}", of_input=event.cause != "hang")
        if event.cause != "hang":
            then = "leaving the work to the others" if verdict == Verdict.bench else "trying again"
            self.notice(f"worker {worker} could not load {label} ({cause}); {then}.")
        return Damage()

    def _replan(self, job: Job, event: Lost) -> bool:
        if retries := self.recovery.lacked_memory(job.kin, self.crew.memory_plan_of(event.worker), event.shortage):
            batch = f"1/{2 ** self.recovery.memory_plans[job.kin].shrink} of the batch"
            trial = {
                "work": batch,
                "cache": f"{batch}, to leave room for vLLM's cache",
                "taken": "a smaller share of its GPU, which is partly taken",
            }[event.shortage]
            self.notice(f"worker {event.worker} ran out of memory on {job.checkpoint.label}; trying {trial}.")
        return retries


def _cause(message: str) -> str:
    return message.partition("\n")[0].rstrip(".")
