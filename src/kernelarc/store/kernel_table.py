"""The kernel table: the time of each kernel that was tried on a site, kept across campaigns in the cache folder.

It is only a cache. Whatever goes wrong with it costs tuning time and nothing else, so no method raises.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kernelarc.problem.cache import private_cache
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.errors import MachineError

FOLDER = "kernel-table"
FILE = "table-1.db"  # another schema gets another file, so that releases can share a cache
_BUSY_SECONDS = 5.0
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS times (
        context TEXT, site TEXT, choice TEXT, seconds REAL, checksum TEXT, PRIMARY KEY (context, site, choice)
    ) WITHOUT ROWID
"""
_NO_DAMAGE = ("BUSY", "LOCKED", "FULL", "IOERR", "READONLY", "CANTOPEN", "PERM", "NOMEM")


def _checksum(*row: object) -> str:
    """SQLite does not notice a changed byte inside a row."""
    return content_hash(repr(row))


class KernelTable:
    def __init__(self, context: str) -> None:
        """`context` names all that a time depends on but the site: the device, its software and the kernels."""
        self._context = content_hash(context, 16)

    def times(self, sites: Iterable[str]) -> dict[str, dict[str, float]]:
        """Returns the seconds of each choice, for those of `sites` that have any."""
        query = "SELECT site, choice, seconds, checksum FROM times WHERE context = ? AND site = ?"
        keys = [(self._context, site) for site in sites]
        found: dict[str, dict[str, float]] = {}
        rows = self._use(lambda table: [row for key in keys for row in table.execute(query, key)])
        for site, choice, seconds, checksum in rows:
            if checksum == _checksum(self._context, site, choice, seconds):
                found.setdefault(site, {})[choice] = seconds
        return found

    def add(self, site: str, times: Mapping[str, float]) -> None:
        """Adds all of them or none."""
        rows = [(self._context, site, choice, float(seconds)) for choice, seconds in times.items()]
        checked = [(*row, _checksum(*row)) for row in rows]
        statement = "INSERT OR REPLACE INTO times VALUES (?, ?, ?, ?, ?)"
        self._use(lambda table: table.executemany(statement, checked).fetchall())

    def _use(self, work: Callable[[sqlite3.Connection], list[Any]]) -> list[Any]:
        """Runs one transaction. A damaged file is deleted, and the transaction is tried on a new one."""
        with contextlib.suppress(OSError, MachineError):
            path = private_cache(FOLDER) / FILE
            for _ in range(2):
                try:
                    with contextlib.closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as table, table:
                        table.execute("PRAGMA synchronous = OFF")  # the journal still undoes a killed writer's work
                        table.execute(_SCHEMA)
                        return work(table)
                except (sqlite3.Error, UnicodeDecodeError) as error:
                    if getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_").startswith(_NO_DAMAGE):
                        break
                    path.unlink(missing_ok=True)
        return []
