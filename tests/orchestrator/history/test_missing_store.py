"""A path that holds no store reads as empty, and the user is told so."""

import re
import warnings

import pytest
from typer.testing import CliRunner

from evalsweep.orchestrator import InputError, Store
from evalsweep.orchestrator.cli import app
from evalsweep.orchestrator.upkeep import doctor
from support.past import marks, remember
from support.user import User

MISTAKES = {
    "a/typo": "Name the folder that holds results.db",
    "past": "Name the folder that holds results.db",
    ".evalsweep/results.db": "A store is a folder, so name {store}.",
    ".": "There is one within it, so name {store}.",
}


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path, None)
    remember(user, "/runs/math/step_1", {"sums": marks(1, 1)})
    return user


@pytest.mark.parametrize(("path", "remedy"), MISTAKES.items())
def test_store_at_a_wrong_path_is_empty_and_warns_at_the_callers_line(user, path, remedy):
    with pytest.warns(UserWarning, match=re.escape(f"no store at {user.folder / path}.")) as caught:
        store = Store(user.folder / path)
        assert store.scores().num_rows == store.samples().num_rows == store.runs().num_rows == 0
    (warning,) = caught
    assert warning.filename == __file__ and remedy.format(store=user.store) in str(warning.message)


@pytest.mark.parametrize(("path", "remedy"), MISTAKES.items())
def test_commands_name_a_wrong_store_on_stderr(user, path, remedy):
    flags = ["--store", str(user.folder / path), "--format", "json"]
    remedy = remedy.format(store=user.store)
    for command in ("scores", "samples", "status"):
        done = CliRunner().invoke(app, [command, *flags])
        assert (done.exit_code, done.stdout) == (0, "[]\n")
        assert f"There is no store at {user.folder / path}." in done.stderr and remedy in done.stderr
    for command in (["best"], ["gc"], ["export"], ["sql", "SELECT 1"]):
        error = CliRunner().invoke(app, [*command, *flags]).exception
        assert isinstance(error, InputError) and remedy in error.remedy


def test_wrong_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALSWEEP_STORE", str(tmp_path / "typo"))
    monkeypatch.setattr(doctor, "check_machine", lambda address: [])
    with pytest.warns(UserWarning, match=r"typo, which \$EVALSWEEP_STORE names"):
        Store()
    for command in ("scores", "doctor"):
        assert "typo, which $EVALSWEEP_STORE names" in CliRunner().invoke(app, [command]).stderr


def test_store_that_lost_its_database_is_told_to_rebuild(user):
    (user.store / "results.db").unlink()
    with pytest.warns(UserWarning, match="doctor --rebuild"):
        Store(user.store)


def test_store_made_before_its_first_results_sees_them_with_no_further_warning(tmp_path):
    user = User(tmp_path, None)
    with pytest.warns(UserWarning, match="no store"):
        early = Store(user.store)
    assert early.scores().num_rows == 0 and not user.store.exists()
    remember(user, "/runs/math/step_1", {"sums": marks(1, 1)})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert early.scores().num_rows == Store(user.store).scores().num_rows == 1
