"""Lists the files of a checkpoint that are loaded. They, and no others, make its fingerprint."""

import fnmatch
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from evalsweep.orchestrator.checkpoints import adapters, hub_gguf, locations, single_files
from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, absolute, hub_reference
from evalsweep.orchestrator.checkpoints.hub import Hub
from evalsweep.orchestrator.checkpoints.locations import BucketPath
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import canonical
from evalsweep.workers.checkpoint.config import MISTRAL_CONFIG
from evalsweep.workers.checkpoint.files import Digest, File
from evalsweep.workers.checkpoint.weights import UNFINISHED

CONFIGS = ("config.json", "generation_config.json", "*processor_config.json", "*quant*_config.json")
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MISTRAL_WEIGHTS = ("consolidated.safetensors",)
_TEMPLATES = "additional_chat_templates"
TOKENIZER = (
    *_VOCABULARIES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
    f"{_TEMPLATES}/*.jinja",
)


@dataclass(frozen=True, slots=True)
class Layout:
    weights: dict[str, File]
    configs: dict[str, File]
    """These include the weights' index, and the model's custom code."""
    tokenizer: dict[str, File]
    has_custom_code: bool
    adapter: adapters.Adapter | None = None
    """If there is one, the other files are its base's."""
    notices: tuple[str, ...] = ()
    """They say which files were taken from elsewhere, or passed over."""

    @property
    def small(self) -> dict[str, File]:
        return self.configs | self.tokenizer

    @property
    def files(self) -> dict[str, File]:
        return self.large | self.small

    @property
    def large(self) -> dict[str, File]:
        """Returns the files that are hashed only just before the checkpoint's turn."""
        return self.weights | (self.adapter.files if self.adapter else {})

    @property
    def in_bucket(self) -> dict[str, File]:
        """Returns the files that a node must fetch before the checkpoint's turn, even if their digests are known."""
        return {name: file for name, file in self.files.items() if file.object}

    @property
    def needs_transformers(self) -> bool:
        return self.has_custom_code or (self.adapter is not None and not self.adapter.is_plain)

    def relocated(self, moved: Mapping[File, File]) -> "Layout":
        def move(files: Mapping[str, File]) -> dict[str, File]:
            return {name: moved.get(file, file) for name, file in files.items()}

        adapter = replace(self.adapter, files=move(self.adapter.files)) if self.adapter else None
        return Layout(move(self.weights), move(self.configs), move(self.tokenizer), self.has_custom_code, adapter)


def fingerprint(digests: Mapping[str, Digest]) -> str:
    return hashlib.sha256(canonical(sorted((name, digest.sha256) for name, digest in digests.items()))).hexdigest()


def find_layout(checkpoint: Checkpoint, hub: Hub, *, trust_remote_code: bool) -> Layout:
    if checkpoint.kind != "folder":
        return _without_folder(checkpoint, hub, trust_remote_code=trust_remote_code)
    where = checkpoint.copy or checkpoint.path
    saved = files = _list(where, hub, "config.json")
    adapter = base = None
    code: dict[str, File] = {}
    notices = []
    is_whole = bool(_matching(saved, ("model*.safetensors", "pytorch_model*.bin")))
    config = read_json(saved[adapters.CONFIG]) if adapters.CONFIG in saved else None
    if config is not None and is_whole and adapters.is_merged(checkpoint, saved, config):
        notices.append(f"checkpoints of {checkpoint.model} that hold a whole model are loaded without their adapter.")
    elif config is not None:
        adapter = adapters.read_adapter(where, saved, config)
        where = base = adapters.find_base(checkpoint, config)
        files = _list(base, hub, "config.json")
        if "config.json" not in files and adapters.CONFIG in files:
            raise InputError(f"its base {base} is itself an adapter.", "Merge that one, and name it with --base.")
        named = checkpoint.spec.base or config["base_model_name_or_path"]
        if locations.is_located(base) and base != str(absolute(named)):
            notices.append(f"adapters of {checkpoint.model} run on {base}. If that is not their base, use --base.")
        if is_whole and not checkpoint.spec.base:
            notices.append(
                f"checkpoints of {checkpoint.model} that hold a model and an adapter run as the adapter on {base}.\n"
                f"To load their own weights instead, add --base {adapters.NO_BASE}."
            )
    elif is_whole and "config.json" not in saved and (lender := _config_lender(checkpoint)):
        files = _matching(_list(lender, hub, "config.json"), CONFIGS) | saved
        base = lender
        notices.append(f"checkpoints of {checkpoint.model} that have no config.json use that of {lender}.")
    elif checkpoint.spec.base:
        notices.append(f"--base has no effect on checkpoints of {checkpoint.model} that are whole models.")
    # Mistral's own format counts only where transformers' is not beside it.
    is_mistral = MISTRAL_CONFIG in files and bool(_matching(files, ("consolidated*.safetensors",)))
    if is_mistral and not ("config.json" in files and _matching(files, ("model*.safetensors*", "pytorch_model*"))):
        configs = _matching(files, (MISTRAL_CONFIG, "generation_config.json"))
        weights, index = _weights(files, where, _MISTRAL_WEIGHTS)
    elif "config.json" in files:
        configs = _matching(files, CONFIGS)
        weights, index = _weights(files, where, _WEIGHTS)
        code = _custom_code(files, "config.json") if trust_remote_code else {}
    else:
        remedy = "If it is still being written, use --watch. Otherwise name the model's own folder with --base."
        remedy = remedy if is_whole and not adapter else UNFINISHED
        raise InputError(f"{where} is incomplete: config.json is missing.", remedy)
    for name in configs:
        read_json(configs[name])

    source, files = _find_tokenizer(checkpoint, saved, base, hub)
    tokenizer = _tokenizer_files(files, trust_remote_code=trust_remote_code)
    if not checkpoint.spec.tokenizer and source != checkpoint.path:
        notices.append(f"checkpoints of {checkpoint.model} that have no tokenizer use that of {source}.")
    return Layout(weights, configs | index | code, tokenizer, bool(code), adapter, tuple(notices))


