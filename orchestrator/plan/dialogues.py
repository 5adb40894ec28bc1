"""Plans a dialogue's result for one checkpoint, together with the judge and the baseline that it asks."""

import dataclasses
from collections.abc import Callable
from typing import Any

from evalsweep.orchestrator.plan.engine_choice import window_of
from evalsweep.orchestrator.plan.jobs import DialoguePlan, Job, PlannedResult, about
from evalsweep.orchestrator.plan.prepare_dialogue import PreparedDialogue
from evalsweep.orchestrator.plan.preparer import Preparer
from evalsweep.orchestrator.plan.selection import Candidate, Selection
from evalsweep.orchestrator.plan.speakers import Speaker, as_the_judges
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.sweep.spec import CheckpointSpec, TaskSpec, task_options
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.dialogues.protocol import Chat, Role
from evalsweep.tasks.errors import InputError, Unsuited
from evalsweep.tasks.keys import digest
from evalsweep.tasks.options import Options


def remember_judged(memory: Memory, prepared: PreparedDialogue) -> None:
    """Notes that a task asks a judge, though its rehearsal did not show that."""
    memory.remember(["asks a judge", prepared.code], True)


class DialoguePlanner:
    def __init__(
        self,
        selection: Selection,
        preparer: Preparer,
        memory: Memory,
        make_job: Callable[[Candidate], Job],
        announce: Callable[[str], None],
    ) -> None:
        """`make_job` inspects a checkpoint, and chooses its engine."""
        self._selection = selection
        self._preparer = preparer
        self._memory = memory
        self._make_job = make_job
        self._announce = announce
        self._partners: dict[tuple[Role, str], Job] = {}

    @property
    def partners(self) -> list[Job]:
        """Lists the judges and baselines that the plans so far need."""
        return list(self._partners.values())

    def prepare(self, entry: CheckpointSpec, spec: TaskSpec, task: Task) -> PreparedDialogue:
        options = task_options(entry, spec)
        return self._preparer.prepare_dialogue(task, self._selection.definitions[id(task)], options)

    def plan(self, job: Job, spec: TaskSpec, task: Task, recorded: str | None = None) -> PlannedResult:
        """Raises `Unsuited` if this checkpoint cannot take the task. One that is gone has its answers `recorded`."""
        prepared, options = self.prepare(job.checkpoint.spec, spec, task), task_options(job.checkpoint.spec, spec)
        options = dataclasses.replace(options, chat=options.chat is not False)
        speakers: dict[Role, Speaker] = {} if recorded else {"model": self._speaker("model", job, options, prepared)}
        partners: dict[Role, Job] = {}
        identities: dict[Role, Any] = {}
        for role in self._further_roles(task, spec, prepared):
            partners[role], speakers[role] = self._partner(role, spec, options, prepared)
            settings = speakers[role].options
            # A baseline is asked as the model is, which the variant already covers.
            asked_with = [settings.gen, settings.chat, settings.think, settings.system] if role == "judge" else None
            identities[role] = [*partners[role].response_keys, asked_with]
        shown = dict(prepared.options) | {role: partner.checkpoint.label for role, partner in partners.items()}
        if identities:
            # Two judges may have one name, and one judge several rubrics.
            shown["judge_key"] = digest([identities, prepared.definition])[:12]
        variant = digest([prepared.variant, identities]) if identities else prepared.variant
        # A window may shrink a request, and only running the dialogue shows whether it does.
        speaking = {role: [speaker.window, speaker.calls] for role, speaker in speakers.items()}
        plan = DialoguePlan(task, prepared, options, self._preparer.data_dir, speakers, partners, recorded)
        return PlannedResult(task, digest([prepared.task_hash, identities, speaking]), variant, shown, dialogue=plan)

    def _further_roles(self, task: Task, spec: TaskSpec, prepared: PreparedDialogue) -> list[Role]:
        roles: list[Role] = ["baseline"] if "baseline" in prepared.openings else []
        is_judged = task.config.get("judging") in ("grade", "rate", "compare") or "judge" in prepared.openings
        if is_judged or self._memory.recall(["asks a judge", prepared.code]):
            if not self._selection.judge:
                raise InputError(f"{task.name} has a model judge the answers.", "Name that model with --judge.")
            roles.append("judge")
        return roles

    def _partner(self, role: Role, spec: TaskSpec, options: Options, prepared: PreparedDialogue) -> tuple[Job, Speaker]:
        """Raises no `Unsuited`, since no other checkpoint would fare better."""
        try:
            entry = self._selection.judge if role == "judge" else self._selection.baseline(spec)
            assert entry
            if (key := (role, entry.path)) not in self._partners:
                self._partners[key] = self._hashed(self._make_job(self._selection.only(entry)))
            if role == "judge":
                options = dataclasses.replace(task_options(entry, TaskSpec(name=spec.name)), limit=None, repeats=1)
            return self._partners[key], self._speaker(role, self._partners[key], options, prepared)
        except InputError as error:
            named = as_the_judges(error) if role == "judge" else error.prefixed("the baseline: ")
            raise InputError(named.cause, named.remedy) from None

    def _hashed(self, job: Job) -> Job:
        """A partner's fingerprint is part of the results' keys, and so is needed before anything runs."""
        if not job.hashed:
            self._announce(f"hashing {job.checkpoint.label}")
            try:
                job.digests |= self._memory.digest(job.layout.large)
            except InputError as error:
                raise about(job.checkpoint, error) from None
        return job

    def _speaker(self, role: Role, job: Job, options: Options, prepared: PreparedDialogue) -> Speaker:
        window = window_of(job.arguments, job.facts)
        speaker = Speaker(job.tokenizer, window, job.limits, options, is_judge=role == "judge")
        openings = [Chat(**chat) for chat in prepared.openings.get(role, ())]
        try:
            calls = self._preparer.check_speaker(speaker, job.facts.model_type, openings)
        except InputError as error:
            raise Unsuited(error.cause, error.remedy) from None
        return dataclasses.replace(speaker, calls=calls)
