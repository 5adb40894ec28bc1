"""Builds lm-eval's task objects from our definitions."""

import functools
import inspect
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from lm_eval import utils
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import _import_func_in_yml

from evalsweep.tasks.definitions import Function, Task, walk
from evalsweep.tasks.harness import needles, programs
from evalsweep.tasks.options import DEFAULT_SEEDS, Seeds

# lm-eval compiles a template each time that it fills it in, which is nine tenths of its time for writing prompts.
utils.env.from_string = functools.lru_cache(1024)(utils.env.from_string)


def seed_like_harness(seeds: Seeds = DEFAULT_SEEDS) -> None:
    random.seed(seeds[0])
    np.random.seed(seeds[1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seeds[2])


def import_functions(config: Any) -> Any:
    return walk(config, Function, lambda function: _import_func_in_yml(function.name, function.folder))


def build(task: Task, members: Callable[[type], dict[str, Any]]) -> Any:
    """Constructs the task. `members` is given its class, and returns the attributes to override."""
    needles.import_for(task)
    if task.config.get("unsafe_code"):
        programs.replace_code_eval()
    config = import_functions(task.config)
    metadata = config.get("metadata", {})
    config["metadata"] = metadata if isinstance(metadata, dict) else {"_metadata": metadata}
    base = config.get("class", ConfigurableTask)
    subclass = type(base)(base.__name__, (base,), members(base))
    built = subclass(config=config) if "config" in inspect.signature(base.__init__).parameters else subclass()
    built.config.task = task.name
    if detector := getattr(sys.modules.get("langdetect"), "DetectorFactory", None):
        detector.seed = 0  # IFEval's guess at a language is otherwise random.
    return built
