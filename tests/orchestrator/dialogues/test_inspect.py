"""Inspect's tasks on the scripted engine: its solvers, tools and scorers, their faults, and the logs that it opens."""

import json
import re
import shutil

import pytest

from support import hub
from support.talks import TOOL_TEMPLATE, main_scores
from support.user import DEFINITIONS, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def named(user):
    shutil.copy(DEFINITIONS / "inspect_tasks.py", user.folder / "mine.py")
    return lambda *tasks: ",".join(f"inspect:mine.py@{task}" for task in tasks)


def test_graders_tools_and_critics_run_unchanged_and_nothing_is_asked_twice(talks, user, named):
    from inspect_ai.log import list_eval_logs, read_eval_log

    for checkpoint in talks.checkpoints:
        (checkpoint / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    shutil.rmtree(talks.checkpoints[2])
    talks.says(
        [r"Say 3\..*GRADE:|GRADE:.*Say 3\.", "No. GRADE: I"],
        [r"\[tool\] 42", "It is 42."],
        [r"\[tool\] Error", "I give up."],
        ["Add well", '<tool_call>{"name": "add", "arguments": {"a": 40, "b": 2}}</tool_call>'],
        ["Add badly", "<tool_call>{add}</tool_call>"],
        ["Criticise", "Do better."],
        ["Do better", "Then 1."],
        [r"A\) right", "ANSWER: A"],
    )
    tasks = named("graded", "shuffled", "adding", "revised")
    outcome = talks.run(task=tasks)
    rows = {row["task"].partition("@")[2]: row for row in outcome["scores"] if row["main"] and row["step"] == 1}
    assert {name: (row["value"], row["judge"], row["unparsed_calls"]) for name, row in rows.items()} == {
        "graded": (0.75, "judge", 0),
        "shuffled": (rows["shuffled"]["value"], None, 0),
        "adding": (0.5, None, 1),
        "revised": (0.25, "judge", 0),
    }
    lines = talks.computed("model") + talks.computed("judge")
    assert len({(line["weights"], line["key"]) for line in lines}) == len(lines) == outcome["requests"]["computed"]
    picks = [line for line in lines if "Pick" in line["prompt"]]
    assert len({line["prompt"] for line in picks}) == 6
    assert rows["shuffled"]["value"] == sum("A) right" in line["prompt"] for line in picks) / 12 < 1
    assert "1 unparsed" in user.call("scores", "-t", "*adding", "--long").stdout
    assert talks.run(task=tasks)["requests"]["computed"] == 0
    longer = talks.run("-T", "count=5", task=named("graded"), checkpoint="run/step_1")
    assert longer["requests"]["computed"] == 2 and main_scores(longer) == {"step_1": 0.8}

    talks.run(checkpoint="run/step_1")
    user.call("export", "-c", "run@1", "--format", "inspect", "-o", "logs")
    logs = {log.eval.task: log for log in map(read_eval_log, list_eval_logs(str(user.folder / "logs")))}
    assert len(logs) == 5 and len(logs["talk"].samples) == 6
    well, _ = logs["inspect:mine.py@adding"].samples
    assert [message.role for message in well.messages] == ["user", "assistant", "tool", "assistant"]
    assert well.scores["includes"].value == "C"


def test_sample_that_errs_or_hangs_or_has_no_verdict_leaves_its_result_incomplete(talks, user, named):
    talks.says([r"Say 3\..*GRADE:|GRADE:.*Say 3\.", "Who knows?"], [r"\[user\] Say 2\.\n\[assistant\] $", "boom"])
    tasks = named("raising", "hanging", "graded", "unrepeatable", "shuffled")
    outcome = talks.run("--score-timeout", 15, task=tasks, checkpoint="run/step_1", status=1)
    assert {row["task"] for row in outcome["scores"]} == {named("shuffled")}
    problems = {re.search(r"@(\w+)", problem)[1]: problem for problem in outcome["problems"]}
    assert re.search(r"sample 3 raised ZeroDivisionError.*mine\.py, line \d+", problems["raising"])
    assert "asked nothing for 15s" in problems["hanging"]
    assert "1 verdict(s) could not be read, such as 'Who knows?'" in problems["graded"]
    assert "asks something else each time" in problems["unrepeatable"]
    wait_for(lambda: not user.processes())


def test_what_cannot_run_is_refused_before_an_engine_starts(talks, user, named):
    assert "needs a sandbox" in talks.refused(task="inspect:humaneval")
    assert "Did you mean inspect:gsm8k" in talks.refused(task="inspect:gsm9k")
    assert "has no task lost" in talks.refused(task=named("lost"))
    assert "needs a docker sandbox" in talks.refused(task=named("boxed"))
    assert "--allow-code-execution" in talks.refused("-T", "kind=local", task=named("boxed"))
    assert "needs images" in talks.refused(task=named("pictured"))
    assert "Name that model with --judge" in talks.refused(task=named("graded"), judge=None)
    assert "leaves tools out" in talks.refused(task=named("adding"), checkpoint="run/step_1")
    assert "Correct --task-arg" in talks.refused("-T", "cuont=2", task=named("graded"))
    listed = json.loads(user.call("tasks", "inspect:gsm", "--format", "json").stdout)
    assert "inspect:gsm8k" in {row["name"] for row in listed}
    with hub.serving(user):
        assert "set HF_TOKEN" in talks.refused(task=named("gated"))
    assert not talks.computed("model")
