"""An FP32 convolution with its epilogue, over one or two axes, as one launch of halo.cu or direct.cu."""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....runtime.cuda.nvrtc import Kernel
from ....runtime.dispatch.tree import reach
from ...cuda.hopper import has_hopper, multiprocessors
from ...cuda.tensor_maps import MAP_BYTES, aligned_arguments, tf32_map
from .. import epilogue as fused
from ..epilogue import Axis, Epilogue, address, as_plane
from ..relayout import DENSE, DEPTHWISE, readable
from .tilings import CHUNK, Column, Layouts, Side, Sizes, Tile, ranked

_HALO_THREADS = 384
_DIRECT_THREADS = 128
_MOST_BYTES = 1 << 32  # of a sample with its gaps, since the kernels count its elements in 32 bits

Axes = Sequence[tuple[int, int, int, int]]
Strides = tuple[int, ...]


class Form(NamedTuple):
    """A convolution as the kernels are compiled for it. Strides are of samples, channels, rows and columns."""

    sizes: Sizes
    source: Strides
    added: Strides
    out: Strides

    def macros(self) -> dict[str, int]:
        inputs, outputs, groups, *sides = self.sizes
        found = {"INPUTS": inputs, "OUTPUTS": outputs, "GROUPS": groups}
        for letter, side in zip("YX", sides, strict=True):
            found |= {f"{name.upper()}_{letter}": number for name, number in side._asdict().items()}
        for name in ("source", "added", "out"):
            found |= {f"{name.upper()}_{axis}": step for axis, step in zip("NCYX", getattr(self, name), strict=True)}
        return found

    @property
    def layouts(self) -> Layouts:
        sample, channel, row, column = self.source
        has_repeats = 0 in (sample, column) or (row == 0 and self.sizes.y.length > 1)
        is_copied = channel == 1 and math.gcd(sample, row, column) % 4 == 0 and not has_repeats
        return Layouts(not is_copied, self.sizes.is_line and self.out[3] == 1)

    def for_columns(self) -> "Form":
        """A line with its channels last stands upright, so that a thread's pixels share their loads."""
        if not self.sizes.is_line or self.out[1] != 1:
            return self
        upright = self.sizes._replace(y=self.sizes.x, x=self.sizes.y)
        return Form(upright, *((sample, channel, x, y) for sample, channel, y, x in self[1:]))


def _as_image(strides: Sequence[int]) -> Strides:
    return (*strides[:2], *as_plane(strides[2:], 0))


