"""Builds one_pass.cuh around the generated steps of a backward pass, and packs its `Arguments`."""

import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel, Source
from ..cuda.hopper import is_in_units
from ..cuda.tensor_maps import aligned_arguments, encoded_map, map_options, tensor_map
from .cudnn_backward import as_heads
from .joint_sweep import blocks_for
from .sweeping import Result, View, matrices, moving_axes

KEPT = 128  # keys of a block
STEP = 32  # queries of a tile
MOST_LOADS = 4
SHARED_BYTES = 227 << 10
_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_HEADER = Path(__file__).with_name("one_pass.cuh")
_OPERANDS = ("gradient", "value", "query", "key", "late_query")  # the last is for the keys' gradient
_RESULTS = ("of_values", "of_keys", "of_queries", "of_output", "of_scores")
ADDED = ("of_queries", "of_output")  # each block adds its part to these
_AXES = 3  # of a batch: a tensor map has five in all
_STILL_AXIS = (1, 1, 8)  # the copy engine checks even a stride that it never takes
_THREADS = 384
_POINTERS = struct.Struct(f"{MOST_LOADS + 5}Q")

Axes = list[tuple[int, int, int]]  # each has a divisor, a size and a stride


class _Input(NamedTuple):
    matrices: Tensor
    axes: Axes


class OnePass(NamedTuple):
    batch: int  # its matrices
    queries: int
    keys: int
    heads: int  # consecutive matrices whose keys' gradients a block sums
    splits: int  # or the runs into which it divides one matrix's queries
    stages: int
    lag: int  # steps from a tile's opening to its close
    stash_bytes: int  # for one tile
    operands: dict[str, int]  # the places among the inputs of those of `_OPERANDS` that it has
    loads: tuple[int, ...]  # and of the tensors that broadcast to [queries, keys]
    results: tuple[str, ...]  # "sums", or one of `_RESULTS`
    parts: dict[str, int]  # BF16 numbers for an FP32 one, in "gradient", "of_values", "of_keys" or "added"
    has_scores: bool  # it multiplies queries and keys
    has_softmax: bool
    source: str  # CUDA, which defines `scored`, `opened` and `closed`

    def operand(self, name: str) -> int:
        """The gradient stands in for one that it lacks."""
        return self.operands.get(name, self.operands["gradient"])

    @property
    def gradients(self) -> range:
        """The places of its parts."""
        return range(self.operands["gradient"], self.operands["gradient"] + self.parts.get("gradient", 1))


def tile_bytes(keys: int, dtype: torch.dtype) -> int:
    """Returns the shared memory for one tile of a load that has so many keys."""
    return STEP * (KEPT * dtype.itemsize * (keys > 1) + 16)


def _readable(tensor: Tensor, view: View, is_operand: bool) -> _Input:
    found = matrices(tensor, view)
    axes = moving_axes(found, view[0])
    if is_operand:
        has_rows = is_in_units(found) and found.stride(-2) > 0
    else:
        has_rows = found.stride(-1) == 1 or found.shape[-1] == 1
    if len(axes) > _AXES or not has_rows:
        found = as_heads(tensor, view, 1)[0].clone(memory_format=torch.contiguous_format)
        axes = moving_axes(found, found.shape[:1])
    return _Input(found, [_STILL_AXIS] * (_AXES - len(axes)) + axes)


def readable(work: OnePass, inputs: Sequence[Tensor], views: Sequence[View]) -> list[_Input]:
    """Returns each input's matrices, or a dense copy if the kernel cannot address those."""
    pairs = enumerate(zip(inputs, views, strict=True))
    operands = {*work.operands.values(), *work.gradients}
    return [_readable(tensor, view, index in operands) for index, (tensor, view) in pairs]


def _operand_map(tensor: Tensor, axes: Axes) -> bytes:
    _, sizes, strides = zip(*reversed(axes), strict=True)
    sides = (tensor.shape[-1], tensor.shape[-2], *sizes)
    return tensor_map(tensor.data_ptr(), sides, (tensor.stride(-2), *strides), (64, STEP, 1, 1, 1))


def _sums_map(tensor: Tensor) -> bytes:
    """For a dense FP32 result, in boxes of 32 x 32."""
    sizes = list(map(driver.cuuint64_t, tensor.shape[::-1]))
    strides = [driver.cuuint64_t(4 * tensor.stride(axis)) for axis in (1, 0)]
    box = list(map(driver.cuuint32_t, (32, STEP, 1)))
    steps = [driver.cuuint32_t(1)] * 3
    element = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32
    reply = driver.cuTensorMapEncodeTiled(
        element, 3, tensor.data_ptr(), sizes, strides, box, steps, *map_options(64, 128)
    )
    return encoded_map(reply, tensor.shape[::-1])


