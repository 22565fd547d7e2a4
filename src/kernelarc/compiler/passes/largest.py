"""A tensor's largest magnitude by one pass, and once, however many quantisers ask for it."""

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, aten, has_fixed_sizes, is_tensor, operation, tensor_argument, value
from kernelarc.compiler.patterns.formula_reader import KEEP_ORDER, is_largest_norm, reduced_axes
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program
from kernelarc.ops.quantised import LARGEST

_LARGEST = Kernel("kernels.quantised.quantiser", "largest", LARGEST)


def _before_moves(node: Node) -> Node:
    """Returns the earliest tensor that has the same numbers."""
    while operation(node) in ("permute", "expand", "repeat", *KEEP_ORDER) or (
        node.target is aten.to.dtype and _widens(node)
    ):
        node = tensor_argument(node, 0)
    return node


def _widens(cast: Node) -> bool:
    return value(cast).dtype == torch.float32 and value(tensor_argument(cast, 0)).dtype in DTYPES


def measured_tensors(program: Program) -> dict[Node, Node]:
    """Returns for each call that gives a whole tensor's largest magnitude that tensor."""
    found = {}
    for node in program.nodes:
        if node.target is _LARGEST:
            found[node] = tensor_argument(node, 0)
        reduction = reduced_axes(node) if is_tensor(node) and has_fixed_sizes(node) else None
        if not reduction or value(node).numel() != 1 or value(node).dtype not in DTYPES:
            continue
        source = _before_moves(reduction[0])
        if operation(source) == "abs":
            source = _before_moves(tensor_argument(source, 0))
        elif not is_largest_norm(node):
            continue
        if value(source).dtype in DTYPES and has_fixed_sizes(source) and value(source).numel() > 1:
            found[node] = source
    return found


def measure_once(program: Program) -> None:
    calls: dict[Node, Node] = {}
    for node, source in reversed(measured_tensors(program).items()):
        with program.before(node):
            if source in calls:
                node.prepend(calls[source])
            else:
                calls[source] = program.call(_LARGEST, source)
            largest = shaped(program, program.cast(calls[source], value(node).dtype), value(node).shape)
        program.replace(node, largest)
