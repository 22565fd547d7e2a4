"""A campaign folder: `campaign.db`, and `data/` for the problem's safetensors files."""

import contextlib
import fcntl
import json
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelarc.problem.candidate import Candidate, content_hash
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Problem
from kernelarc.store.records import Attempt, Conclusion, Event, Line, Result, Setup, Spending
from kernelarc.store.schema import APPLICATION_ID, FORMAT_VERSION, MIGRATIONS

DATABASE = "campaign.db"


def is_campaign(folder: Path) -> bool:
    return (folder / DATABASE).is_file()


class Store:
    """Every write is one transaction, on disk before the method returns."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._mutex = folder, threading.RLock()
        with self._explained():
            self._database = sqlite3.connect(folder / DATABASE, timeout=30, check_same_thread=False)
            self._migrate()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with self._mutex:
                yield
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot use {self.folder / DATABASE}: {error}") from error

    def _migrate(self) -> None:
        [(version,)], [(application,)] = self._rows("PRAGMA user_version"), self._rows("PRAGMA application_id")
        if application != APPLICATION_ID and self._rows("SELECT 1 FROM sqlite_master"):
            raise InputError(f"{self.folder / DATABASE} is not a KernelArc campaign")
        if version > FORMAT_VERSION:
            known = f"this release reads formats up to {FORMAT_VERSION}"
            raise InputError(f"{self.folder} has format {version} and {known}: upgrade KernelArc")
        for reached, step in enumerate(MIGRATIONS[version:], start=version + 1):
            marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {reached};"
            self._database.executescript(f"BEGIN IMMEDIATE; {step} {marks} COMMIT;")

    def close(self) -> None:
        self._database.close()

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._database.execute(query, values).fetchall()

    def _write(self, *statements: tuple[Any, ...]) -> None:
        with self._explained(), self._database:
            for query, *values in statements:
                self._database.execute(query, values)

    def setting(self, name: str) -> Any:
        rows = self._rows("SELECT body FROM settings WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def save_setting(self, name: str, value: Any) -> None:
        self._write(("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value)))

    def problem(self) -> Problem | None:
        if (saved := self.setting("problem")) is None:
            return None
        problem = Problem.model_validate(saved)
        digests = {spec.digest for workload in problem.workloads for spec in workload.inputs if spec.digest}
        return problem.model_copy(update={"files": {digest: self._data_file(digest) for digest in digests}})

    def save_problem(self, problem: Problem) -> None:
        for digest, path in problem.files.items():
            self._data_file(digest).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, self._data_file(digest))
        self.save_setting("problem", problem.model_dump())

    def _data_file(self, digest: str) -> Path:
        return self.folder.absolute() / "data" / f"{digest}.safetensors"

    def candidate(self, identifier: str) -> Candidate:
        [(body,)] = self._rows("SELECT body FROM candidates WHERE id = ?", identifier)
        saved = json.loads(body)
        texts = {name: self._rows("SELECT text FROM files WHERE hash = ?", key) for name, key in saved["files"].items()}
        return Candidate.model_validate(saved | {"files": {name: rows[0][0] for name, rows in texts.items()}})

    def _candidate_rows(self, candidate: Candidate) -> list[tuple[Any, ...]]:
        """Files are stored by content: most candidates carry the same few."""
        keys = {name: content_hash(text, 32) for name, text in candidate.files.items()}
        rows = [
            ("INSERT OR IGNORE INTO files VALUES (?, ?)", keys[name], text) for name, text in candidate.files.items()
        ]
        body = json.dumps(candidate.model_dump() | {"files": keys})
        return [*rows, ("INSERT OR IGNORE INTO candidates VALUES (?, ?)", candidate.id, body)]

    def save_candidate(self, candidate: Candidate) -> None:
        self._write(*self._candidate_rows(candidate))

    def setups(self) -> dict[int, Setup]:
        rows = self._rows("SELECT id, body FROM setups ORDER BY id")
        return {identifier: Setup.model_validate_json(body) for identifier, body in rows}

    def add_setup(self, setup: Setup) -> int:
        self._write(("INSERT INTO setups VALUES (NULL, ?, ?, NULL)", setup.model_dump_json(), "{}"))
        return max(self.setups())

    def spending(self, setup: int) -> Spending:
        return Spending.model_validate_json(self._rows("SELECT spending FROM setups WHERE id = ?", setup)[0][0])

    def save_spending(self, setup: int, spending: Spending) -> None:
        self._write(("UPDATE setups SET spending = ? WHERE id = ?", spending.model_dump_json(), setup))

    def result(self, setup: int) -> Result | None:
        [(body,)] = self._rows("SELECT result FROM setups WHERE id = ?", setup)
        return Result.model_validate_json(body) if body else None

    def save_result(self, setup: int, result: Result, candidate: Candidate) -> None:
        update = ("UPDATE setups SET result = ? WHERE id = ?", result.model_dump_json(), setup)
        self._write(*self._candidate_rows(candidate), update)

    def attempts(self, setup: int) -> list[tuple[Attempt, Conclusion | None]]:
        rows = self._rows("SELECT body, conclusion FROM attempts WHERE setup = ? ORDER BY number", setup)
        return [
            (Attempt.model_validate_json(body), said and Conclusion.model_validate_json(said)) for body, said in rows
        ]

    def add_attempt(self, setup: int, attempt: Attempt, candidate: Candidate, conclusion: Conclusion | None) -> None:
        row = (setup, attempt.number, attempt.model_dump_json(), conclusion and conclusion.model_dump_json())
        self._write(*self._candidate_rows(candidate), ("INSERT INTO attempts VALUES (?, ?, ?, ?)", *row))

    def lines(self, setup: int) -> list[Line]:
        rows = self._rows("SELECT body FROM lines WHERE setup = ? ORDER BY rowid", setup)
        return [Line.model_validate_json(body) for (body,) in rows]

    def add_line(self, setup: int, line: Line) -> None:
        self._write(("INSERT INTO lines VALUES (?, ?)", setup, line.model_dump_json()))

    def events(self, setup: int) -> list[Event]:
        rows = self._rows("SELECT body FROM events WHERE setup = ? ORDER BY rowid", setup)
        return [Event.model_validate_json(body) for (body,) in rows]

    def add_event(self, setup: int, event: Event) -> None:
        self._write(("INSERT INTO events VALUES (?, ?)", setup, event.model_dump_json()))


@contextlib.contextmanager
def read_campaign(folder: Path) -> Iterator[Store]:
    if not is_campaign(folder):
        raise InputError(f"{folder} is not a campaign folder: it has no {DATABASE}")
    with contextlib.closing(Store(folder)) as store:
        yield store


@contextlib.contextmanager
def own_campaign(folder: Path) -> Iterator[Store]:
    """Creates the folder if need be, and keeps a second `optimize` out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not is_campaign(folder) and any(folder.iterdir()):
            raise InputError(f"{folder} holds other files and no campaign: choose another --out")
        fd = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot use {folder} as a campaign folder: {error.strerror}") from error
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"another `kernelarc optimize` is running in {folder}") from error
        with contextlib.closing(Store(folder)) as store:
            yield store
    finally:
        os.close(fd)
