"""Which files belong to a Python candidate: what it imports, the CUDA files that it names, and what those include."""

import ast
import posixpath
import re
import threading
from collections.abc import Callable
from pathlib import Path

from kernelarc.problem.errors import InputError

MAX_FILES = 200
MAX_SOURCE = 1_000_000  # characters, in all of an author's files
CPP_SUFFIXES = (".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c", ".h", ".hpp")
CUDA_HELPER = "kernelarc_cuda.py"
_QUOTED = re.compile(rf"""["']([\w./-]{{1,200}}(?:{"|".join(map(re.escape, CPP_SUFFIXES))}))["']""")
_PARSING = threading.Lock()


def parse(source: str) -> ast.Module:
    with _PARSING:  # on Python 3.11 `ast.parse` fails when two threads call it at once
        return ast.parse(source)


def cuda_helper() -> str:
    return (Path(__file__).parents[1] / "runtime" / "cuda" / "nvrtc.py").read_text(encoding="utf-8")


def gather(entry: str, read: Callable[[str], str | None]) -> dict[str, str]:
    """`read` gives the text at a relative path, or None if there is no such file."""
    files: dict[str, str] = {}
    pending = [entry]
    while pending:
        name = posixpath.normpath(pending.pop())
        if name in files or name.startswith(("/", "../")):
            continue
        if (text := read(name)) is None and name == CUDA_HELPER:
            text = cuda_helper()
        if text is None:
            continue
        if len(files) == MAX_FILES:
            raise InputError(f"{entry} needs more than the limit of {MAX_FILES} local files")
        files[name], folder = text, posixpath.dirname(name)
        pending += [path for quoted in _QUOTED.findall(text) for path in (quoted, posixpath.join(folder, quoted))]
        for parts in _imports(text, folder) if name.endswith(".py") else ():
            stems = ["/".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
            pending += [stem + ending for stem in stems for ending in (".py", "/__init__.py")]
    return files


def _imports(source: str, folder: str) -> list[list[str]]:
    try:
        nodes = list(ast.walk(parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []  # the guard gives the verdict on syntax
    package = folder.split("/") if folder else []
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            modules += [[*base, alias.name] for alias in node.names]
    return modules
