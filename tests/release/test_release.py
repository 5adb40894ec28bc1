"""The two promises: a released store opens whole, and a program written against a release keeps working.

Each archive here was made by `record.py`, with the code of that release.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from release.record import DESCRIBE

from support.user import User

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def user(request, tmp_path):
    """This user has the folder that the release left, and in `recorded` what the release printed."""
    shutil.unpack_archive(request.param, tmp_path)
    user = User(tmp_path, None)
    user.recorded = json.loads((tmp_path / "surface.json").read_text())
    return user


def as_recorded(found, recorded):
    """Leaves out the fields that were added since the release, at any depth."""
    if isinstance(found, dict) and isinstance(recorded, dict):
        return {name: as_recorded(value, recorded[name]) for name, value in found.items() if name in recorded}
    if isinstance(found, list) and isinstance(recorded, list) and len(found) == len(recorded):
        return [as_recorded(*pair) for pair in zip(found, recorded, strict=True)]
    return found


def without_paths(rows):
    """Tasks and checkpoints lie elsewhere than they did when the release ran."""
    return [{name: value for name, value in row.items() if name != "path"} for row in rows]


def fields(value):
    return {name: fields(item) for name, item in value.items()} if isinstance(value, dict) else None


def test_store_opens_whole_and_every_query_gives_what_it_gave(user):
    for query, rows in user.recorded["queries"]:
        rows = without_paths(rows) if query[0] == "tasks" else rows
        assert as_recorded(user.query(*query), rows) == rows, query
    checks = user.query("doctor", "--rebuild")
    assert {row["state"] for row in checks if row["check"] != "filesystem"} == {"ok"}


def test_sweep_has_its_keys_and_computes_nothing_again(user):
    """The sweep has every built-in task, `--repeats`, a group, a task with Python of its own, and question files."""
    plan = json.loads(user.call("run", "sweep.yaml", "--dry-run", "--json").stdout)["plan"]
    assert as_recorded(plan, user.recorded["dry_run"]["plan"]) == user.recorded["dry_run"]["plan"]
    outcome, recorded = json.loads(user.call("run", "sweep.yaml", "--json").stdout), user.recorded["run"]
    assert (outcome["requests"]["computed"], outcome["engines"]["starts"]) == (0, 0)
    scores = without_paths(recorded["scores"])
    assert as_recorded(outcome["scores"], scores) == scores
    assert as_recorded(fields(outcome), fields(recorded)) == fields(recorded)


def test_flags_and_python_calls_are_all_still_there(user):
    found = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE], cwd=user.folder))
    recorded = user.recorded["python"]
    for name, parameters in recorded.pop("functions").items():
        now = found["functions"][name]
        assert [parameter for parameter in now if parameter in parameters] == parameters, name
        for place, (parameter, kind, is_required) in enumerate(now):
            if [parameter, kind, is_required] not in parameters:
                is_last = place >= len(parameters) or kind == "KEYWORD_ONLY"
                assert is_last and not is_required, f"{name} has a new parameter, {parameter}, that breaks old calls"
    assert as_recorded(found, recorded) == recorded


def test_public_names_are_the_same_under_both_imports():
    import evalsweep
    from evalsweep import orchestrator

    assert {"InputError", "Store", "Sweep", "run"} <= set(evalsweep.__all__)
    assert all(getattr(evalsweep, name) is getattr(orchestrator, name) for name in orchestrator.__all__)
    assert str(evalsweep.InputError("a cause\nand its remedy")) == "a cause\nand its remedy"
