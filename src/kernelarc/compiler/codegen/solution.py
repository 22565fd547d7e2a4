"""Plans behind a shape gate, as one self-contained candidate."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from kernelarc.compiler.codegen.bundle import PACKAGE, bundled_files
from kernelarc.compiler.codegen.plan import WIDTH, Plan
from kernelarc.problem.candidate import ENTRY, Candidate, content_hash

_HEAD = '''"""Written by KernelArc. `run` sends each tuned shape to its plan, and any other to the reference."""

import functools
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

if (_folder := str(Path(__file__).resolve().parent)) not in sys.path:
    sys.path.append(_folder)

'''
_NAMES = {
    "runtime.dispatch.gate": "Dispatcher, signature",
    "runtime.dispatch.differentiable": "differentiable",
    "runtime.inductor.jit": "compiled",
    "runtime.dispatch.buckets": "Bucket, WarmUp",
    "runtime.inductor.aoti": "compiled_ahead",
    "runtime.cuda.cuda_graph": "graphed, graphed_with_updates",
    "runtime.cuda.streams": "Branches",
    "runtime.imports.isolated": "import_apart",
    "runtime.dispatch.substitute": "laid_out, substitute",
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


def _import_line(module: str) -> str:
    if module in _NAMES:
        return f"from {PACKAGE}.{module} import {_NAMES[module]}"
    package, _, name = module.rpartition(".")
    return f"from {PACKAGE}.{package} import {name}"


def _table_row(route: Route) -> str:
    if len(row := f"    {route.signature!r}: {route.name},") <= WIDTH:
        return row
    return "\n".join(["    (", *(f"        {item!r}," for item in route.signature), f"    ): {route.name},"])


def _dispatcher(routes: Sequence[Route]) -> str:
    table = "\n".join(["{", *(_table_row(route) for route in routes if not route.bucket), "}"])
    if not (buckets := [route.bucket for route in routes if route.bucket]):
        return f"PLANS = Dispatcher({table})"
    return "\n".join([f"PLANS = Dispatcher({table}, warm_up=WARM_UP, buckets=[", *buckets, "])"])


def _entry_points(parameters: Sequence[str], gated: Sequence[int], trains: bool) -> list[str]:
    """A plan that trains is a forward pass that autograd can follow. The last parameter is for the backward pass."""
    listed = ", ".join(parameters[:-1] if trains else parameters)
    describing = f"key = signature({', '.join(parameters[index] for index in gated)})"
    if trains:
        describing = f"with torch.no_grad():\n        {describing}"
    finding = f"    {describing}\n    plan = PLANS.plan(key, {listed})"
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
    code = "\n\n\n".join(
        f"# {' '.join(re.sub(r'[^ -~]', ' ', route.comment).split())}\n{route.plan.source}"
        for route in routes
        if route.plan
    )
    imports = [f"import {name}" for name in sorted(set().union(*(plan.imports for plan in plans)))]
    imports += [f"import {fallback} as reference", *map(_import_line, sorted(modules))]
    definitions = {"aten": "torch.ops.aten"}
    if has_buckets:
        definitions["WARM_UP"] = "WarmUp()"
    definitions |= {name: text for plan in plans for name, text in plan.definitions.items()}
    sections = [
        _HEAD + "\n".join(imports) + "".join(f"\n\n{name} = {text}" for name, text in definitions.items()),
        code,
        _dispatcher(routes),
        *_entry_points(parameters, gated, trains),
    ]
    files = {path: text for plan in plans for path, text in plan.files.items()} | bundled_files(modules)
    return Candidate(files={ENTRY: "\n\n\n".join(sections), f"{fallback}.py": reference} | files)
