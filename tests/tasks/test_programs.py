"""Tasks whose scorers need more than the text: HumanEval runs it, and IFEval parses it."""

import json
import os

import pytest

from evalsweep.tasks.harness.programs import passes
from support import tiny
from support.direct import Asked


@pytest.mark.parametrize(
    "source",
    [
        "assert False",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "while True: pass",
        "bytearray(3 << 30)",
        "import os; os.environ['PATH']",
    ],
)
def test_program_that_does_not_reach_its_end_within_the_limits_fails(source):
    assert not passes(source)


def test_program_runs_in_a_process_and_folder_of_its_own():
    assert passes(f"import os\nassert os.getpid() != {os.getpid()}\nopen('left', 'w')\nprint('é' * 10**6)")
    assert passes("import os\nassert not os.path.exists('left')\nif __name__ == '__main__': input()")


def test_humaneval_passes_its_own_solutions_alone(shared_data):
    asked = Asked("humaneval", tiny.build_tokenizer(), shared_data, repeats=2, gen={"temperature": 0.5}, limit=10)
    solutions = [json.loads(sample.doc)["canonical_solution"] for sample in asked.samples]
    scores = asked.score(*([solution, "    return None"] for solution in solutions))
    assert {name: score.value for (name, _), score in scores.items()} == {"pass@1": 0.5, "pass@2": 1}


def test_ifeval_checks_each_instruction(shared_data):
    asked = Asked("ifeval", tiny.build_tokenizer(), shared_data)
    wanted = [json.loads(sample.doc)["instruction_id_list"] for sample in asked.samples]
    scores = asked.score(*[["one, two"]] * len(wanted)), asked.score(*[["one; two"]] * len(wanted))
    gain = scores[1]["inst_level_strict_acc"].value - scores[0]["inst_level_strict_acc"].value
    assert (
        round(gain * sum(map(len, wanted)))
        == sum(instructions.count("punctuation:no_comma") for instructions in wanted)
        > 50
    )
