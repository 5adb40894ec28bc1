"""Keeps a checkpoint's files in a folder of ours until it is done, so that its trainer may delete it."""

import contextlib
import dataclasses
import os
import shutil
import uuid
from pathlib import Path

from evalsweep.orchestrator.checkpoints import distributed
from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, absolute
from evalsweep.orchestrator.checkpoints.locations import is_named_by
from evalsweep.orchestrator.checkpoints.searching import holds_weights, search
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.store import copies, results
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.store.responses import Scope
from evalsweep.orchestrator.sweep.spec import CheckpointSpec
from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint.files import Digest, File, stamp


def check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--stage {folder} cannot be made: {error.strerror}.", "Name another folder.") from None


def stage(database: Database, run: int, parent: Path, job: Job) -> None:
    """Links or copies the files that the job loads from its own folder, and has it load those."""
    checkpoint = job.checkpoint
    files = {name: file for name, file in job.layout.files.items() if file.id.startswith(f"{checkpoint.folder}/")}
    if not files:
        return
    # It is hidden, so that a stage inside the training run's folder is not taken for more checkpoints.
    folder = parent.absolute() / f".evalsweep-{checkpoint.name}-{uuid.uuid4().hex[:12]}"
    moved = {file: File(str(folder / Path(file.path).relative_to(checkpoint.folder))) for file in files.values()}
    copies.add(database, str(folder), checkpoint, run, [(job.engine.key, planned.task_hash) for planned in job.results])
    try:
        for name, file in files.items():
            source, target = Path(file.path), Path(moved[file].path)
            draft = _draft(folder) / target.relative_to(folder)
            before = stamp(source)
            _link_or_copy(source, draft)
            after = stamp(source)
            # A link changes the ctime.
            if after[:2] != before[:2] or (after != before and not source.samefile(draft)):
                raise InputError(f"{source} changed while it was staged.", "If it is still being written, use --watch.")
            job.originals[name] = file, after
            if (known := job.digests.get(name)) and known.stamp == before:
                job.digests[name] = dataclasses.replace(known, stamp=stamp(draft))
                Memory(database).remember_digests({file: dataclasses.replace(known, stamp=after)})
        _draft(folder).rename(folder)
    except (OSError, InputError) as error:
        discard(database, str(folder))
        if isinstance(error, InputError):
            raise
        raise InputError(f"it could not be staged in {parent}: {error.strerror}.", "Check the space there.") from None
    job.layout = job.layout.relocated(moved)
    job.checkpoint = dataclasses.replace(checkpoint, copy=str(folder), is_staged=True)


def _draft(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.draft")


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copy2(source, target)


def unstage(database: Database, job: Job) -> None:
    if not (job.checkpoint.is_staged and job.checkpoint.copy):
        return None
    if not job.originals:
        return _release_survivor(database, job)
    return discard_keeping_digests(database, job.checkpoint.copy, job)


def discard_keeping_digests(database: Database, folder: str, job: Job) -> None:
    """Removes the job's copy. Its digests pass to the originals, so that a rerun need not read those."""
    unchanged: dict[File, tuple[Digest, tuple[int, int]]] = {}
    for name, (original, staged_at) in job.originals.items():
        with contextlib.suppress(OSError):
            if name in job.digests and stamp(Path(original.path)) == staged_at:
                unchanged[original] = job.digests[name], staged_at[:2]
    discard(database, folder)
    digests = {}
    for original, (digest, size_and_mtime) in unchanged.items():
        with contextlib.suppress(OSError):
            if (now := stamp(Path(original.path)))[:2] == size_and_mtime == digest.stamp[:2]:
                digests[original] = dataclasses.replace(digest, stamp=now)
    Memory(database).remember_digests(digests)


def _release_survivor(database: Database, job: Job) -> None:
    """An earlier run's copies are all that is left of the checkpoint, so they stay until that run's work is done."""
    kept = [copy for copy in copies.unclaimed(database) if copy.path == job.checkpoint.path and copy.run_id is not None]
    wanted = {tuple(pair) for copy in kept for pair in copy.wanted}
    scopes = {Scope(job.fingerprint, key) for key, _ in wanted}
    if wanted <= {(scope.engine_key, stored.task_hash) for scope in scopes for stored in results.find(database, scope)}:
        for copy in kept:
            discard(database, copy.folder)


def discard(database: Database, folder: str) -> None:
    for path in (Path(folder), _draft(Path(folder))):
        shutil.rmtree(path, ignore_errors=True)
    copies.remove(database, folder)


def discard_stale(database: Database, checkpoint: Checkpoint) -> None:
    """Removes what ended runs staged of a checkpoint that is now staged afresh, or done."""
    for copy in copies.unclaimed(database):
        if copy.path == checkpoint.path and copy.run_id is not None:
            discard(database, copy.folder)


def survivors(database: Database, spec: CheckpointSpec) -> list[Checkpoint]:
    """Returns the entry's checkpoints that are gone, but of which an earlier run left a copy."""
    entry = absolute(spec.path)
    checkpoints = []
    for copy in copies.unclaimed(database):
        is_named = is_named_by(copy.path, entry)
        is_staged = copy.run_id is not None
        if is_named and (is_staged or spec.convert) and Path(copy.folder).is_dir() and not has_original(copy):
            checkpoints.append(as_checkpoint(copy, spec))
    return checkpoints


def as_checkpoint(copy: copies.Copy, spec: CheckpointSpec) -> Checkpoint:
    saved_as = None
    if is_staged := copy.run_id is not None:  # A session keeps a distributed checkpoint as it is.
        saved_as = next((found for _, found in search(Path(copy.folder), 0)), None)
        saved_as = distributed.LIGHTNING if distributed.is_lightning(Path(copy.path).name) else saved_as
    names = spec.model or copy.model, copy.checkpoint, copy.step
    return Checkpoint(*names, copy.path, copy.origin, spec, saved_as, copy.folder, is_staged)


def has_original(copy: copies.Copy) -> bool:
    return holds_weights(copy.path)
