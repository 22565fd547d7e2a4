"""Error relative to an output's own scale, row by row. A tolerance alone forgives small outputs and rare garbage."""

from typing import NamedTuple

import torch

from kernelarc.guard.answers.compare import CHUNK, wide_dtype


class Distance(NamedTuple):
    """Each element's error is divided by the largest of: its size, its row's RMS, and the typical row's RMS."""

    peaks: torch.Tensor  # for each row, the largest such error
    squares: torch.Tensor  # for each row, the mean of their squares
    typical: float  # the typical row's RMS; 0 if the output is all zeros

    def without(self, rows: torch.Tensor) -> "Distance":
        """`rows` is a mask, or indices."""
        peaks, squares = self.peaks.clone(), self.squares.clone()
        peaks[rows], squares[rows] = 0, 0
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


def measure(actual: torch.Tensor, expected: torch.Tensor) -> Distance:
    """For tensors that are not empty. Infinities that agree count as no error."""
    mine, theirs, wide = as_rows(actual), as_rows(expected).to(actual.device), wide_dtype(actual, expected)
    step, root_width = max(1, CHUNK // theirs.shape[1]), theirs.shape[1] ** 0.5
    finite = [part.nan_to_num(0, 0, 0) for part in theirs.split(step)]
    scales = torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=wide) for part in finite]) / root_width
    typical = scales.masked_fill(scales == 0, torch.nan).nanmedian().nan_to_num().item()
    floors = scales.clamp_(min=typical or torch.inf)[:, None]
    peaks, squares = [], []
    for a, e, size, floor in zip(mine.split(step), theirs.split(step), finite, floors.split(step), strict=True):
        errors = (a.to(wide) - e).abs_().div_(torch.maximum(size.abs_(), floor)).nan_to_num_(0, 1e9)
        peaks.append(errors.amax(1))
        squares.append(errors.square_().mean(1))
    return Distance(torch.cat(peaks), torch.cat(squares), typical)


def worst_index(actual: torch.Tensor, expected: torch.Tensor, distance: Distance) -> int:
    row = int(distance.peaks.argmax())
    mine, theirs = as_rows(actual)[row].double(), as_rows(expected)[row].double()
    return row * len(mine) + int((mine - theirs).abs().nan_to_num().argmax())
