"""Records how far into its training a checkpoint is, by the Trainer's `trainer_state.json`, and if it has diverged."""

import contextlib
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.checkpoints import locations
from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.store import training
from evalsweep.orchestrator.store.database import Database
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.options import as_shown
from evalsweep.workers.checkpoint.files import stamp

_STATE = "trainer_state.json"
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|embed_positions|embeddings?|wte|wpe)\.weight$")


def record(database: Database, job: Job) -> None:
    """The state holds the whole log, and so is read only when it has changed."""
    checkpoint = job.checkpoint
    if checkpoint.step is not None:
        training.give_step(database, job.names())
    if checkpoint.spec.tokens_per_step:
        training.set_tokens_per_step(database, checkpoint.model, checkpoint.spec.tokens_per_step)
    known = training.position(database, checkpoint.model, checkpoint.name)
    blank = {"model": checkpoint.model, "checkpoint": checkpoint.name, "tokens": None, "flops": None, "stamp": None}
    row: dict[str, Any] = (vars(known) if known else blank) | {"parameters": _parameters(job)}
    if locations.is_located(checkpoint.path):
        with contextlib.suppress(OSError, InputError, ValueError, AttributeError):  # What was read before then stands.
            folder = checkpoint.copy if checkpoint.copy and Path(checkpoint.copy, _STATE).exists() else checkpoint.path
            file = locations.file(locations.parse(folder) / _STATE)
            if (now := json.dumps(file.commit or stamp(Path(file.path)))) != row["stamp"]:
                state = json.loads(file.read_bytes())
                tokens, flops = (_amount(state.get(name)) for name in ("num_input_tokens_seen", "total_flos"))
                row |= {"tokens": int(tokens) if tokens and tokens < 2**63 else None, "flops": flops, "stamp": now}
    has_news = any(row[name] for name in ("stamp", "parameters")) and not (known and row == vars(known))
    if has_news:
        training.set_position(database, row)


def record_diverged(database: Database, job: Job, tasks: Collection[PlannedResult]) -> None:
    """Records these tasks and their groups, with the fields that a query shows beside a score."""
    engine = {name: job.engine.identity.get(name) for name in ("engine", "dtype", "label")}
    with database.write():
        for planned in job.results:
            if planned in tasks or any(member in tasks for member in planned.members):
                details = engine | {"options": as_shown(planned.options), "task_hash": planned.task_hash}
                details |= {"fingerprint": job.fingerprint, "members": [member.task_hash for member in planned.members]}
                keys = job.names() | {"task": planned.task.name, "variant": planned.variant}
                training.add_diverged(database, keys, details)


def _amount(value: Any) -> float | None:
    """The Trainer writes 0 for what it has not counted."""
    return float(value) if type(value) in (int, float) and 0 < value < math.inf else None


def _parameters(job: Job) -> int | None:
    """Counts them as the Trainer does, without embeddings. That says little of an adapter's or of experts' work."""
    if job.layout.adapter or job.facts.has_experts or not job.facts.tensors:
        return None
    return sum(size for name, size in job.facts.tensors.items() if not _EMBEDDING.search(name))
