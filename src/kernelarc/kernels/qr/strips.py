"""Launches `factor.cu` and `form_q.cu`, for matrices of up to `MOST_ROWS` rows."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from .layout import ceil_div, column_major, empty_results
from .tuning import Knobs, growth_for, team_for, tiles_for

_THREADS = 256
_SHARED_BYTES = 227 * 1024
_STAGED_BYTES = 16384
_FACTORING = struct.Struct("5P3q7ifi4x")
_FORMING = struct.Struct("4P3q6i")
_SMALLEST_PART = 16 << 20  # a smaller workspace would save nothing that matters, and leave the GPU idle


class _Launcher:
    def __init__(
        self, name: str, device: int, cluster: int, slots: int, projection_bits: int, update_bits: int, quads: bool
    ) -> None:
        path = Path(__file__).with_name(name)
        self._device = device
        macros = {"CLUSTER": cluster, "SLOTS": slots, "SHARED_BYTES": _SHARED_BYTES}
        macros |= {"PROJECTION_BITS": projection_bits, "UPDATE_BITS": update_bits, "WHOLE_QUADS": quads}
        self._kernel = Kernel(path, path.stem, **macros)
        self._cluster = cluster
        self.teams = self._kernel.resident_clusters(_THREADS, cluster, _SHARED_BYTES)

    def __call__(self, tasks: int, job: bytes, to_zero: Tensor | None = None) -> None:
        """Zeroes `to_zero` and launches at once, because the GPU may be idle between the two."""
        blocks = min(tasks, self.teams) * self._cluster
        if to_zero is not None:
            to_zero.zero_()
        self._kernel.launch_struct(self._device, blocks, _THREADS, _SHARED_BYTES, job)


@functools.cache
def _built(name: str, *numbers: Any) -> _Launcher:
    return _Launcher(name, *numbers)


def _launcher(name: str, matrices: Tensor, knobs: Knobs, quads: bool = False) -> _Launcher:
    team = team_for(matrices.shape[1], knobs.spread)
    return _built(name, matrices.get_device(), *team, knobs.projection_bits, knobs.update_bits, quads)


def _has_whole_quads(matrices: Tensor) -> bool:
    """Returns whether the rows can be copied four entries at a time."""
    matrix_stride, row_stride, column_stride = matrices.stride()
    return column_stride == 1 and (matrices.data_ptr() // 4 | matrix_stride | row_stride | matrices.shape[2]) % 4 == 0


def _staged_tiles(rows: int, panels: int) -> int:
    return panels * (tiles_for(rows) + 1) - panels * (panels - 1) // 2


def _parts(panels: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Splits the batch to bound the workspace, which pads even narrow matrices to whole tiles."""
    batch, rows, _ = tensors[0].shape
    each = _staged_tiles(rows, panels) * _STAGED_BYTES + 4
    size = max(max(tensors[0].nbytes, _SMALLEST_PART) // each, 1)
    if size >= batch:
        return iter([tensors])
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _factor(
    matrices: Tensor, factors: Tensor, tau: Tensor, kept: int, knobs: Knobs, stores_reflectors: bool
) -> tuple[Tensor, Tensor]:
    """Fills `factors` and `tau`. Returns the first `kept` panels, and the counters, whose last is still zero."""
    batch, rows, columns = matrices.shape
    if matrices.stride(1) >= 1 << 29:  # the kernel steps from row to row by a 32-bit count of bytes
        matrices = matrices.contiguous()
    launch = _launcher("factor.cu", matrices, knobs, _has_whole_quads(matrices))
    staged = _staged_tiles(rows, kept)
    panels = matrices.new_empty(batch * staged * _STAGED_BYTES, dtype=torch.uint8)
    counters = matrices.new_empty(batch + 2, dtype=torch.int32)
    waves = max(batch * knobs.lookahead // launch.teams, 1)
    addresses = [tensor.data_ptr() for tensor in (matrices, factors, tau, panels, counters)]
    sizes = batch, rows, columns, kept, staged, ceil_div(batch, waves), knobs.panel
    growth = growth_for(rows, knobs.precision)
    job = _FACTORING.pack(*addresses, *matrices.stride(), *sizes, growth, stores_reflectors)
    launch(batch * tiles_for(columns), job, counters)
    return panels, counters


def geqrf(matrices: Tensor, knobs: Knobs) -> tuple[Tensor, Tensor]:
    _, rows, columns = matrices.shape
    factors, tau = empty_results(matrices)
    kept = min(tiles_for(columns) - 1, tiles_for(rows))
    for part, its_factors, its_tau in _parts(kept, matrices, factors, tau):
        _factor(part, its_factors, its_tau, kept, knobs, stores_reflectors=True)
    return factors, tau


def qr(matrices: Tensor, q_columns: int, knobs: Knobs, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the first columns of Q, and R with zeros under it.

    Given `start`, it returns Q times `start` instead, with `start` padded by rows of zeros.
    """
    _, rows, columns = matrices.shape
    factors, tau = empty_results(matrices)
    q = column_major(matrices, rows, q_columns)
    kept = tiles_for(min(rows, columns))
    launch = _launcher("form_q.cu", matrices, knobs)
    given = () if start is None else (start,)
    start_strides = (0, 0, 0) if start is None else start.stride()
    start_rows = 0 if start is None else start.shape[1]
    for part, its_factors, its_tau, its_q, *its_start in _parts(kept, matrices, factors, tau, q, *given):
        panels, counters = _factor(part, its_factors, its_tau, kept, knobs, stores_reflectors=False)
        addresses = (
            its_start[0].data_ptr() if given else 0,
            its_q.data_ptr(),
            panels.data_ptr(),
            counters.data_ptr() + counters.nbytes - 4,
        )
        sizes = len(part), rows, q_columns, start_rows, kept, _staged_tiles(rows, kept)
        launch(len(part) * tiles_for(q_columns), _FORMING.pack(*addresses, *start_strides, *sizes))
        del panels  # before the next part's are made
    return q, factors
