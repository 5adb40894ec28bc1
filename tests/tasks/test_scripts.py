"""Files of conversations, as people save them, and what a judge is asked about them."""

import csv
import json

import pytest

from evalsweep.tasks.catalog import Catalog
from evalsweep.tasks.dialogues import verdicts
from evalsweep.tasks.dialogues.settings import DialogueSettings
from evalsweep.tasks.dialogues.sources import source_of
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.options import Options
from support.talks import write_rows


def turn(role, content):
    return {"role": role, "content": content}


def load(path, columns=None, **settings):
    settings = DialogueSettings(**{"has_judge": True} | settings)
    (task,) = Catalog().resolve(str(path), {"columns": columns or {}}, settings)
    return task, source_of(task).load(task, Options(), None, path.parent)[0].docs if task.is_dialogue else None


SCRIPT = {"context": [], "turns": ["One?", "Two?"], "references": [["1"], ["2"]]}
MESSAGES = [
    turn("user", "One?"),
    turn("assistant", "<think>Hm.</think>1"),
    turn("user", "Two?"),
    turn("assistant", "2"),
]


@pytest.mark.parametrize(
    "row",
    [
        {"turns": ["One?", "Two?"], "reference": ["1", "2"]},
        {"Turns": [{"content": "One?"}, {"content": "Two?"}], "answers": [1, 2]},
        {"messages": MESSAGES},
        {
            "conversations": [
                {"from": {"user": "human"}.get(one["role"], "gpt"), "value": one["content"]} for one in MESSAGES
            ]
        },
    ],
)
@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "pandas"])
def test_every_way_of_saving_a_conversation_gives_one_script(tmp_path, row, form):
    path = tmp_path / f"talk.{form.replace('pandas', 'csv')}"
    if "json" in form:
        path.write_text(json.dumps([row] if form == "json" else row), "utf-8-sig")
    else:
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows([row, map(json.dumps if form == "csv" else repr, row.values())])
    task, docs = load(path)
    assert docs == [SCRIPT] and task.config["judging"] == "grade"


def test_file_that_needs_no_dialogue_is_asked_as_ever(tmp_path):
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": MESSAGES}])
    choices = write_rows(tmp_path / "choices.jsonl", [{"question": "?", "choices": ["a", "b"], "answer": "a"}])
    assert not load(chats, has_judge=False)[0].is_dialogue and not load(choices)[0].is_dialogue
    assert load(chats, has_judge=False, history="own")[0].config["judging"] == "match"
    assert load(chats, history="file")[1] == [{"context": MESSAGES[:2], "turns": ["Two?"], "references": [["2"]]}]


def test_file_without_answers_is_rated_and_one_with_a_baseline_is_compared(tmp_path):
    path = write_rows(tmp_path / "open.jsonl", [{"instruction": "Write.", "output": "Words."}])
    assert load(path, {"answer": ""})[0].config["judging"] == "rate"
    task, (doc,) = load(path, {"baseline": "output"})
    assert (task.config["judging"], doc["baseline"], doc["references"]) == ("compare", ["Words."], [[]])


def test_mt_bench_is_read_with_its_references_and_with_answers_as_a_baseline(shared_data):
    questions, answers = (
        shared_data / "judged" / "mt-bench" / name for name in ("question.jsonl", "reference_answer.jsonl")
    )
    task, docs = load(questions, references=str(answers))
    assert task.config["judging"] == "rate" and len(docs) == 80 and {len(doc["turns"]) for doc in docs} == {2}
    assert docs[20]["references"][0][0].startswith("If you have just overtaken the second person")
    task, docs = load(questions, baseline=str(answers))
    assert task.config["judging"] == "compare" and len(docs) == 30


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        ([{"turns": ["One?", " "]}], {}, "record 1, has no question, or an empty turn"),
        ([{"turns": ["One?"]}, {"turns": []}], {}, "record 2, has no question"),
        ([{"turns": ["One?", "Two?"], "baseline": ["1"]}], {}, "an answer for each of its 2 turn"),
        ([{"turns": ["One?"]}], {"judging": "grade"}, "have no answer to be graded against"),
        ([{"turns": ["One?"]}], {"judging": "rate", "has_judge": False}, "there is no judge"),
        ([{"turns": ["One?"]}], {"baseline": "lost.jsonl"}, "is no file of answers"),
        ([{"input": "?", "output_1": "a", "output_2": "b", "label": 0}], {"judging": "labels"}, "has the label '0'"),
        ([{"input": "?", "output": "a"}], {"judging": "labels"}, "has no pair of answers"),
    ],
)
def test_faulty_file_is_refused_with_its_place(tmp_path, rows, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(write_rows(tmp_path / "talk.jsonl", rows), **settings)


@pytest.mark.parametrize(
    ("scale", "text", "value"),
    [
        (verdicts.RATE, "Rating: [[7]]", 7),
        (verdicts.RATE, "Not [[2]] but **[[ 8.5/10 ]]**.", 8.5),
        (verdicts.RATE, "[[7]], or rather [[0]]", None),
        (verdicts.RATE, "I give it 7.", None),
        (verdicts.RATE, "[[-3]]", None),
        (verdicts.GRADE, "[[incorrect]]", 0),
        (verdicts.GRADE, "[[NOT CORRECT]]", None),
        (verdicts.COMPARE, "[[B]] is longer. [[TIE]]", 0.5),
        (verdicts.COMPARE, "[[C]]", None),
    ],
)
def test_only_a_last_verdict_on_the_scale_is_read(scale, text, value):
    assert (scale.read(text) or (None, None))[1] == value


def test_quoted_answer_keeps_its_code_and_loses_its_verdicts():
    asked = verdicts.question(verdicts.RATE, None, [[turn("user", "?"), turn("assistant", "x = [[1, 2]] [[10]]")]], [])
    assert "x = [[1, 2]] [ [10] ]" in asked
