"""A campaign folder: `campaign.db`, and `data/` for the problem's safetensors files."""

import contextlib
import json
import shutil
import sqlite3
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from kernelarc.problem.cache import writing_to
from kernelarc.problem.candidate import Candidate, content_hash
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Problem, Record
from kernelarc.store.records import (
    Attempt,
    Conclusion,
    EarlierConclusion,
    Event,
    Line,
    QueuedSubmission,
    Receipt,
    Result,
    Setup,
    SiteRecord,
    Spending,
    Usage,
    WholeGraph,
)
from kernelarc.store.schema import APPLICATION_ID, FORMAT_VERSION, MIGRATIONS

DATABASE = "campaign.db"
DATA = "data"
_PAGE_ROWS = 200
_Kind = TypeVar("_Kind", bound=Record)


def is_campaign(folder: Path) -> bool:
    return (folder / DATABASE).is_file()


class Store:
    """Every write is one transaction, on disk before the method returns."""

    def __init__(self, folder: Path, *, writes: bool = True, durable: bool = True) -> None:
        self.folder = folder
        self._mutex = threading.RLock()
        with self._explained():
            on_disk = self._database = sqlite3.connect(folder / DATABASE, timeout=30, check_same_thread=False)
            if not durable:  # for a campaign that is thrown away
                on_disk.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY;")
            if (version := self._version()) < FORMAT_VERSION and (version or not writes):
                # An older format is migrated in memory: for a reader, and to see that it is sound.
                on_disk.backup(copy := sqlite3.connect(":memory:", check_same_thread=False))
                self._database = copy
                self._migrate()
                if writes:
                    self.verify()
                self._database, spare = (on_disk, copy) if writes else (copy, on_disk)
                spare.close()
            self._migrate()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with self._mutex:
                yield
        except sqlite3.OperationalError as error:
            kept = "; every verdict so far is kept, so make room and run the command again"
            is_full = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR_WRITE"))
            raise InputError(f"cannot use {self.folder / DATABASE}: {error}{kept * is_full}") from error
        except (sqlite3.DatabaseError, ValueError, LookupError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise InputError(f"{self.folder / DATABASE} is damaged, and was left as it is: {cause}") from error

    def _parse(self, kind: type[_Kind], body: str) -> _Kind:
        with self._explained():
            return kind.model_validate_json(body)

    def verify(self) -> None:
        """Before anything is written to it."""
        with self._explained():
            if (found := self._rows("PRAGMA quick_check(1)")[0][0]) != "ok":
                raise ValueError(found.splitlines()[-1])
        for setup in self.setups():
            for records in (self.attempts(setup), self.conclusions(setup), self.lines(setup), self.events(setup)):
                deque(records, maxlen=0)  # reading them is the check
            self.result(setup)
        self.queue()

    def _version(self) -> int:
        [(version,)] = self._rows("PRAGMA user_version")
        [(application,)] = self._rows("PRAGMA application_id")
        if application != APPLICATION_ID and self._rows("SELECT 1 FROM sqlite_master"):
            raise InputError(f"{self.folder / DATABASE} is not a KernelArc campaign")
        if version > FORMAT_VERSION:
            known = f"this release reads formats up to {FORMAT_VERSION}"
            raise InputError(f"{self.folder} has format {version} and {known}: upgrade KernelArc")
        return int(version)

    def _migrate(self) -> None:
        version = self._version()
        for reached, step in enumerate(MIGRATIONS[version:], start=version + 1):
            marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {reached};"
            self._database.executescript(f"BEGIN IMMEDIATE; {step} {marks} COMMIT;")

    def close(self) -> None:
        self._database.close()

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._database.execute(query, values).fetchall()

    def _write(self, *statements: tuple[Any, ...]) -> int:
        """Gives the number of the row inserted last."""
        with self._explained(), self._database:
            return [self._database.execute(query, values) for query, *values in statements][-1].lastrowid or 0

    def setting(self, name: str) -> Any:
        rows = self._rows("SELECT body FROM settings WHERE name = ?", name)
        with self._explained():
            return json.loads(rows[0][0]) if rows else None

    def save_setting(self, name: str, value: Any) -> None:
        self._write(("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value)))

    @contextlib.contextmanager
    def editing(self, name: str) -> Iterator[dict[str, Any]]:
        """A setting that several processes change. None of them comes between another's reading and writing."""
        with self._mutex, self._database:
            self._rows("BEGIN IMMEDIATE")
            yield (value := self.setting(name) or {})
            self.save_setting(name, value)

    def problem(self) -> Problem | None:
        if (saved := self.setting("problem")) is None:
            return None
        problem = self._parse(Problem, json.dumps(saved))
        digests = {spec.digest for workload in problem.workloads for spec in workload.inputs if spec.digest}
        return problem.model_copy(update={"files": {digest: self._data_file(digest) for digest in digests}})

    def save_problem(self, problem: Problem) -> None:
        copies = {self._data_file(digest): path for digest, path in problem.files.items()}
        try:
            for copy, path in copies.items():
                with path.open("rb") as source, writing_to(copy):
                    copy.parent.mkdir(mode=0o700, exist_ok=True)
                    copy.touch(mode=0o600)
                    with copy.open("wb") as target:
                        shutil.copyfileobj(source, target)
            self.save_setting("problem", problem.model_dump())
        except BaseException:
            for copy in copies:  # no record names them yet
                copy.unlink(missing_ok=True)
            raise

    def _data_file(self, digest: str) -> Path:
        return self.folder.absolute() / DATA / f"{digest}.safetensors"

    def candidate(self, identifier: str) -> Candidate:
        with self._explained():
            saved = json.loads(self._rows("SELECT body FROM candidates WHERE id = ?", identifier)[0][0])
            query = "SELECT text FROM files WHERE hash = ?"
            files = {name: self._rows(query, key)[0][0] for name, key in saved["files"].items()}
            if (candidate := Candidate.model_validate(saved | {"files": files})).id != identifier:
                raise ValueError(f"the source of candidate {identifier} has changed")
        return candidate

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

    def save_source(self, name: str, candidate: Candidate) -> None:
        """What a recipe's `name` stands for."""
        naming = ("INSERT OR IGNORE INTO sources VALUES (?, ?)", name, candidate.id)
        self._write(*self._candidate_rows(candidate), naming)

    def source(self, name: str) -> Candidate:
        with self._explained():
            return self.candidate(self._rows("SELECT candidate FROM sources WHERE name = ?", name)[0][0])

    def enqueue(self, submission: QueuedSubmission, candidate: Candidate) -> int:
        row = ("INSERT INTO submissions VALUES (NULL, ?, NULL)", submission.model_dump_json())
        return self._write(*self._candidate_rows(candidate), row)

    def queue(self) -> dict[int, QueuedSubmission]:
        rows = self._rows("SELECT number, body FROM submissions WHERE receipt IS NULL ORDER BY number")
        return {number: self._parse(QueuedSubmission, body) for number, body in rows}

    def receipt(self, submission: int) -> Receipt | None:
        [(body,)] = self._rows("SELECT receipt FROM submissions WHERE number = ?", submission)
        return self._parse(Receipt, body) if body else None

    def save_receipt(self, submission: int, receipt: Receipt) -> None:
        self._write(("UPDATE submissions SET receipt = ? WHERE number = ?", receipt.model_dump_json(), submission))

    def usage(self) -> Usage:
        return self._parse(Usage, json.dumps(self.setting("usage") or {}))

    def save_usage(self, usage: Usage) -> None:
        self.save_setting("usage", usage.model_dump())

    def _listed(self, kind: type[_Kind], name: str) -> list[_Kind]:
        return [self._parse(kind, json.dumps(saved)) for saved in self.setting(name) or ()]

    def _save_list(self, name: str, records: Iterable[Record]) -> None:
        self.save_setting(name, [record.model_dump() for record in records])

    def sites(self) -> list[SiteRecord]:
        return self._listed(SiteRecord, "sites")

    def add_site(self, site: SiteRecord) -> None:
        self._save_list("sites", [*(known for known in self.sites() if known.name != site.name), site])

    def site(self) -> SiteRecord | None:
        """The one that this is the campaign of."""
        return next(iter(self._listed(SiteRecord, "site")), None)

    def save_site(self, site: SiteRecord) -> None:
        self._save_list("site", [site])

    def whole_graphs(self) -> list[WholeGraph]:
        return self._listed(WholeGraph, "whole graphs")

    def save_whole_graphs(self, graphs: Iterable[WholeGraph]) -> None:
        self._save_list("whole graphs", graphs)

    def earlier_conclusions(self) -> list[EarlierConclusion]:
        return self._listed(EarlierConclusion, "earlier conclusions")

    def save_earlier_conclusions(self, conclusions: Iterable[EarlierConclusion]) -> None:
        self._save_list("earlier conclusions", dict.fromkeys(conclusions))

    def setups(self) -> dict[int, Setup]:
        rows = self._rows("SELECT id, body FROM setups ORDER BY id")
        return {identifier: self._parse(Setup, body) for identifier, body in rows}

    def add_setup(self, setup: Setup) -> int:
        return self._write(("INSERT INTO setups VALUES (NULL, ?, ?, NULL)", setup.model_dump_json(), "{}"))

    def save_setup(self, number: int, setup: Setup) -> None:
        self._write(("UPDATE setups SET body = ? WHERE id = ?", setup.model_dump_json(), number))

    def spending(self, setup: int) -> Spending:
        return self._parse(Spending, self._rows("SELECT spending FROM setups WHERE id = ?", setup)[0][0])

    def save_spending(self, setup: int, spending: Spending) -> None:
        self._write(("UPDATE setups SET spending = ? WHERE id = ?", spending.model_dump_json(), setup))

    def result(self, setup: int) -> Result | None:
        [(body,)] = self._rows("SELECT result FROM setups WHERE id = ?", setup)
        return self._parse(Result, body) if body else None

    def save_result(self, setup: int, result: Result, candidate: Candidate) -> None:
        update = ("UPDATE setups SET result = ? WHERE id = ?", result.model_dump_json(), setup)
        self._write(*self._candidate_rows(candidate), update)

    def _paged(self, column: str, setup: int) -> Iterator[Any]:
        """A page at a time: memory stays small, and a reader never holds up a running campaign for long."""
        query = f"SELECT number, {column} FROM attempts WHERE setup = ? AND number > ? ORDER BY number LIMIT ?"
        last = -1
        while rows := self._rows(query, setup, last, _PAGE_ROWS):
            yield from (text for _, text in rows)
            last = rows[-1][0]

    def attempts(self, setup: int) -> Iterator[Attempt]:
        return (self._parse(Attempt, body) for body in self._paged("body", setup))

    def conclusions(self, setup: int) -> Iterator[Conclusion | None]:
        """One for each attempt; a baseline has none."""
        return (said and self._parse(Conclusion, said) for said in self._paged("conclusion", setup))

    def attempt(self, setup: int, number: int) -> tuple[Attempt, Conclusion | None]:
        with self._explained():
            query = "SELECT body, conclusion FROM attempts WHERE setup = ? AND number = ?"
            [(body, said)] = self._rows(query, setup, number)
        return self._parse(Attempt, body), said and self._parse(Conclusion, said)

    def add_attempt(self, setup: int, attempt: Attempt, candidate: Candidate, conclusion: Conclusion | None) -> None:
        row = (setup, attempt.number, attempt.model_dump_json(), conclusion and conclusion.model_dump_json())
        self._write(*self._candidate_rows(candidate), ("INSERT INTO attempts VALUES (?, ?, ?, ?)", *row))

    def annotate(self, setup: int, attempt: Attempt) -> None:
        """For what is measured after the verdict."""
        query = "UPDATE attempts SET body = ? WHERE setup = ? AND number = ?"
        self._write((query, attempt.model_dump_json(), setup, attempt.number))

    def lines(self, setup: int) -> list[Line]:
        rows = self._rows("SELECT body FROM lines WHERE setup = ? ORDER BY rowid", setup)
        return [self._parse(Line, body) for (body,) in rows]

    def add_line(self, setup: int, line: Line) -> None:
        self._write(("INSERT INTO lines VALUES (?, ?)", setup, line.model_dump_json()))

    def events(self, setup: int) -> list[Event]:
        rows = self._rows("SELECT body FROM events WHERE setup = ? ORDER BY rowid", setup)
        return [self._parse(Event, body) for (body,) in rows]

    def add_event(self, setup: int, event: Event) -> None:
        self._write(("INSERT INTO events VALUES (?, ?)", setup, event.model_dump_json()))


@contextlib.contextmanager
def read_campaign(folder: Path, *, writes: bool = False) -> Iterator[Store]:
    """Without a lock. That is enough for queueing, too."""
    if not is_campaign(folder):
        raise InputError(f"{folder} is not a campaign folder: it has no {DATABASE}")
    with contextlib.closing(Store(folder, writes=writes)) as store:
        yield store
