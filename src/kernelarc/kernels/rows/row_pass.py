"""Compiles a generated pass for the strides that its inputs have, and launches it."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ...runtime.cuda.nvrtc import Kernel, Source
from ...runtime.torch_compat.core import current_device
from ..cuda.hopper import multiprocessors
from .digits import Position, by_row_and_column, flattened
from .layouts import LOAD_BYTES, Layout
from .tilings import Knobs, Work, tiling_of

_HEADER = Path(__file__).with_name("row_pass.cuh")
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


def _width(work: RowPass, streamed: Sequence[Layout]) -> int:
    """The widest tensor moves 16 bytes at a time, if the rows divide so."""
    itemsize = max((layout.dtype.itemsize for layout in streamed), default=4)
    return math.gcd(work.columns, LOAD_BYTES // itemsize, 8)


class Launch:
    """A pass, compiled for tensors that are laid out as these are."""

    def __init__(self, work: RowPass, tensors: Sequence[Tensor], knobs: Knobs) -> None:
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise ValueError(f"a row kernel needs its tensors on one device, not on {' and '.join(sorted(devices))}")
        layouts = []
        for number, axes in work.accesses:
            offset = flattened(axes, tensors[number].stride())
            layouts.append(
                Layout(
                    number, tensors[number].dtype, tensors[number].data_ptr(), *by_row_and_column(offset, work.columns)
                )
            )
        elements = work.rows * work.columns
        streamed = [layout for layout in layouts if layout.of_column.digits and layout.values * 4 > elements]
        width = _width(work, streamed)
        first_result = len(tensors) - len(work.results)
        read_bytes = sum(layout.dtype.itemsize for layout in streamed if layout.tensor < first_result)
        sizes = (work.rows, work.columns, work.groups, work.row_reductions, work.column_sums)
        processors = multiprocessors(tensors[0].get_device())
        self.tiling = tiling = tiling_of(Work(*sizes, width, read_bytes, processors), knobs)
        self._cluster = tiling.spans if work.row_reductions else 1
        self._group_rows = work.rows // work.groups
        turns = cdiv(self._group_rows, tiling.height)
        fills_the_device = work.groups * tiling.spans * tiling.threads >= processors * 1024
        has_one_slab = bool(work.column_sums) and (turns <= _FEW_TURNS or fills_the_device)
        reach = max(elements, *(layout.of_row.last + layout.of_column.last for layout in layouts))
        index = "I" if reach < 1 << 31 else "Q"
        self._job = struct.Struct(f"{len(tensors) + 1}Q2{index}")
        macros: dict[str, int | str] = {
            "OFFSET": "unsigned" if index == "I" else "size_t",
            "TENSORS": len(tensors),
            "COLUMNS": work.columns,
            "GROUPS": work.groups,
            "ROW_REDUCTIONS": work.row_reductions,
            "COLUMN_SUMS": work.column_sums,
            "WIDTH": width,
            "CLUSTER": self._cluster,
            "HAS_ONE_SLAB": has_one_slab,
            "AHEAD": knobs.ahead if work.column_sums else 0,
            "RESIDENT": knobs.resident,
            "HINT": knobs.hint,
            **{name.upper(): size for name, size in tiling._asdict().items()},
        }
        declarations = [one.declaration(access, work.rows, work.columns, width) for access, one in enumerate(layouts)]
        text = "\n".join([f'#include "{_HEADER.name}"\n', *declarations, work.source])
        source = Source(_HEADER.with_name("generated.cu"), text)
        self.kernel = Kernel(source, "row_pass", **macros)
        for_rows = 2 * work.row_reductions * tiling.threads // 32 * self._cluster
        self._shared = 16 + 4 * max(for_rows, tiling.threads * width if work.column_sums else 0)
        self._threads = tiling.threads
        self._slabs = 1 if has_one_slab else turns
        self._finishing = None
        self._finishers = knobs.finishers
        if work.column_sums and not has_one_slab:
            resident = self.kernel.resident_clusters(tiling.threads, self._cluster, self._shared) * self._cluster
            most_slabs = max(resident // (work.groups * tiling.spans), 1)
            self._slabs = cdiv(turns, cdiv(turns, most_slabs))
            self._finishing = Kernel(source, "finish_columns", IS_FINISHING=True, FINISHERS=knobs.finishers, **macros)

    def __call__(self, work: RowPass, tensors: Sequence[Tensor], device: int) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        slabs = work.groups * self._slabs
        if self._finishing:
            partial_sums = tensors[0].new_empty((slabs, work.column_sums, work.columns), dtype=torch.float32)
        job = self._job.pack(
            *addresses, partial_sums.data_ptr() if self._finishing else 0, self._group_rows, self._slabs
        )
        blocks = slabs * self.tiling.spans
        if self._cluster == 1:
            self.kernel.launch_struct(device, blocks, self._threads, self._shared, job)
        else:
            self.kernel(blocks, self._threads, job, shared=self._shared, cluster=self._cluster)
        if self._finishing:
            blocks = work.groups * cdiv(work.columns, 8)
            self._finishing(
                blocks, self._finishers, job, shared=16 + 4 * self._finishers * work.column_sums, early=True
            )


def run(work: RowPass, inputs: Sequence[Tensor], **knobs: int) -> list[Tensor]:
    first = inputs[0]
    device = first.get_device()
    if first.is_cuda and device != current_device():
        with torch.cuda.device(device):
            return run(work, inputs, **knobs)
    results = [first.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in work.results]
    tensors = [*inputs, *results]
    key = (device, *knobs.items(), *[(tensor.stride(), tensor.data_ptr() % LOAD_BYTES) for tensor in inputs])
    if key not in work.launches:
        work.launches[key] = Launch(work, tensors, Knobs(**knobs))
    work.launches[key](work, tensors, device)
    return results
