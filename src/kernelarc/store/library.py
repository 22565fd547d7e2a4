"""The library: authors' kernels as plain files, a folder for each. Reading it runs none of their code."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from statistics import geometric_mean
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from kernelarc.problem.cache import writing_to
from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.files import read_json, read_text
from kernelarc.problem.gathering import MAX_FILES, MAX_SOURCE
from kernelarc.problem.model import Record
from kernelarc.problem.recipe import Knobs
from kernelarc.problem.structure import Structure
from kernelarc.store.records import MAX_LABEL, MAX_REFLECTION, EarlierConclusion

VARIABLE = "KERNELARC_LIBRARY"
MAX_ENTRIES = 1000  # in one library
MAX_MEASUREMENTS = 64  # of one entry
MAX_CONCLUSIONS = 32
_MOST_TRIED = 4  # entries for one structure
_CARD = "entry.json"
_REFERENCE = "reference.py"
_SOURCE = "source"
_Seconds = Annotated[float, Field(ge=1e-12, le=1e12)]


class Measurement(Record):
    """A win of the kernel, where it was judged."""

    device: str
    inputs: str
    knobs: Knobs = {}
    seconds: _Seconds
    built_in_seconds: _Seconds  # of the best that no author wrote


class Card(Record):
    """An entry's `entry.json`."""

    format: Literal[1] = 1
    author: str = Field(max_length=MAX_LABEL)
    idea: str = Field(max_length=MAX_REFLECTION)
    files: tuple[str, ...] = Field(max_length=MAX_FILES)  # under `source/`
    entry: str = ENTRY
    function: str = Field(default="run", pattern=r"^[A-Za-z_]\w*$")
    evidence: tuple[Measurement, ...] = Field(default=(), max_length=MAX_MEASUREMENTS)
    conclusions: tuple[EarlierConclusion, ...] = Field(default=(), max_length=MAX_CONCLUSIONS)
    structure: Structure

    @model_validator(mode="after")
    def _require_own_files(self) -> Self:
        for name in self.files:
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or str(path) != name or not name.isprintable():
                raise ValueError(f"{name!r} is not a path inside the entry")
        if self.entry not in self.files or not self.entry.endswith(".py"):
            raise ValueError(f"{self.entry!r} is not among its Python files")
        return self

    @property
    def gain(self) -> float:
        """Over the built-in plans, in geometric mean."""
        return geometric_mean([one.built_in_seconds / one.seconds for one in self.evidence] or [1.0])


class Entry(NamedTuple):
    name: str
    card: Card
    kernel: Candidate
    reference: str  # for people: the structure as PyTorch


def named_libraries(given: Sequence[Path] = ()) -> list[Path]:
    """Those given, or else those of the environment. There is no default, since an entry is code."""
    listed = given or [Path(path) for path in os.environ.get(VARIABLE, "").split(os.pathsep) if path]
    return [Path(os.path.expanduser(path)).absolute() for path in listed]


def is_entry(folder: Path) -> bool:
    return os.path.isfile(folder / _CARD)


def entry_folders(library: Path) -> list[Path]:
    """A library that does not exist yet is empty."""
    try:
        children = sorted(library.iterdir()) if library.exists() else []
    except OSError as error:
        raise InputError(f"cannot use {library} as a library: {error.strerror}") from error
    folders = [child for child in children if not child.name.startswith(".") and is_entry(child)]
    if len(folders) > MAX_ENTRIES:
        raise InputError(f"{library} has more than the limit of {MAX_ENTRIES:,} entries")
    return folders


def _own_file(folder: Path, name: str) -> Path:
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise InputError(f"{path} is a link that leads out of its entry")
    if not os.path.isfile(path):
        raise InputError(f"{path} is missing from its entry")
    return path


