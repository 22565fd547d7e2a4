"""Plans behind a shape gate, as one self-contained candidate."""

import ast
import collections
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from kernelarc.compiler.codegen.bundle import PACKAGE, bundled_files
from kernelarc.compiler.codegen.layout import wrapped
from kernelarc.compiler.codegen.plan import Plan
from kernelarc.compiler.codegen.signatures import described_source
from kernelarc.problem.candidate import ENTRY, Candidate, content_hash
from kernelarc.problem.gathering import parse

_DOCSTRING = '"""Written by KernelArc. `run` sends each tuned shape to its plan, and any other to the reference."""'
_FINDING_ITS_FILES = """if (_folder := str(Path(__file__).resolve().parent)) not in sys.path:
    sys.path.append(_folder)"""
_NAMES = {
    "runtime.dispatch.gate": "Dispatcher, signature",
    "runtime.dispatch.differentiable": "differentiable",
    "runtime.inductor.jit": "compiled",
    "runtime.dispatch.buckets": "Bucket, WarmUp",
    "runtime.inductor.aoti": "compiled_ahead",
    "runtime.cuda.cuda_graph": "graphed, graphed_with_state, graphed_with_updates",
    "runtime.cuda.streams": "Branches",
    "runtime.imports.isolated": "import_apart",
    "runtime.dispatch.substitute": "laid_out, settings_of, substitute",
}


class Route(NamedTuple):
    name: str
    comment: str
    signature: tuple[Any, ...]
    plan: Plan | None
    bucket: str = ""  # its entry in the dispatcher's buckets, if it serves more than one signature


def outside_module(candidate_id: str) -> str:
    """The name under which a result carries a candidate that KernelArc did not write."""
    return f"source_{content_hash(candidate_id)}"


def outside_plan(
    name: str, candidate: Candidate, parameters: Sequence[str], outputs: Sequence[Any], device: str
) -> Plan:
    """Calls a candidate that KernelArc did not write. `outputs` are the dtypes and shapes it may want passed in."""
    module = outside_module(candidate.id)
    source = f"{name} = {module}.{candidate.function}"
    if candidate.destination_passing:
        listed = ", ".join(parameters)
        made = ", ".join(f"torch.empty({shape}, dtype=torch.{dtype}, device={device!r})" for dtype, shape in outputs)
        returned = "outputs[0]" if len(outputs) == 1 else "tuple(outputs)"
        call = f"{module}.{candidate.function}({listed}, *outputs)"
        source = f"def {name}({listed}):\n    outputs = [{made}]\n    {call}\n    return {returned}"
    if len(candidate.files) == 1:
        return Plan(source, files={f"{module}.py": candidate.files[candidate.entry]}, imports={module})
    # In a folder of its own, since another shape's source may have other files of the same names.
    entry = PurePosixPath(candidate.entry).with_name(f"{module}.py")
    files = {f"{module}/{entry if path == candidate.entry else path}": text for path, text in candidate.files.items()}
    if candidate.entry_is_imported:
        files[f"{module}/{candidate.entry}"] = candidate.files[candidate.entry]
    loading = f"import_apart(Path(_folder, {module!r}), {'.'.join(entry.with_suffix('').parts)!r})"
    return Plan(source, files=files, modules={"runtime.imports.isolated"}, definitions={module: loading})


def _bundle_imports(modules: set[str], used: set[str]) -> list[str]:
    names: dict[str, list[str]] = collections.defaultdict(list)
    for module in sorted(modules):
        if module in _NAMES:
            names[module] += _NAMES[module].split(", ")
        else:
            package, _, name = module.rpartition(".")
            names[package].append(name)
    needed = {place: [name for name in names[place] if name in used] for place in sorted(names)}
    return [f"from {PACKAGE}.{place} import {', '.join(listed)}" for place, listed in needed.items() if listed]


