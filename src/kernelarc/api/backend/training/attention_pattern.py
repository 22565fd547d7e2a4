"""Reads a call of `scaled_dot_product_attention` in Dynamo's graph: its heads, and what its mask can be."""

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.nn.functional import scaled_dot_product_attention

from kernelarc.api.backend.training.loss_pattern import tensor_of
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.tracing import unset_fake_temporarily

Passed = dict[Node, Any]  # for each input of a checkpointed graph, what the graph around it passes
# For calls whose results hold only zeros and their arguments' numbers, the places of those arguments.
_SOURCES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), ()),
    **dict.fromkeys(("getitem", "expand", "unsqueeze", "reshape", "contiguous", "clone", "to", "tril", "triu"), (0,)),
    "full": (1,),
    "masked_fill": (0, 2),
    "where": (0, 2),
}
_PURE = {
    *_SOURCES,
    *("arange", "ones", "ones_like", "new_ones", "tensor", "view", "bool", "cumsum", "diff", "add", "sub"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "and_", "or", "or_", "invert"),
}
_VIEWS = {"getitem", "split", "chunk", "unbind", "view", "reshape", "unflatten", "transpose", "permute"}
_OWN_MODULES = ("torch", "_operator")  # a user's function may have any name


class Call(NamedTuple):
    query: Node
    key: Node
    value: Node
    attn_mask: Node | None = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False


class Shape(enum.Enum):
    """What a mask is known to be."""

    CAUSAL = enum.auto()
    CLEAR = enum.auto()


def read_call(node: Node) -> Call | None:
    """Returns None unless it has constant settings, and operands of four axes that differ only in heads and length."""
    if node.target is not scaled_dot_product_attention:
        return None
    call = Call(*node.args, **node.kwargs)  # type: ignore[arg-type]
    if any(isinstance(setting, Node) for setting in call[4:]) or (call.is_causal and call.attn_mask):
        return None
    examples = list(map(tensor_of, node.all_input_nodes))
    if not all(dynamo.is_plain_fake(one) and not free_unbacked_symbols(one) for one in examples):
        return None
    query, key, value = (tensor_of(operand).shape for operand in call[:3])
    is_alike = len(query) == len(key) == 4 and _equal(key, value) and _equal(query[::3], key[::3])
    is_grouped = is_alike and statically_known_true(query[1] % key[1] == 0)
    return call if is_grouped and 0 <= call.dropout_p < 1 and (call.scale is None or call.scale > 0) else None


def _equal(first: Any, second: Any) -> bool:
    return statically_known_true(sym_eq(first, second))


def _name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target).removeprefix("__").removesuffix("__")
    is_own = node.op == "call_function" and getattr(node.target, "__module__", "") in _OWN_MODULES
    return str(getattr(node.target, "__name__", "")) if is_own else ""


def _follows_its_source(step: Node) -> bool:
    """Whether neither it nor its first operand is ever written to, and its gradient reaches that operand."""
    if not step.all_input_nodes:
        return False
    source = step.all_input_nodes[0]
    is_cut_off = getattr(tensor_of(step), "is_leaf", False) and getattr(tensor_of(source), "requires_grad", True)
    return not (is_cut_off or dynamo.was_updated(step) or dynamo.was_updated(source))


def repeating_steps(node: Node) -> list[Node]:
    """Returns the steps, from the last, that repeat each head of a tensor. It is empty if there are none."""
    if not _follows_its_source(node):
        return []
    source = node.all_input_nodes[0]
    if _name(node) == "contiguous":
        earlier = repeating_steps(source)
        return earlier and [node, *earlier]
    if _name(node) == "repeat_interleave":
        given = dict(zip(("input", "repeats", "dim"), node.args, strict=False)) | dict(node.kwargs)
        return [node] if type(given.get("repeats")) is int and given.get("dim") in (1, -3) else []
    if _name(node) not in ("reshape", "flatten") or _name(source) != "expand":
        return []
    if tensor_of(source).ndim != 5 or not _follows_its_source(source):
        return []
    batch, heads, group, *rest = tensor_of(source).shape
    is_spread = _equal(tensor_of(source.all_input_nodes[0]).shape, (batch, heads, 1, *rest))
    return [node, source] if is_spread and _equal(tensor_of(node).shape, (batch, heads * group, *rest)) else []


