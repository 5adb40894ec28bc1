"""Has lm-eval write a task's prompts, and freezes them."""

import contextlib
import glob
import hashlib
import itertools
import math
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import scipy.io  # noqa: F401 - `datasets` imports it on its first load, which every fork would wait for.
from lm_eval.api.task import ConfigurableTask

from evalsweep.tasks import unused_options
from evalsweep.tasks.catalog import is_user_defined
from evalsweep.tasks.definitions import Function, Task
from evalsweep.tasks.errors import HUB_CODE_REMEDY, InputError, Unsuited, needs_hub_code, summarise
from evalsweep.tasks.harness import building, ruler, scorer_check
from evalsweep.tasks.harness.data import redirect, side_files
from evalsweep.tasks.harness.lengths import length_of
from evalsweep.tasks.harness.sources import Sources
from evalsweep.tasks.options import DEFAULT_SEEDS, IGNORED, Options, resolve_sampling
from evalsweep.tasks.prompting import ModelInterface, Prompting
from evalsweep.tasks.questions import conversations, documents
from evalsweep.tasks.requests import Request
from evalsweep.tasks.samples import Sample, freeze

_DOCS_AT_ONCE = 8
_BATCH_CHARACTERS = 1 << 21
_SPOOL_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class Rendered:
    options: dict[str, Any]
    """These options had an effect. The task's defaults are filled in."""
    data: str
    """This hash covers the documents used, few-shot examples included."""
    total: int
    """The task has this many samples without a limit."""
    sources: Sources
    unused: dict[str, str]
    """It says of each flag or metric that has no effect why that is."""


class Rendering:
    """Yields a task's samples in batches, so that a large task is never held whole. Afterwards it has its `result`.

    Fork first, since task modules keep random generators and register filters on import.
    """

    result: Rendered

    def __init__(
        self, task: Task, options: Options, model: ModelInterface, data_dir: Path | None, scratch: Path
    ) -> None:
        self._task = task
        self._options = options
        self._model = model
        self._data_dir = data_dir
        self._scratch = scratch

    def __iter__(self) -> Iterator[list[Sample]]:
        task = self._task
        sources = redirect(self._data_dir, self._scratch, watch_files=is_user_defined(task))
        imported_by_others = set(sys.modules)
        with _explained(task):
            for samples in self._render(sources):
                opened, imported = set(sources.opened), set(sys.modules)
                yield samples
                # What the caller has opened or imported meanwhile is not the task's doing.
                sources.opened &= opened
                imported_by_others |= sys.modules.keys() - imported
            if is_user_defined(task):
                sources.side_files = side_files(sources, task.folder, sys.modules.keys() - imported_by_others)
        self.result = replace(self.result, sources=replace(sources, opened=set(sources.opened)))

    def _render(self, sources: Sources) -> Iterator[list[Sample]]:
        task, options, length = self._task, self._options, length_of(self._task)
        builder = ruler.Builder(length, options.limit, self._model, self._data_dir, sources) if length else None
        built = _build(task, options, builder, sources)
        left_out = scorer_check.check(built)
        shots = _shots(built, options)
        built.set_config(key="num_fewshot", value=shots)
        built.set_fewshot_seed(seed=options.prompt_seeds[3])
        used = hashlib.sha256()
        if shots:
            _watch_examples(built, shots, used.update)
        prompting = Prompting(task, built.OUTPUT_TYPE, options, self._model)
        total = len(built.task_docs if hasattr(built, "task_docs") else built.eval_docs)
        limit = None if builder else options.limit
        if limit is not None and limit < 1:
            limit = math.ceil(len(built.eval_docs) * limit)
        taken, first = 0, None
        # The hash has all the examples, and then all the documents.
        with tempfile.SpooledTemporaryFile(_SPOOL_BYTES, dir=str(self._scratch)) as docs:
            for samples in _batches(_samples(task, built, limit, options, prompting)):
                taken, first = taken + len(samples), first or samples[0]
                for sample in samples:
                    (docs.write if shots else used.update)(sample.doc.encode())
                yield samples
            docs.seek(0)
            data = hashlib.file_digest(docs, lambda: used).hexdigest()
        assert first
        if builder:
            taken, total, data = builder.wanted, ruler.SAMPLES, builder.data
        effective = _effective(options, prompting, first, shots, taken if taken < total else None, length)
        unused = dict(unused_options.find(options, effective))
        unused |= {f"the metric {name}": f"lm-eval has none such for {built.OUTPUT_TYPE} tasks" for name in left_out}
        if ignored := prompting.ignored_by_model():
            unused |= {unused_options.flag_of(name, options): reason for name, reason in ignored.items()}
            effective[IGNORED] = {name: effective.pop(name) for name in ignored}
        self.result = Rendered(effective, data, total, sources, unused)


