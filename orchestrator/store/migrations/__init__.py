"""Alembic migrations. A released one never changes."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, create_engine
from sqlalchemy.pool import StaticPool


@contextlib.contextmanager
def transaction(sqlite: sqlite3.Connection) -> Iterator[Connection]:
    """Takes the write lock, and hands the connection over in the form that alembic works with."""
    with create_engine("sqlite://", creator=lambda: sqlite, poolclass=StaticPool).begin() as connection:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield connection


def upgrade(connection: Connection) -> None:
    """Within the caller's transaction, so that a migration is whole or absent."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, "head")