def _opening(code: str, imports: Sequence[str], modules: set[str], definitions: dict[str, str]) -> str:
    """Returns what stands before the code, with only the imports that are used."""
    assignments = [f"{name} = {text}" for name, text in definitions.items()]
    used = {node.id for node in ast.walk(parse("\n".join([*assignments, code]))) if isinstance(node, ast.Name)}
    paragraphs = [
        [_DOCSTRING],
        ["import functools" if "functools" in used else "", "import sys", "from pathlib import Path"],
        ["import torch" if used & {"torch", "aten"} else "", "import torch.nn.functional as F" if "F" in used else ""],
        [_FINDING_ITS_FILES],
        [*imports, *_bundle_imports(modules, used)],
        ["aten = torch.ops.aten" if "aten" in used else "", *assignments],
    ]
    return "\n\n".join("\n".join(filter(None, lines)) for lines in paragraphs if any(lines))


def _table_row(route: Route) -> str:
    inputs = ", ".join(map(described_source, route.signature))
    return f"    ({inputs}{',' if len(route.signature) == 1 else ''}): {route.name},"


def _dispatcher(routes: Sequence[Route]) -> str:
    rows = [_table_row(route) for route in routes if not route.bucket]
    table = "\n".join(["{", *rows, "}"]) if rows else "{}"
    if not (buckets := [route.bucket for route in routes if route.bucket]):
        return f"PLANS = Dispatcher({table})"
    return "\n".join([f"PLANS = Dispatcher({table}, warm_up=WARM_UP, buckets=[", *buckets, "])"])


def _comment(text: str) -> str:
    printable = "".join(character if " " <= character <= "~" else " " for character in text)
    return f"# {' '.join(printable.split())}"


def _entry_points(parameters: Sequence[str], gated: Sequence[int], trains: bool) -> list[str]:
    """A plan that trains is a forward pass that autograd can follow. The last parameter is for the backward pass."""
    listed = ", ".join(parameters[:-1] if trains else parameters)
    describing = f"described = signature({', '.join(parameters[index] for index in gated)})"
    if trains:
        describing = f"with torch.no_grad():\n        {describing}"
    finding = f"    {describing}\n    plan = PLANS.plan(described, {listed})"
    if not trains:
        return [f"def run({listed}):\n{finding}\n    return (plan or reference.run)({listed})\n"]
    everything = ", ".join(parameters)
    return [
        "def untuned(*inputs):\n    return reference.forward(*inputs)",
        f"def forward({listed}):\n{finding}\n    return (plan or untuned)({listed})",
        f"def run({everything}):\n{finding}\n"
        f"    return reference.step(plan, {everything}) if plan else reference.run({everything})\n",
    ]


def assemble(
    routes: Sequence[Route], reference: str, parameters: Sequence[str], gated: Sequence[int], trains: bool = False
) -> Candidate:
    plans = [route.plan for route in routes if route.plan]
    has_buckets = any(route.bucket for route in routes)
    modules = {"runtime.dispatch.gate"}.union(*(plan.modules for plan in plans))
    if has_buckets:
        modules.add("runtime.dispatch.buckets")
    fallback = f"reference_{content_hash(reference)}"
    sections = [f"{_comment(route.comment)}\n{route.plan.source}" for route in routes if route.plan]
    code = "\n\n\n".join([*sections, _dispatcher(routes), *_entry_points(parameters, gated, trains)])
    imports = sorted(
        [f"import {fallback} as reference", *{f"import {name}" for plan in plans for name in plan.imports}]
    )
    definitions = {"WARM_UP": "WarmUp()"} if has_buckets else {}
    definitions |= {name: text for plan in plans for name, text in plan.definitions.items()}
    source = wrapped(f"{_opening(code, imports, modules, definitions)}\n\n\n{code}")
    files = {path: text for plan in plans for path, text in plan.files.items()} | bundled_files(modules)
    return Candidate(files={ENTRY: source, f"{fallback}.py": reference} | files)
