"""Remembers probes and prepared tasks, so that a rerun needs neither transformers, lm-eval nor the network."""

import contextlib
import dataclasses
import glob
import os
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from evalsweep.orchestrator.checkpoints import headers
from evalsweep.orchestrator.checkpoints.headers import Header, ReadGguf, ReadIrpa
from evalsweep.orchestrator.checkpoints.layout import Layout
from evalsweep.orchestrator.forks import CallFailed, ForkedCall
from evalsweep.orchestrator.plan import scoring_files
from evalsweep.orchestrator.plan.corrections import TEKKEN
from evalsweep.orchestrator.plan.engine_choice import Arguments
from evalsweep.orchestrator.plan.limits import Limits
from evalsweep.orchestrator.plan.mirror import DataMirror
from evalsweep.orchestrator.plan.prepare import REVISION, Preparation, Prepare, Prepared
from evalsweep.orchestrator.plan.probe import Facts, Probe, TokenizerSource
from evalsweep.orchestrator.store import parquet, results, shards
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.task_process import Call, Reply, TaskProcess
from evalsweep.tasks.catalog import is_user_defined
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.errors import InputError, Unsuited
from evalsweep.tasks.keys import digest
from evalsweep.tasks.options import Options
from evalsweep.tasks.redaction import without_secrets
from evalsweep.workers.checkpoint.files import Digest, File
from evalsweep.workers.devices import version

if TYPE_CHECKING:
    from evalsweep.orchestrator.plan.prepare_dialogue import PreparedDialogue
    from evalsweep.orchestrator.plan.speakers import Speaker
    from evalsweep.tasks.dialogues.protocol import Chat

T = TypeVar("T")

_ANNOUNCE_SECONDS = 5


class Wanted(NamedTuple):
    """Names a task, with all that its samples depend on."""

    task: Task
    definition: str
    options: Options
    tokenizer: TokenizerSource
    window: int
    limits: Limits

    @property
    def identity(self) -> Hashable:
        tokenizer = self.tokenizer
        return id(self.task), repr(self.options), tokenizer.key, tokenizer.add_bos_token, self.window, self.limits

    @property
    def source(self) -> Hashable:
        """The tasks of one source, such as MMLU's subjects, are all but sure to work if one of them does."""
        task = self.task
        is_its_own = is_user_defined(task) or "custom_dataset" in task.config
        return self.tokenizer.key, id(task) if is_its_own else repr(task.config.get("dataset_path"))


class _Begun(NamedTuple):
    reply: Reply[Preparation]
    time_ns: int
    is_first_of_source: bool


