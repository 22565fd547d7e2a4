"""Results as a package that needs no KernelArc."""

import ast
import enum
import keyword
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelarc import runtime
from kernelarc.api.loading import is_reference
from kernelarc.export.writing import write_folder
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.gathering import parse
from kernelarc.runtime.kernel import Kernel
from kernelarc.runtime.package import named

_PACKAGE = '''"""Written by KernelArc. It needs torch, and what its plans import.

    import {name}

    faster = {name}.apply(original)  # a module is changed in place, and keeps its class and its `state_dict`
    {name}.fallbacks()  # how many calls had no plan, and ran the original
    {name}.undo(module)
"""

from pathlib import Path

import torch

from ._runtime.kernel import Interface
from ._runtime.package import Package, Site, named

__all__ = ["apply", "fallbacks", "undo"]

_SITES = [
{sites}]
_package = Package(Path(__file__).parent, _SITES)
apply = _package.apply
fallbacks = _package.fallbacks
undo = _package.undo
'''
_RUNTIME = Path(runtime.__file__).parent


class PackagedKernel(NamedTuple):
    name: str  # of the submodule; empty for the whole
    kernel: Kernel
    result: Candidate


def _as_source(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_source(key)}: {_as_source(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        inner = ", ".join(map(_as_source, value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' if len(value) == 1 else ''})"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, enum.Enum):
        return f"{_as_source(type(value))}[{value.name!r}]"
    if not callable(value):
        return repr(value)
    module = value.__module__ or "builtins"
    for name in (value.__qualname__, value.__name__):  # torch's own functions go by the second
        try:
            if module in sys.modules and named(module, name) is value:
                return f"named({module!r}, {name!r})"
        except AttributeError:
            continue
    raise InputError(f"the package could not import {value.__qualname__}: define it at the top level of a module")


def _site(packaged: PackagedKernel, plans: str) -> str:
    original = packaged.kernel.original
    if isinstance(original, torch.nn.Module) and not packaged.kernel.interface.is_forward:
        raise InputError("the module's hooks or its `__call__` would run twice: optimise its `forward` instead")
    fields = "".join(f"            {k}={_as_source(v)},\n" for k, v in packaged.kernel.interface._asdict().items())
    structure = "".join(f"            {key!r}: {text!r},\n" for key, text in packaged.kernel.structure.items())
    return (
        f"    Site(\n        {packaged.name!r},\n        {plans!r},\n        lambda: Interface(\n{fields}        ),\n"
        f"        {{\n{structure}        }},\n    ),\n"
    )


def _packaged_files(result: Candidate) -> dict[str, str]:
    """The user's own code is the fallback, so its saved copy stays behind unless a plan runs that."""
    statements = parse(result.files[result.entry]).body
    imports = [one for one in statements if isinstance(one, ast.Import) and one.names[0].asname == "reference"]
    if not imports or any(map(_holds_the_reference, statements)):
        return result.files
    lines = result.files[result.entry].split("\n")
    lines[imports[0].lineno - 1] = "reference = None  # see _runtime/kernel.py"
    files = result.files | {result.entry: "\n".join(lines)}
    module = imports[0].names[0].name
    copy = files.pop(f"{module}.py")
    if any(module in text for text in files.values()):  # a candidate from outside may import it too
        files[f"{module}.py"] = copy
    return files


def _holds_the_reference(statement: ast.stmt) -> bool:
    """A function's body looks it up only when called, and by then a kernel has put something else in its place."""
    evaluated = [statement.args, *statement.decorator_list] if isinstance(statement, ast.FunctionDef) else [statement]
    return any(isinstance(node, ast.Name) and node.id == "reference" for part in evaluated for node in ast.walk(part))


def export_package(path: str | os.PathLike[str], kernels: Sequence[PackagedKernel], *, force: bool = False) -> Path:
    """Replaces an earlier package. Without `force`, a file that the user wrote or edited is an InputError."""
    folder = Path(path).absolute()
    if not folder.name.isidentifier() or keyword.iskeyword(folder.name):
        raise InputError(f"{folder.name!r} could not be imported: name the folder as you would a module")
    results = {packaged.result.id: packaged.result for packaged in kernels if not is_reference(packaged.result)}
    homes = {key: f"plans_{number}" for number, key in enumerate(results)}
    sites = "".join(_site(packaged, homes.get(packaged.result.id, "")) for packaged in kernels)
    files = {"__init__.py": _PACKAGE.format(name=folder.name, sites=sites)}
    for file in [*_RUNTIME.glob("*.py"), _RUNTIME / "torch_compat/core.py"]:
        files[f"_runtime/{file.relative_to(_RUNTIME)}"] = file.read_text("utf-8")
    for key, result in results.items():
        files |= {f"{homes[key]}/{name}": text for name, text in _packaged_files(result).items()}
    write_folder(folder, files, "package", force=force, is_shared=False)
    return folder
