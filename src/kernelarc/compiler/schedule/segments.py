"""Splits a program at the kernels that a compiler cannot see into."""

import itertools
import operator
from collections.abc import Callable

from torch.fx import Node

from kernelarc.compiler.effects import is_mutation, is_unknown, may_alias
from kernelarc.compiler.ir import (
    RETURNED_VIEW,
    Kernel,
    argument,
    operation,
    size_expression,
    tensor_argument,
    updated,
    value,
)
from kernelarc.compiler.program import Program

BETWEEN_RUNS = "between runs"  # in the `meta` of a view that only kernels or the caller use
AS_IT_IS = "as it is"  # in that of an ATen call which the compiler must not get
_FACTORISATIONS = ("geqrf", "linalg_qr", "linalg_cholesky_ex", "linalg_lu_factor_ex", "_linalg_eigh", "_linalg_svd")
# Words in the names of calls for which, even alone, Inductor's kernel is faster than PyTorch's.
_SLOW_ALONE = {"norm", "softmax", "logsumexp", "mean", "var", "pool1d", "pool2d", "pool3d", "upsample", "cat"}
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm"}
_CONVOLUTIONS = {
    "convolution",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
}


def body(program: Program) -> list[Node]:
    """The calls made on every run."""
    calls = [node for node in program.nodes if node.op == "call_function" and node.target is not size_expression]
    return [node for node in calls if not node.meta.get("hoisted")]


def _is_fusable(node: Node) -> bool:
    if node.target is operator.getitem or operation(node) in _FACTORISATIONS:
        return False
    return is_mutation(node) or not may_alias(node) or operation(node) in ("to", "contiguous")


def _is_left_to_a_library(node: Node) -> bool:
    name = operation(node)
    return name in _PRODUCTS or name in _CONVOLUTIONS or "scaled_dot_product" in name


def is_generated(node: Node) -> bool:
    """Whether Inductor would write code for this ATen call, and so might fuse it."""
    return _is_fusable(node) and not (_is_left_to_a_library(node) or _is_opaque(node))


def _is_slow_alone(node: Node) -> bool:
    if operation(node) in ("contiguous", "clone"):  # a transposing copy
        return value(tensor_argument(node, 0)).stride()[-1:] != value(node).stride()[-1:]
    return not _SLOW_ALONE.isdisjoint(operation(node).split("_"))


def _gains_from_compiling(run: list[Node]) -> bool:
    calls = list(filter(_is_fusable, run))
    generated = [node for node in calls if not _is_left_to_a_library(node)]
    can_fuse = len(calls) > 1 and any(operation(node) != "contiguous" for node in generated)
    return can_fuse or any(map(_is_slow_alone, generated))


def compilable_runs(program: Program) -> list[list[Node]]:
    """Runs of ATen calls with something to fuse. A program's only run always counts: one call can be many kernels."""
    calls = [node for node in body(program) if not node.meta.get(RETURNED_VIEW)]
    groups = [(opaque, list(run)) for opaque, run in itertools.groupby(calls, opaque_in(program))]
    runs = [run for opaque, run in groups if not opaque]
    if len(groups) == 1:
        return [run for run in runs if any(map(_is_fusable, run))]
    return [_without_last_views(run) for run in runs if _gains_from_compiling(run)]


def _without_last_views(run: list[Node]) -> list[Node]:
    """Such as the next kernel's transposed weight, which a compiled function is slow to return."""
    own: set[Node] = set()
    end = 0
    for position, node in enumerate(run):
        if _is_fusable(node) or not own.isdisjoint(node.all_input_nodes):
            own.add(node)
            end = position + 1
    return run[:end]


def opaque_in(program: Program) -> Callable[[Node], bool]:
    """Returns the test for the calls that its compiler does not get."""
    if not program.target.is_gpu:
        return _is_opaque
    return lambda node: _is_opaque(node) or _is_fused_attention(node)


def _is_opaque(node: Node) -> bool:
    """A kernel's results are taken out of their list at once, so that a run is given only tensors."""
    if node.target is operator.getitem:
        return _is_opaque(tensor_argument(node, 0))
    if node.target is updated:
        return _is_opaque(tensor_argument(node, 1))
    if isinstance(node.target, Kernel) or is_unknown(node):
        return True
    return any(map(node.meta.get, (BETWEEN_RUNS, AS_IT_IS, RETURNED_VIEW)))


def _is_fused_attention(node: Node) -> bool:
    """Whether PyTorch has one kernel for it. Inductor would call the same one, on dense copies of its operands."""
    if operation(node) != "scaled_dot_product_attention" or value(node).ndim != 4:
        return False
    return not argument(node, "enable_gqa") or argument(node, "attn_mask") is None


def reads(run: list[Node]) -> list[Node]:
    inside = set(run)
    return list(dict.fromkeys(operand for node in run for operand in _operands(node) if operand not in inside))


def _operands(node: Node) -> list[Node]:
    """A size is written out where it is used, so it stands for the tensors that it is read from."""
    direct = node.all_input_nodes
    return [found for one in direct for found in (one.all_input_nodes if one.target is size_expression else [one])]


def results(run: list[Node]) -> list[Node]:
    inside = set(run)
    return [node for node in run if not inside.issuperset(node.users)]
