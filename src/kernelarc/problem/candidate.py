"""A candidate: source files and an entry point, named by their content."""

import ast
import functools
import hashlib
import json
import os
import re
from pathlib import Path, PurePosixPath
from types import MappingProxyType
from typing import Literal, NamedTuple

from pydantic import Field

from kernelarc.problem.errors import InputError
from kernelarc.problem.files import read_json, read_text
from kernelarc.problem.gathering import CPP_SUFFIXES, MAX_FILES, gather
from kernelarc.problem.keys import Written
from kernelarc.problem.model import Record

ENTRY = "solution.py"


def content_hash(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


class Candidate(Record):
    files: dict[str, str]
    entry: str = ENTRY
    function: str = "run"
    destination_passing: bool = False

    @functools.cached_property
    def id(self) -> str:
        return content_hash(json.dumps(self.model_dump(), sort_keys=True), 16)

    @property
    def entry_is_imported(self) -> bool:
        """By another of its files, so that it must keep its name."""
        stem = re.escape(PurePosixPath(self.entry).stem)
        others = (text for path, text in self.files.items() if path != self.entry and path.endswith(".py"))
        return any(re.search(rf"(?m)^[ \t]*(from|import) .*\b{stem}\b", text) for text in others)

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")


class _File(Written):
    path: str = Field(min_length=1)
    content: str = ""  # if empty, the file lies beside the solution


class _CompileOptions(Written):
    is_closed = True

    cflags: list[str] = []
    cuda_cflags: list[str] = ["-O3", "--use_fast_math"]
    ld_flags: list[str] = ["-lcuda"]


class _Spec(Written):
    misplaced = MappingProxyType({"flags$": 'it belongs in "compile_options"'})

    entry_point: str
    destination_passing_style: bool = True
    compile_options: _CompileOptions | None = None
    binding: Literal["torch"] | None = None


class _Solution(Written):
    misplaced = MappingProxyType({"^destination_passing|^compile_options": 'it belongs in "spec"'})

    name: str = ""
    spec: _Spec
    sources: list[_File] = Field(min_length=1, max_length=MAX_FILES)


def load_candidate(path: Path) -> Candidate:
    path = path / ENTRY if path.is_dir() else path
    if path.suffix == ".json":
        return _read_solution(path)
    if path.suffix != ".py":
        raise InputError(f"{path} is not a candidate: expected a .py file or a solution.json")

    def read(name: str) -> str | None:
        return read_text(path.parent / name) if name == path.name or os.path.isfile(path.parent / name) else None

    files = gather(path.name, read)
    defined = set(re.findall(r"(?m)^(?:def )?(run|custom_kernel)\b", files[path.name]))
    function = "custom_kernel" if defined == {"custom_kernel"} else "run"  # GPU Mode's name for it
    return Candidate(files=files, entry=path.name, function=function)


def _read_solution(path: Path) -> Candidate:
    solution = read_json(_Solution, path)
    files = {}
    for source in solution.sources:
        name = PurePosixPath(source.path)
        if name.is_absolute() or ".." in name.parts or not name.name or "\0" in source.path:
            raise InputError(f"{path}: field sources: {source.path!r} is not a path inside the solution")
        beside = not source.content and (path.parent / name).is_file()
        files[str(name)] = read_text(path.parent / name) if beside else source.content
    written, _, function = solution.spec.entry_point.partition("::")
    entry = str(PurePosixPath(written))
    if entry not in files:
        raise InputError(f"{path}: field spec.entry_point: {entry!r} is not among the sources")
    if not (function := function or "run").isidentifier():
        raise InputError(f"{path}: field spec.entry_point: {function!r} is not a function's name")
    if PurePosixPath(entry).suffix in CPP_SUFFIXES:
        files = _wrapped(files, function, solution.spec.compile_options)
        entry = ENTRY
        function = "run"
    elif not entry.endswith(".py"):
        raise InputError(f"{path}: field spec.entry_point: {entry!r} is not Python, C++ or CUDA")
    passing = solution.spec.destination_passing_style
    return Candidate(files=files, entry=entry, function=function, destination_passing=passing)


def _wrapped(files: dict[str, str], function: str, options: _CompileOptions | None) -> dict[str, str]:
    """C++ sources as a Python candidate that builds them, so that nothing else needs to know the difference."""
    flags = options.model_dump() if options else {"cflags": [], "cuda_cflags": [], "ld_flags": []}
    folder = f"sources_{content_hash(json.dumps([files, flags], sort_keys=True), 16)}"
    builder = (Path(__file__).parent / "extension.py").read_text(encoding="utf-8")
    entry = f"{builder}\n\nrun = build(Path(__file__).parent / {folder!r}, **{flags!r}).{function}\n"
    return {ENTRY: entry} | {f"{folder}/{name}": text for name, text in files.items()}


class Extension(NamedTuple):
    files: dict[str, str]
    entry: str  # the file that binds the function
    function: str
    flags: dict[str, list[str]]


def unwrapped(candidate: Candidate) -> Extension | None:
    """The C++ solution that a candidate was made from, if it was made from one."""
    last_line = candidate.files[candidate.entry].rstrip().rpartition("\n")[2]
    found = re.fullmatch(r"run = build\(Path\(__file__\).parent / '(sources_\w+)', \*\*(\{.*\})\)\.(\w+)", last_line)
    if not found:
        return None
    prefix = f"{found[1]}/"
    files = {name.removeprefix(prefix): text for name, text in candidate.files.items() if name.startswith(prefix)}
    entries = [name for name in files if name.endswith(CPP_SUFFIXES)]
    entry = max(entries, key=lambda name: "PYBIND11_MODULE" in files[name])
    return Extension(files, entry, found[3], ast.literal_eval(found[2]))


def solution_name(path: Path) -> str:
    return (path.suffix == ".json" and read_json(_Solution, path).name) or path.stem
