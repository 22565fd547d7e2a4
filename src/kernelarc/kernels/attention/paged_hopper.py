"""Builds paged_hopper.cu, latent_hopper.cu, paged_few.cu and paged_merge.cu, and packs their `Arguments`."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, multiprocessors
from .decoding_launch import INTEGERS, TYPES, address
from .paged_inputs import UNIT, Call

LARGEST_SIZE = 128
LATENT_SIZES = (256, 512)
LARGEST_ROTARY = 64
_ARGUMENTS = struct.Struct(5 * "P4I" + "10P8i2f")
_PART_INTEGERS = 12

_FEW_KEYS = 256
_FEW_OWNERS = 4  # keys of a block, each of which may be a query's last
_FEW_BLOCKS = 512
_FEW_RESIDENT = 2  # blocks, for each multiprocessor
_CLEARERS = 16  # likewise

_SPLIT_FROM = 1024  # listed keys
_SHARES = 3  # of a batch's work, for each multiprocessor


class Form(NamedTuple):
    """What a build is for."""

    dtype: torch.dtype
    integer: torch.dtype
    size: int
    kv_heads: int
    group: int
    page: int
    rotary: int = 0
    splits: bool = False
    is_causal: bool = True

    @property
    def rows(self) -> int:
        return 64 if self.rotary else 128

    def shared_bytes(self, file: str) -> int:
        if file == "paged_few.cu":
            return 111 << 10
        if file == "latent_hopper.cu":
            return 2 * self.rows * (3 * (self.size + LARGEST_ROTARY) + 64) + 1024
        return 7 * self.rows * (128 if self.size <= 64 else 256) + 1024


@functools.cache
def kernel(file: str, form: Form) -> Kernel:
    return Kernel(
        Path(__file__).with_name(file),
        {"paged_few.cu": "attend_to_few", "paged_merge.cu": "merge_parts"}.get(file, "attend"),
        "-default-device",
        TYPE=TYPES[form.dtype],
        INDEX=INTEGERS[form.integer],
        SIZE=form.size,
        KV_HEADS=form.kv_heads,
        GROUP=form.group,
        PAGE=form.page,
        ROTARY=form.rotary,
        ROWS=form.rows,
        CAUSAL=form.is_causal,
        SPLITS=form.splits,
        SHARED_BYTES=form.shared_bytes(file),
    )


def covers(call: Call) -> bool:
    size = call.q.shape[2]
    fits = size in LATENT_SIZES and call.rotary_size <= LARGEST_ROTARY if call.rotary else size <= LARGEST_SIZE
    return fits and has_hopper(call.q) and not isinstance(call.scale, Tensor) and call.is_addressable()


def _few_blocks(call: Call) -> int:
    return -(-call.keys // _FEW_OWNERS) * call.k.shape[2] * -(-call.group // 8)


def has_few_keys(call: Call) -> bool:
    return call.is_causal and not call.rotary and call.keys <= _FEW_KEYS and _few_blocks(call) <= _FEW_BLOCKS


def may_split(call: Call) -> bool:
    """It costs a second launch. With about as many queries as keys, a long request has many tiles anyway."""
    return call.keys >= max(_SPLIT_FROM, 2 * call.q.shape[0])


def _strided(tensor: Tensor | None) -> list[int]:
    if tensor is None:
        return [0] * 5
    return [tensor.data_ptr(), *(stride // UNIT for stride in tensor.stride()), 0][:5]


def _prepare(call: Call, splits: bool) -> tuple[Form, list[Tensor | None]]:
    integer, integers = call.integers()
    _, page, kv_heads, size = call.k.shape
    form = Form(call.q.dtype, integer, size, kv_heads, call.group, page, call.rotary_size, splits, call.is_causal)
    return form, integers


def _packed(call: Call, tensors: list[Tensor | None], *numbers: int) -> bytes:
    """`tensors` are the fields from `out` to `partial_lse`, and `numbers` those from `slots` to `first_wave`."""
    q_rotary, k_rotary = call.rotary or (None, None)
    return _ARGUMENTS.pack(
        *_strided(call.q),
        *_strided(call.k),
        *_strided(call.v),
        *_strided(q_rotary),
        *_strided(k_rotary),
        *map(address, tensors),
        call.requests,
        call.q.shape[0],
        call.listed,
        call.k.shape[0],
        *numbers,
        call.scale * math.log2(math.e),
        math.log(2) if call.natural_log else 1,
    )


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """For a call that it `covers`, with at least one query."""
    return attend_to_few(call) if has_few_keys(call) else attend_in_tiles(call)


def attend_to_few(call: Call) -> tuple[Tensor, Tensor]:
    out, lse = call.empty_results()
    form, integers = _prepare(call, splits=False)
    queries = out.shape[0]
    device = out.get_device()
    cleared = min(32, -(-queries // (_CLEARERS * multiprocessors(device))))
    first_wave = _FEW_RESIDENT * multiprocessors(device)
    arguments = _packed(call, [out, lse, *integers, None, None, None, None], 0, 0, cleared, first_wave)
    blocks = _few_blocks(call) + -(-queries // cleared)
    kernel("paged_few.cu", form).launch_struct(device, blocks, 256, form.shared_bytes("paged_few.cu"), arguments)
    return out, lse


def attend_in_tiles(call: Call) -> tuple[Tensor, Tensor]:
    out, lse = call.empty_results()
    form, integers = _prepare(call, may_split(call))
    device = out.get_device()
    blocks = multiprocessors(device)
    queries = out.shape[0]
    tiles = (queries * form.group // form.rows + min(call.requests, queries)) * form.kv_heads  # at most
    shares = _SHARES * blocks
    slots = 0
    zeroed = None
    workspace: list[Tensor | None] = [None] * 4
    if form.splits:
        slots = tiles + shares
        zeroed = lse.new_empty(1 + slots, _PART_INTEGERS, dtype=torch.int32)
        workspace = [zeroed, zeroed[1:], out.new_empty(slots, form.rows, form.size), lse.new_empty(slots, form.rows)]
    elif tiles > blocks:
        zeroed = workspace[0] = lse.new_empty((), dtype=torch.int32)
    arguments = _packed(call, [out, lse, *integers, *workspace], slots, shares, 0, 0)
    file = "latent_hopper.cu" if call.rotary else "paged_hopper.cu"
    launch = kernel(file, form).launch_struct
    if zeroed is not None:
        zeroed.zero_()  # only now, so that the GPU does not wait for the host between the two
    launch(device, blocks, 384, form.shared_bytes(file), arguments)
    if form.splits:
        kernel("paged_merge.cu", form)(slots, 256, arguments, early=True)
    return out, lse
