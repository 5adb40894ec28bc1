"""Turns checkpoints into jobs, and finds every fault that files can show before an engine starts."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan import advice, corrections, gone, precision
from evalsweep.orchestrator.plan.dialogues import DialoguePlanner
from evalsweep.orchestrator.plan.engine_choice import engine_name, window_of
from evalsweep.orchestrator.plan.inspection import Inspector
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult, about
from evalsweep.orchestrator.plan.pending import PendingRequests
from evalsweep.orchestrator.plan.prepare import group_keys
from evalsweep.orchestrator.plan.preparer import Preparer, Wanted
from evalsweep.orchestrator.plan.selection import Candidate, Selection
from evalsweep.orchestrator.plan.serving import Ambiguous
from evalsweep.orchestrator.store import columns, results
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.sweep.spec import TaskSpec, task_options
from evalsweep.tasks.definitions import Group, Task, leaves
from evalsweep.tasks.errors import InputError, Unsuited
from evalsweep.tasks.keys import digest
from evalsweep.workers import devices
from evalsweep.workers.engines import engine_class

_LEAST_GUESS = 4000


class Planner:
    """Every job is made here, for a real run, a dry run and a watch alike.

    Use it on the thread that its database belongs to. Only what run `since` or a later one has stored counts. `convert`
    returns a checkpoint in a form that can be loaded.
    """

    def __init__(
        self,
        selection: Selection,
        database: Database,
        preparer: Preparer,
        cluster: Cluster,
        convert: Callable[[Checkpoint], Checkpoint],
        since: int,
        notice: Callable[[str], None],
        announce: Callable[[str], None],
    ) -> None:
        self._selection = selection
        self._database = database
        self._memory = Memory(database)
        self._preparer = preparer
        self._cluster = cluster
        self._convert = convert
        self._since = since
        self._notice = functools.cache(notice)
        self._inspector = Inspector(database, preparer, self._notice)
        self._dialogues = DialoguePlanner(selection, preparer, self._memory, self._partner_job, announce)

    def plan(
        self, candidates: Sequence[Candidate], problems: Problems, start_first: Callable[[Job], None] | None = None
    ) -> list[Job]:
        """Returns the jobs in the order to run them. Raises `InputError` for a task that no checkpoint could take.

        If preparing goes on after every source of data has been tried, `start_first` is given a copy of the first job.
        """
        turns: dict[Job, int] = {}
        gone_ones = [candidate for candidate in candidates if candidate.checkpoint.path in self._selection.gone]
        for candidate in (candidate for candidate in candidates if candidate not in gone_ones):
            try:
                loadable = candidate._replace(checkpoint=self._convert(candidate.checkpoint))
                turns[self._inspector.inspect(loadable)] = candidate.turn
            except Ambiguous:
                raise
            except InputError as error:
                problems.add(about(candidate.checkpoint, error))
        alike: dict[Hashable, list[Job]] = {}
        for job in turns:
            alike.setdefault(_prompts_key(job), []).append(job)
        self._preparer.begin([wanted for first, *_ in alike.values() for wanted in self._wanted(first)])
        # A dialogue needs the whole window, and a judge may need other workers, so neither is guessed at.
        has_dialogues = any(task.is_dialogue for task in self._selection.leaves)
        if start_first and not has_dialogues and (longest := self._preparer.await_checks()) is not None:
            self._start_first(list(turns), longest, start_first)
        for first, *others in alike.values():
            first.results, is_refused = self._plan_results(first, problems)
            for job in others:  # A refusal names its checkpoint.
                job.results = self._plan_results(job, problems)[0] if is_refused else first.results
        if jobs := self._choose_engines([job for job in turns if job.results], problems):
            self._warn(jobs)
        recorded = [job for candidate in gone_ones for job in self._recorded_jobs(candidate, problems, is_all=not jobs)]
        if jobs or recorded:
            self._plan_workers([*jobs, *self._dialogues.partners])
        for text in advice.unused_options(jobs):
            self._notice(text)
        # Models take turns, but only with those that can share a live engine.
        setups = {key: place for place, key in enumerate(dict.fromkeys(job.setup_key for job in jobs))}
        return [*sorted(jobs, key=lambda job: (setups[job.setup_key], turns[job])), *recorded]

    def is_complete(self, job: Job) -> bool:
        return job.hashed and PendingRequests(self._database, job, self._since).all_results_are_stored

    def _wanted(self, job: Job) -> Iterator[Wanted]:
        for spec, definition in self._selection.tasks(job.checkpoint.spec):
            tasks = (task for task in leaves(definition) if not task.is_dialogue)
            yield from (_wanted(job, spec, task, self._selection) for task in tasks)

    def _partner_job(self, candidate: Candidate) -> Job:
        job = self._inspector.inspect(candidate._replace(checkpoint=self._convert(candidate.checkpoint)))
        if not self._choose_engines([job], problems := Problems()):
            raise problems.errors[0]
        return job

    def _recorded_jobs(self, candidate: Candidate, problems: Problems, *, is_all: bool) -> list[Job]:
        """Plans for a checkpoint that is gone. That it cannot be judged is a fault only if no other can be."""
        named = self._selection.tasks(candidate.checkpoint.spec)
        tasks = [(spec, task) for spec, task in named if isinstance(task, Task) and task.is_dialogue]
        jobs = list(gone.jobs(self._database, candidate, tasks, self._dialogues))
        for job in jobs:
            for planned in job.results:
                self._keep_columns(planned)
        if is_all and not jobs:
            cause = f"{candidate.checkpoint.label} is gone, and its stored answers are to other questions or settings."
            problems.add(InputError(cause, "Give the --limit, --gen and other options that it was run with."))
        return jobs

    def _keep_columns(self, planned: PlannedResult) -> None:
        if (further := self._selection.further_columns(planned.task)) is not None:
            columns.write(self._database.folder, planned.task_hash, further)

    def _start_first(self, jobs: Sequence[Job], longest: int, start: Callable[[Job], None]) -> None:
        """`longest` is the most tokens of the requests that have been prepared so far."""

        def can_run_vllm() -> bool:
            return self._cluster.survey(self._notice).can_run_vllm if self._cluster.address else devices.can_run_vllm()

        copies = list(map(copy.copy, jobs))
        if _with_engines(copies, can_run_vllm, Problems(), max(_LEAST_GUESS, 2 * longest)) == copies:
            self._plan_workers(copies)
            start(copies[0])

    def _plan_workers(self, jobs: Sequence[Job]) -> None:
        counts = [engine_class(job.engine.name).workers(job.arguments.engine_args) or 0 for job in jobs]
        self._cluster.plan_workers(self._gpus_each(jobs), max(counts) if all(counts) else None)

    def _plan_results(self, job: Job, problems: Problems) -> tuple[list[PlannedResult], bool]:
        """Also tells whether the job had to refuse a task."""
        by_keys: dict[tuple[str, str], PlannedResult] = {}
        is_refused = False
        for spec, definition in self._selection.tasks(job.checkpoint.spec):
            planner = _ResultPlanner(job, spec, self._selection, self._preparer, self._dialogues, problems)
            for planned in planner.plan(definition):
                by_keys.setdefault(planned.keys, planned)
                self._keep_columns(planned)
                if planned.options.get("think") is False and task_options(job.checkpoint.spec, spec).think:
                    self._notice("thinking is turned off for the tasks that score choices, or begin the answer.")
            is_refused |= planner.has_refused
        return list(by_keys.values()), is_refused

    def _warn(self, jobs: Sequence[Job]) -> None:
        # A cluster is asked only where there is work for it, so that a rerun starts nothing.
        float32 = [job for job in jobs if precision.is_float32_by_default(job)]
        if self._cluster.address is None:
            on_gpus = bool(float32 and devices.gpu_names())
        else:
            on_gpus = not all(map(self.is_complete, float32)) and any(
                node.gpus for node in self._cluster.survey(self._notice).nodes
            )
        for job in float32 if on_gpus else ():
            if not self.is_complete(job):
                self._notice(precision.float32_notice(job))
        for job in jobs:
            identity, model = dict(job.engine.identity), job.checkpoint.model
            cases = identity.pop("corrections", [])
            if cases and results.has_engine(self._database, model, digest(identity)) and not self.is_complete(job):
                self._notice(
                    f"evalsweep 0.1 {corrections.EXPLANATIONS[cases[0]]}, so {model} is computed again.\n"
                    f"Do not rely on its earlier scores, which have the engine key {digest(identity)[:6]}."
                )

    def _choose_engines(self, jobs: list[Job], problems: Problems) -> list[Job]:
        if self._cluster.address is None:
            return _with_engines(jobs, devices.can_run_vllm, problems)
        # `auto` is the cluster's to answer. Its last answer will do if that leaves nothing to compute.
        key = ["can run vllm", self._cluster.address]
        known = self._memory.recall(key)
        usable = known is not None and _with_engines(jobs, lambda: bool(known), Problems()) == jobs
        if usable and all(job.results and self.is_complete(job) for job in jobs):
            return jobs

        @functools.cache
        def ask() -> bool:
            self._memory.remember(key, answer := self._cluster.survey(self._notice).can_run_vllm)
            return answer

        return _with_engines(jobs, ask, problems)

    def _gpus_each(self, jobs: Sequence[Job]) -> int:
        """Returns enough for every entry of the sweep, also those whose checkpoints are yet to come."""
        needs = [job.engine.gpus for job in jobs]
        for entry in self._selection.possible_entries:
            engine = engine_class(jobs[0].engine.name if entry.spec.engine == "auto" else entry.spec.engine)
            with contextlib.suppress(InputError):
                engine.check(entry.arguments.engine_args)
                needs.append(engine.gpus(entry.arguments.engine_args))
        return max(needs)


class _ResultPlanner:
    """Plans the results that one entry of the sweep's tasks asks of one job."""

    def __init__(
        self,
        job: Job,
        spec: TaskSpec,
        selection: Selection,
        preparer: Preparer,
        dialogues: DialoguePlanner,
        problems: Problems,
    ) -> None:
        self._dialogues = dialogues
        self._job = job
        self._spec = spec
        self._selection = selection
        self._preparer = preparer
        self._problems = problems
        self._made: dict[str, PlannedResult | None] = {}
        self.has_refused = False

    def plan(self, definition: Task | Group) -> Iterator[PlannedResult]:
        if isinstance(definition, Task):
            if planned := self._plan_task(definition):
                yield planned
            return
        members = [self._plan_task(task) for task in definition.tasks()]
        yield from (member for member in members if member)
        for member in definition.members:
            if isinstance(member, Group):
                yield from self.plan(member)
        if definition.aggregation and all(members):
            yield _plan_group(definition, [member for member in members if member])

    def _plan_task(self, task: Task) -> PlannedResult | None:
        if task.name not in self._made:
            job = self._job
            try:
                if task.is_dialogue:
                    self._made[task.name] = self._dialogues.plan(job, self._spec, task)
                else:
                    prepared = self._preparer.prepare(_wanted(job, self._spec, task, self._selection))
                    self._made[task.name] = PlannedResult(task, *prepared.keys, prepared.options, prepared)
            except Unsuited as refusal:
                self._problems.add(refusal.prefixed(f"{job.checkpoint.label} cannot take {task.name}: "))
                self._made[task.name], self.has_refused = None, True
        return self._made[task.name]


