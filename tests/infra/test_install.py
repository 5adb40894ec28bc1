"""The package works when installed, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from support.user import ROOT, User


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "-q", *arguments], check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("source") / "evalsweep"
    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Both ways of installing share it, so that the dependencies are installed and compiled once."""
    uv("venv", "--python", sys.executable, folder := tmp_path_factory.mktemp("installed") / "environment")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_package_sweeps_beside_the_users_own_modules(kind, repository, environment, tmp_path, model, mirror):
    source = f"git+{repository.as_uri()}"
    if kind == "wheel":
        uv("build", "--out-dir", tmp_path / "dist", repository)
        (source,) = (tmp_path / "dist").glob("*.whl")
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    uv("pip", "uninstall", "--python", environment, "evalsweep")
    uv("pip", "install", "--python", environment, "-c", ROOT / "infra" / "constraints.txt", *links, source)

    user = User(tmp_path, mirror)
    user.command = [str(environment / "bin" / "evalsweep")]
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        user.env.pop(name, None)
    for name in ("tasks", "workers", "orchestrator", "datasets", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('the {name}.py of the user was imported')\n")
    outcome = user.run("-c", model, "-t", "choose,write", "--limit", 3)
    assert (outcome["status"], outcome["requests"]["computed"]) == ("complete", 15)
    assert user.query("scores") == outcome["scores"]
    assert [row["name"] for row in user.query("tasks", "gpqa:d")] == ["gpqa:diamond"]