def _batch(tensor: Tensor, axes: Axes) -> str:
    listed = ", ".join(f"{{{divisor}, {size}, {stride * tensor.itemsize}}}" for divisor, size, stride in axes)
    return f"{{{listed}}}"


def _load(tensor: Tensor, axes: Axes, place: int) -> str:
    rows, keys = tensor.shape[-2:]
    row_bytes = tensor.stride(-2) * tensor.itemsize * (rows > 1)
    moves = [stride * tensor.itemsize for _, size, stride in axes if size > 1]
    is_aligned = math.gcd(tensor.data_ptr(), row_bytes, *moves) % 16 == 0
    return f"{{{_batch(tensor, axes)}, {row_bytes}, {tensor.itemsize * (keys > 1)}, {is_aligned:d}, {place}}}"


@functools.lru_cache(256)
def _compiled(text: str, **macros: int | str) -> Kernel:
    return Kernel(Source(_HEADER.with_name("generated.cu"), text), "one_pass", "-default-device", **macros)


def built(work: OnePass, inputs: Sequence[_Input], results: Sequence[Result]) -> Kernel:
    """Strides are constants in it, so that finding an element takes few instructions."""
    lines = ['#include "one_pass_memory.cuh"']
    for name in _OPERANDS:
        lines.append(f"constexpr Batch {name.upper()}_BATCH = {_batch(*inputs[work.operand(name)])};")
    loads = []
    place = 0
    for tensor, axes in map(inputs.__getitem__, work.loads):
        loads.append(_load(tensor, axes, place))
        place += tile_bytes(tensor.shape[-1], tensor.dtype)
    lines.append(f"constexpr Load LOADS[] = {{{', '.join(loads)}}};")
    value = inputs[work.operand("value")].matrices
    key = inputs[work.operand("key" if "key" in work.operands else "late_query")].matrices
    itemsizes = {name: dtype.itemsize for name, (_, dtype) in zip(work.results, results, strict=True)}
    return _compiled(
        "\n".join([*lines, work.source, f'#include "{_HEADER.name}"']),
        TYPE=_TYPES[value.dtype],
        QUERIES=work.queries,
        KEYS=work.keys,
        VALUE_SIZE=value.shape[-1],
        KEY_SIZE=key.shape[-1],
        HEADS=work.heads,
        SPLITS=work.splits,
        STAGES=work.stages,
        LAG=work.lag,
        LOAD_COUNT=len(loads),
        TILE_BYTES=place,
        STASH_BYTES=work.stash_bytes,
        SCORES=int(work.has_scores),
        SOFTMAX=int(work.has_softmax),
        **{f"{name.upper()}_PARTS": work.parts.get(name, 1) for name in ("gradient", "of_values", "of_keys", "added")},
        **{name.upper(): itemsizes.get(name, 0) for name in _RESULTS},
    )


def _arguments(work: OnePass, inputs: Sequence[_Input], outputs: dict[str, Tensor], parts: Tensor) -> bytes:
    maps = [_operand_map(*inputs[place]) for place in (*work.gradients, *map(work.operand, _OPERANDS[1:]))]
    maps += [_sums_map(outputs[name]) if name in outputs else maps[0] for name in ADDED]
    loads = [inputs[index].matrices for index in work.loads]
    written = [outputs.get(name) for name in ("of_values", "of_keys", "of_scores", "sums")]
    tensors = [*loads, *[None] * (MOST_LOADS - len(loads)), *written, parts]
    return aligned_arguments(*maps, _POINTERS.pack(*(0 if one is None else one.data_ptr() for one in tensors)))


def run(kernel: OnePass, inputs: Sequence[Tensor], views: Sequence[View], results: Sequence[Result]) -> list[Tensor]:
    """Its arguments and results are those of `sweeping.sweep`."""
    first = inputs[0]
    read = readable(kernel, inputs, views)
    outputs = {
        name: first.new_empty(shape, dtype=dtype) for name, (shape, dtype) in zip(kernel.results, results, strict=True)
    }
    blocks = blocks_for(kernel.keys, KEPT, first)
    for name in ADDED:
        if blocks > 1 and name in outputs:
            outputs[name].zero_()
    posted = (3 if kernel.has_softmax else 1) * math.ceil(kernel.queries / STEP) * STEP
    parts = first.new_zeros(kernel.batch, blocks, posted, dtype=torch.float32)
    grid = kernel.batch // kernel.heads * kernel.splits * blocks
    with torch.cuda.device(first.get_device()):
        launch = built(kernel, read, results)
        launch(grid, _THREADS, _arguments(kernel, read, outputs, parts), shared=SHARED_BYTES)
    return list(outputs.values())
