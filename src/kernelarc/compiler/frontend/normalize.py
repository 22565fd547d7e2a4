"""One spelling for each thing that people write in several ways, so that patterns stay short."""

import itertools
import operator
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.frontend.shared_casts import share_casts
from kernelarc.compiler.ir import (
    FROM_INPUTS,
    RETURNED_VIEW,
    argument,
    aten,
    is_number,
    is_size,
    is_symbolic,
    is_tensor,
    operation,
    sole_user,
    tensor_argument,
    value,
)
from kernelarc.compiler.program import Program

_FILLS = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1, "full_like": None, "new_full": None}
_SHAPED_AS = {"reshape_as": aten.reshape.default, "view_as": aten.reshape.default, "expand_as": aten.expand.default}
_AVERAGE_POOLS = {"avg_pool1d": 1, "avg_pool2d": 2, "avg_pool3d": 3}  # and their numbers of axes
_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default)
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit_no_training")


def normalize(program: Program) -> None:
    for node in program.nodes:
        if node.meta.get(RETURNED_VIEW):
            continue
        with program.before(node):
            simpler = _simplify(program, node)
        if simpler is not None:
            node.replace_all_uses_with(simpler)
            node.graph.erase_node(node)
    if not program.saved_outputs:  # a backward pass reads each cast
        share_casts(program)
    program.prune()
    for node in program.nodes:
        is_input = node.op == "placeholder"
        node.meta[FROM_INPUTS] = is_input or any(operand.meta[FROM_INPUTS] for operand in node.all_input_nodes)