def _config_lender(checkpoint: Checkpoint) -> str | None:
    """Returns where to find the config of weights that were exported without one, as torchtitan's are."""
    if (base := checkpoint.spec.base) and base != adapters.NO_BASE:
        return base if hub_reference(base) else str(absolute(base))
    parents = map(locations.parse, _parents_in_run(checkpoint))
    return next((str(folder) for folder in parents if (folder / "config.json").exists()), None)


def _parents_in_run(checkpoint: Checkpoint) -> list[str]:
    if not locations.is_located(checkpoint.origin):
        return []
    run, parents = locations.parse(checkpoint.origin), locations.parse(checkpoint.path).parents
    return [str(folder) for folder in parents if locations.is_within(folder, run) and folder.is_dir()]


def _without_folder(checkpoint: Checkpoint, hub: Hub, *, trust_remote_code: bool) -> Layout:
    """Returns the layout of a single file or a label. A GGUF file holds its tokenizer, and a server may have one."""
    folder = checkpoint.copy or checkpoint.folder
    weights = {} if checkpoint.kind == "label" else _parts(checkpoint, folder)
    if checkpoint.spec.tokenizer:
        _, files = _find_tokenizer(checkpoint, {}, None, hub)
    elif checkpoint.kind == "irpa" and checkpoint.spec.engine != "server":
        _, files = _find_tokenizer(checkpoint, _list(folder, hub, ""), None, hub)
    else:
        return Layout(weights, {}, {}, False)
    ends = _matching(files, ("generation_config.json",))
    return Layout(weights, ends, _tokenizer_files(files, trust_remote_code=trust_remote_code), False)


def _parts(checkpoint: Checkpoint, folder: str) -> dict[str, File]:
    if not locations.is_located(checkpoint.path):
        return hub_gguf.files(checkpoint.path)
    names = single_files.parts(checkpoint.path)
    parts = {name: locations.parse(folder) / part for name, part in names.items()}
    if missing := [path.name for path in parts.values() if not path.exists()]:
        raise InputError(f"{checkpoint.path} is incomplete: {missing[0]} is missing.", UNFINISHED)
    return {name: locations.file(path) for name, path in parts.items()}


def _tokenizer_files(files: Mapping[str, File], *, trust_remote_code: bool) -> dict[str, File]:
    has_code = trust_remote_code and "tokenizer_config.json" in files
    return _matching(files, TOKENIZER) | (_custom_code(files, "tokenizer_config.json") if has_code else {})


