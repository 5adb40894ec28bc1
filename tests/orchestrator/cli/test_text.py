"""Names and prompts cannot drive the terminal, and a secret in a URL is kept nowhere."""

import contextlib
import os
import pty

import pytest

from support import tiny
from support.user import scripted

ESCAPE = "\x1b]0;owned\x07\x9b2J"


def on_terminal(user, *arguments):
    ours, theirs = pty.openpty()
    process = user.start(*arguments, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 1 << 16):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0, shown
    return shown.decode()


def test_escape_characters_are_spelt_out_in_progress_tables_and_csv(user, model):
    tiny.training_run(model, user.folder / f"run{ESCAPE}", (1, 2))
    (user.folder / f"quiz{ESCAPE}.csv").write_text(f"question,answer\nSky{ESCAPE}?,blue\nSea?,{ESCAPE}")
    run = ["run", "-c", f"run{ESCAPE}", "-t", f"quiz{ESCAPE}.csv", *scripted()]
    outputs = [user.call(*run, "--dry-run").stderr, user.call(*run).stderr, on_terminal(user, *run, "--force")]
    queries = [["scores"], ["scores", "--plot"], ["best"], ["export"], ["export", "-o", f"{ESCAPE}.csv"]]
    queries += [[query, "--format", form] for query in ("scores", "samples") for form in ("table", "csv", "json")]
    outputs += [on_terminal(user, *query) for query in queries]
    assert all("owned" in text and "\x1b]" not in text and not set(text) & {"\x07", "\x9b"} for text in outputs)
    assert ESCAPE in user.call("samples", "--format", "csv").stdout


@pytest.mark.parametrize(
    "url", ["s3://me:hunter2@host/x", "https://host/x?a=1&token=hunter2", "https://h/?myToken=hunter2"]
)
def test_secret_in_an_engine_arguments_url_is_in_no_file_of_the_store(user, model, url):
    said = user.call("run", *user.data, "-c", model, "-t", "choose", *scripted(mirror=url), "--json")
    assert "hunter2" not in said.stdout + said.stderr and user.query("scores")
    assert not [file for file in user.store.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
