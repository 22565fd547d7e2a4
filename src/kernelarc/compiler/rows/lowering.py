"""One ATen call as primitive steps, by PyTorch's own decompositions, with the roundings of its CUDA kernels."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import aten, value
from kernelarc.kernels.rows.layouts import TYPES
from kernelarc.runtime.torch_compat.core import TorchDispatchMode, pytree
from kernelarc.runtime.torch_compat.decompositions import decomposition_of, is_composite

# Primitives that CUDA's library has under the same name. PyTorch's kernels call the same functions.
MATH = {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "sqrt", "rsqrt", "cbrt", "hypot", "fmod"}
MATH |= {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
MATH |= {"erf", "erfc", "lgamma"}
WHOLE_NUMBERS = {"ceil", "floor", "round", "trunc"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
ARITHMETIC = {"add", "sub", "mul"}
REDUCTIONS = {"sum", "amax", "amin"}
_OF_FLOATS = MATH | WHOLE_NUMBERS | {"div", "reciprocal", "isfinite"}
_OF_ANY = COMPARISONS | ARITHMETIC | {"abs", "neg", "sign", "maximum", "minimum", "where"}
_OF_ANY |= {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"}
_FILLS = {"full": 1, "fill": 1, "full_like": 1, "scalar_tensor": 0}  # and where each has its number
_PROMOTING = COMPARISONS | ARITHMETIC | {"div", "rsub", "maximum", "minimum"}
_T = TypeVar("_T")
_MOST_PARTS = 4
_LONGEST_PART = 1024
_HALVES = (torch.bfloat16, torch.float16)


class Unfit(Exception):
    """No row kernel computes this."""


@dataclass(frozen=True, eq=False)
class Step:
    """A tensor, as a primitive of others. Those of a pointwise step all have its shape.

    | name | detail |
    | operand | its number among the call's |
    | constant | the number |
    | view | its strides and offset in the operand, were that contiguous |
    | cat | the axis. All parts are equally long |
    | a reduction | the axes, which it drops |
    | add, sub, mul | true if it may be contracted into a fused multiply-add |
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    operands: tuple["Step", ...] = ()
    detail: Any = None


