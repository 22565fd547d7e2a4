"""Error relative to an output's own scale, row by row. A tolerance alone forgives small outputs and rare garbage."""

import math
from typing import NamedTuple

import torch

from kernelarc.guard.correctness.compare import CHUNK, Pair, describe, wide_dtype
from kernelarc.guard.fault import Fault


class Distance(NamedTuple):
    """Each element's error is divided by the largest of: its size, its row's RMS, and the typical row's RMS."""

    peaks: torch.Tensor  # for each row, the largest such error
    squares: torch.Tensor  # for each row, the mean of their squares
    typical: float  # the typical row's RMS; 0 if the output is all zeros

    def without(self, rows: torch.Tensor) -> "Distance":
        """`rows` is a mask, or indices."""
        peaks = self.peaks.clone()
        squares = self.squares.clone()
        peaks[rows] = 0
        squares[rows] = 0
        return Distance(peaks, squares, self.typical)

    def without_worst(self, count: int) -> "Distance":
        return self.without(self.peaks.topk(min(count, len(self.peaks))).indices) if count else self

    def figures(self) -> tuple[float, float]:
        """The RMS error of the whole, and the error of the worst element."""
        whole, worst = torch.stack([self.squares.mean().sqrt(), self.peaks.max()]).tolist()
        return whole, worst


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Along the last axis. In a vector, each element is a row."""
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1)


def _rows_at_once(rows: torch.Tensor) -> int:
    return max(1, CHUNK // rows.shape[1])


def row_scales(rows: torch.Tensor) -> torch.Tensor:
    """Each row's RMS, in float64, where the squares of other formats neither overflow nor vanish."""
    norms = [torch.linalg.vector_norm(part, dim=1, dtype=torch.float64) for part in rows.split(_rows_at_once(rows))]
    return torch.cat(norms) / math.sqrt(rows.shape[1])


def measure(actual: torch.Tensor, expected: torch.Tensor, *, only_finite: bool = False) -> Distance:
    """For tensors that are not empty. Infinities that agree are no error; with `only_finite`, none in `actual` is."""
    mine = as_rows(actual)
    theirs = as_rows(expected).to(actual.device)
    wide = wide_dtype(actual, expected)
    step = _rows_at_once(theirs)
    scales = torch.cat([row_scales(part.nan_to_num(0, 0, 0)) for part in theirs.split(step)]).to(wide)
    typical = scales.masked_fill(scales == 0, torch.nan).nanmedian().nan_to_num().item()
    floors = scales.clamp_(min=typical or torch.inf)[:, None]
    peaks = []
    squares = []
    for a, e, floor in zip(mine.split(step), theirs.split(step), floors.split(step), strict=True):
        if only_finite:
            a = torch.where(a.isfinite(), a, e)
        size = e.nan_to_num(0, 0, 0)
        errors = (a.to(wide) - e).abs_().div_(torch.maximum(size.abs_(), floor)).nan_to_num_(0, 1e9)
        peaks.append(errors.amax(1))
        squares.append(errors.square_().mean(1))
    return Distance(torch.cat(peaks), torch.cat(squares), typical)


def _worst_index(actual: torch.Tensor, expected: torch.Tensor, distance: Distance) -> int:
    row = int(distance.peaks.argmax())
    mine = as_rows(actual)[row].double()
    theirs = as_rows(expected)[row].double()
    return row * len(mine) + int((mine - theirs).abs().nan_to_num().argmax())


def is_in_range(pair: Pair) -> bool:
    """Another choice gives another plausible row, not garbage."""
    return _largest_finite(pair.actual) <= 4 * _largest_finite(pair.expected)


def _largest_finite(tensor: torch.Tensor) -> float:
    return max(float(part.nan_to_num(0, 0, 0).abs_().max()) for part in tensor.flatten().split(CHUNK))


def too_far(pair: Pair, found: Distance, limits: tuple[float, float]) -> Fault:
    whole, worst = found.figures()
    place = describe(pair.actual, pair.expected, _worst_index(pair.actual, pair.expected, found))
    rows = int((found.peaks > limits[1]).sum())
    all_rows = len(found.peaks)
    if 0 < rows < all_rows / 2 or whole <= limits[0]:
        cause = f"in {rows} of {all_rows} rows, by up to {worst:.3g} times its scale (limit {limits[1]:.3g})"
    else:
        cause = f"as a whole, by {whole:.3g} times its scale (limit {limits[0]:.3g})"
    return Fault("INCORRECT_NUMERICAL", f"{pair.path} is off {cause}: {place}")
