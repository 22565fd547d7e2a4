"""Rows that are added into a large table of zeros, as for an embedding's gradient, without that table.

    table = zeros(classes, width).index_put([tokens], rows, accumulate=True)
    result = other + table.bfloat16()

Each token's rows are added up in a small table. The pointwise calls after it then look their rows up there.
"""

from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, has_fixed_sizes, operation, value
from kernelarc.compiler.move import Move
from kernelarc.compiler.program import Program
from kernelarc.problem.recipe import Knobs

_MASKED = "_unsafe_masked_index_put_accumulate"  # whose indices may lie anywhere if its mask hides them
_READERS = ("to", "_to_copy", "add", "mul")
_LEAST_RATIO = 4  # of the table's rows to those that are added
_LEAST_BYTES = 32 << 20  # a smaller table is quicker than the launches that replace it


def _tokens_of(node: Node) -> Node | None:
    """Returns the indices of such a scatter."""
    name = operation(node)
    if not (name == _MASKED or (name in ("index_put", "_unsafe_index_put") and argument(node, "accumulate"))):
        return None
    table = argument(node, "self")
    tokens, *further = argument(node, "indices")
    is_zeros = operation(table) in ("zeros", "new_zeros") or (operation(table) == "full" and table.args[1] == 0)
    if further or not (is_zeros and has_fixed_sizes(node) and value(tokens).dtype == torch.int64):
        return None
    is_sparse = len(value(table)) >= _LEAST_RATIO * value(tokens).numel() and value(table).nbytes >= _LEAST_BYTES
    return tokens if is_sparse and all(operation(user) in _READERS for user in node.users) else None


def _compact(program: Program, node: Node, tokens: Node) -> Node:
    classes, *rest = value(node).shape
    count = value(tokens).numel()
    device = node.meta.get("device") or program.target.device

    def made(target: Any, *args: Any, dtype: torch.dtype = torch.int64) -> Node:
        return program.call(target, *args, dtype=dtype, device=device, like=target(*args, dtype=dtype, device="meta"))

    if operation(node) == _MASKED:
        tokens = program.call(aten.clamp.default, tokens, -classes, classes - 1)
    places = program.call(aten.reshape.default, made(aten.arange.default, count), list(value(tokens).shape))
    # Any one of a token's places serves. A class that is no token gets the last row, which stays zero.
    slots = program.call(aten.index_put.default, made(aten.full.default, [classes], count), [tokens], places)
    table = made(aten.full.default, [count + 1, *rest], 0, dtype=value(node).dtype)
    indices = [program.call(aten.index.Tensor, slots, [tokens])]
    arguments = [indices if isinstance(one, list | tuple) else one for one in node.args[1:]]
    sums = program.call(node.target, table, *arguments, like=value(table), **node.kwargs)
    return program.call(aten.index.Tensor, sums, [slots])


def _use_small_tables(program: Program, _: Knobs) -> bool:
    found = [node for node in program.nodes if _tokens_of(node)]
    for node in found:
        with program.before(node):
            result = _compact(program, node, argument(node, "indices")[0])
        program.replace(node, result)
    return bool(found)


COMPACT_SCATTERS = Move(
    "compact_scatters",
    "an embedding's gradient is summed in a table of the batch's own tokens, and not in one of all",
    _use_small_tables,
    runs_on=lambda target: target.is_gpu,
)
