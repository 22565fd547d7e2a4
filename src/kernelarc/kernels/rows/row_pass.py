"""Compiles a generated pass for the strides that its inputs have, and launches it."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ...runtime.cuda.nvrtc import Kernel, Source
from ...runtime.torch_compat.core import current_device
from ..cuda.hopper import multiprocessors
from .digits import Position, by_row_and_column, flattened
from .layouts import LOAD_BYTES, Layout
from .tilings import Knobs, Work, tiling_of

_HEADER = Path(__file__).with_name("row_pass.cuh")
_BARRIER_BYTES = 16  # with which shared memory begins
_FINISHERS = 256  # threads of a block that adds up partial sums
_BATCH = 8  # of those, that one of them loads at once
_FULL_THREADS = 1024  # on each multiprocessor
_FEW_TURNS = 4  # which take less time than a second launch


class Access(NamedTuple):
    tensor: int  # its number among the inputs, which the results follow
    axes: tuple[Position, ...]


class Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class RowPass:
    rows: int
    columns: int
    groups: int  # of consecutive rows. Each has column sums of its own
    row_reductions: int  # the most in one sweep
    column_sums: int
    results: Sequence[Result]
    accesses: Sequence[Access]
    source: str  # CUDA, which defines `work` and `finish`
    launches: dict[Any, "Launch"] = field(default_factory=dict, repr=False)


def _layout(work: RowPass, access: Access, tensors: Sequence[Tensor]) -> Layout:
    tensor = tensors[access.tensor]
    offset = flattened(access.axes, tensor.stride())
    return Layout(access.tensor, tensor.dtype, tensor.data_ptr(), *by_row_and_column(offset, work.columns))


class _Build:
    """All that is decided before a pass is compiled, for tensors that are laid out as these are."""

    def __init__(self, work: RowPass, tensors: Sequence[Tensor], knobs: Knobs) -> None:
        self._work = work
        self._tensors = len(tensors)
        self._layouts = [_layout(work, access, tensors) for access in work.accesses]
        elements = work.rows * work.columns
        large = [layout for layout in self._layouts if layout.of_column.digits and layout.values * 4 > elements]
        streamed = [layout for layout in large if layout.tensor < len(tensors) - len(work.results)]
        # The widest tensor moves 16 bytes at a time, if the rows divide so.
        itemsize = max((layout.dtype.itemsize for layout in large), default=4)
        self._width = math.gcd(work.columns, LOAD_BYTES // itemsize, 8)
        processors = multiprocessors(tensors[0].get_device())
        sizes = (work.rows, work.columns, work.groups, work.row_reductions, work.column_sums)
        read_bytes = sum(layout.dtype.itemsize for layout in streamed)
        self.tiling = tiling = tiling_of(Work(*sizes, self._width, read_bytes, processors), knobs)
        self.cluster = tiling.spans if work.row_reductions else 1
        self.turns = cdiv(work.rows // work.groups, tiling.height)
        fills_the_device = work.groups * tiling.spans * tiling.threads >= processors * _FULL_THREADS
        self.has_one_slab = bool(work.column_sums) and (self.turns <= _FEW_TURNS or fills_the_device)
        reach = max(2 * elements, *(layout.of_row.last + layout.of_column.last for layout in self._layouts))
        self.is_large = reach >= 1 << 31
        for_rows = 2 * work.row_reductions * tiling.threads // 32 * self.cluster
        for_columns = tiling.threads * self._width if work.column_sums else 0
        self.shared_bytes = _BARRIER_BYTES + 4 * max(for_rows, for_columns)

    def kernel(self, name: str, **further_macros: int) -> Kernel:
        work = self._work
        declarations = [
            layout.declaration(access, work.rows, work.columns, self._width)
            for access, layout in enumerate(self._layouts)
        ]
        text = "\n".join([f'#include "{_HEADER.name}"\n', *declarations, work.source])
        return Kernel(
            Source(_HEADER.with_name("generated.cu"), text),
            name,
            OFFSET="size_t" if self.is_large else "unsigned",
            TENSORS=self._tensors,
            COLUMNS=work.columns,
            GROUPS=work.groups,
            ROW_REDUCTIONS=work.row_reductions,
            COLUMN_SUMS=work.column_sums,
            WIDTH=self._width,
            CLUSTER=self.cluster,
            HAS_ONE_SLAB=self.has_one_slab,
            **{field.upper(): size for field, size in self.tiling._asdict().items()},
            **further_macros,
        )


class Launch:
    """A compiled pass, and the kernel that adds up its partial sums if it leaves any."""

    def __init__(self, work: RowPass, tensors: Sequence[Tensor], knobs: Knobs) -> None:
        build = _Build(work, tensors, knobs)
        self.kernel = build.kernel("row_pass")
        self.tiling = build.tiling
        self._threads = build.tiling.threads
        self._cluster = build.cluster
        self._shared = build.shared_bytes
        self._job = struct.Struct(f"{len(tensors) + 1}Q2{'Q' if build.is_large else 'I'}")
        self._slabs = 1 if build.has_one_slab else build.turns
        self._finishing = None
        if work.column_sums and not build.has_one_slab:
            resident = self.kernel.resident_clusters(self._threads, self._cluster, self._shared) * self._cluster
            most_slabs = max(resident // (work.groups * self.tiling.spans), 1)
            self._slabs = cdiv(build.turns, cdiv(build.turns, most_slabs))
            depth = min(next_power_of_2(cdiv(self._slabs, _BATCH)), _FINISHERS // 8)
            self._finishing = build.kernel("finish_columns", FINISHERS=_FINISHERS, DEPTH=depth, BATCH=_BATCH)
            self._finishing_blocks = work.groups * cdiv(work.columns, _FINISHERS // depth)

    def __call__(self, work: RowPass, tensors: Sequence[Tensor], device: int) -> None:
        slabs = work.groups * self._slabs
        addresses = [tensor.data_ptr() for tensor in tensors]
        if self._finishing:
            partial_sums = tensors[0].new_empty((slabs, work.column_sums, work.columns), dtype=torch.float32)
        addresses.append(partial_sums.data_ptr() if self._finishing else 0)
        job = self._job.pack(*addresses, work.rows // work.groups, self._slabs)
        blocks = slabs * self.tiling.spans
        if self._cluster == 1:
            self.kernel.launch_struct(device, blocks, self._threads, self._shared, job)
        else:
            self.kernel(blocks, self._threads, job, shared=self._shared, cluster=self._cluster)
        if self._finishing:
            shared = _BARRIER_BYTES + 4 * _FINISHERS * work.column_sums
            self._finishing(self._finishing_blocks, _FINISHERS, job, shared=shared, early=True)


def run(work: RowPass, inputs: Sequence[Tensor], **knobs: int) -> list[Tensor]:
    devices = {tensor.get_device() for tensor in inputs}
    device = max(devices)
    if len(devices) > 1:  # as in PyTorch, a scalar may be on the host
        inputs = [tensor if tensor.ndim else tensor.to(device) for tensor in inputs]
        if any(tensor.get_device() != device for tensor in inputs):
            raise ValueError("a row kernel needs all its tensors on one device")
    if device >= 0 and device != current_device():
        with torch.cuda.device(device):
            return run(work, inputs, **knobs)
    results = [inputs[0].new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in work.results]
    tensors = [*inputs, *results]
    key = (device, *knobs.items(), *[(tensor.stride(), tensor.data_ptr() % LOAD_BYTES) for tensor in inputs])
    if key not in work.launches:
        work.launches[key] = Launch(work, tensors, Knobs(**knobs))
    work.launches[key](work, tensors, device)
    return results
