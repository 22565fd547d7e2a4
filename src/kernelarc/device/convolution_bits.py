"""Finds out whether cuDNN gives a convolution the same bits with its channels last as with them first.

For channels that come first, it usually transposes both operands, adds in the same order, and transposes the result.
"""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_DROPPED_BITS = 0x1FFF  # of an FP32 number that is rounded to TF32
_TIE = 0x1000
aten = torch.ops.aten


class Sameness(enum.Enum):
    NEVER = enum.auto()
    ALWAYS = enum.auto()
    # Ampere's kernels round a tie away from zero, and Hopper's copy engine to the even neighbour.
    WITHOUT_TIES = enum.auto()


def without_ties(operand: Any, call: Callable[..., Any] = operator.call) -> Any:
    """Moves each number of up to 12 significant bits away from zero by a last place or two, so that none is a tie.

    Only for such a number is 4097 times it exact. `call` may add nodes to a graph, in place of computing.
    """
    shifted = call(aten.mul.Tensor, operand, 4096)
    rest = call(aten.sub.Tensor, call(aten.add.Tensor, shifted, operand), shifted)
    moved = call(aten.mul.Tensor, operand, 1 + 2**-23)
    return call(aten.where.self, call(aten.eq.Tensor, rest, operand), moved, operand)


@functools.cache
def _sameness(
    device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], form: tuple[Any, ...], precision: str
) -> Sameness:
    """On random numbers, any other order of a sum shows."""
    generator = torch.Generator(device)
    operands = [torch.randn(shape, dtype=dtype, device=device, generator=generator) for shape in shapes]
    if dtype == torch.float32:
        for operand in operands:  # a small one would have no ties by chance
            operand.view(torch.int32).view(-1)[::7].bitwise_and_(~_DROPPED_BITS).bitwise_or_(_TIE)
    expected = torch.convolution(operands[0], operands[1], None, *form)

    def is_same(source: Tensor, weight: Tensor) -> bool:
        source, weight = (operand.contiguous(memory_format=torch.channels_last) for operand in (source, weight))
        return torch.equal(torch.convolution(source, weight, None, *form), expected)

    if is_same(*operands):
        return Sameness.ALWAYS
    may_have_ties = dtype == torch.float32 and precision == "tf32"
    return Sameness.WITHOUT_TIES if may_have_ties and is_same(*map(without_ties, operands)) else Sameness.NEVER


def sameness(device: torch.device, source: Tensor, weight: Tensor, *form: Any) -> Sameness:
    """Only the operands' shapes and type count. `form` is what `torch.convolution` takes after the bias."""
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    fixed = tuple(tuple(item) if isinstance(item, list) else item for item in form)
    return _sameness(device, source.dtype, (source.shape, weight.shape), fixed, precision)
