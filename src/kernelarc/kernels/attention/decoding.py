"""A decoding step's attention over a dense cache. One launch may also norm and rotate the heads, and fill the cache.

Tensors are [batch, heads, length, size], in 16 bits, and the query's length is one. The host never waits.
"""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import multiprocessors
from ..norms import Norm
from . import decoding_launch as launch
from .decoding_launch import Heads, Tiling

_MASK_FORMAT = "P2qf"
_STEP = struct.Struct(
    launch.NEW_HEADS_FORMAT + 2 * launch.HEADS_FORMAT + _MASK_FORMAT + launch.RESULTS_FORMAT + "2P4i2f0P"
)
_SEARCH = struct.Struct(_MASK_FORMAT + "P2if0P")
_SEARCH_THREADS = 512
_SEARCH_BYTES = 12 * _SEARCH_THREADS // 32
_LARGE_BYTES = 256 << 10  # of a block. With more, further blocks repay the kernel that merges their parts
_PREFETCHED_BYTES = 12 << 20  # L2 holds them beside the weights that are streamed meanwhile
_MOST_PREFETCHED_KEYS = 256  # of a warp


class Scoring(NamedTuple):
    """A score is `scale * q @ k'`, or with a soft cap `scale * tanh(under_tanh * q @ k')`, and is then masked."""

    scale: float
    under_tanh: float | None = None
    fill: float = -math.inf  # the score of a key that a boolean mask hides
    adds_fill: bool = False  # to the score, and does not replace it
    rounds: bool = False  # the sum of a score and its mask to 16 bits
    hidden_row: float = math.nan  # the result if all scores are -inf: NaN or zero


class Split(NamedTuple):
    tiling: Tiling
    parts: int = 1  # clusters that divide a row's keys


class _New(NamedTuple):
    """The step's own key and value, and what is done to the heads first."""

    key: Tensor | None = None
    value: Tensor | None = None
    position: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    query_weight: Tensor | None = None
    key_weight: Tensor | None = None
    norm: Norm | None = None

    @property
    def shifts(self) -> bool:
        return self.key is not None and self.position is None


class Form(NamedTuple):
    """What decoding_dense.cu is built for. Neither the batch nor the length is part of it."""

    heads: Heads
    tiling: Tiling
    strides: tuple[int, int]  # from one key to the next, and from one value to the next
    mask: str = "NONE"
    caps: bool = False
    rounds: bool = False
    appends: bool = False
    position: torch.dtype | None = None
    rotated: int = 0
    norm: Norm | None = None


@functools.cache
def kernel(form: Form) -> Kernel:
    return Kernel(
        Path(__file__).with_name("decoding_dense.cu"),
        "attend",
        "-default-device",
        **form.tiling.macros(form.heads),
        KEY_STRIDE=form.strides[0] // launch.UNIT,
        VALUE_STRIDE=form.strides[1] // launch.UNIT,
        MASK=form.mask,
        CAPS=form.caps,
        ROUNDS=form.rounds,
        APPENDS=form.appends,
        SHIFTS=form.appends and form.position is None,
        POSITION=launch.INTEGERS[form.position or torch.int32],
        ROTATED=form.rotated,
        NORM=form.norm is not None,
        NORM_OFFSET=form.norm.offset if form.norm else 0,
        NORM_ROUNDS=form.norm is not None and form.norm.rounds_first,
    )


@functools.cache
def spans_kernel(mask: str, dtype: torch.dtype) -> Kernel:
    path = Path(__file__).with_name("decoding_spans.cu")
    return Kernel(path, "find_spans", "-default-device", MASK=mask, TYPE=launch.TYPES.get(dtype, "bf16"))


def _mask_kind(mask: Tensor | None, adds_fill: bool) -> str:
    if mask is None:
        return "NONE"
    if mask.dtype == torch.bool:
        return "ADDS_FILL" if adds_fill else "FILLS"
    return "HALVES" if mask.itemsize == 2 else "FLOATS"


def _with_dense_rows(mask: Tensor, length: int) -> Tensor:
    is_dense = mask.shape[3] == length and mask.stride(3) == 1
    return mask if is_dense else mask.expand(-1, -1, -1, length).contiguous()


def _mask_fields(mask: Tensor | None, fill: float) -> list[float]:
    """An axis with one entry is broadcast."""
    if mask is None:
        return [0, 0, 0, fill]
    return [mask.data_ptr(), *(mask.stride(axis) if mask.shape[axis] > 1 else 0 for axis in (0, 1)), fill]


