"""RULER: lm-eval's samples, a result per length, and an error where lm-eval would hang."""

import json
import shutil
import subprocess
import sys

import pytest

from evalsweep.tasks.catalog import Catalog
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.needles import Keys
from evalsweep.workers.encoding import load_tokenizer
from support import tiny
from support.direct import Asked
from support.user import SUPPORT, User, scripted

NAMES = [task.name for task in Catalog().resolve("ruler")[0].tasks()]


@pytest.fixture(scope="module")
def sources(tmp_path_factory, shared_data):
    """Wikipedia stands in for the essays."""
    folder = tmp_path_factory.mktemp("ruler")
    shutil.copytree(shared_data / "ruler", folder / "ruler", copy_function=shutil.copyfile)
    pages = (shared_data / "EleutherAI/wikitext_document_level/wikitext-2-raw-v1/test.jsonl").read_text().splitlines()
    (essays := folder / "baber/paul_graham_essays/default").mkdir(parents=True)
    (essays / "train.jsonl").write_text("\n".join(json.dumps({"text": json.loads(line)["page"]}) for line in pages[:2]))
    return folder


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return load_tokenizer(smollm, trust_remote_code=False)


@pytest.mark.slow
def test_every_task_has_lm_evals_first_samples_and_each_length_is_a_result(tmp_path, sources, smollm):
    # lm-eval needs 500 questions.
    mirror = shutil.copytree(sources, tmp_path / "mirror")
    hotpot = mirror / "ruler" / "hotpot_dev_distractor_v1.json"
    hotpot.write_text(json.dumps(json.loads(hotpot.read_text()) * 2))
    lengths = dict.fromkeys(NAMES, 1024) | {"ruler_qa_hotpot": 2048}
    job = {"mirror": str(mirror), "tokenizer": str(smollm), "lengths": lengths, "limit": 3}
    (tmp_path / "job.json").write_text(json.dumps(job))
    command = [sys.executable, SUPPORT / "ruler_reference.py", "job.json", "expected.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]

    user = User(tmp_path, mirror)
    arguments = ("-c", smollm, "--limit", 3, "--fewshot", 5, *scripted())
    rows = user.run(*arguments, "-t", "ruler", "--lengths", "2k")["scores"]
    assert len(NAMES) == 13 and sorted(row["task"] for row in rows) == sorted([*NAMES, "ruler"])
    assert {(row["metric"], row["length"], row["limit"]) for row in rows} == {("2048", 2048, 3)}
    assert all(row["value"] >= 0 and row["stderr"] is not None for row in rows)
    (average,) = (row["value"] for row in rows if row["task"] == "ruler")
    assert average == pytest.approx((sum(row["value"] for row in rows) - average) / 13)

    more = user.run(*arguments, "-t", ",".join(NAMES[:-1]), "--lengths", "2048,1k")
    assert (more["requests"]["computed"], more["requests"]["reused"], len(more["scores"])) == (36, 36, 24)
    samples = user.query("samples")
    for name, expected in json.loads((tmp_path / "expected.json").read_text()).items():
        rows = [row for row in samples if (row["task"], row["doc"]["max_length"]) == (name, lengths[name])]
        assert [[row["prompt"], row["doc"]["outputs"]] for row in rows] == expected, name
        assert all(list(row["metrics"]) == [str(lengths[name])] for row in rows)


@pytest.mark.parametrize(
    ("name", "length", "expected"),
    [
        ("ruler_vt", 300, "too short for the task"),
        ("ruler_cwe", 300, "too short for the task"),
        ("ruler_fwe", 16, "too short for the task"),
        ("ruler_qa_hotpot", 1024, "too short for the task"),
        ("ruler_qa_squad", 1 << 17, "the documents do not fill 131,072 tokens"),
        ("niah_single_2", 1 << 14, "the essays do not fill 16,384 tokens"),
        ("niah_single_3", 512, "too short for the task"),
        ("ruler_vt", 1 << 18, "262,144 tokens exceeds its window of 131,072"),
    ],
)
def test_length_that_does_not_suit_is_refused(sources, tokenizer, name, length, expected):
    assert expected in Asked(name, tokenizer, sources, length=length, window=1 << 17, limit=20).refusal


@pytest.mark.parametrize("name", ["ruler_vt", "ruler_fwe"])
def test_tokenizer_that_leaves_no_room_is_refused(name):
    assert Asked(name, tiny.build_tokenizer(), None, length=256, limit=2).refusal


def test_needle_keys_are_those_of_the_sorted_list():
    adjectives, nouns = ["well", "well-made", "well-made-up", "we", "well off", "a", "a"], ["up-x", "made-x", "x", "b"]
    keys = Keys(adjectives, nouns)
    assert [keys[n] for n in range(len(keys))] == sorted({f"{one}-{other}" for one in adjectives for other in nouns})


def test_file_with_too_few_questions_is_an_error(sources, tokenizer):
    with pytest.raises(InputError, match="has 296 questions, too few for 500 samples"):
        Asked("ruler_qa_hotpot", tokenizer, sources, length=4096)


def test_answers_are_scored_at_their_length_alone_and_tokenizers_share_a_variant(tokenizer):
    asked, other = (
        Asked("ruler_fwe", counter, None, length=2048, limit=2) for counter in (tokenizer, tiny.build_tokenizer())
    )
    words = json.loads(asked.samples[0].doc)["outputs"]
    ((name, score),) = asked.score([" ".join(words[:2])], ["none"]).items()
    assert (name, score.value, score.stderr) == ("2048", pytest.approx(1 / 3), pytest.approx(1 / 3))
    assert asked.samples != other.samples
    assert (asked.rendered.data, asked.rendered.options) == (other.rendered.data, other.rendered.options)
