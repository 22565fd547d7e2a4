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
from ..cuda.hopper import multiprocessors
from .digits import Position, as_cuda, by_row_and_column, flattened
from .tilings import Knobs, Work, tiling_of

TYPES = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long long",
}
_HEADER = Path(__file__).with_name("row_pass.cuh")
_FEW_TURNS = 4  # which take less time than a second launch
_LOAD_BYTES = 16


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


class _Layout(NamedTuple):
    """An access at a tensor's actual strides."""

    number: int
    tensor: Tensor
    of_row: Position
    of_column: Position

    @property
    def count(self) -> int:
        return self.of_row.count * self.of_column.count

    def order(self, width: int) -> str:
        """How so many neighbouring columns lie in memory."""
        digits = self.of_column.digits
        if all(digit.unit % width == 0 for digit in digits):
            return "EQUAL" if width > 1 else "DENSE"
        first, *others = digits
        steps = [digit.weight for digit in (*others, *self.of_row.digits)]
        start = self.tensor.data_ptr() // self.tensor.itemsize + self.of_row.start
        aligned = min(width, _LOAD_BYTES // self.tensor.itemsize)
        is_run = first.unit == first.weight == 1 and first.size % width == 0
        return "DENSE" if is_run and math.gcd(start, *steps) % aligned == 0 else "SCATTERED"


def _width(work: RowPass, streamed: Sequence[_Layout]) -> int:
    """The widest tensor moves 16 bytes at a time, if the rows divide so."""
    itemsize = max((layout.tensor.itemsize for layout in streamed), default=4)
    return math.gcd(work.columns, _LOAD_BYTES // itemsize, 8)


def _declaration(work: RowPass, access: int, layout: _Layout, width: int, is_streamed: bool) -> str:
    return f"""template <> struct Layout<{access}> {{
    using Type = {TYPES[layout.tensor.dtype]};
    static constexpr int TENSOR = {layout.number};
    static constexpr Order ORDER = {layout.order(width)};
    static constexpr bool IS_STREAMED = {str(is_streamed).lower()};
    static DEVICE Offset of_row(Offset row) {{ return {as_cuda(layout.of_row, "row", work.rows)}; }}
    static DEVICE Offset of_column(Offset column) {{ return {as_cuda(layout.of_column, "column", work.columns)}; }}
}};
"""


class Launch:
    """A pass, compiled for tensors that are laid out as these are."""

    def __init__(self, work: RowPass, tensors: Sequence[Tensor], knobs: Knobs) -> None:
        layouts = []
        for number, axes in work.accesses:
            offset = flattened(axes, tensors[number].stride())
            layouts.append(_Layout(number, tensors[number], *by_row_and_column(offset, work.columns)))
        elements = work.rows * work.columns
        streamed = [layout for layout in layouts if layout.of_column.digits and layout.count * 4 > elements]
        width = _width(work, streamed)
        first_result = len(tensors) - len(work.results)
        read_bytes = sum(layout.tensor.itemsize for layout in streamed if layout.number < first_result)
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
        declarations = [
            _declaration(work, access, layout, width, layout.count * 4 > elements) for access, layout in enumerate(layouts)
        ]
        text = "\n".join([f'#include "{_HEADER.name}"\n', *declarations, work.source])
        source = Source(_HEADER.with_name("generated.cu"), text)
        self.kernel = Kernel(source, "row_pass", **macros)
        for_rows = 2 * work.row_reductions * tiling.threads // 32 * self._cluster
        self._shared = 16 + 4 * max(for_rows, tiling.threads * width if work.column_sums else 0)
        self._slabs = 1 if has_one_slab else turns
        self._finishing = None
        self._finishers = knobs.finishers
        if work.column_sums and not has_one_slab:
            resident = self.kernel.resident_clusters(tiling.threads, self._cluster, self._shared) * self._cluster
            most_slabs = max(resident // (work.groups * tiling.spans), 1)
            self._slabs = cdiv(turns, cdiv(turns, most_slabs))
            self._finishing = Kernel(source, "finish_columns", IS_FINISHING=True, FINISHERS=knobs.finishers, **macros)

    def __call__(self, work: RowPass, tensors: Sequence[Tensor]) -> None:
        slabs = work.groups * self._slabs
        partial_sums = None
        if self._finishing:
            partial_sums = tensors[0].new_empty((slabs, work.column_sums, work.columns), dtype=torch.float32)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, partial_sums)]
        job = self._job.pack(*addresses, self._group_rows, self._slabs)
        self.kernel(slabs * self.tiling.spans, self.tiling.threads, job, shared=self._shared, cluster=self._cluster)
        if self._finishing:
            blocks = work.groups * cdiv(work.columns, 8)
            self._finishing(blocks, self._finishers, job, shared=16 + 4 * self._finishers * work.column_sums, early=True)


def run(work: RowPass, inputs: Sequence[Tensor], **knobs: int) -> list[Tensor]:
    device = inputs[0].device
    results = [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in work.results]
    tensors = [*inputs, *results]
    key = (device, *knobs.items(), *[(tensor.stride(), tensor.data_ptr() % _LOAD_BYTES) for tensor in inputs])
    with torch.cuda.device(device):
        if key not in work.launches:
            work.launches[key] = Launch(work, tensors, Knobs(**knobs))
        work.launches[key](work, tensors)
    return results
