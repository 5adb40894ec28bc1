"""The database and the parquet files keep what they are given."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from evalsweep.orchestrator import InputError
from evalsweep.orchestrator.store import REVISION, migrations, records, schema, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.tasks.samples import Sample


def test_migrations_build_the_current_schema(tmp_path):
    with closing(Database(tmp_path, create=True)) as database, migrations.transaction(database.sqlite) as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_processes_may_make_one_store_at_the_same_time(tmp_path):
    code = "from evalsweep.orchestrator.store.database import Database, Path; Database(Path('store'), create=True)"
    processes = [subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4


def test_store_from_a_later_release_is_refused(tmp_path):
    Database(tmp_path, create=True).close()
    with closing(sqlite3.connect(tmp_path / "results.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="newer evalsweep"):
        Database(tmp_path)


def test_journal_is_empty_once_results_are_sealed(finished):
    with closing(sqlite3.connect(finished[2].store / "results.db")) as connection:
        assert connection.execute("SELECT count(*) FROM journal").fetchone() == (0,)
        files = {file for (file,) in connection.execute("SELECT file FROM sealed")}
    assert len(files) == 8
    assert {name for name in records.names(finished[2].store) if name.endswith(".parquet")} == files


def test_shards_are_bounded_in_bytes_and_keep_samples_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1000)
    sampled = Request("generate_until", "Q", sampling=Sampling(5, ("\n",), 0.5), seed=-3, repeat=1, window=9)
    samples = [Sample(n, "{}", "0", (Request("loglikelihood", str(n) * 300, "a"), sampled)) for n in range(7)]
    names = shards.write(tmp_path, [(sample, sample.request_keys(), [3, 4]) for sample in samples])
    read = [[sample for sample, _ in shards.read_samples(tmp_path, name)] for name in names]
    assert read == [samples[:3], samples[3:6], samples[6:]]


def test_damaged_file_is_an_error_and_never_a_score(returning, finished):
    for file in returning.store.glob("results/*/*"):
        file.write_bytes(file.read_bytes()[:200])
    assert "is missing or damaged" in returning.call("samples", status=2).stderr
    assert returning.query("scores") == finished[1]["scores"]
    assert (
        returning.run("-c", finished[0][1], "-t", "choose", "--limit", 10, "--engine", "hf", "--dry-run")["requests"][
            "pending"
        ]
        == 80
    )