def read_entry(folder: Path) -> Entry:
    """Raises InputError."""
    if folder.is_symlink():
        raise InputError(f"{folder} is a link, and an entry must lie in its library: import it instead")
    card = read_json(Card, _own_file(folder, _CARD))
    files: dict[str, str] = {}
    for name in card.files:
        files[name] = read_text(_own_file(folder, f"{_SOURCE}/{name}"))
        if sum(map(len, files.values())) > MAX_SOURCE:
            raise InputError(f"the source in {folder} is longer than the limit of {MAX_SOURCE:,} characters")
    kernel = Candidate(files=files, entry=card.entry, function=card.function)
    return Entry(folder.name, card, kernel, read_text(_own_file(folder, _REFERENCE)))


def read_libraries(libraries: Iterable[Path]) -> list[Entry]:
    """Of entries with one name, the first library's counts."""
    found: dict[str, Entry] = {}
    for library in libraries:
        for folder in entry_folders(library):
            if folder.name not in found:
                found[folder.name] = read_entry(folder)
    return list(found.values())


def entries_for(entries: Iterable[Entry], structure: Structure) -> list[Entry]:
    """Returns those that are worth a try: the few with the largest gains."""
    matching = [entry for entry in entries if entry.card.structure.key == structure.key]
    return sorted(matching, key=lambda entry: (-entry.card.gain, entry.name))[:_MOST_TRIED]


def _card_text(card: Card) -> str:
    """With one line for each measurement, conclusion and call, so that it reads well in a diff."""

    def laid_out(item: object, indent: str, depth: int) -> str:
        inner = indent + "  "
        if isinstance(item, dict) and depth:
            rows = [f"{inner}{json.dumps(key)}: {laid_out(part, inner, depth - 1)}" for key, part in item.items()]
            return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
        if isinstance(item, list) and item and isinstance(item[0], list | dict):
            return "[\n" + ",\n".join(inner + json.dumps(part) for part in item) + f"\n{indent}]"
        return json.dumps(item)

    return laid_out(card.model_dump(mode="json"), "", 2) + "\n"


def _merged(old: Card, new: Card) -> Card:
    evidence = {(one.device, one.inputs): one for one in (*old.evidence, *new.evidence)}
    conclusions = {(one.device, one.label): one for one in (*old.conclusions, *new.conclusions)}
    changes = {
        "evidence": tuple(evidence.values())[-MAX_MEASUREMENTS:],
        "conclusions": tuple(conclusions.values())[-MAX_CONCLUSIONS:],
    }
    return old.model_copy(update=changes)


def add_entry(library: Path, entry: Entry) -> bool:
    """Says whether it is new. If it is there already, only its evidence and conclusions are added."""
    folder = library / entry.name
    is_new = not os.path.lexists(folder)
    if is_new and len(entry_folders(library)) >= MAX_ENTRIES:
        raise InputError(f"{library} has the limit of {MAX_ENTRIES:,} entries: remove some")
    card = entry.card
    if not is_new:
        old = read_entry(folder) if is_entry(folder) else None
        if not old or (old.kernel.id, old.card.structure.key) != (entry.kernel.id, card.structure.key):
            raise InputError(f"{folder} holds something else than this entry, and was left as it is")
        card = _merged(old.card, card)
    with writing_to(folder):
        library.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library, prefix=".") as scratch:  # no reader sees half an entry
            partial = Path(scratch, entry.name)
            entry.kernel.write(partial / _SOURCE)
            (partial / _REFERENCE).write_text(entry.reference, encoding="utf-8")
            (partial / _CARD).write_text(_card_text(card), encoding="utf-8")
            if is_new:
                partial.rename(folder)
            else:
                (partial / _CARD).replace(folder / _CARD)
    return is_new


def remove_entry(folder: Path) -> None:
    """Also a damaged one. Files that the user has put beside its own stay."""
    with writing_to(folder):
        if folder.is_symlink():
            return folder.unlink()
        source = folder / _SOURCE
        if source.is_dir() and not source.is_symlink():
            shutil.rmtree(source)
        (folder / _REFERENCE).unlink(missing_ok=True)
        (folder / _CARD).unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()
