"""Keeps responses and scores in a folder: one SQLite database, and parquet files that never change.

Start at `schema.py`, which lists the tables. A response goes to the journal in `responses.py`, and into a file of
`sealed.py` once `results.py` adds its task's result; `queries.py` reads scores back. This package alone speaks SQL.
"""

import os
import time
from pathlib import Path

REVISION = "0002"
"""It is the number of the latest migration."""


def store_folder(path: str | os.PathLike[str] | None) -> Path:
    return Path(path or os.environ.get("EVALSWEEP_STORE") or ".evalsweep").expanduser().absolute()


def new_log(store: Path) -> Path:
    """Returns a path for the output of the processes that this command starts."""
    return store / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