@contextlib.contextmanager
def _explained(task: Task) -> Iterator[None]:
    try:
        yield
    except Unsuited:
        raise
    except InputError as error:
        raise error.prefixed(f"{task.name}: ") from error
    except ImportError as error:
        raise InputError(
            f"{task.name} cannot import its code ({summarise(error)}).", "Install what it names."
        ) from error
    except Exception as error:
        if needs_hub_code(str(error)):
            raise InputError(f"{task.name} needs code from the hub.", HUB_CODE_REMEDY) from error
        if isinstance(error, LookupError) and "punkt_tab" in str(error):
            raise InputError(
                f"{task.name} needs NLTK's sentence splitter, which could not be fetched.",
                "Run `python -m nltk.downloader punkt_tab` with a network, or name a copy's folder in NLTK_DATA.",
            ) from error
        raise InputError(
            f"{task.name} could not be prepared ({summarise(error.__cause__ or error)}).",
            f"Check its data, its options and its definition in {task.folder}.",
        ) from error


def _effective(
    options: Options, prompting: Prompting, first: Sample, shots: int, limit: int | None, length: int | None
) -> dict[str, Any]:
    effective = {"fewshot": shots if prompting.has_prompt else None, **prompting.effective()}
    if generation := next((request for request in first.requests if request.sampling), None):
        assert generation.sampling
        changed = generation.sampling.changed()
        effective |= {
            "gen": {name: value for name, value in changed.items() if not name.startswith("think_")},
            "seed": generation.seed,
            "repeats": options.repeats if options.repeats > 1 else None,
        }
    effective |= {
        "limit": limit,
        "length": length,
        "prompt_seeds": None if options.prompt_seeds == DEFAULT_SEEDS else list(options.prompt_seeds),
    }
    return {name: value for name, value in effective.items() if value is not None}


def _samples(task: Task, built: Any, limit: float | None, options: Options, prompting: Prompting) -> Iterator[Sample]:
    """Has lm-eval write the prompts a few documents at a time, wherever that is sure to give the same ones."""
    settings: dict[str, Any] = {"system_instruction": options.system, "chat_template": prompting.template}
    settings |= {"apply_chat_template": prompting.chat, "fewshot_as_multiturn": prompting.chat}
    target = task.config.get("doc_to_target")
    # A target or a transform that draws random numbers would shift those of the later prompts.
    may_differ = "class" in task.config or isinstance(target, Function) or "random" in str(target)
    data = getattr(built, "task_docs", None)
    if may_differ or not isinstance(data, datasets.Dataset) or data.format["type"]:
        built.build_all_requests(limit=limit, **settings)
        yield from _freeze(built, options, prompting)
        return
    docs = built.doc_iterator(limit=limit)
    while some := list(itertools.islice(docs, _DOCS_AT_ONCE)):
        built.doc_iterator = lambda **_: some
        built.build_all_requests(**settings)
        yield from _freeze(built, options, prompting)


