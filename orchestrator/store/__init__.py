"""Keeps responses and scores in a folder: one SQLite database, and parquet files that never change.

Start at `schema.py`, which lists the tables. A response goes to the journal in `responses.py`, and into a file of
`sealed.py` once `results.py` adds its task's result; `queries.py` reads scores back. This package alone speaks SQL.
"""

import os
import time
from pathlib import Path

from evalsweep.tasks.errors import InputError
from evalsweep.workers.storage import addresses

REVISION = "0002"
"""It is the number of the latest migration."""


def store_folder(path: str | os.PathLike[str] | None) -> Path:
    named = path or os.environ.get("EVALSWEEP_STORE") or ".evalsweep"
    if addresses.is_address(named):
        raise InputError(
            f"the store cannot be at {addresses.shown(named)}: its database needs locks and writes in place.",
            "Keep it on a disk. To put results in a bucket, give `export` or `report` an address with -o.",
        )
    return Path(named).expanduser().absolute()


def new_log(store: Path) -> Path:
    """Returns a path for the output of the processes that this command starts."""
    return store / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
