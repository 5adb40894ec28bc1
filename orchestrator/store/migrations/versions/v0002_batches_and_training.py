"""The journal has a row for each batch of responses, where it had one for each response.

New tables say how far into its training each checkpoint is, which have diverged, what races have found, and what
queries have worked out. Another keeps the responses of dialogues. A run names its log, and can be cancelled.
"""

import itertools

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_BATCH = 4096


def upgrade() -> None:
    _batch_journal()
    op.add_column("runs", sa.Column("log", sa.Text()))
    op.add_column("runs", sa.Column("cancelled_by", sa.Text()))
    op.add_column("results", sa.Column("unparsed", sa.Integer()))
    op.create_table(
        "replies",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("fingerprint", "engine_key", "key")),
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("finish_reason", sa.Text()),
        sa.Column("tokens", sa.Integer(), nullable=False),
    )
    op.create_table(
        "verdicts",
        sa.Column("run_id", sa.Integer(), sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("verdict", sa.JSON(), nullable=False),
    )
    op.create_table(
        "positions",
        sa.Column("model", sa.Text(), primary_key=True),
        sa.Column("checkpoint", sa.Text(), primary_key=True),
        sa.Column("tokens", sa.Integer()),
        sa.Column("flops", sa.Float()),
        sa.Column("stamp", sa.Text()),
        sa.Column("parameters", sa.Integer()),
    )
    op.create_table(
        "models",
        sa.Column("model", sa.Text(), primary_key=True),
        sa.Column("tokens_per_step", sa.Integer(), nullable=False),
    )
    op.create_table(
        "diverged",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in ("model", "checkpoint", "variant", "engine_key")),
        sa.Column("step", sa.Integer()),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("task", sa.Text(), nullable=False),
        sa.Column("finished_at", sa.Float(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False),
    )
    op.create_table(
        "derived",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("value", sa.Text(), nullable=False),
    )


def _batch_journal() -> None:
    op.drop_index("journal_by_keys", "journal")
    op.rename_table("journal", "old_journal")
    journal = op.create_table(
        "journal",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("engine_key", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("shard", sa.Text(), nullable=False),
        sa.Column("responses", sa.LargeBinary(), nullable=False),
    )
    op.create_index("journal_by_keys", "journal", ["fingerprint", "engine_key", "shard"])
    connection = op.get_bind()
    old = connection.exec_driver_sql(
        "SELECT fingerprint, engine_key, run_id, key, text, logprob, is_greedy, finish_reason, tokens "
        "FROM old_journal ORDER BY fingerprint, engine_key, id"
    )
    for scope, rows in itertools.groupby(old, key=lambda row: row[:3]):
        names = dict(zip(("fingerprint", "engine_key", "run_id"), scope, strict=True))
        for batch in iter(lambda rows=rows: [row[3:] for row in itertools.islice(rows, _BATCH)], []):  # type: ignore[misc]
            connection.execute(journal.insert(), names | {"shard": "", "responses": _as_arrow(batch)})
    op.drop_table("old_journal")


def _as_arrow(rows: list[tuple[object, ...]]) -> bytes:
    import pyarrow as pa

    types = {"key": pa.string(), "text": pa.large_string(), "logprob": pa.float64(), "is_greedy": pa.bool_()}
    types |= {"finish_reason": pa.string(), "tokens": pa.int64()}
    table = pa.table(list(map(list, zip(*rows, strict=True))), names=list(types)).cast(pa.schema(types))
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return bytes(stream.getvalue())