def _simplify(program: Program, node: Node) -> Node | None:
    name = operation(node)
    if name == "einsum":
        return _as_matmul(program, node)
    if node.target is aten.cat.default:
        return _as_copy(program, node)
    if node.target is operator.getitem:
        return _as_batch_norm(program, node)
    if not (name and node.args and is_tensor(node.args[0])):
        return None
    source = tensor_argument(node, 0)
    rank = value(source).ndim
    if name in ("detach", "alias", "lift_fresh_copy", "lift_fresh"):
        return source
    if name in _FILLS and all(map(is_size, node.all_input_nodes[1:])) and value(node).is_contiguous():
        fill = argument(node, "fill_value") if _FILLS[name] is None else _FILLS[name]
        made = value(node)
        options = {"dtype": made.dtype, "device": node.meta["device"]}
        # It reads only a shape.
        return program.call(aten.full.default, list(made.shape), fill, like=made, **options)
    if name in _SHAPED_AS and not is_symbolic(value(node).shape):
        return program.call(_SHAPED_AS[name], source, list(value(node).shape), like=value(node))
    if _changes_nothing(node, source):
        return source
    if name == "mul" and (before := _before_silu(node.args[1], value(source))):
        return program.call(aten.silu_backward.default, source, before, like=value(node))
    if name in _AVERAGE_POOLS and _has_one_window(node, _AVERAGE_POOLS[name]):
        return program.call(aten.mean.dim, source, list(range(-_AVERAGE_POOLS[name], 0)), True, like=value(node))
    if name == "dropout" and (argument(node, "p") == 0 or not argument(node, "train")):
        return source
    stays = name == "type_as" and node.meta["device"] == source.meta.get("device")
    if stays or (node.target is aten.to.dtype and len(node.args) == 2 and not node.kwargs):
        return program.cast(source, value(node).dtype)
    if node.target in _PRODUCTS and _is_outer_product(node):
        return program.call(aten.mul.Tensor, *node.args)
    if node.target in (aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default  # the same while strides stay, and still right when a move changes them
    elif name in ("mm", "bmm") and node.target in (aten.mm.default, aten.bmm.default):
        node.target = aten.matmul.default
    elif rank >= 2 and (order := _permutation(node, name, rank)):
        return program.permuted(source, order)
    return None


def _changes_nothing(node: Node, source: Node) -> bool:
    """Whether it scales by 1, as an unused option does, a new tensor that nothing else reads."""
    if node.target not in (aten.mul.Tensor, aten.div.Tensor) or not is_number(node.args[1]) or node.args[1] != 1:
        return False
    is_new = bool(operation(source)) and not may_alias(source)
    return is_new and sole_user(source) is node and value(source).dtype == value(node).dtype


def _has_one_window(pool: Node, axes: int) -> bool:
    """Whether that is all of its input. Inductor would loop over the whole window, however far it reaches beyond."""
    source = value(tensor_argument(pool, 0))
    window = argument(pool, "kernel_size")
    sizes = [*source.shape[-axes:], *window]
    if not (source.is_floating_point() and all(type(size) is int for size in sizes)):
        return False
    if any(argument(pool, "padding") or ()) or (axes > 1 and argument(pool, "divisor_override")):
        return False
    pairs = zip(source.shape[-axes:], itertools.cycle(window))
    return all(size <= width for size, width in pairs) and all(size == 1 for size in value(pool).shape[-axes:])


def _is_outer_product(node: Node) -> bool:
    """As for rotary angles. A multiplication fuses with its neighbours, and a library's launch does not."""
    a = value(tensor_argument(node, 0))
    b = value(tensor_argument(node, 1))
    if min(a.ndim, b.ndim) < 2 or not a.is_floating_point() or not a.dtype == b.dtype == value(node).dtype:
        return False
    return not is_symbolic((*a.shape[-2:], b.shape[-1])) and a.shape[-1] == 1


def _as_batch_norm(program: Program, node: Node) -> Node | None:
    """Under autocast, a trace has a backend's own operator, with further results that inference leaves unused."""
    call = tensor_argument(node, 0)
    if operation(call) not in _BATCH_NORMS or argument(call, "training"):
        return None
    if any(part.users for part in call.users if part is not node) or node.args[1] != 0:
        return None
    tensors = call.args[:5]
    momentum, epsilon = call.args[-2:]
    options = (False, momentum, epsilon, torch.backends.cudnn.enabled)
    return program.call(aten.batch_norm.default, *tensors, *options, like=value(node))


def _as_copy(program: Program, node: Node) -> Node | None:
    """Of a tensor that is joined to empty ones, as a new cache is. Inductor would keep that tensor's strides."""
    filled = [part for part in argument(node, "tensors") if value(part).numel()]
    joined = value(node)
    if len(filled) != 1 or not joined.is_contiguous():
        return None
    source = program.cast(filled[0], joined.dtype)
    return program.call(aten.clone.default, source, like=joined, memory_format=torch.contiguous_format)


def _before_silu(slope: Any, gradient: torch.Tensor) -> Node | None:
    """The `x` of `sigmoid(x) * (x * (1 - sigmoid(x)) + 1)`, as AOTAutograd writes it."""

    def arguments(node: Any, name: str) -> tuple[Any, ...]:
        return node.args if operation(node) == name and len(node.args) == 2 and not node.kwargs else (None, None)

    share, total = arguments(slope, "mul")
    product, one = arguments(total, "add")
    before, rest = arguments(product, "mul")
    ones, again = arguments(rest, "sub")
    is_slope = one == arguments(ones, "fill")[1] == 1 and again is share and operation(share) == "sigmoid"
    if not (is_slope and share.args[0] is before):
        return None
    is_even = all((value(one).shape, value(one).dtype) == (gradient.shape, gradient.dtype) for one in (slope, before))
    return before if is_even else None


def _permutation(node: Node, name: str, rank: int) -> list[int] | None:
    order = list(range(rank))
    if name in ("t", "numpy_T"):
        return order[::-1]
    if name == "permute":
        return [axis % rank for axis in argument(node, "dims")]
    if name in ("mT", "transpose", "swapaxes", "swapdims"):
        first, second = (-2, -1) if name == "mT" else node.args[1:3]
        order[first], order[second] = order[second], order[first]  # type: ignore[index]
        return order
    return None


def _as_matmul(program: Program, node: Node) -> Node | None:
    equation = argument(node, "equation").replace(" ", "")
    operands = argument(node, "tensors")
    if len(operands) != 2 or "->" not in equation or "." in equation:
        return None
    left, right, result = equation.replace("->", ",").split(",")
    batch = [axis for axis in result if axis in left and axis in right]
    rows = [axis for axis in left if axis not in right]
    if batch and not left.startswith("".join(batch + rows)):  # attention's two products then agree on their rows
        rows.sort(key=result.find)
    columns = [axis for axis in right if axis not in left]
    summed = [axis for axis in left if axis in right and axis not in result]
    distinct = all(len(set(axes)) == len(axes) for axes in (left, right))
    plain = len(summed) == len(columns) == 1 and rows
    if not (distinct and plain and sorted(batch + rows + columns) == sorted(result)):
        return None
    a = program.permuted(operands[0], [left.index(axis) for axis in batch + rows + summed])
    b = program.permuted(operands[1], [right.index(axis) for axis in batch + summed + columns])
    if value(a).shape[-1] != value(b).shape[-2]:  # einsum broadcasts even the summed axis
        return None
    for _ in rows[1:] if batch else ():
        b = program.call(aten.unsqueeze.default, b, len(batch))
    product = program.call(aten.matmul.default, a, b)
    return program.permuted(product, [(batch + rows + columns).index(axis) for axis in result])