def find_spans(mask: Tensor, fill: float, gap: float, early: bool = False) -> Tensor:
    """Returns the first key that may get a weight, and the end of those, for each entry of the mask's batch.

    A key is left out if its mask is `-inf`, or more than `gap` below another's. `fill` stands for a false entry.
    """
    rows, heads, _, length = mask.shape
    mask = _with_dense_rows(mask, length)
    spans = mask.new_empty((rows, 2), dtype=torch.int32)
    search = _SEARCH.pack(*_mask_fields(mask, fill), spans.data_ptr(), heads if mask.stride(1) else 1, length, gap)
    built = spans_kernel(_mask_kind(mask, False), mask.dtype)
    launch.start(built, mask.get_device(), rows, _SEARCH_THREADS, _SEARCH_BYTES, search, early)
    return spans


def usual_split(heads: Heads, batch: int, length: int, shifts: bool, blocks: int) -> Split:
    """Only the cache's room is known, and not how much of it is filled."""
    teams = batch * heads.teams
    tiling = launch.usual_tiling(heads.size, length, teams, blocks)
    if shifts and heads.size > 64 and tiling.warps == 8:  # the threads of so many warps would spill registers
        tiling = tiling._replace(warps=4, stages=2)
    if shifts or 4 * heads.size * length <= _LARGE_BYTES * tiling.cluster:
        return Split(tiling)
    return Split(tiling, max(blocks // (teams * tiling.cluster), 1))


def _launch(
    query: Tensor,
    caches: tuple[Tensor, Tensor],
    new: _New,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Scoring,
    split: Split | None,
    early: bool,
) -> Tensor:
    batch, query_heads, _, size = query.shape
    _, kv_heads, length, _ = caches[0].shape
    heads = Heads(query.dtype, size, kv_heads, query_heads // kv_heads)
    device = query.get_device()
    split = split or usual_split(heads, batch, length, new.shifts, multiprocessors(device))
    tiling = split.tiling
    out = query.new_empty(query.shape)
    results = launch.Results(heads, out, None, batch * split.parts, scoring.hidden_row)
    blocks = batch * split.parts * heads.teams * tiling.cluster
    operands = (query, new.key, new.value, new.cos, new.sin, new.query_weight, new.key_weight)
    *rows, query_weight, key_weight = (one if one is None else launch.in_units(one) for one in operands)
    mask = mask if mask is None else _with_dense_rows(mask, length)
    prefetched = min(_PREFETCHED_BYTES // (4 * size * tiling.warps * blocks), _MOST_PREFETCHED_KEYS)
    step = _STEP.pack(
        *(field for one in rows for field in launch.strided(one)),
        launch.address(query_weight),
        launch.address(key_weight),
        new.norm.epsilon if new.norm else 0.0,
        *launch.strided(caches[0]),
        *launch.strided(caches[1]),
        *_mask_fields(mask, scoring.fill),
        *results.fields,
        launch.address(new.position),
        launch.address(spans),
        spans is not None and len(spans) > 1,
        length,
        split.parts,
        prefetched if early else 0,
        scoring.scale,
        scoring.under_tanh or 0.0,
    )
    form = Form(
        heads,
        tiling,
        (caches[0].stride(2), caches[1].stride(2)),
        _mask_kind(mask, scoring.adds_fill),
        caps=scoring.under_tanh is not None,
        rounds=scoring.rounds,
        appends=new.key is not None,
        position=None if new.position is None else new.position.dtype,
        rotated=0 if new.cos is None else new.cos.shape[-1],
        norm=new.norm,
    )
    launch.start(kernel(form), device, blocks, 32 * tiling.warps, tiling.shared_bytes(heads), step, early)
    results.merge()
    return out


def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Scoring,
    split: Split | None = None,
    early: bool = False,
) -> Tensor:
    """The mask has four axes, and is boolean or added. With its `spans`, the keys outside them are not read."""
    caches = (launch.in_units(key_cache), launch.in_units(value_cache))
    return _launch(query, caches, _New(), mask, spans, scoring, split, early)


def append_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    position: Tensor | None,
    mask: Tensor | None,
    spans: Tensor | None,
    scoring: Scoring,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    norm: Norm | None = None,
    split: Split | None = None,
    early: bool = False,
) -> Tensor:
    """Norms and rotates the query and the key, writes the key and the value at `position`, and attends.

    The norm is an RMS norm. `cos` and `sin` have one head, and as many numbers as are rotated.
    With no position the caches are a full sliding window, whose rows first move one place towards the start. That needs
    a group of at most eight heads, and no spans.
    """
    position = position if position is None else position.to(query.device)
    new = _New(key, value, position, cos, sin, query_weight, key_weight, norm)
    caches = (launch.in_units(key_cache), launch.in_units(value_cache))
    out = _launch(query, caches, new, mask, spans, scoring, split, early)
    for given, written in zip((key_cache, value_cache), caches, strict=True):
        if written is not given:
            given.copy_(written)
    return out
