"""Loading goes on beside preparing, and scoring beside computing. The run says what it is doing, and waited for."""

import json
import shutil

import pytest

from evalsweep.orchestrator.store import shards
from support import tiny
from support.user import DEFINITIONS, count_right_responses, finish, read_trace, scripted, wait_for

WAITING = """
import pathlib, time
def wait():
    while pathlib.Path({gate!r}).exists():
        time.sleep(0.02)
def text(doc):
    if doc["number"] == 39:
        wait()
        assert not {fails}
    return doc["text"] + "#" * {growth} * (doc["number"] == 39)
def score(doc, results):
    wait()
    return {{"acc": 1}}
"""


def write_slow_task(user, *, fails=False, growth=0):
    """Its first batch of samples is prepared at once, and its last sample only when the gate is gone."""
    (gate := user.folder / "gate").touch()
    rows = (json.dumps({"number": number, "text": f"{number}" + "#" * 900}) + "\n" for number in range(40))
    (user.folder / "slow.jsonl").write_text("".join(rows))
    (user.folder / "waiting.py").write_text(WAITING.format(gate=str(gate), fails=fails, growth=growth))
    (user.folder / "slow.yaml").write_text(
        "task: slow\ndataset_path: json\ndataset_kwargs: {data_files: {test: slow.jsonl}}\ntest_split: test\n"
        "output_type: multiple_choice\ndoc_to_text: !function waiting.text\ndoc_to_target: 0\n"
        f"doc_to_choice: {[str(number) for number in range(150)]}\nmetric_list: [{{metric: acc}}]\n"
    )
    return gate


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.build_model(tmp_path_factory.mktemp("roomy") / "roomy", max_position_embeddings=16384)


def loads(user):
    return read_trace(user.folder / "loads")


@pytest.mark.parametrize(
    ("growth", "count"), [(0, 1), pytest.param(0, 1, marks=[pytest.mark.ray, pytest.mark.slow]), (9000, 2)]
)
def test_first_engine_loads_while_tasks_are_prepared_and_is_kept_if_its_window_will_do(user, roomy, growth, count):
    gate = write_slow_task(user, growth=growth)
    driver = user.launch("-c", roomy, "-t", "slow.yaml,choose", *scripted(loads=user.folder / "loads"))
    wait_for(lambda: loads(user))
    gate.unlink()
    outcome = finish(driver)
    assert len(loads(user)) == count and loads(user)[-1]["window"] > 900 + growth
    assert outcome["engines"] == {"starts": 1, "swaps": 0}
    assert (outcome["waits"]["preparing"] > 0) == (count == 1)
    assert count_right_responses(user, roomy) == 200


def test_task_that_fails_after_the_first_load_ends_the_run_and_its_engine(user, roomy):
    gate = write_slow_task(user, fails=True)
    driver = user.launch("-c", roomy, "-t", "slow.yaml", *scripted(loads=user.folder / "loads"))
    wait_for(lambda: loads(user))
    gate.unlink()
    assert driver.wait(60) == 2 and "slow could not be prepared" in driver.errors.read_text()
    wait_for(lambda: not user.processes(), 20)


def test_first_load_that_fails_counts_against_nothing(user, roomy):
    gate, marker = write_slow_task(user), user.folder / "broken"
    driver = user.launch("-c", roomy, "-t", "slow.yaml", *scripted(first_worker_is_broken=marker))
    wait_for(marker.exists)
    gate.unlink()
    assert finish(driver)["requests"]["computed"] == 6000
    assert "notice" not in driver.errors.read_text()


def test_no_engine_loads_while_a_source_of_data_is_untried(user, roomy):
    write_slow_task(user).unlink()
    (user.folder / "absent.yaml").write_text((user.folder / "slow.yaml").read_text().replace("slow", "absent"))
    assert "absent" in user.refused("-c", roomy, "-t", "slow.yaml,absent.yaml", *scripted(loads=user.folder / "loads"))
    assert not loads(user)


def test_checkpoint_is_done_only_when_it_is_scored_and_holds_no_worker_meanwhile(user, model):
    gate = write_slow_task(user)
    folder = shutil.copytree(DEFINITIONS, user.folder / "definitions")
    shutil.copy(user.folder / "waiting.py", folder)
    (folder / "late.yaml").write_text("include: choose.yaml\ntask: late\nprocess_results: !function waiting.score\n")
    trace = user.folder / "trace"
    driver = user.launch("--include-path", folder, "-c", model, "-t", "write,late", *scripted(trace=trace))
    wait_for(lambda: "tiny: scoring, " in driver.errors.read_text())
    wait_for(lambda: read_trace(trace)[0]["pid"] not in {process.pid for process in user.processes()})
    assert "done" not in driver.errors.read_text()
    gate.unlink()
    outcome = finish(driver)
    assert "tiny: done" in driver.errors.read_text()
    assert sum(outcome["waits"].values()) == pytest.approx(outcome["seconds"]["waiting"], abs=0.3)


def test_shard_that_is_damaged_within_ends_the_run_by_its_name_and_blames_no_checkpoint(user, model):
    import pyarrow.parquet as pq

    for file in shards.path(user.store, "00").parent.parent.glob("*/*.parquet"):
        columns = pq.read_metadata(file).row_group(0)
        prompt = columns.column(pq.read_schema(file).names.index("prompt"))
        with file.open("r+b") as stream:
            stream.seek(prompt.dictionary_page_offset + 40)
            stream.write(b"damage")
    error = user.refused("-c", model, "-t", "choose", *scripted())
    assert ".parquet is missing or damaged" in error and "Delete it" in error