def _prompts_key(job: Job) -> Hashable:
    """Jobs that have this in common have the same tasks, prompts and results to come."""
    tokenizer = job.tokenizer
    window = window_of(job.arguments, job.facts)
    return id(job.checkpoint.spec), tokenizer.key, tokenizer.add_bos_token, window, job.limits


def _wanted(job: Job, spec: TaskSpec, task: Task, selection: Selection) -> Wanted:
    options, window = task_options(job.checkpoint.spec, spec), window_of(job.arguments, job.facts)
    return Wanted(task, selection.definitions[id(task)], options, job.tokenizer, window, job.limits)


def _plan_group(group: Group, members: Sequence[PlannedResult]) -> PlannedResult:
    options = {
        name: value
        for name, value in members[0].options.items()
        if all(member.options.get(name) == value for member in members)
    }
    if limits := [member.options["limit"] for member in members if "limit" in member.options]:
        options["limit"] = max(limits)
    keys = group_keys(group, [(member.task_hash, member.variant) for member in members])
    return PlannedResult(group, *keys, options, members=tuple(members))


def _with_engines(
    jobs: Sequence[Job], can_run_vllm: Callable[[], bool], problems: Problems, guess: int | None = None
) -> list[Job]:
    """Returns the jobs whose engine takes their arguments. A `guess` stands for their longest request."""
    chosen = []
    for job in jobs:
        name = engine_name(job.checkpoint, job.needs_transformers, can_run_vllm)
        try:
            job.choose_engine(name, guess or job.longest)
            chosen.append(job)
        except InputError as refusal:
            problems.add(about(job.checkpoint, refusal))
    return chosen
