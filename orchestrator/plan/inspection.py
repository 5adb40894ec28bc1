"""Makes a job of a checkpoint, from what its files, or its server, say before anything is loaded."""

import dataclasses
from collections.abc import Callable

from evalsweep.orchestrator.checkpoints import distributed
from evalsweep.orchestrator.checkpoints.discovery import with_saved_step
from evalsweep.orchestrator.checkpoints.headers import GgufTokenizer, Header
from evalsweep.orchestrator.checkpoints.hub import Hub
from evalsweep.orchestrator.checkpoints.layout import find_layout
from evalsweep.orchestrator.plan import precision
from evalsweep.orchestrator.plan.engine_choice import check_kind, window_of
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.plan.limits import Limits
from evalsweep.orchestrator.plan.preparer import Preparer
from evalsweep.orchestrator.plan.probe import Facts, TokenizerSource
from evalsweep.orchestrator.plan.selection import Candidate
from evalsweep.orchestrator.plan.serving import Servers
from evalsweep.orchestrator.plan.tensors import SavedTensors, is_read
from evalsweep.orchestrator.store import results
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.text import relative
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest
from evalsweep.workers.checkpoint.files import Digest
from evalsweep.workers.checkpoint.weights import check_adapter
from evalsweep.workers.engines.llamacpp import BINARY
from evalsweep.workers.engines.servers.served import KOBOLD, LLAMA, Served

_UNKNOWN_WINDOW = 1 << 24
"""Under it no request is changed, and the server is left to refuse one that is too long."""


class Inspector:
    def __init__(self, database: Database, preparer: Preparer, notice: Callable[[str], None]) -> None:
        self._database = database
        self._memory = Memory(database)
        self._tensors = SavedTensors(self._memory)
        self._hub = Hub(self._memory, notice)
        self._preparer = preparer
        self._servers = Servers(database, notice)
        self._notice = notice

    def inspect(self, candidate: Candidate) -> Job:
        """Returns the checkpoint's job, or raises `InputError` if it cannot be run."""
        checkpoint, arguments = with_saved_step(candidate.checkpoint), candidate.arguments
        if checkpoint.distributed_format and (not checkpoint.copy or checkpoint.is_staged):
            raise distributed.needs_converting(checkpoint.path, checkpoint.distributed_format)
        check_kind(checkpoint)
        is_served = checkpoint.spec.engine == "server"
        serving = self._servers.find(checkpoint, arguments.engine_args) if is_served else None
        layout = find_layout(checkpoint, self._hub, trust_remote_code=arguments.trust_remote_code)
        checked = {name: file for name, file in layout.weights.items() if is_read(file) and checkpoint.kind == "folder"}
        digests = self._memory.known_digests(layout.large)
        tensors = self._tensors.read(list(checked.values()), is_hashed=checked.keys() <= digests.keys())
        digests |= self._memory.digest(layout.small)
        if layout.tokenizer:
            facts, tokenizer = self._preparer.facts(layout, digests, arguments)
        else:
            facts, tokenizer = Facts.blank(arguments.add_bos_token), TokenizerSource({}, "", False, None)
        wrapper = self._tensors.check(tensors, facts)
        if layout.adapter and not facts.has_experts:
            check_adapter(layout.adapter.tensors, facts.tensors)
        job = Job(checkpoint, arguments, layout, digests, facts, tokenizer, serving)
        job.wrapper = wrapper
        header = None
        if checkpoint.kind == "gguf" or (checkpoint.kind == "irpa" and not serving):
            header = self._preparer.header(layout)
            _take_header(job, header)
        if serving:
            _take_server(job, header)
        elif checkpoint.kind == "folder" and not facts.dtype and arguments.dtype == "auto":
            job.facts = dataclasses.replace(facts, dtype=self._dtype_of_weights(job))
        window_of(arguments, job.facts)
        for text in layout.notices:
            self._notice(relative(text))
        if serving and arguments.dtype != "auto":
            self._notice("dtype has no effect on a server. It is recorded as your word for what the server runs.")
        if arguments.add_bos_token is not None and job.facts.add_bos_token is None:
            self._notice(f"add_bos_token has no effect on {checkpoint.model}, since it changes none of its tokens.")
        return job

    def _dtype_of_weights(self, job: Job) -> str | None:
        dtype = precision.saved_dtype(next(iter(job.layout.weights.values())), self._memory)
        model = job.checkpoint.model
        # Version 0.1 ran every such checkpoint at float32. Another dtype would compute them again, on a second curve.
        if dtype not in (None, "float32") and results.has_float32_of_first_release(self._database, model):
            self._notice(
                f"{model} was saved at {dtype}, but stays at float32, which its stored results have.\n"
                f"Add --engine-arg dtype={dtype} to compute it afresh at that."
            )
            return "float32"
        return dtype


