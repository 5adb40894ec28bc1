"""Defines the tables. A change here needs a migration, and a new `REVISION`."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()

runs = Table(
    "runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("state", Text, nullable=False),
    Column("forced", Boolean, nullable=False),
    Column("spec", JSON, nullable=False),
    Column("versions", JSON, nullable=False),
    Column("hardware", JSON, nullable=False),
    Column("host", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    Column("started_at", Float, nullable=False),
    Column("updated_at", Float, nullable=False),
    Column("requests", JSON, nullable=False),
    Column("tokens", JSON, nullable=False),
    Column("engines", JSON, nullable=False),
    Column("workers", JSON, nullable=False),
    Column("nodes", JSON, nullable=False),
    Column("seconds", JSON, nullable=False),
    Column("problems", JSON, nullable=False),
    # The name of its file in `logs/`. Only a run that has one looks at `cancelled_by`.
    Column("log", Text),
    Column("cancelled_by", Text),
)

# Responses whose task has no result yet, in the batches that workers sent.
journal = Table(
    "journal",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("engine_key", Text, nullable=False),
    Column("run_id", Integer, nullable=False),
    # The shard that has the batch's requests. It is empty for a batch that was migrated from format 1.
    Column("shard", Text, nullable=False),
    # An Arrow stream with a row for each response.
    Column("responses", LargeBinary, nullable=False),
    Index("journal_by_keys", "fingerprint", "engine_key", "shard"),
)

# Responses to the requests of dialogues, which are looked up one at a time.
replies = Table(
    "replies",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("fingerprint", "engine_key", "key")),
    Column("run_id", Integer, nullable=False),
    Column("text", Text, nullable=False),
    Column("finish_reason", Text),
    Column("tokens", Integer, nullable=False),
)

# The parquet files that hold all other responses.
sealed = Table(
    "sealed",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("file", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("engine_key", Text, nullable=False),
    Column("run_id", Integer, ForeignKey("runs.id"), nullable=False),
    Index("sealed_by_keys", "fingerprint", "engine_key"),
)

# What each key was made from.
fingerprints = Table(
    "fingerprints",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("files", JSON, nullable=False),
)
engines = Table(
    "engines",
    metadata,
    Column("engine_key", Text, primary_key=True),
    Column("engine", Text, nullable=False),
    Column("settings", JSON, nullable=False),
)
tasks = Table(
    "tasks",
    metadata,
    Column("task_hash", Text, primary_key=True),
    Column("definition", Text, nullable=False),
    Column("data", Text),
    Column("prompting", Text),
    Column("total", Integer),
    Column("shards", JSON, nullable=False),
    Column("members", JSON, nullable=False),
)

results = Table(
    "results",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("model", Text, nullable=False),
    Column("checkpoint", Text, nullable=False),
    Column("step", Integer),
    Column("path", Text, nullable=False),
    Column("fingerprint", Text, ForeignKey("fingerprints.fingerprint"), nullable=False),
    Column("engine_key", Text, ForeignKey("engines.engine_key"), nullable=False),
    Column("task", Text, nullable=False),
    Column("task_hash", Text, ForeignKey("tasks.task_hash"), nullable=False),
    Column("variant", Text, nullable=False),
    Column("options", JSON, nullable=False),
    Column("window", Integer),
    Column("truncated", Integer),
    Column("capped", Integer),
    # The other tool that it was imported from. Its keys are then made up, and match no run's.
    Column("source", Text),
    Column("sealed_id", Integer, ForeignKey("sealed.id")),
    # For a copied checkpoint, the result that was computed.
    Column("copy_of", Integer, ForeignKey("results.id")),
    # Whether queries show it: true for one result per checkpoint, variant and engine key.
    Column("is_current", Boolean, nullable=False),
    Column("run_id", Integer, ForeignKey("runs.id"), nullable=False),
    Column("finished_at", Float, nullable=False),
    # The file from which this row can be restored.
    Column("record", Text, nullable=False),
    # For a dialogue, how many of its tool calls could not be parsed.
    Column("unparsed", Integer),
    Index("results_by_keys", "fingerprint", "engine_key"),
    Index("results_by_name", "model", "checkpoint", "variant"),
    Index("results_by_task", "task"),
    Index("results_by_files", "model", "checkpoint", "source", "fingerprint"),
)

tags = Table(
    "tags",
    metadata,
    Column("result_id", Integer, ForeignKey("results.id"), primary_key=True),
    Column("tag", Text, primary_key=True),
)

scores = Table(
    "scores",
    metadata,
    Column("result_id", Integer, ForeignKey("results.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("metric", Text, nullable=False),
    Column("filter", Text, nullable=False),
    Column("value", Float),
    Column("stderr", Float),
    Column("n", Integer),
    Column("higher_is_better", Boolean),
    Column("is_main", Boolean, nullable=False),
)

# Which run is computing a checkpoint. A lease counts only while its run is alive.
leases = Table(
    "leases",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("engine_key", Text, primary_key=True),
    Column("run_id", Integer, ForeignKey("runs.id"), nullable=False),
)

# Every checkpoint that a run has seen, with the last run to see it.
sightings = Table(
    "sightings",
    metadata,
    Column("model", Text, primary_key=True),
    Column("checkpoint", Text, primary_key=True),
    Column("step", Integer),
    Column("path", Text, nullable=False),
    Column("done", Boolean, nullable=False),
    Column("run_id", Integer, ForeignKey("runs.id"), nullable=False),
)

# Our own copies of checkpoints. A staged one belongs to a run, and a converted one to none.
copies = Table(
    "copies",
    metadata,
    Column("folder", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("checkpoint", Text, nullable=False),
    Column("step", Integer),
    Column("path", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("run_id", Integer, ForeignKey("runs.id")),
    Column("wanted", JSON, nullable=False),
)

# What a race or a bisection has found.
verdicts = Table(
    "verdicts",
    metadata,
    Column("run_id", Integer, ForeignKey("runs.id"), primary_key=True),
    Column("verdict", JSON, nullable=False),
)

# How far into its training a checkpoint is. `stamp` is that of the trainer's state, when it was read.
positions = Table(
    "positions",
    metadata,
    Column("model", Text, primary_key=True),
    Column("checkpoint", Text, primary_key=True),
    Column("tokens", Integer),
    Column("flops", Float),
    Column("stamp", Text),
    Column("parameters", Integer),
)
models = Table(
    "models",
    metadata,
    Column("model", Text, primary_key=True),
    Column("tokens_per_step", Integer, nullable=False),
)

# The results that could not be had, because the model's outputs were NaN.
diverged = Table(
    "diverged",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("model", "checkpoint", "variant", "engine_key")),
    Column("step", Integer),
    Column("path", Text, nullable=False),
    Column("task", Text, nullable=False),
    Column("finished_at", Float, nullable=False),
    Column("details", JSON, nullable=False),
)

# What can be worked out again, kept to save the time.
derived = Table(
    "derived",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
digests = Table(
    "digests",
    metadata,
    Column("file", Text, primary_key=True),
    Column("size", Integer, nullable=False),
    Column("mtime_ns", Integer, nullable=False),
    Column("ctime_ns", Integer, nullable=False),
    Column("sha256", Text, nullable=False),
)
memos = Table(
    "memos",
    metadata,
    Column("key", Text, primary_key=True),
    Column("value", JSON, nullable=False),
)
