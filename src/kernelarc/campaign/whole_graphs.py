"""A whole problem as a site, so that a kernel written for it can enter the library too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelarc.agents.space import Space
from kernelarc.campaign.cutting import site_name
from kernelarc.compiler.codegen.expressions import ExpressionWriter
from kernelarc.compiler.codegen.site_reference import site_reference
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites.connected import can_be_replaced
from kernelarc.compiler.sites.places import place_of
from kernelarc.problem.structure import MAX_CALLS
from kernelarc.runtime.torch_compat.core import pytree
from kernelarc.store.records import WholeGraph


def _whole_graph(program: Program, inputs: list[Any], names: Sequence[str]) -> WholeGraph | None:
    """None unless it is ATen calls alone, which read every tensor and return tensors of their own."""
    calls = [node for node in program.nodes if node.op == "call_function"]
    if program.is_bucketed or not 0 < len(calls) <= MAX_CALLS or not all(map(can_be_replaced, calls)):
        return None
    returned: Any = program.output.args[0]
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    are_calls = all(isinstance(result, Node) and result.op == "call_function" for result in results)
    placeholders = [node for node in program.nodes if node.op == "placeholder"]
    if program.floats_on_device or not (are_calls and all(node.users for node in placeholders)):
        return None
    place = place_of(calls, results)
    reference = site_reference(place, program, names)
    by_path = {node.meta["path"]: node for node in placeholders}
    arguments = pytree.tree_map_with_path(
        lambda at, leaf: by_path[at] if isinstance(leaf, torch.Tensor) else leaf, inputs
    )
    writer = ExpressionWriter(dict(zip(place.inputs, reference.parameters, strict=False)), program.target.device)
    return WholeGraph(
        name=site_name(place),
        structure=place.structure,
        reference=reference.source,
        parameters=", ".join(reference.parameters),
        arguments=", ".join(map(writer.value, arguments)),
    )


def whole_graphs(space: Space, names: Sequence[str]) -> list[WholeGraph]:
    """Returns the distinct ones among the problem's shapes. `names` are those of its inputs."""
    if len(space.programs) != space.shape_count:  # it trains, or has graph breaks
        return []
    found: dict[str, WholeGraph] = {}
    for index, (program, shape) in enumerate(zip(space.programs, space.shapes, strict=True)):
        if whole := _whole_graph(program, shape.seen.inputs, names):
            known = found.get(whole.structure.key, whole)
            found[whole.structure.key] = known.model_copy(update={"shapes": (*known.shapes, index)})
    return list(found.values())
