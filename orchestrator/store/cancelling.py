"""Carries a request to stop from `evalsweep cancel` to a run, which may be on another host that shares the store."""

import getpass
import os
import platform

from evalsweep.orchestrator.store.database import Database


def request(database: Database, run: int) -> None:
    """It leaves `updated_at` alone, by which other hosts tell whether the run lives."""
    statement = "UPDATE runs SET cancelled_by = :who WHERE id = :id AND cancelled_by IS NULL"
    database.change(statement, {"id": run, "who": f"{_user()} on {platform.node()}"})


def requester(database: Database, run: int) -> str | None:
    """Returns who has asked the run to stop, if anyone has."""
    who: str | None = database.value("SELECT cancelled_by FROM runs WHERE id = :id", {"id": run})
    return who


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"
