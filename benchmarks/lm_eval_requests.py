"""Has lm-eval build and tokenise a task's requests, and prints their prompts. No model is loaded.

`python lm_eval_requests.py MIRROR TOKENIZER TASK SHOTS`
"""

import json
import sys
import tempfile
from pathlib import Path

from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

from evalsweep.tasks.harness.data import redirect


class Tokenising(TemplateLM):
    """Runs lm-eval's `loglikelihood` as far as the call to a model."""

    eot_token_id = 0
    loglikelihood_rolling = generate_until = None

    def __init__(self, folder):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def tok_encode(self, string, **_):
        return self.tokenizer.encode(string)

    def _loglikelihood_tokens(self, requests, **_):
        return requests


if __name__ == "__main__":
    mirror, tokenizer, name, shots = sys.argv[1:]
    model, prompts = Tokenising(tokenizer), set()
    with tempfile.TemporaryDirectory() as scratch:
        redirect(Path(mirror).absolute(), Path(scratch), watch_files=False)
        for task in TaskManager().load([name])["tasks"].values():
            task.set_config("num_fewshot", int(shots))
            task.set_fewshot_seed(1234)
            task.build_all_requests()
            model.loglikelihood(task.instances)
            prompts.update(instance.args[0] for instance in task.instances)
    print(json.dumps(sorted(prompts)))