def _take_header(job: Job, header: Header) -> None:
    facts = job.facts
    policy = facts.add_bos_token
    if job.layout.tokenizer and not 0.9 * header.vocabulary < facts.vocabulary < header.vocabulary + 256:
        raise InputError(
            f"its tokenizer has {facts.vocabulary:,} tokens, but the model has {header.vocabulary:,}.",
            "Name the model's own with --tokenizer.",
        )
    if not job.layout.tokenizer:
        policy = None if policy == header.adds_bos else policy
        binary = str(job.arguments.engine_args.get("binary", BINARY))
        remote = GgufTokenizer(job.layout.weights, header.template, binary)
        job.tokenizer = TokenizerSource({}, header.tokenizer, False, policy, remote)
    job.facts = dataclasses.replace(
        facts,
        dtype=header.dtype,
        window=header.window,
        largest_window=None if job.arguments.engine_args.get("flags") else header.window,
        depends_on_window=header.depends_on_window,
        vocabulary=header.vocabulary,
        add_bos_token=policy,
    )


def _take_server(job: Job, header: Header | None) -> None:
    assert job.serving
    served = job.serving.served
    has_tokenizer = bool(job.layout.tokenizer)
    sizes = {name: served.reported[name] for name in ("n_params", "size") if name in served.reported}
    if header and header.sizes and not sizes.items() <= header.sizes.items():
        raise InputError(f"the server has other weights, {served.model}.", "Name their file, or give a label with -c.")
    if header and served.kind in (LLAMA, KOBOLD):
        job.serving = dataclasses.replace(job.serving, served=dataclasses.replace(served, template=header.template))
        served = job.serving.served
    if job.checkpoint.kind == "label":
        job.digests["label"] = Digest(digest([job.checkpoint.path, served.reported]), (0, 0, 0))
    job.limits = Limits.of(served, has_tokenizer=has_tokenizer)
    if job.facts.add_bos_token and not has_tokenizer and not served.bos and served.kind != KOBOLD:
        raise InputError("the server does not say which token is BOS.", "Name the model's tokenizer with --tokenizer.")
    window = _served_window(job, served, header)
    job.facts = dataclasses.replace(
        job.facts, window=window or _UNKNOWN_WINDOW, largest_window=window, depends_on_window=False
    )
    renders = not served.completes or not (has_tokenizer or served.kind in (LLAMA, KOBOLD))
    if has_tokenizer:
        job.tokenizer = dataclasses.replace(job.tokenizer, server_renders=renders)
    else:
        key = digest(
            [job.tokenizer.key, job.checkpoint.path, served.kind, served.reported, served.template, served.bos]
        )
        job.tokenizer = TokenizerSource({}, key, False, job.facts.add_bos_token, job.serving, renders)


def _served_window(job: Job, served: Served, header: Header | None) -> int | None:
    files_tell = job.layout.weights and (header or job.facts.model_type)
    window = served.window or (job.facts.window if files_tell else None)
    if not window or not job.limits.counts:
        return None
    # KoboldCpp adds a BOS of its own, which another tokenizer may not count.
    return window - 1 if job.layout.tokenizer and served.kind == KOBOLD else window