@dataclass(frozen=True)
class _Operand:
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    """The sum is at least 1, so its reciprocal is safe, and spares each element a division."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    below = wide - wide.amax(dim, keepdim=True)
    powers = (below * math.log2(math.e)).exp2() if x.dtype in _HALVES else below.exp()  # in half the instructions
    return (powers * powers.sum(dim, keepdim=True).reciprocal()).to(x.dtype)


def _in_fp32(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rounded_once(*tensors: Tensor, **numbers: float) -> Tensor:
        dtype = tensors[0].dtype
        if not dtype.is_floating_point or any(tensor.dtype != dtype for tensor in tensors):
            raise Unfit
        return formula(*(tensor.float() if dtype in _HALVES else tensor for tensor in tensors), **numbers).to(dtype)

    return rounded_once


def _variance(x: Tensor, dims: list[int], correction: float = 1) -> Tensor:
    deviation = x - x.mean(dims, keepdim=True)
    return (deviation * deviation).sum(dims) / max(math.prod(x.shape[dim] for dim in dims) - correction, 0)


_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0: torch.ones_like,
    1: torch.clone,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
    -2: lambda x: (x * x).reciprocal(),
}


def _power(x: Tensor, exponent: float) -> Tensor:
    x = x.to(torch.result_type(x, exponent))
    return _POWERS[exponent](x) if exponent in _POWERS else torch.pow(x, torch.full_like(x, exponent))


# Where a CUDA kernel of PyTorch computes otherwise than its decomposition, or there is none.
_AS_KERNELS_DO: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: _softmax,
    aten.silu.default: _in_fp32(lambda x: x / (1 + (-x).exp())),
    aten.sigmoid_backward.default: lambda gradient, y: gradient * (1 - y) * y,
    aten.tanh_backward.default: lambda gradient, y: gradient * (1 - y * y),
    aten.addcmul.default: _in_fp32(lambda x, y, z, value=1: x + y * z * value),
    aten.pow.Tensor_Scalar: _power,
    aten.max.dim: lambda x, dim, keepdim=False: (x.amax(dim, keepdim), None),
    aten.min.dim: lambda x, dim, keepdim=False: (x.amin(dim, keepdim), None),
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten._unsafe_view.default: aten.view.default,
    aten._to_copy.default: lambda x, dtype=None, **_: torch.ops.prims.convert_element_type(x, dtype or x.dtype),
    aten.clone.default: lambda x, **_: x.view(x.shape),
    torch.ops.prims.var.default: _variance,
}


def _promoted(name: str, args: Sequence[Any]) -> list[Any]:
    """A kernel has its operands in their common type. The decompositions take them straight to FP32."""
    common = torch.result_type(*args[:2])
    if common not in _HALVES:
        return list(args)
    pair = [item.to(common) if isinstance(item, Tensor) else item for item in args[:2]]
    if name in COMPARISONS and not isinstance(pair[1], Tensor):
        pair[1] = torch.full_like(pair[0], pair[1])
    return [*pair, *args[2:]]


class _Recorder(TorchDispatchMode):
    """Follows a call down to primitives. Each tensor is a contiguous stand-in for a step."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: dict[Tensor, Step] = {}
        self._shared: set[Tensor] = set()  # a write to these would show elsewhere

    def tensor(self, step: Step) -> Tensor:
        if step.dtype not in TYPES:
            raise Unfit
        made = torch.empty(step.shape, dtype=step.dtype, device="meta")
        self.steps[made] = step
        if step.name in ("operand", "view"):
            self._shared.add(made)
        return made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: "meta" if key == "device" else item for key, item in (kwargs or {}).items()}
        name = func.overloadpacket.__name__
        if func._schema.is_mutable:
            return self._in_place(name, args, kwargs)
        if name in _FILLS or "empty" in name:
            made = func(*args, **kwargs)
            kind, number = ("constant", args[_FILLS[name]]) if name in _FILLS else ("empty", None)
            if isinstance(number, Tensor):
                raise Unfit
            return self.tensor(Step(kind, tuple(made.shape), made.dtype, (), number))
        if func.is_view and not is_composite(func):
            return pytree.tree_map(functools.partial(self._view, args[0]), func(*args, **kwargs))
        if func.namespace == "prims" and func not in _AS_KERNELS_DO:
            return self.tensor(self._primitive(name, args, func(*args, **kwargs)))
        if not (decomposition := _AS_KERNELS_DO.get(func) or decomposition_of(func)):
            raise Unfit
        with self:
            return decomposition(*(_promoted(name, args) if name in _PROMOTING else args), **kwargs)

    def _in_place(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """As composite operators do to their own temporaries."""
        target: Tensor = args[0]
        if not name.endswith("_") or target in self._shared:
            raise Unfit
        with self:
            self.steps[target] = self.steps[getattr(aten, name[:-1])(*args, **kwargs).to(target.dtype)]
        return target

    def _view(self, source: Tensor, view: Tensor) -> Tensor:
        if view.dtype != source.dtype or view.is_neg():
            raise Unfit
        self._shared.add(source)
        return self.tensor(self._viewed(source, view))

    def _viewed(self, source: Tensor, view: Tensor) -> Step:
        return Step(
            "view", tuple(view.shape), view.dtype, (self.steps[source],), (view.stride(), view.storage_offset())
        )

    def _primitive(self, name: str, args: Sequence[Any], result: Tensor) -> Step:
        shape = tuple(result.shape)
        step = functools.partial(Step, shape=shape, dtype=result.dtype)
        if name == "cat":
            axis = args[1] % len(shape)
            return step(name, operands=self._equal_parts([part for part in args[0] if part.numel()], axis), detail=axis)
        if name in ("convert_element_type", "clone"):
            return step("cast", operands=(self.steps[args[0]],))
        if name == "reshape":
            return self._viewed(args[0], args[0].view(shape))
        dtype = next(item.dtype for item in args[name == "where" :] if isinstance(item, Tensor))
        if name in REDUCTIONS and result.dtype == dtype and dtype in (torch.float32, *_HALVES):
            return step(name, operands=(self.steps[args[0]],), detail=tuple(sorted(args[1])))
        if name not in _OF_ANY and not (name in _OF_FLOATS and dtype.is_floating_point):
            raise Unfit
        if name == "div" and not isinstance(args[1], Tensor) and args[1]:  # as PyTorch's kernel does
            name, args = "mul", (args[0], 1 / args[1])
        operands = [
            self._broadcast(item, shape) if isinstance(item, Tensor) else Step("constant", shape, dtype, (), item)
            for item in args
        ]
        return step(name, operands=tuple(operands))

    def _equal_parts(self, parts: Sequence[Tensor], axis: int) -> tuple[Step, ...]:
        """A pass reads every part for each element, so they must be few, and close enough for the cache."""
        length = math.gcd(*(part.shape[axis] for part in parts))
        count = sum(part.shape[axis] for part in parts) // length
        is_close = length * math.prod(parts[0].shape[axis + 1 :]) <= _LONGEST_PART
        if count > _MOST_PARTS or not is_close or len({part.dtype for part in parts}) > 1:
            raise Unfit
        return tuple(self._viewed(part, piece) for part in parts for piece in part.split(length, axis))

    def _broadcast(self, tensor: Tensor, shape: tuple[int, ...]) -> Step:
        return self.steps[tensor] if tensor.shape == shape else self._viewed(tensor, tensor.expand(shape))


def operands_first(results: Iterable[_T], operands_of: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """Returns them with all that they depend on, each after its operands."""
    found: dict[_T, None] = {}

    def visit(item: _T) -> None:
        if item not in found:
            for operand in operands_of(item):
                visit(operand)
            found[item] = None

    for result in results:
        visit(result)
    return list(found)


def steps_under(*results: Step) -> list[Step]:
    return operands_first(results, lambda step: step.operands)


class _Call:
    """A call on operands of some shapes and types. Its text tells 1 from 1.0 and from True, as equality would not."""

    def __init__(self, node: Node) -> None:
        numbers = {operand: number for number, operand in enumerate(node.all_input_nodes)}
        self.operands = [_Operand(number, tuple(value(one).shape), value(one).dtype) for one, number in numbers.items()]
        self.target: Any = node.target
        stand_ins: dict[Node, Any] = dict(zip(numbers, self.operands, strict=True))
        self.arguments = map_arg((node.args, node.kwargs), stand_ins.__getitem__)
        self._key = (node.target, repr(self.arguments))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._key == other._key


def _contracted(results: Sequence[Step]) -> dict[Step, Step]:
    """Within one kernel, CUDA's compiler joins a product to a sum. It cannot across two."""
    steps = steps_under(*results)
    names = {step.name for step in steps}
    may_contract = "mul" in names and not names.isdisjoint(("add", "sub"))
    copies: dict[Step, Step] = {}
    for step in steps:
        detail = may_contract if step.name in ARITHMETIC else step.detail
        copies[step] = Step(step.name, step.shape, step.dtype, tuple(map(copies.__getitem__, step.operands)), detail)
    return copies


def _is_defined(result: Step) -> bool:
    return all(step.name != "empty" and all(step.shape) for step in steps_under(result))


@functools.lru_cache(1 << 14)
def _lowered(call: _Call) -> dict[int, Step]:
    """Returns those of its results that it can, by their numbers."""
    recorder = _Recorder()
    try:
        with torch.inference_mode():
            given = {
                one: recorder.tensor(Step("operand", one.shape, one.dtype, (), one.number)) for one in call.operands
            }
            args, kwargs = pytree.tree_map_only(_Operand, given.__getitem__, call.arguments)
            results = pytree.tree_leaves(recorder.__torch_dispatch__(call.target, (), args, kwargs))
        steps = {number: recorder.steps[result] for number, result in enumerate(results) if result is not None}
    except Exception:  # whatever a decomposition does not support, PyTorch's own kernel still does
        return {}
    copies = _contracted(list(steps.values()))
    return {number: copies[step] for number, step in steps.items() if _is_defined(step)}


def lowered(node: Node) -> Step | None:
    """Returns the steps of a call of one result, or of one result that is taken from a call of several."""
    source: Any = node.args if node.target is operator.getitem else (node, 0)
    step = _lowered(_Call(source[0])).get(source[1])
    return step if step and (step.shape, step.dtype) == (value(node).shape, value(node).dtype) else None
