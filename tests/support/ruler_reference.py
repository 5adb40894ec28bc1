"""The first prompts of lm-eval's own RULER tasks, each as if run alone: `ruler_reference.py JOB.json OUT.json`."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import lm_eval
import numpy as np
import requests
from lm_eval.tasks import TaskManager
from lm_eval.tasks.ruler.common_utils import get_tokenizer
from reference import read_from


class Local:
    def __init__(self, url, **_):
        self.json = lambda: json.loads((Path(job["mirror"]) / "ruler" / url.rpartition("/")[2]).read_text())
        self.raise_for_status = lambda: None


def first_samples(manager, name):
    random.seed(0)
    np.random.seed(1234)
    task = manager.load([name])["tasks"][name]
    task.build_all_requests(limit=job["limit"])
    return [[instance.args[0], instance.doc["outputs"]] for instance in task.instances]


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    requests.get, found = Local, {}
    get_tokenizer(job["tokenizer"])
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as cache:
        read_from(job["mirror"], cache)
        for name, length in job["lengths"].items():
            metadata = {"tokenizer": job["tokenizer"], "max_seq_lengths": [length]}
            folder = Path(lm_eval.__file__).parent / "tasks" / "ruler"
            found[name] = first_samples(
                TaskManager(include_path=folder, include_defaults=False, metadata=metadata), name
            )
    Path(sys.argv[2]).write_text(json.dumps(found))
    print(time.perf_counter() - started)
