"""Where a pass finds its elements, at the strides that a tensor has. See operands.cuh."""

import math
from typing import NamedTuple

import torch
from triton import cdiv

from .digits import Position, Uneven, as_cuda, by_row_and_column

LOAD_BYTES = 16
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


class Window(NamedTuple):
    """The aligned loads that cover some neighbouring columns. They may hold other elements too."""

    packed: int  # elements of one load
    packs: int
    shift: int  # where the first column is


class Layout(NamedTuple):
    tensor: int  # its number
    dtype: torch.dtype
    address: int
    of_row: Position
    of_column: Position

    @property
    def values(self) -> int:
        return self.of_row.values * self.of_column.values

    def window(self, width: int) -> Window | None:
        """Of so many columns. None if they lie far apart, or differently from one group of them to the next."""
        try:
            of_group, within = by_row_and_column(self.of_column, width)
        except Uneven:
            return None
        steps = [digit.weight for digit in (*self.of_row.digits, *of_group.digits)]
        start = self.address // self.dtype.itemsize + self.of_row.start
        packed = math.gcd(LOAD_BYTES // self.dtype.itemsize, *steps)
        while packed > 1 and start % (packed // 2) + within.last < packed // 2:
            packed //= 2
        packs = cdiv(start % packed + within.last + 1, packed)
        return Window(packed, packs, start % packed) if packs <= width else None

    def declaration(self, access: int, rows: int, columns: int, width: int) -> str:
        window = self.window(width)
        packed, packs, shift = window or Window(1, width, 0)
        return f"""template <> struct Layout<{access}> {{
    using Type = {TYPES[self.dtype]};
    static constexpr int TENSOR = {self.tensor}, PACKED = {packed}, PACKS = {packs}, SHIFT = {shift};
    static constexpr bool IS_SCATTERED = {int(not window)}, VARIES_BY_ROW = {int(bool(self.of_row.digits))};
    static DEVICE Offset of_row(Offset row) {{ return {as_cuda(self.of_row, "row", rows)}; }}
    static DEVICE Offset of_column(Offset column) {{ return {as_cuda(self.of_column, "column", columns)}; }}
}};
"""
