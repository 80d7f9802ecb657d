"""Opens the SQLite database of stored responses. docs/openai.md describes its tables.

Each response holds only its own items, inputs first, and points to the one that it continues. A
`caller` is a SHA-256 of the caller's headers, or empty if it sent none. It is null after a
migration from version 1, and the id alone then gives access.
"""

import contextlib
import os
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path

from lockstep.base.errors import OptionError, one_line

APPLICATION_ID = int.from_bytes(b"LkSt")
_VERSION_1 = [
    f"PRAGMA application_id = {APPLICATION_ID}",
    """CREATE TABLE responses (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    previous_id TEXT,
    body TEXT NOT NULL
)""",
    "CREATE INDEX responses_by_previous_id ON responses (previous_id)",
    """CREATE TABLE items (
    response INTEGER NOT NULL REFERENCES responses ON DELETE CASCADE,
    position INTEGER NOT NULL,
    is_output INTEGER NOT NULL,
    id TEXT UNIQUE,
    body TEXT NOT NULL,
    PRIMARY KEY (response, position)
)""",
]
# Each leads from one version of the format to the next. A new file has version 0.
_MIGRATIONS = [_VERSION_1, ["ALTER TABLE responses ADD COLUMN caller TEXT"]]
VERSION = len(_MIGRATIONS)
_COLUMNS = [
    "SELECT number, id, previous_id, body, caller FROM responses LIMIT 0",
    "SELECT response, position, is_output, id, body FROM items LIMIT 0",
]
_MAGIC = b"SQLite format 3\0"
_PRIVATE = 0o600
# Deleting rewrites a response's pages, and those of some indexes. One more may wait in the log.
_RESERVE_PER_BYTE, _RESERVE_FOR_INDEXES = 3, 96 << 10
_LOG_INDEX_BYTES = 32 << 10  # opening the file needs this much


class Reserve:
    """Disk space that is set aside for deleting, which has to write to the log first."""

    def __init__(self, database_path: str) -> None:
        self._path = Path(f"{database_path}-reserve").absolute()
        self._largest_bytes = 0

    def keep(self, response_bytes: int = 0) -> None:
        """Reserves enough to delete a response of that size, or raises OSError on a full disk."""
        largest = max(self._largest_bytes, response_bytes)
        with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, _PRIVATE), "rb") as file:
            os.posix_fallocate(file.fileno(), 0, _RESERVE_PER_BYTE * largest + _RESERVE_FOR_INDEXES)
        self._largest_bytes = largest

    def release(self, num_bytes: int | None = None) -> None:
        """Frees that many bytes of the reserve, or all of it."""
        with contextlib.suppress(FileNotFoundError):
            size = self._path.stat().st_size
            os.truncate(self._path, 0 if num_bytes is None else max(0, size - num_bytes))


def open_database(path: str | None) -> sqlite3.Connection:
    """Opens the file, or a database in memory if there is no path. A refused file is unchanged."""
    try:
        with contextlib.ExitStack() as on_failure:
            if path is not None:
                _check_file(Path(path))
                Reserve(path).release(_LOG_INDEX_BYTES)
            # SQLite gives some relative names a meaning of their own.
            name = ":memory:" if path is None else Path(path).absolute()
            database = sqlite3.connect(name, isolation_level=None, check_same_thread=False)
            on_failure.callback(database.close)
            _set_up(database)
            on_failure.pop_all()
            return database
    except (OSError, ValueError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise OptionError(f"cannot keep responses in {path} (--store): {cause}") from None


@contextlib.contextmanager
def transaction(database: sqlite3.Connection, *, writes: bool) -> Iterator[None]:
    # A writer takes its lock at once, so that it finds the file busy before it has done anything.
    database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
    with database:
        yield
    if writes:
        # The log holds deleted text too. If a reader or a full disk prevents this, the next write
        # makes up for it.
        with contextlib.suppress(sqlite3.OperationalError):
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _check_file(path: Path) -> None:
    """Checks the file's header directly, since SQLite may write to a database on opening it."""
    if path.exists() and not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a regular file")
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, _PRIVATE), "rb") as file:
        if not (header := file.read(100)):
            os.fchmod(file.fileno(), _PRIVATE)
            return
    if not header.startswith(_MAGIC) or int.from_bytes(header[68:72]) != APPLICATION_ID:
        raise ValueError("it is not one of Lockstep's stores")
    if (version := int.from_bytes(header[60:64])) > VERSION:
        raise ValueError(f"its format has version {version}, which needs a later Lockstep")


def _set_up(database: sqlite3.Connection) -> None:
    for pragma in ("foreign_keys = ON", "secure_delete = ON", "synchronous = FULL"):
        database.execute(f"PRAGMA {pragma}")
    database.execute("BEGIN IMMEDIATE")
    with database:
        (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise ValueError(f"it is damaged: {verdict}")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        for number, statements in enumerate(_MIGRATIONS[version:], version + 1):
            for statement in [*statements, f"PRAGMA user_version = {number}"]:
                database.execute(statement)
        for statement in _COLUMNS:
            database.execute(statement)
    # With a write-ahead log, another program that reads the file holds up no write.
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA busy_timeout = 0")  # the store waits without holding its thread
