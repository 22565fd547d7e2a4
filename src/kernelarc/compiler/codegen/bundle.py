"""The files of `runtime/` and `kernels/` that generated candidates carry with them."""

import ast
import functools
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from kernelarc.problem.candidate import content_hash
from kernelarc.problem.gathering import parse

_ROOT = Path(__file__).parents[2]
_CUDA_SUFFIXES = (".cu", ".cuh")
_SOURCES = {
    path.relative_to(_ROOT).as_posix(): path.read_text(encoding="utf-8")
    for folder in ("kernels", "runtime")
    for path in sorted((_ROOT / folder).rglob("[!.]*"))
    if path.suffix in (".py", *_CUDA_SUFFIXES) and path.stem != "__init__"
}
# Named by content, so that exports from different releases can share a process. It is a namespace package,
# so that exports from one release can too, whichever of its files each carries.
PACKAGE = f"lib_{content_hash(''.join(_SOURCES.values()))}"
# A plan imports a kernel's module by its last name, so no variable may have that name.
KERNEL_MODULES = frozenset(Path(path).stem for path in _SOURCES if path.startswith("kernels/") and path.endswith(".py"))
_CARRIED = re.compile(r"((?:lib|edited)_[0-9a-f]{8})/")
_INCLUDE = re.compile(r'^\s*#\s*include\s+"(.+)"', re.MULTILINE)


def _named_by_python(source: str) -> Iterator[str]:
    """Yields the relative paths that its relative imports may mean, and those of the CUDA files that it names."""
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            place = posixpath.join(*[".."] * (node.level - 1), ".", *(node.module or "").split("."))
            yield f"{place}.py"
            yield from (posixpath.join(place, f"{alias.name}.py") for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(_CUDA_SUFFIXES):
            yield node.value


@functools.cache
def _needed_by(path: str) -> list[str]:
    names = _named_by_python(_SOURCES[path]) if path.endswith(".py") else _INCLUDE.findall(_SOURCES[path])
    paths = (posixpath.normpath(posixpath.join(posixpath.dirname(path), name)) for name in names)
    return [found for found in paths if found in _SOURCES]


def bundled_files(modules: set[str]) -> dict[str, str]:
    """Returns the files of these modules, with all that they import or include."""
    waiting = [f"{module.replace('.', '/')}.py" for module in modules]
    found: set[str] = set()
    while waiting:
        path = waiting.pop()
        if path not in found:
            found.add(path)
            waiting += _needed_by(path)
    return {f"{PACKAGE}/{path}": _SOURCES[path] for path in sorted(found)}


def renamed_if_edited(files: dict[str, str]) -> dict[str, str]:
    """An author may edit a carried package. Under its old name, Python would take it for the original."""
    originals = {f"{PACKAGE}/{path}": text for path, text in _SOURCES.items()}
    for package in sorted({found[1] for path in files if (found := _CARRIED.match(path))}):
        own = {path: text for path, text in files.items() if path.startswith(f"{package}/")}
        if not own.items() <= originals.items():
            name = f"edited_{content_hash(''.join(own[path] for path in sorted(own)))}"
            files = {path.replace(package, name): text.replace(package, name) for path, text in files.items()}
    return files