def packed_source(call: Call) -> Node | None:
    """Returns the tensor of which the operands are views, if it holds just their heads, side by side and in order."""
    sources = [_viewed(operand) for operand in call[:3]]
    source = next((one for one in sources[0] if one in sources[1] and one in sources[2]), None)
    if source is None:
        return None
    operands = [tensor_of(operand) for operand in call[:3]]
    batch, _, length, size = operands[0].shape
    width = size * sum(operand.shape[1] for operand in operands)
    start = tensor_of(source).storage_offset()
    for operand in operands:
        # The stride of an axis with one entry means nothing.
        pairs = zip(operand.shape, operand.stride(), (length * width, size, width, 1), strict=True)
        is_in_place = all(_equal(count, 1) or _equal(stride, wanted) for count, stride, wanted in pairs)
        if not (is_in_place and _equal(operand.storage_offset(), start) and _equal(operand.shape[2], length)):
            return None
        start += size * operand.shape[1]
    return source if _equal(tensor_of(source).numel(), batch * length * width) else None


def _viewed(view: Node) -> list[Node]:
    """Returns the dense tensors from which this one comes by views alone, the nearest first."""
    memory = dynamo.memory_of(tensor_of(view))
    found = []
    while _name(view) in _VIEWS and _follows_its_source(view):
        view = view.all_input_nodes[0]
        example = tensor_of(view)
        if isinstance(example, Tensor) and dynamo.memory_of(example) == memory and example.is_contiguous():
            found.append(view)
    return found


def is_read_by_position(out: Node) -> bool:
    """Whether the graph only copies it to [batch, length, heads, size], so that its own layout does not matter."""
    swapped = tensor_of(out).transpose(1, 2)

    def is_swap(user: Node) -> bool:
        is_view = _name(user) in ("transpose", "permute")
        return is_view and _equal((tensor_of(user).shape, tensor_of(user).stride()), (swapped.shape, swapped.stride()))

    def is_copy(user: Node) -> bool:
        return _name(user) in ("contiguous", "reshape", "flatten") and tensor_of(user).is_contiguous()

    return all(is_swap(user) and all(map(is_copy, user.users)) for user in out.users)


def is_shared_by_heads(mask: Tensor) -> bool:
    return mask.ndim < 3 or statically_known_true(mask.shape[-3] == 1) or statically_known_true(mask.stride(-3) == 0)


def only_hides(mask: Any, passed: Passed) -> bool:
    """Whether an additive mask is made so that it can hold nothing but 0 and `-inf`."""
    if not isinstance(mask, Node):
        return mask in (0, -math.inf)
    if mask in passed:
        return only_hides(passed[mask], passed)
    example = tensor_of(mask)
    if not isinstance(example, Tensor) or not example.is_floating_point() or dynamo.was_updated(mask):
        return False
    places = (1, 2) if mask.target is torch.where else _SOURCES.get(_name(mask))
    return places is not None and all(at < len(mask.args) and only_hides(mask.args[at], passed) for at in places)


def known_shape(mask: Node, queries: Any, keys: Any, passed: Passed) -> Shape | None:
    """Makes a mask that depends on no input, and looks at it."""
    steps: dict[Node, None] = {}
    if not (isinstance(queries, int) and isinstance(keys, int) and _gather_constant(mask, passed, steps)):
        return None
    values: dict[Node, Any] = {}
    with unset_fake_temporarily():
        for step in steps:
            args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
            if step in passed:
                values[step] = values[passed[step]]
            else:
                function: Any = getattr(Tensor, step.target) if isinstance(step.target, str) else step.target
                values[step] = function(*args, **kwargs)
        made = values[mask]
        seen, hidden = (made, ~made) if made.dtype == torch.bool else (made == 0, made == -math.inf)
        if seen.all():
            return Shape.CLEAR
        is_earlier = seen.new_ones(queries, keys).tril()
        return Shape.CAUSAL if seen.where(is_earlier, hidden).all() else None


def _gather_constant(node: Node, passed: Passed, steps: dict[Node, None]) -> bool:
    """Adds the steps that make a constant, each after its operands. Returns whether it is one."""
    if node in steps:
        return True
    is_pure = node in passed or _name(node) in _PURE
    if not is_pure or dynamo.was_updated(node) or getattr(tensor_of(node), "requires_grad", False):
        return False
    operands = [passed[node]] if node in passed else node.all_input_nodes
    if not all(isinstance(one, Node) and _gather_constant(one, passed, steps) for one in operands):
        return False
    steps[node] = None
    return True