def _find_tokenizer(
    checkpoint: Checkpoint, saved: dict[str, File], base: str | None, hub: Hub
) -> tuple[str, dict[str, File]]:
    """Returns the tokenizer's folder or hub id, and all files there. `saved` are the checkpoint's files."""
    where = checkpoint.path
    for source in _tokenizer_sources(checkpoint, base):
        files = saved if source == checkpoint.path else _list(source, hub, "tokenizer_config.json")
        if _matching(files, _VOCABULARIES):
            return source, files
        # Half of a tokenizer may have a chat template or added tokens, which another would lack.
        if checkpoint.spec.tokenizer or _matching(files, TOKENIZER):
            where = source
            break
    raise InputError(f"{where} has no tokenizer.", "Name a folder or hub id that has one with --tokenizer.")


def _tokenizer_sources(checkpoint: Checkpoint, base: str | None) -> Iterator[str]:
    if named := checkpoint.spec.tokenizer:
        if not hub_reference(named) and not absolute(named).is_dir():
            raise InputError(f"--tokenizer {named} is not a folder.", "Give a folder or a hub id (org/name).")
        yield named if hub_reference(named) else str(absolute(named))
    yield checkpoint.path
    yield from _parents_in_run(checkpoint)
    if base:
        yield base


def read_json(file: File) -> dict[str, Any]:
    path = file.shown
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the file and its permissions.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}).", "Copy or save it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object.", "Copy or save it again.")
    return content


def _list(source: str, hub: Hub, first: str) -> dict[str, File]:
    if reference := hub_reference(source):
        files = hub.files(*reference, first)
        return {name: file for name, file in files.items() if "/" not in name.removeprefix(f"{_TEMPLATES}/")}
    folder = locations.parse(source)
    try:
        names = [path.name for path in folder.iterdir()]
        if _TEMPLATES in names:
            names += [f"{_TEMPLATES}/{path.name}" for path in (folder / _TEMPLATES).iterdir()]
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}.", "Check the folder's permissions.") from None
    names = [name for name in names if not name.startswith(".")]
    if isinstance(folder, BucketPath):
        return {name: (folder / name).file() for name in names if (folder / name).is_file()}
    return {name: File(f"{source}/{name}") for name in names}


def _matching(files: Mapping[str, File], patterns: tuple[str, ...]) -> dict[str, File]:
    return {name: files[name] for pattern in patterns for name in fnmatch.filter(files, pattern)}


def _weights(
    files: Mapping[str, File], where: str, preferred: tuple[str, ...]
) -> tuple[dict[str, File], dict[str, File]]:
    """Returns the weights and their index, under the first of the names that the folder has."""
    for single in preferred:
        if single in files:
            return {single: files[single]}, {}
        if (index := f"{single}.index.json") in files:
            weight_map = read_json(files[index]).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise InputError(f"{where}/{index} lists no weights.", UNFINISHED)
            names = sorted(set(map(str, weight_map.values())))
            if missing := [name for name in names if name not in files]:
                raise InputError(f"{where} is incomplete: {missing[0]} is missing.", UNFINISHED)
            return {name: files[name] for name in names}, {index: files[index]}
    if (only := preferred[0].replace(".", "-00001-of-00001.")) in files:  # It needs no index, and some write none.
        return {preferred[0]: files[only]}, {}
    is_split = fnmatch.filter(files, preferred[0].replace(".", "-*."))
    absent = f"{preferred[0]}.index.json" if is_split else preferred[0]
    raise InputError(f"{where} is incomplete: {absent} is missing.", UNFINISHED)


def _custom_code(files: Mapping[str, File], config: str) -> dict[str, File]:
    """Returns the modules that a config's `auto_map` names, and those that they import."""
    named = read_json(files[config]).get("auto_map") or {}
    groups = named.values() if isinstance(named, dict) else [named]
    classes = [name for group in groups for name in (group if isinstance(group, list) else [group]) if name]
    waiting = [f"{name.rpartition('.')[0]}.py" for name in classes]
    if absent := [name for name in waiting if name not in files]:
        raise InputError(
            f"{files[config].shown} names the code {absent[0]}, which is not beside it.",
            "Copy the code there and name it in `auto_map` without a repository, so that it is fingerprinted.",
        )
    code: dict[str, File] = {}
    while waiting:
        if (name := waiting.pop()) in files and name not in code:
            code[name] = files[name]
            source = files[name].read_bytes().decode(errors="replace")
            for module, members in re.findall(r"^\s*from\s+\.(\w*)\s+import\s+(\([^)]*|.*)", source, re.MULTILINE):
                waiting += [f"{imported}.py" for imported in ([module] if module else re.findall(r"\w+", members))]
    return code
