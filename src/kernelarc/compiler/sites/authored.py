"""Puts authors' kernels in the places that a recipe's `sites` choose them for."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import FROM_INPUTS, Code, Foreign, value
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites.places import Place, PlaceFinder
from kernelarc.problem.candidate import Candidate, content_hash
from kernelarc.problem.one_file import embedding
from kernelarc.problem.recipe import Knobs
from kernelarc.problem.structure import Structure

_CALL = Foreign("kernels.authored", "site", None)  # type: ignore[arg-type]


class AuthoredKernels(NamedTuple):
    structures: Sequence[Structure]
    source_of: Callable[[str], Candidate]  # of a choice

    def offer_to(self, programs: Iterable[Program]) -> None:
        """Every later copy of these programs can then be given them."""
        for program in programs:
            program.findings[AuthoredKernels] = self


def use_authored_kernels(program: Program, choices: Knobs) -> bool:
    """Says whether it placed any. Of places that overlap, the largest is taken."""
    kernels: AuthoredKernels | None = program.findings.get(AuthoredKernels)
    if not kernels:
        return False
    finder = PlaceFinder(program)
    places = [place for structure in kernels.structures for place in finder.find(structure) if place.key in choices]
    functions: dict[str, Code] = {}
    replaced: dict[Node, Node] = {}
    taken: set[Node] = set()
    for place in sorted(places, key=lambda place: -len(place.calls)):
        inputs = [replaced.get(node, node) for node in place.inputs]
        if not taken.isdisjoint(place.results) or not replaced.keys().isdisjoint(place.calls):
            continue
        if len(place.results) > 1 and _depend_on(inputs, place.results):
            continue
        choice = str(choices[place.key])
        if choice not in functions:
            functions[choice] = _carry(program, kernels.source_of(choice))
        replaced |= _replace(program, place, functions[choice], inputs)
        taken.update(place.calls)
    if replaced:
        program.prune()
        program.restore_order()
    return bool(replaced)


def _depend_on(nodes: Sequence[Node], others: Sequence[Node]) -> bool:
    ancestors = set(nodes)
    waiting = list(nodes)
    while waiting:
        found = set(waiting.pop().all_input_nodes) - ancestors
        ancestors |= found
        waiting += found
    return not ancestors.isdisjoint(others)


def _carry(program: Program, kernel: Candidate) -> Code:
    """Adds the kernel to the plan's files as one module, and returns its function."""
    module = f"site_{content_hash(kernel.id)}"
    if len(kernel.files) == 1:
        program.files[f"{module}.py"] = kernel.files[kernel.entry]
        return Code(f"{module}.{kernel.function}")
    program.files[f"{module}.py"] = embedding(kernel.files, kernel.entry, "kernel")
    return Code(f"{module}.kernel.{kernel.function}")


def _replace(program: Program, place: Place, function: Code, inputs: list[Node]) -> dict[Node, Node]:
    made = [torch.empty_like(value(node), memory_format=torch.contiguous_format) for node in place.results]
    known = {FROM_INPUTS: True, "device": program.target.device}
    replaced = {}
    with program.before(max(place.results)):
        call = program.call(_CALL, function, inputs, *place.sizes, like=made)  # type: ignore[arg-type]
        call.meta |= known
        for position, old in enumerate(place.results):
            replaced[old] = program.call(operator.getitem, call, position, like=made[position])
            replaced[old].meta |= known
            old.replace_all_uses_with(replaced[old])
    return replaced
