"""The SQLite file in which a gateway counts usage."""

import contextlib
import datetime
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from loraplex_client.errors import InvalidArgumentError

FILE, FORMAT = "usage.sqlite", 1
KEYS = ("tenant", "model", "day")
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
FILTERS = {"tenant": "tenant =", "model": "model =", "since": "day >=", "until": "day <="}

_TABLE = f"""CREATE TABLE IF NOT EXISTS usage (
    {", ".join(f"{key} TEXT NOT NULL" for key in KEYS)},
    {", ".join(f"{count} INTEGER NOT NULL" for count in COUNTS)},
    PRIMARY KEY ({", ".join(KEYS)})) WITHOUT ROWID"""
_ADD = f"""INSERT INTO usage VALUES ({", ".join("?" * len(KEYS + COUNTS))}) ON CONFLICT DO UPDATE
    SET {", ".join(f"{count} = {count} + excluded.{count}" for count in COUNTS)}"""


class UsageStore:
    """Use it from one thread at a time. With no folder, it is in memory."""

    def __init__(self, folder: Path | None, *, create: bool = True) -> None:
        self._path = folder / FILE if folder else None
        if self._path and not create and not self._path.is_file():
            raise InvalidArgumentError(f"{folder} has no {FILE}. Give the --state of a server")
        with self._failures():
            if folder and create:
                folder.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self._path or ":memory:", 30, check_same_thread=False)
            if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise InvalidArgumentError(
                    f"{self._path} has format {found}, and this Loraplex reads only format "
                    f"{FORMAT}. Upgrade Loraplex"
                )
            if create:
                # A commit then survives a kill with no wait for the disk.
                pragmas = ("journal_mode = WAL", "synchronous = NORMAL", f"user_version = {FORMAT}")
                for statement in (*(f"PRAGMA {pragma}" for pragma in pragmas), _TABLE):
                    self._db.execute(statement)

    def add(self, rows: Iterable[Sequence[Any]]) -> None:
        """Each has the keys and then the counts. All are added, or none."""
        with self._failures(), self._db:
            self._db.executemany(_ADD, rows)

    def rows(self, filters: Mapping[str, str]) -> list[dict[str, Any]]:
        where = " AND ".join(["1", *(f"{FILTERS[name]} ?" for name in filters)])
        values = [_day(name, x) if "day" in FILTERS[name] else x for name, x in filters.items()]
        with self._failures():
            query = f"SELECT * FROM usage WHERE {where} ORDER BY {', '.join(KEYS)}"
            found = self._db.execute(query, values)
            return [dict(zip(KEYS + COUNTS, row, strict=True)) for row in found]

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise InvalidArgumentError(f"cannot use {self._path}: {error}") from None


def _day(name: str, text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise InvalidArgumentError(f"{name} must be a day, as in 2026-01-31") from None
