"""Several files as one, for formats that take no more. Their text stays readable."""

import ast
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from kernelarc.problem.gathering import parse

_LOADERS = [Path(__file__).parents[1] / "runtime" / "imports" / name for name in ("isolated.py", "unpacking.py")]
_RUNTIME = Path(__file__).parents[1] / "runtime"


def quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace("\r", "\\r").replace("\0", "\\x00")
    inner = escaped.rstrip("'")
    ending = "\\'" * (len(escaped) - len(inner))
    return "'''" + inner.replace("'''", "\\'\\'\\'") + ending + "'''"


def with_bridge(source: str, *others: str) -> str:
    """And `others` of the runtime's files. Whoever reads the start of the result sees the user's code."""
    texts = [(_RUNTIME / f"{name}.py").read_text(encoding="utf-8") for name in ("bridge", *others)]
    return "\n\n".join([source, *texts, "import inspect\n\n"])


def embedding(files: Mapping[str, str], entry: str, name: str) -> str:
    """Source that imports the `entry` file as `name`. That file comes first."""
    rows = "".join(f"{path!r}: {quoted(files[path])},\n\n" for path in sorted(files, key=lambda path: path != entry))
    module = ".".join(PurePosixPath(entry).with_suffix("").parts)
    loaders = "\n\n".join(path.read_text(encoding="utf-8") for path in _LOADERS)
    return f"FILES = {{\n{rows}}}\n\n{loaders}\n\n{name} = import_apart(unpacked(FILES), {module!r})\n"


def embedded_files(source: str) -> dict[str, str]:
    """The files that `embedding` put in the source, with its entry first; none if it is any other source."""
    if not source.startswith("FILES = {\n") or "import_apart(unpacked(FILES), " not in source:
        return {}
    assignment = parse(source).body[0]
    assert isinstance(assignment, ast.Assign)
    return dict(ast.literal_eval(assignment.value))
