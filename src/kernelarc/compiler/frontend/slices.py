"""Makes a slice such as `x[:100]` one call throughout a shape bucket, though only some sizes reach its end."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from kernelarc.compiler.ir import is_symbolic

_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class Clamping(TorchFunctionMode):
    """Gives such a slice the end `min(100, size)`. Torch would choose one of the two by the size that it sees."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _INDEXING:
            tensor, index, *rest = args
            args = (tensor, _clamped(index, tensor.shape), *rest)
        return func(*args, **kwargs or {})


def _clamped(index: Any, shape: torch.Size) -> Any:
    parts = list(index) if type(index) is tuple else [index]
    if not any(isinstance(part, slice) for part in parts):
        return index
    axis = 0
    for place, part in enumerate(parts):
        if part is Ellipsis:
            axis = len(shape) - sum(map(_axes_taken, parts[place + 1 :]))
        elif isinstance(part, slice) and 0 <= axis < len(shape):
            parts[place] = slice(_within(part.start, shape[axis]), _within(part.stop, shape[axis]), part.step)
        axis += _axes_taken(part)
    return tuple(parts)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.ndim if isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8) else 1


def _within(end: Any, size: Any) -> Any:
    """Returns the same end of a slice, between zero and the size. One that is always within it stays."""
    if not (isinstance(end, int | torch.SymInt) and is_symbolic([end, size])):
        return end
    if statically_known_true(end >= 0):
        is_settled = statically_known_true(end <= size) or statically_known_true(end >= size)
        return end if is_settled else torch.sym_min(end, size)
    if statically_known_true(end < 0) and not statically_known_true(size + end >= 0):
        return size - torch.sym_min(-end, size)
    return end