def _batches(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    size = 0
    for sample in samples:
        batch.append(sample)
        # The constant stands for all that a short request holds beside its text.
        if (size := size + sum(len(request.prompt) + 100 for request in sample.requests)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _build(task: Task, options: Options, builder: ruler.Builder | None, sources: Sources) -> Any:
    def download(self: Any, *_: object, **__: object) -> None:
        if builder:
            self.dataset = builder.build(self.config.custom_dataset)
        else:
            file = self.config.dataset_kwargs["data_files"]
            sources.patterns.add(glob.escape(file["path"]))
            self.dataset = {"test": datasets.Dataset.from_list(documents.read(**file).docs)}

    def fewshot_context(self: Any, doc: Any, num_fewshot: int, chat_template: Any = None, **_: Any) -> str:
        examples = self.sampler.sample(n=num_fewshot, eval_doc=doc) if num_fewshot else []
        return conversations.prompt(doc, examples, options.system, chat_template)

    loader: dict[str, Any] = {"download": download} if builder or task.setting("questions") else {}
    if task.setting("conversations"):
        loader["fewshot_context"] = fewshot_context
    building.seed_like_harness(options.prompt_seeds)
    built = building.build(task, lambda base: {"fewshot_docs": _fewshot_docs(base, options, sources), **loader})
    if any(name.endswith("ifeval.instructions_util") for name in sys.modules):
        # IFEval would miss it only at scoring, after the GPUs' work.
        sys.modules["nltk"].data.find("tokenizers/punkt_tab")
    return built


def _freeze(built: Any, options: Options, prompting: Prompting) -> list[Sample]:
    by_doc: dict[int, list[Any]] = defaultdict(list)
    for instance in built.instances:
        by_doc[instance.doc_id].append(instance)
    samples = []
    for doc_id, instances in by_doc.items():
        instances.sort(key=lambda instance: instance.idx)
        # Asking the task for its documents again could shuffle their choices anew.
        doc = instances[0].doc
        requests = tuple(request for instance in instances for request in _requests(instance, options, prompting))
        samples.append(Sample(doc_id, freeze(doc), freeze(built.doc_to_target(doc)), requests))
    return samples


def _shots(built: Any, options: Options) -> int:
    """As in lm-eval, a task that fixes its examples at 0 keeps that."""
    usual = built.config.num_fewshot
    if usual == 0 or built.OUTPUT_TYPE == "loglikelihood_rolling":
        return 0
    return int((usual or 0) if options.fewshot is None else options.fewshot)


class _MissingSplit(InputError):
    pass


def _fewshot_docs(base: Any, options: Options, sources: Sources) -> Callable[[Any], Any]:
    """lm-eval opens the few-shot split even at zero shots, but a mirror need not hold it."""

    class Splits(datasets.DatasetDict):  # type: ignore[misc]
        def __missing__(self, split: str) -> None:
            where = f"{sources.mirror}/{split}.jsonl" if sources.mirror else "it to the data, or correct the task"
            raise _MissingSplit(f"its data has no `{split}` split, only {', '.join(self)}.", f"Add {where}.")

    def fewshot_docs(self: Any) -> Any:
        if isinstance(getattr(self, "dataset", None), datasets.DatasetDict):
            self.dataset = Splits(self.dataset)
        try:
            docs = base.fewshot_docs(self)
        except _MissingSplit:
            if _shots(self, options):
                raise
            return None
        # lm-eval would copy every document into a list, from which no example is then drawn.
        is_plain = base is ConfigurableTask and isinstance(docs, datasets.Dataset) and not docs.format["type"]
        return docs.take(1) if is_plain and len(docs) and not _shots(self, options) else docs

    return fewshot_docs


def _watch_examples(built: Any, shots: int, note: Callable[[bytes], None]) -> None:
    if (sampler := getattr(built, "sampler", None)) is None:
        return
    if len(sampler.df) < shots:
        raise InputError(f"{shots} examples were asked for, but it has {len(sampler.df)}.", "Lower --fewshot.")
    draw = sampler.sample

    def sample(*arguments: Any, **settings: Any) -> Any:
        examples = draw(*arguments, **settings)
        note(freeze(list(examples)).encode())
        return examples

    sampler.sample = sample


def _requests(instance: Any, options: Options, prompting: Prompting) -> list[Request]:
    kind = instance.request_type
    prompt, *rest = instance.args
    repeats = instance.repeats or 1
    texts = [prompt, *rest] if kind == "loglikelihood" else [prompt]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"sample {instance.doc_id} has a prompt or target that is not text.", "Correct its data.")
    prompting.check(prompt)
    if kind != "generate_until":
        return [Request(kind, *texts)]
    if repeats > 1 and options.repeats > 1:
        raise InputError(f"its filters are written for its own {repeats} repeats.", "Leave out --repeats.")
    repeats = max(repeats, options.repeats)
    sampling = prompting.sampling(prompt, resolve_sampling(rest[0], options.gen))
    if sampling.temperature > 0:
        return [Request(kind, prompt, sampling=sampling, seed=options.seed, repeat=n) for n in range(repeats)]
    if repeats > 1:
        raise InputError(f"{repeats} repeats of a greedy answer are all alike.", "Sample them: --gen temperature=0.7.")
    return [Request(kind, prompt, sampling=sampling)]
