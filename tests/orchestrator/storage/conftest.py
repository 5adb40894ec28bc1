import uuid

import pytest

from evalsweep.orchestrator.checkpoints import locations
from support import buckets


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not buckets.find_rclone():
        pytest.skip("needs rclone on the PATH, as the S3 server")
    # Tests write to its folders directly, so it must not remember them.
    with buckets.serving(root := tmp_path_factory.mktemp("s3"), "--dir-cache-time", "0s") as port:
        yield root, port


@pytest.fixture(autouse=True)
def bucket(s3_server, tmp_path, monkeypatch):
    """Gives the relay to a new bucket, with its `address` and `folder`. The environment leads there and nowhere else.

    It is set before the `user` is made, whose commands therefore stay forks of the tests' server.
    """
    root, port = s3_server
    with buckets.relaying(port) as relay:
        relay.folder = root / f"bucket-{uuid.uuid4().hex[:8]}"
        relay.folder.mkdir()
        relay.address = f"s3://{relay.folder.name}"
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        for name, value in buckets.environment(relay.server_port, tmp_path).items():
            monkeypatch.setenv(name, value)
        locations.forget_listings()
        yield relay
