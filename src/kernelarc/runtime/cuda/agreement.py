"""Whether a run of a CUDA graph has given the same results as two earlier ones."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_MOST_NOISE = 2**-6  # of a result's largest entry. More is not a sum's rounding, but a random number or a race
_MARGIN = 4


def _largest(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max())


def _tolerance(first: Tensor, second: Tensor) -> float:
    if not (first.is_floating_point() and first.itemsize > 1 and first.numel()):
        return 0
    largest = _largest(first)
    noise = max(_largest(first - second), torch.finfo(first.dtype).eps * largest / 2)
    return min(_MARGIN * noise, _MOST_NOISE * largest)


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return torch.equal(found, expected) or (tolerance > 0 and torch.allclose(found, expected, rtol=0, atol=tolerance))


def agreement(first: Sequence[Tensor], second: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool] | None:
    """Returns the test for a later run, or None if these two fail it.

    If they have the same bits, so must it. Atomic additions round differently in each run, so otherwise it may differ
    about as much as they do. NaN agrees with nothing.
    """
    is_exact = all(map(torch.equal, first, second))
    tolerances = [0.0 if is_exact else _tolerance(*pair) for pair in zip(first, second, strict=True)]

    def agrees(found: Sequence[Tensor]) -> bool:
        return all(map(_is_close, found, first, tolerances))

    return agrees if is_exact or agrees(second) else None
