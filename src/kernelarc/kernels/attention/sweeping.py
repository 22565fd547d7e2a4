"""Launches the generated kernels of attention's backward pass, and holds the device functions that they share."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from ..gemm.fp32.tile_products import thirds as thirds  # for generated sweeps
from .nvfp4_format import as_bf16 as as_bf16

View = tuple[Sequence[int], bool]  # the batch to which a tensor's matrices are repeated, and whether each is transposed
Result = tuple[Sequence[int], torch.dtype]
Access = tuple[int, int | str, int | str]  # an input or result, and its tiles' sides. Those may be "KEPT" or "SWEPT"

_POINTERS = tl.constexpr(0)
_COPY_ENGINE = tl.constexpr(1)
_COPY_ENGINE_TRANSPOSED = tl.constexpr(2)
_DESCRIBED_AXES = 3  # of a batch: a tensor map has five in all
_LARGEST_BF16 = tl.constexpr(torch.finfo(torch.bfloat16).max)
_SPLIT_BLOCK = 2048


class Tiling(NamedTuple):
    kept: int  # the queries or keys of one block
    swept: int  # and those of the other kind in each of its steps
    warps: int
    stages: int


_SMALLEST = Tiling(64, 16, 4, 1)


@triton.jit
def _index(LAYOUT: tl.constexpr, member: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return member // LAYOUT[7 + 3 * AXIS] % LAYOUT[8 + 3 * AXIS]


@triton.jit
def _places(base: tl.tensor, LAYOUT: tl.constexpr, member: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Returns the pointers of a tile, and which of them lie in the matrix."""
    for axis in tl.static_range((len(LAYOUT) - 7) // 3):
        base += _index(LAYOUT, member, axis).to(tl.int64) * LAYOUT[9 + 3 * axis]
    rows = row + tl.arange(0, LAYOUT[1])[:, None]
    columns = column + tl.arange(0, LAYOUT[2])[None, :]
    inside = tl.full((LAYOUT[1], LAYOUT[2]), 1, tl.int1)
    if LAYOUT[3] % LAYOUT[1] != 0:
        inside &= rows < LAYOUT[3]
    if LAYOUT[4] % LAYOUT[2] != 0:
        inside &= columns < LAYOUT[4]
    if LAYOUT[3] * LAYOUT[5] + LAYOUT[4] * LAYOUT[6] >= 2**31:
        rows = rows.to(tl.int64)
        columns = columns.to(tl.int64)
    return base + (rows * LAYOUT[5] + columns * LAYOUT[6]), inside


@triton.jit
def _corner(LAYOUT: tl.constexpr, member: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    return _index(LAYOUT, member, 0), _index(LAYOUT, member, 1), _index(LAYOUT, member, 2), row, column


@triton.jit
def load(base: tl.tensor, LAYOUT: tl.constexpr, member: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Returns a tile of one matrix, with zeros beyond its ends. `base` and `LAYOUT` are as `_described` gives them."""
    if LAYOUT[0] == _COPY_ENGINE:
        tile = base.load(_corner(LAYOUT, member, row, column)).reshape(LAYOUT[1], LAYOUT[2])
    elif LAYOUT[0] == _COPY_ENGINE_TRANSPOSED:
        tile = base.load(_corner(LAYOUT, member, column, row)).reshape(LAYOUT[2], LAYOUT[1]).T
    else:
        places, inside = _places(base, LAYOUT, member, row, column)
        tile = tl.load(places, inside, 0)
    return tile


@triton.jit
def store(
    base: tl.tensor, LAYOUT: tl.constexpr, member: tl.tensor, row: tl.tensor, column: tl.tensor, tile: tl.tensor
) -> None:
    tile = tl.broadcast_to(tile, (LAYOUT[1], LAYOUT[2]))
    if LAYOUT[0] == _COPY_ENGINE:
        base.store(_corner(LAYOUT, member, row, column), tile.to(base.dtype).reshape(1, 1, 1, LAYOUT[1], LAYOUT[2]))
    else:
        places, inside = _places(base, LAYOUT, member, row, column)
        tl.store(places, tile.to(base.dtype.element_ty), inside)


@triton.jit
def add(
    base: tl.tensor,
    LAYOUT: tl.constexpr,
    member: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Adds one of so many blocks' FP32 parts to memory. A sole part is stored, and needs no zeros there."""
    if BLOCKS == 1:
        store(base, LAYOUT, member, row, column, tile)
    elif LAYOUT[0] == _COPY_ENGINE:
        base.atomic_add(_corner(LAYOUT, member, row, column), tile.reshape(1, 1, 1, LAYOUT[1], LAYOUT[2]))
    else:
        places, inside = _places(base, LAYOUT, member, row, column)
        tl.atomic_add(places, tile, inside, sem="relaxed")


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate in FP32, since a soft cap magnifies its error. The polynomial is that of Cephes."""
    square = x * x
    series = (-5.70498872745e-3 * square + 2.06390887954e-2) * square - 5.37397155531e-2
    series = (series * square + 1.33314422036e-1) * square - 3.33332819422e-1
    return tl.where(tl.abs(x) < 0.625, x + x * square * series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _split(x: tl.tensor, parts: tl.tuple, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest = tl.load(x + places, places < count).to(tl.float32)
    for index in tl.static_range(len(parts)):
        part = tl.clamp(rest, -_LARGEST_BF16, _LARGEST_BF16, tl.PropagateNan.ALL).to(tl.bfloat16)
        tl.store(parts[index] + places, part, places < count)
        rest -= part.to(tl.float32)


def split(x: Tensor, count: int) -> list[Tensor]:
    """Returns BF16 tensors, from the largest, whose sum has the first `8 * count` bits of `x`."""
    parts = [torch.empty_like(x, dtype=torch.bfloat16) for _ in range(count)]
    if x.stride() != parts[0].stride():
        x = torch.empty_like(x).copy_(x)
    _split[(triton.cdiv(x.numel(), _SPLIT_BLOCK),)](x, tuple(parts), x.numel(), _SPLIT_BLOCK)
    return parts


def matrices(tensor: Tensor, view: View) -> Tensor:
    """Returns it with as many axes as its view has."""
    batch, is_transposed = view
    tensor = tensor[(None,) * (len(batch) + 2 - tensor.ndim)]
    return tensor.mT if is_transposed else tensor


def moving_axes(tensor: Tensor, batch: Sequence[int]) -> list[tuple[int, int, int]]:
    """Returns the divisor, the size and the stride of each axis along which its matrices differ."""
    moving = [axis for axis in range(tensor.ndim - 2) if tensor.shape[axis] > 1 and tensor.stride(axis)]
    return [(math.prod(batch[axis:]) // tensor.shape[axis], tensor.shape[axis], tensor.stride(axis)) for axis in moving]


def _suits_the_copy_engine(tensor: Tensor, batch_strides: list[int], height: int, width: int) -> bool:
    strides = [*batch_strides, tensor.stride(-2)]
    offsets = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in strides), width * tensor.itemsize]
    is_aligned = tensor.stride(-1) == 1 and tensor.stride(-2) > 0 and all(offset % 16 == 0 for offset in offsets)
    return is_aligned and height > 1 and len(batch_strides) <= _DESCRIBED_AXES


def _described(tensor: Tensor, view: View, height: int, width: int) -> tuple[Any, tuple[int, ...]]:
    """Returns a kernel's two arguments for tiles of a tensor.

    The second holds how they are reached, a tile's sides, a matrix's sides and its strides. Then each axis of the batch
    has a divisor, a size and a stride.
    """
    tensor = matrices(tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor, view)
    axes = moving_axes(tensor, view[0])
    sides = (height, width, *tensor.shape[-2:], *tensor.stride()[-2:])
    ways = [(_COPY_ENGINE, tensor, height, width), (_COPY_ENGINE_TRANSPOSED, tensor.mT, width, height)]
    for way, stored, *block in ways:
        if _suits_the_copy_engine(stored, [stride for _, _, stride in axes], *block):
            axes = [(1, 1, stored.stride(-2))] * (_DESCRIBED_AXES - len(axes)) + axes
            _, sizes, strides = zip(*axes, strict=True)
            shape = [*sizes, *stored.shape[-2:]]
            descriptor = TensorDescriptor(stored, shape, [*strides, *stored.stride()[-2:]], [1, 1, 1, *block])
            return descriptor, (way.value, *sides, *itertools.chain(*axes))
    return tensor, (_POINTERS.value, *sides, *itertools.chain(*axes))


def described_tiles(tensors: list[tuple[Tensor, View]], accesses: Sequence[Access], tiling: Tiling) -> list[Any]:
    named: dict[Any, Any] = {"KEPT": tiling.kept, "SWEPT": tiling.swept}
    arguments: list[Any] = []
    for index, *sides in accesses:
        arguments += _described(*tensors[index], *(named.get(side, side) for side in sides))
    return arguments


def sweep(
    kernel: Any,
    inputs: Sequence[Tensor],
    views: Sequence[View],
    results: Sequence[Result],
    accesses: Sequence[Access],
    tiling: Tiling,
) -> list[Tensor]:
    """Each result is [matrices, queries or keys, width]. An access counts through the inputs, and then the results."""
    outputs = [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in results]
    count, kept, _ = outputs[0].shape
    tensors = [*zip(inputs, views, strict=True), *((output, ([count], False)) for output in outputs)]
    try:
        _launch(kernel, tensors, accesses, tiling, (count, kept))
    except OutOfResources:  # strides decide how tiles are copied, so a tiling's shared memory is only an estimate
        _launch(kernel, tensors, accesses, _SMALLEST, (count, kept))
    return outputs


def _launch(
    kernel: Any, tensors: list[tuple[Tensor, View]], accesses: Sequence[Access], tiling: Tiling, rows: tuple[int, int]
) -> None:
    count, kept = rows
    arguments = described_tiles(tensors, accesses, tiling)
    launch = kernel[(count * triton.cdiv(kept, tiling.kept),)]
    launch(*arguments, tiling.kept, tiling.swept, tiling.stages, num_warps=tiling.warps)
