"""lm-eval's own command line, with datasets read from a mirror: `python lm_eval_on_mirror.py DIR ARGUMENTS`."""

import sys
import tempfile
from pathlib import Path

from lm_eval.__main__ import cli_evaluate

from evalsweep.tasks.harness.data import redirect

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        redirect(Path(sys.argv.pop(1)), Path(scratch), watch_files=False)
        cli_evaluate()
