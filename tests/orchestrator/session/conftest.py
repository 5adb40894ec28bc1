import pytest

from evalsweep.workers.process import child
from support import fork_server


@pytest.fixture(autouse=True)
def as_the_user(user, monkeypatch):
    """A session that the test's own process begins has forks of the fork server for its processes."""
    monkeypatch.chdir(user.folder)
    monkeypatch.setattr(child, "subprocess", fork_server.as_subprocess(fork_server.start()))
    for name in ("PYTHONPATH", "TEST_OWNER"):
        monkeypatch.setenv(name, user.env[name])
