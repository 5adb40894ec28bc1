import os
import shutil
import sys
from pathlib import Path

import pytest

from evalsweep.workers.process.environment import NO_TELEMETRY
from support import tiny
from support.talks import ROOMY, Talks
from support.user import SHARED_DATA, User, user_with

os.environ |= NO_TELEMETRY | {"CUDA_VISIBLE_DEVICES": ""}
os.environ.pop("EVALSWEEP_STORE", None)
# Tests run side by side, where more threads would only wait for each other.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail a test that would be skipped.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"would be skipped: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def marks(request, monkeypatch):
    monkeypatch.setattr(User, "marks", {mark.name for mark in request.node.iter_markers()})


@pytest.fixture(scope="session", params=["hf", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def sentence_splitter(tmp_path_factory):
    """Provides an untrained splitter, since RULER and IFEval would otherwise fetch NLTK's on being imported."""
    folder = tmp_path_factory.mktemp("nltk")
    (english := folder / "tokenizers" / "punkt_tab" / "english").mkdir(parents=True)
    for name in ("abbrev_types.txt", "collocations.tab", "ortho_context.tab", "sent_starters.txt"):
        (english / name).touch()
    os.environ["NLTK_DATA"] = str(folder)
    if nltk := sys.modules.get("nltk"):
        nltk.data.path.append(str(folder))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.build_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def mirror(tmp_path_factory):
    return tiny.write_sums(tmp_path_factory.mktemp("mirror"))


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs real benchmarks in ../shared/data, laid out as for --data-dir")
    return SHARED_DATA


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    from huggingface_hub import snapshot_download

    wanted = {"allow_patterns": ["*.json", "*.txt", "*.safetensors"], "ignore_patterns": ["*/*"]}
    try:
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **wanted))
    except Exception as error:
        pytest.skip(f"needs SmolLM2-135M-Instruct from the Hugging Face hub ({type(error).__name__})")


@pytest.fixture(scope="session")
def prepared_store(tmp_path_factory, model, mirror):
    """This store has no results, but has met the tiny model and the tasks, which saves each test that time."""
    user = User(tmp_path_factory.mktemp("prepared"), mirror)
    tasks = ["choose", "write", "exam", "shuffle", *({"name": "choose", "limit": limit} for limit in (10, 20))]
    user.run(user.write_sweep(checkpoints=[model], tasks=tasks), "--dry-run")
    shutil.rmtree(user.store / "logs")
    return user.store


@pytest.fixture
def user(prepared_store, tmp_path, mirror):
    with user_with(prepared_store, tmp_path, mirror) as user:
        yield user


@pytest.fixture
def gate(user):
    """While this file exists, the scripted engine answers only ten requests."""
    (gate := user.folder / "gate").touch()
    return gate


@pytest.fixture(scope="session")
def finished(prepared_store, tmp_path_factory, model, mirror):
    """Sweeps two checkpoints on the hf engine. Gives the arguments, outcome and user, for reading only."""
    with user_with(prepared_store, tmp_path_factory.mktemp("finished"), mirror) as user:
        run = user.folder / "runs" / "math"
        tiny.copy(model, run / "checkpoint-20")
        tiny.build_model(run / "checkpoint-100", seed=1)
        arguments = ["-c", run, "-t", "choose,write,exam", "--engine", "hf"]
        user.marks = frozenset()  # Not those of whichever test asks first.
        outcome = user.run(*arguments)
        del user.marks
        yield arguments, outcome, user


@pytest.fixture
def returning(finished, tmp_path, mirror):
    """This user has moved the finished sweep's store to another folder."""
    with user_with(finished[2].store, tmp_path, mirror) as user:
        yield user


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """Its window holds a judge's prompt, though the tiny tokenizer spells out most words."""
    return tiny.build_model(tmp_path_factory.mktemp("models") / "roomy", **ROOMY)


@pytest.fixture
def talks(user, roomy_model):
    return Talks(user, roomy_model)
