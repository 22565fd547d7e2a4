"""Results as a package that needs no KernelArc."""

import ast
import json
import keyword
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelarc.api.loading import FUNCTION, is_reference
from kernelarc.compiler.codegen.bundle import PACKAGE, bundled_files
from kernelarc.export.building import campaign_kernels
from kernelarc.export.formats import measured_result
from kernelarc.export.writing import write_folder
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.gathering import parse
from kernelarc.runtime.interface import Interface
from kernelarc.runtime.package import INTERFACE
from kernelarc.store.folder import read_campaign

_PACKAGE = '''"""Written by KernelArc. It needs torch, and what its plans import.

    import {name}

    faster = {name}.apply(original)  # a module is changed in place, and keeps its class and its `state_dict`
    {name}.fallbacks()  # how many calls had no plan, and ran the original
    {name}.undo(module)

Each subfolder has plans in `solution.py`, and in `interface.json` the digests of the graphs that they belong to.
"""

from pathlib import Path

from ._runtime.package import Package

__all__ = ["apply", "fallbacks", "undo"]

_RESULTS = {{
{results}}}
_package = Package(Path(__file__).parent, _RESULTS)
apply = _package.apply
fallbacks = _package.fallbacks
undo = _package.undo
'''
_JSON_WIDTH = 100  # which leaves room for a key


class Packaged(NamedTuple):
    result: Candidate
    interface: Interface
    campaign: Path


def _packaged_files(result: Candidate) -> dict[str, str]:
    """The user's own code is the fallback, so its saved copy stays behind unless a plan runs that."""
    statements = parse(result.files[result.entry]).body
    imports = [one for one in statements if isinstance(one, ast.Import) and one.names[0].asname == "reference"]
    if not imports or any(map(_holds_the_reference, statements)):
        return result.files
    lines = result.files[result.entry].split("\n")
    last = [one for one in statements if isinstance(one, ast.Import | ast.ImportFrom)][-1]
    lines.insert(last.end_lineno or last.lineno, "\nreference = None  # see _runtime/plans.py")
    del lines[imports[0].lineno - 1]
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


def export_package(path: str | os.PathLike[str], results: Mapping[str, Packaged], *, force: bool = False) -> Path:
    """`results` are by the name of their submodule, which is empty for the whole.

    It replaces an earlier package. Without `force`, a file that the user wrote or edited is an InputError.
    """
    folder = Path(path).absolute()
    if not folder.name.isidentifier() or keyword.iskeyword(folder.name):
        raise InputError(f"{folder.name!r} could not be imported: name the folder as you would a module")
    distinct: list[Packaged] = []
    rows = []
    for name, packaged in results.items():
        if packaged not in distinct:
            distinct.append(packaged)
        rows.append(f'    {name!r}: "plans_{distinct.index(packaged)}",\n')
    files: dict[str, str | bytes] = {"__init__.py": _PACKAGE.format(name=folder.name, results="".join(rows))}
    files["_runtime/__init__.py"] = '"""What KernelArc needs in order to run a package."""\n'
    for carried, text in bundled_files({"runtime.package"}).items():
        files[carried.replace(f"{PACKAGE}/runtime", "_runtime")] = text
    for number, (result, interface, campaign) in enumerate(distinct):
        own: dict[str, str | bytes] = {}
        if not is_reference(result):
            own |= _packaged_files(result)
            own |= campaign_kernels(result, campaign)
        files |= {f"plans_{number}/{name}": text for name, text in own.items()}
        files[f"plans_{number}/{INTERFACE}"] = _as_json(interface.as_json()) + "\n"
    write_folder(folder, files, "package", force=force, is_shared=False)
    return folder


def _as_json(value: object, indent: str = "") -> str:
    """Returns JSON with as much on each line as fits."""
    text = json.dumps(value)
    if len(indent + text) <= _JSON_WIDTH or not isinstance(value, list | dict):
        return text
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _as_json(item, inner) for item in value) + f"\n{indent}]"
    items = [f"{inner}{json.dumps(key)}: {_as_json(item, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


def export_campaign(folder: Path, path: Path, *, force: bool = False) -> Path:
    """Writes the package of a campaign that `optimize` or `optimize_model` began."""
    with read_campaign(folder) as store:
        result = measured_result(store)
        problem = store.problem()
        function = store.setting(FUNCTION)
    assert problem
    if problem.origin != "function":
        raise InputError(f"{problem.name} is a problem, and a package stands in for a function: use --format python")
    if function is None:
        raise InputError(f"the campaign in {folder} has no record of its graphs: run `kernelarc.optimize` again")
    packaged = Packaged(result, Interface.from_json(function["interface"]), folder)
    return export_package(path, {"": packaged}, force=force)