class Preparer:
    def __init__(
        self,
        memory: Memory,
        store: Path,
        process: TaskProcess,
        data_dir: Path | None,
        announce: Callable[[str], None],
        *,
        force: bool,
    ) -> None:
        self._mirror = DataMirror(data_dir) if data_dir else None
        self._memory = memory
        self._store = store
        self._process = process
        self.data_dir = self._mirror.folder if self._mirror else None
        self._announce = announce
        self._announced_at = 0.0
        self._force = force
        self._facts: dict[str, Facts] = {}
        self._begun: dict[Hashable, _Begun | Prepared] = {}
        self._prepared: dict[Hashable, Prepared | Unsuited] = {}
        self._dialogues: dict[str, PreparedDialogue] = {}

    def facts(
        self, layout: Layout, digests: Mapping[str, Digest], arguments: Arguments
    ) -> tuple[Facts, TokenizerSource]:
        small = {name: digests[name].sha256 for name in layout.small}
        tokenizer = digest([{name: small[name] for name in layout.tokenizer}, arguments.trust_remote_code])
        overrides = arguments.engine_args.get("hf_overrides", {})
        versions = [Facts.__slots__, REVISION, version("transformers")]
        may_grow = layout.adapter is not None and not layout.adapter.is_plain
        settings = [arguments.add_bos_token, without_secrets(overrides), may_grow]
        key = digest(["facts", *versions, small, tokenizer, *settings])
        if key not in self._facts:
            if (remembered := self._memory.recall(key)) is not None:
                self._facts[key] = Facts(**remembered)
            else:
                self._announce("reading the tokenizer")
                source = TokenizerSource(layout.small, key, arguments.trust_remote_code, None)
                probe = Probe(source, arguments.add_bos_token, overrides, may_grow)
                self._facts[key] = self._run(probe, "it could not be read")
                self._memory.remember(key, dataclasses.asdict(self._facts[key]))
        facts = self._facts[key]
        shared = digest([tokenizer, facts.model_type, *([TEKKEN] if facts.misread_tekken else [])])
        return facts, TokenizerSource(layout.small, shared, arguments.trust_remote_code, facts.add_bos_token)

    def header(self, layout: Layout) -> Header:
        """Reads the header of a checkpoint that is a GGUF or IRPA file."""
        parts = list(layout.weights.values())
        key = ["header", Header.__slots__, REVISION, list(map(headers.identity, parts))]
        if (remembered := self._memory.recall(key)) is None:
            self._announce(f"reading {Path(parts[0].path).name}")
            call = ReadIrpa(parts) if "model.irpa" in layout.weights else ReadGguf(parts)
            remembered = dataclasses.asdict(self._run(call, "it could not be read"))
            self._memory.remember(key, remembered)
        return Header(**remembered)

    def begin(self, tasks: Sequence[Wanted]) -> None:
        """Starts to prepare those that are not remembered, side by side. One task of each source comes first."""
        if self._mirror:
            self._mirror.fetch(wanted.task for wanted in tasks)
        new: dict[Hashable, Wanted] = {}
        for wanted in tasks:
            if not any(wanted.identity in known for known in (new, self._begun, self._prepared)):
                if remembered := self._recall(wanted):
                    self._begun[wanted.identity] = remembered
                else:
                    new[wanted.identity] = wanted
        firsts = {wanted.source: identity for identity, wanted in reversed(new.items())}.values()
        for identity in sorted(new, key=lambda identity: identity not in firsts):
            task, definition, options, tokenizer, window, limits = new[identity]
            call = Prepare(task, definition, options, tokenizer, window, self.data_dir, self._store, limits)
            now = time.time_ns()
            self._begun[identity] = _Begun(self._process.submit(call), now, identity in firsts)
        if new:
            first, *others = dict.fromkeys(wanted.task.name for wanted in new.values())
            self._announce(f"preparing {first}" + (f" and {len(others):,} more" if others else ""))
            self._announced_at = time.monotonic()

    def await_checks(self) -> int | None:
        """Waits until the first samples of each source are prepared, and returns the tokens of the longest so far.

        Returns None if a task has failed by then, or if nothing is left to prepare.
        """
        begun = [entry for entry in self._begun.values() if isinstance(entry, _Begun)]
        longest = [entry.longest for entry in self._begun.values() if isinstance(entry, Prepared)]
        for reply in (entry.reply for entry in begun if entry.is_first_of_source):
            futures.wait([reply, reply.note], return_when=futures.FIRST_COMPLETED)
            if reply.done() and reply.exception():
                return None
        for reply in (entry.reply for entry in begun):
            if not reply.done():
                longest.append(reply.note.result() if reply.note.done() else 0)
            elif not reply.exception() and (prepared := reply.result().prepared):
                longest.append(prepared.longest)
            else:
                return None
        return None if all(entry.reply.done() for entry in begun) else max(longest)

    def prepare(self, wanted: Wanted) -> Prepared:
        """Raises `Unsuited` if this tokenizer or window cannot take the task, and `InputError` if none could."""
        task, seen = wanted.task, wanted.identity
        if seen not in self._prepared:
            self.begin([wanted])
            begun = self._begun.pop(seen)
            found = begun if isinstance(begun, Prepared) else self._finish(wanted, begun)
            if isinstance(found, Prepared) and scoring_files.may_have(task):
                found = dataclasses.replace(found, scoring_files=self._scoring_files(task, found))
            self._prepared[seen] = found
        if isinstance(prepared := self._prepared[seen], Unsuited):
            raise prepared.with_traceback(None)
        return prepared

    def _scoring_files(self, task: Task, prepared: Prepared) -> scoring_files.Hashes:
        paths = scoring_files.recall(self._memory, task)
        if paths is None and (record := results.record_of(self._memory.database, task.name, prepared.task_hash)):
            call = scoring_files.FindScoringFiles(self._store, task, record, list(prepared.side_files))
            with contextlib.suppress(InputError, CallFailed):  # Its file may be damaged. The scores then stand.
                paths = self._process.submit(call).result()
                scoring_files.remember(self._memory, task, paths)
        return scoring_files.hashes(paths or (), self._memory)

    def _key(self, wanted: Wanted) -> list[Any]:
        task, tokenizer = wanted.task, wanted.tokenizer
        places = [self.data_dir, task.folder, task.config.get("dataset_path"), task.config.get("dataset_kwargs")]
        return [
            Prepared.__slots__,
            REVISION,
            version("lm_eval"),
            wanted.definition,
            task.config.get("num_fewshot"),
            repr(places),
            dataclasses.asdict(wanted.options),
            [tokenizer.key, tokenizer.add_bos_token, wanted.window, repr(wanted.limits)],
        ]

    def _recall(self, wanted: Wanted) -> Prepared | None:
        # Such code can read its data in ways that cannot be watched.
        opaque = wanted.task.config.keys() & {"custom_dataset", "class"} and is_user_defined(wanted.task)
        remembered = None if self._force or opaque else self._memory.recall(self._key(wanted))
        return Prepared(**remembered["prepared"]) if remembered and self._still_valid(remembered) else None

    def _finish(self, wanted: Wanted, begun: _Begun) -> Prepared | Unsuited:
        if not begun.reply.done() and time.monotonic() - self._announced_at > _ANNOUNCE_SECONDS:
            left = sum(isinstance(entry, _Begun) and not entry.reply.done() for entry in self._begun.values())
            self._announce(f"preparing {wanted.task.name}" + (f" and {left:,} more" if left else ""))
            self._announced_at = time.monotonic()
        preparation = self._result(begun.reply, f"{wanted.task.name} could not be prepared")
        if preparation.prepared is None:
            assert preparation.refusal
            return preparation.refusal
        self._remember(self._key(wanted), preparation, begun.time_ns)
        return preparation.prepared

    def prepare_dialogue(self, task: Task, definition: str, options: Options) -> "PreparedDialogue":
        """A dialogue's samples do not depend on the checkpoint, so it is prepared once for all."""
        from evalsweep.orchestrator.plan.prepare_dialogue import PreparedDialogue, PrepareDialogue, libraries_of

        if self._mirror:
            self._mirror.fetch([task])
        files = without_secrets(task.config["dataset_kwargs"])
        places = repr([self.data_dir, task.folder, files, os.environ.get("INSPECT_EVALS_CACHE_DIR")])
        fields = [field.name for field in dataclasses.fields(PreparedDialogue)]
        key = [fields, REVISION, libraries_of(task), definition, places, dataclasses.asdict(options)]
        if (seen := digest(key)) not in self._dialogues:
            remembered = None if self._force else self._memory.recall(key)
            if remembered and self._still_valid(remembered):
                self._dialogues[seen] = PreparedDialogue(**remembered["prepared"])
            else:
                self._announce(f"preparing {task.name}")
                call, began = PrepareDialogue(task, definition, options, self.data_dir, self._store), time.time_ns()
                preparation = self._run(call, f"{task.name} could not be prepared")
                assert isinstance(preparation.prepared, PreparedDialogue)
                self._remember(key, preparation, began)
                self._dialogues[seen] = preparation.prepared
        return self._dialogues[seen]

    def check_speaker(self, speaker: "Speaker", model_type: str, openings: Sequence["Chat"]) -> dict[str, Any] | None:
        """Raises `InputError` if the checkpoint cannot be asked these. Returns how it writes tool calls, if needed."""
        from evalsweep.orchestrator.plan.speakers import CheckSpeaker

        tokenizer = speaker.tokenizer
        whose = [tokenizer.key, tokenizer.add_bos_token, tokenizer.server_renders, speaker.window, repr(speaker.limits)]
        chats = [chat.key() for chat in openings]
        key = ["speaker", REVISION, version("transformers"), whose, dataclasses.asdict(speaker.options), chats]
        if (remembered := self._memory.recall(key)) is None:
            remembered = [self._run(CheckSpeaker(speaker, model_type, openings), "its chat template has failed")]
            self._memory.remember(key, remembered)
        calls: dict[str, Any] | None = remembered[0]
        return calls

    def _remember(self, key: object, preparation: Preparation, began_ns: int) -> None:
        assert preparation.prepared
        files = self._digests(preparation.patterns)
        # A file that changed meanwhile may have been read in its old state.
        if files is not None and all(file.stamp[2] < began_ns for file in files.values()):
            remembered = {
                "prepared": dataclasses.asdict(preparation.prepared),
                "patterns": preparation.patterns,
                "files": {name: file.sha256 for name, file in files.items()},
                "hub": [[repo, revision, _cached_commit(repo, revision)] for repo, revision in preparation.hub],
            }
            self._memory.remember(key, remembered)

    def _still_valid(self, remembered: Mapping[str, Any]) -> bool:
        files = self._digests(remembered["patterns"])
        return (
            files is not None
            and {name: file.sha256 for name, file in files.items()} == remembered["files"]
            and all(_cached_commit(repo, revision) in (None, commit) for repo, revision, commit in remembered["hub"])
            and all(parquet.is_whole(shards.path(self._store, shard)) for shard in remembered["prepared"]["shards"])
        )

    def _digests(self, patterns: list[str]) -> dict[str, Digest] | None:
        paths = [path for pattern in patterns for path in glob.glob(pattern, recursive=True)]  # noqa: PTH207
        with contextlib.suppress(InputError):
            return self._memory.digest(
                {path: File(str(Path(path).absolute())) for path in paths if Path(path).is_file()}
            )
        return None

    def _run(self, call: Call[T] | ForkedCall[T], failure: str) -> T:
        return self._result(self._process.submit(call), failure)

    def _result(self, reply: Reply[T], failure: str) -> T:
        try:
            return reply.result()
        except CallFailed as error:
            raise InputError(f"{failure} ({error}).", f"The log {self._process.log} has the details.") from None


def _cached_commit(repo: str, revision: str) -> str | None:
    """Returns a dataset's commit in the hub's local cache. Asking the hub itself would make every rerun need it."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="dataset"))
    try:
        return (folder / "refs" / revision).read_text().strip()
    except OSError:
        return None