def form_of(source: Tensor, weight: Tensor, axes: Axes, residual: Tensor | None, out: Tensor, pools: bool) -> Form:
    """Without a window, rows that follow each other in all tensors are one line."""
    sides = []
    for axis, length, taps in zip(map(Axis._make, axes), source.shape[2:], weight.shape[2:], strict=True):
        sides.append(Side(length, axis.size(length, taps), taps, axis.stride, axis.before, axis.dilation))
    y, x = as_plane(sides, Side())
    strides = [(0,) * 4 if tensor is None else _as_image(tensor.stride()) for tensor in (source, residual, out)]
    is_pointwise = all(side == Side(side.size, side.size) for side in sides)
    if is_pointwise and not pools and all(row == x.size * column for _, _, row, column in strides):
        y, x = Side(), Side(y.size * x.size, y.size * x.size)
    return Form(Sizes(source.shape[1], len(weight), source.shape[1] // weight.shape[1], y, x), *strides)


def new_output(source: Tensor, weight: Tensor, axes: Axes, has_channels_last: bool, pools: bool) -> Tensor:
    whole = map(Axis.size, map(Axis._make, axes), source.shape[2:], weight.shape[2:])
    sizes = [size // 2 if pools else size for size in whole]
    if has_channels_last:
        return source.new_empty((source.shape[0], *sizes, len(weight))).movedim(-1, 1)
    return source.new_empty((source.shape[0], len(weight), *sizes))


def allows_tf32() -> bool:
    """Whether PyTorch itself may round the operands of a convolution."""
    return bool(torch.backends.cudnn.enabled and torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def plain(
    source: Tensor,
    weight: Tensor,
    axes: Sequence[tuple[int, int, int, int]],
    parts: dict[str, Any],
    has_channels_last: bool,
    pooling: str | None = None,
) -> Tensor:
    """Returns what the kernels compute, on any device."""
    result = fused.plain(source, weight, axes, parts)
    result = getattr(F, pooling)(result, 2) if pooling else result
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if has_channels_last else result.contiguous()


@functools.cache
def halo_kernel(form: Form, layouts: Layouts, tile: Tile, pooling: str | None, **epilogue: Any) -> Kernel:
    patches, weights, _ = tile.memory(form.sizes, layouts)
    settings = layouts._asdict() | tile.patch(form.sizes)._asdict()
    macros = {name.upper(): setting for name, setting in settings.items()}
    macros |= {"BLOCK_M": tile.channels, "MMA_N": tile.pixels, "PATCH_STAGES": patches, "WEIGHT_STAGES": weights}
    macros |= {"IS_LINE": form.sizes.is_line, "POOLING": pooling or "unpooled", "SHARE": tile.share}
    path = Path(__file__).with_name("halo.cu")
    return Kernel(path, "convolve", "-default-device", **form.macros(), **macros, **epilogue)


@functools.cache
def direct_kernel(form: Form, column: Column, **epilogue: Any) -> Kernel:
    macros = {"CHANNELS": column.channels, "ROWS": column.rows, "THREADS": _DIRECT_THREADS}
    path = Path(__file__).with_name("direct.cu")
    return Kernel(path, "convolve", "-default-device", **form.macros(), **macros, **epilogue)


def _within_reach(tensor: Tensor) -> Tensor:
    return tensor if reach(tensor[0]) < _MOST_BYTES else tensor.contiguous()


def _readable(parts: dict[str, Any]) -> Epilogue:
    residual = parts.get("residual")
    vectors = Epilogue(**parts)._replace(residual=None).dense()
    return vectors._replace(residual=None if residual is None else _within_reach(residual))


def _tensors(source: Tensor, weight: Tensor, epilogue: Epilogue, out: Tensor, is_reversed: bool) -> bytes:
    """Returns the `Tensors` of epilogue.cuh."""
    addresses = struct.pack("4Q", *map(address, (source, weight, epilogue.residual, out)))
    return addresses + epilogue.affine() + struct.pack("2i", len(source), is_reversed)


def _patch_map(source: Tensor, form: Form, tile: Tile) -> bytes:
    inputs, _, _, y, x = form.sizes
    sample, _, row, column = form.source
    patch = tile.patch(form.sizes)
    extents = (inputs, x.length, y.length, len(source))
    box = (CHUNK, patch.patch_x * x.stride, patch.patch_y, 1)
    return tf32_map(source.data_ptr(), extents, (column, row or sample, sample), box, (1, x.stride, 1, 1))


def _weight_map(weight: Tensor, sizes: Sizes, tile: Tile) -> bytes:
    extents = (sizes.inputs, sizes.taps, sizes.outputs)
    box = (CHUNK, 1, min(tile.channels, sizes.outputs))
    return tf32_map(weight.data_ptr(), extents, (sizes.inputs, sizes.terms), box, (1, 1, 1))


def halo_convolution(
    source: Tensor,
    weight: Tensor,
    axes: Axes,
    parts: dict[str, Any],
    tile: tuple[int, int, int],
    has_channels_last: bool,
    pooling: str | None = None,
    is_reversed: bool = False,
) -> Tensor:
    """A dense convolution in TF32, whose input channels come in fours. `parts` are those of an `Epilogue`.

    `pooling` is "max_pool2d" or "avg_pool2d", over 2 x 2 results.
    """
    if not (has_hopper(source) and allows_tf32()):
        return plain(source, weight, axes, parts, has_channels_last, pooling)
    with torch.cuda.device(source.device):
        source = _within_reach(source)
        weight = readable(weight, DENSE)
        epilogue = _readable(parts)
        out = new_output(source, weight, axes, has_channels_last, bool(pooling))
        form = form_of(source, weight, axes, epilogue.residual, out, bool(pooling))
        layouts = form.layouts._replace(gathers=True) if source.data_ptr() % 16 else form.layouts
        chosen = Tile(*tile)
        if (chosen.share and not layouts.gathers) or not chosen.fits(form.sizes, layouts):  # it is for other strides
            tiles = ranked(form.sizes, layouts, len(source))
            if not tiles:
                return plain(source, weight, axes, parts, has_channels_last, pooling)
            chosen = tiles[0]
        arguments = aligned_arguments(
            bytes(MAP_BYTES) if layouts.gathers else _patch_map(source, form, chosen),
            _weight_map(weight, form.sizes, chosen),
            _tensors(source, weight, epilogue, out, is_reversed),
        )
        count = chosen.total(form.sizes, len(source))
        blocks = count // chosen.share if chosen.share else min(count, multiprocessors(source.get_device()))
        built = halo_kernel(form, layouts, chosen, pooling, **epilogue.macros(source.dtype))
        shared = chosen.memory(form.sizes, layouts).total
        built(blocks, _HALO_THREADS, arguments, shared=shared, early=True)
    return out


def direct_convolution(
    source: Tensor,
    weight: Tensor,
    axes: Axes,
    parts: dict[str, Any],
    column: tuple[int, int],
    has_channels_last: bool,
    is_reversed: bool = False,
) -> Tensor:
    """A convolution in plain FP32, in any groups. The channels of a `Column` divide the outputs of a group."""
    if not has_hopper(source):
        return plain(source, weight, axes, parts, has_channels_last)
    chosen = Column(*column)
    with torch.cuda.device(source.device):
        source = _within_reach(source)
        weight = readable(weight, DEPTHWISE)
        epilogue = _readable(parts)
        out = new_output(source, weight, axes, has_channels_last, pools=False)
        form = form_of(source, weight, axes, epilogue.residual, out, pools=False).for_columns()
        built = direct_kernel(form, chosen, **epilogue.macros(source.dtype))
        blocks = -(-chosen.total(form.sizes, len(source)) // _DIRECT_THREADS)
        built(blocks, _DIRECT_THREADS, _tensors(source, weight, epilogue, out, is_reversed), early=True)
    return out
