"""Builds the kernels that include paged_batch.cuh, and packs their `Arguments`."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import has_hopper, multiprocessors
from ..cuda.tensor_maps import aligned_arguments, tensor_map
from .decoding_launch import INTEGERS, TYPES, address
from .paged_inputs import UNIT, Call

LARGEST_SIZE = 128
LATENT_SIZES = (256, 512)
LARGEST_ROTARY = 64
_ARGUMENTS = struct.Struct(5 * "P4I" + "10P7i2f4x")
_PART_INTEGERS = 12

_FEW_KEYS = 256
_FEW_OCTETS = 2048  # of heads, times the keys
_PAIRED_FROM = 16  # keys of the average request
_STAGED_KEYS = (128, 160, 192, _FEW_KEYS)  # that a build has room for
_STAGED_FROM = 65  # keys of all requests, or of the average one if there are many queries
_STAGED_QUERIES = 1024  # or twice as many. Smaller blocks write zeros faster
_SMALL_CLEARERS = 30  # blocks that write zeros, for each multiprocessor
_ZEROS_BESIDE = 20  # queries that a spare multiprocessor zeroes while the others attend

_SPLIT_FROM = 2048  # listed keys, or half as many latent ones
_SPLIT_KEYS_A_QUERY = 8
_MOST_SHARES = 3  # of a batch's work, for each multiprocessor
_DEALT_ROUNDS = 6  # tiles of a block, without a mask
_DEALT_KEYS = 128  # of the average request, whose tiles then have one block each


class FewKernel(NamedTuple):
    file: str
    owners: int  # keys of a block, each of which may be a query's last
    threads: int
    resident: int  # blocks that a multiprocessor holds
    most_keys: int = 0  # in its shared memory


ALONE = FewKernel("paged_few.cu", 4, 128, 3)
IN_PAIRS = ALONE._replace(owners=2)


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
    is_listed: bool = True
    is_boxed: bool = False

    @property
    def rows(self) -> int:
        return 64 if self.rotary else 128

    def shared_bytes(self, file: str, most_keys: int = 0) -> int:
        if file == "paged_few.cu":
            return 0
        if file == "paged_staged.cu":
            return 256 * (64 + 2 * most_keys) + 2048
        if file == "latent_hopper.cu":
            return 2 * self.rows * (3 * (self.size + LARGEST_ROTARY) + 64) + 1024
        return 7 * self.rows * (128 if self.size <= 64 else 256) + 1024


@functools.cache
def kernel(file: str, form: Form, owners: int = 0, most_keys: int = 0) -> Kernel:
    return Kernel(
        Path(__file__).with_name(file),
        "merge_parts" if file == "paged_merge.cu" else "attend",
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
        LISTED=form.is_listed,
        BOXED=form.is_boxed,
        OWNERS=owners,
        MOST_KEYS=most_keys,
        SPLITS=form.splits,
        SHARED_BYTES=form.shared_bytes(file, most_keys),
    )


def covers(call: Call) -> bool:
    size = call.q.shape[2]
    fits = size in LATENT_SIZES and call.rotary_size <= LARGEST_ROTARY if call.rotary else size <= LARGEST_SIZE
    return fits and has_hopper(call.q) and not isinstance(call.scale, Tensor) and call.is_addressable()


def _octets(call: Call) -> int:
    """Of the heads that share their keys."""
    return call.k.shape[2] * -(-call.group // 8)


def has_few_keys(call: Call) -> bool:
    """A card should hold the blocks of all keys at once."""
    are_few = call.keys <= _FEW_KEYS and call.keys * _octets(call) <= _FEW_OCTETS
    return are_few and call.is_causal and not call.rotary


def staged_kernel_for(call: Call) -> FewKernel:
    """Its 64 rows are eight heads of eight queries, or four of sixteen."""
    most_keys = next(keys for keys in _STAGED_KEYS if keys >= call.keys)
    return FewKernel("paged_staged.cu", 8 if call.group > 4 else 16, 256, 1, most_keys)


def few_kernel_for(call: Call) -> FewKernel:
    """Any request may have most of the keys. Staging them gains far more then than it loses on short requests."""
    most_queries = 2 * _STAGED_QUERIES if call.keys >= _STAGED_FROM * call.requests else _STAGED_QUERIES
    if call.keys >= _STAGED_FROM and call.q.shape[0] <= most_queries:
        return staged_kernel_for(call)
    return IN_PAIRS if call.keys >= _PAIRED_FROM * call.requests else ALONE


def may_split(call: Call) -> bool:
    """It costs a second launch. With many queries for their keys, a long request has many tiles anyway."""
    return call.keys >= max(_SPLIT_FROM // 2 if call.rotary else _SPLIT_FROM, _SPLIT_KEYS_A_QUERY * call.q.shape[0])


def _strided(tensor: Tensor | None) -> list[int]:
    if tensor is None:
        return [0] * 5
    return [tensor.data_ptr(), *(stride // UNIT for stride in tensor.stride()), 0][:5]


def _prepare(call: Call, splits: bool) -> tuple[Form, list[Tensor | None]]:
    integer, integers = call.integers()
    _, page, kv_heads, size = call.k.shape
    form = Form(call.q.dtype, integer, size, kv_heads, call.group, page, call.rotary_size, splits, call.is_causal)
    return form._replace(is_listed=call.kv_indices is not None), integers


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


def _clearers(call: Call, few: FewKernel, attending: int, processors: int) -> int:
    """Blocks that write zeros. Where a block fills a multiprocessor, those beyond the spare ones start late."""
    if few.resident > 1:
        return _SMALL_CLEARERS * processors
    spare = processors - attending
    return spare if spare > 0 and call.q.shape[0] - call.keys <= _ZEROS_BESIDE * spare else processors


def attend_to_few(call: Call) -> tuple[Tensor, Tensor]:
    out, lse = call.empty_results()
    form, integers = _prepare(call, splits=False)
    queries = out.shape[0]
    device = out.get_device()
    few = few_kernel_for(call)
    attending = -(-call.keys // few.owners) * _octets(call)
    cleared = min(32, -(-queries // _clearers(call, few, attending, multiprocessors(device))))
    first_wave = few.resident * multiprocessors(device)
    arguments = _packed(call, [out, lse, *integers, None, None, None, None], 0, cleared, first_wave)
    blocks = attending + -(-queries // cleared)
    launch = kernel(few.file, form, few.owners, few.most_keys).launch_struct
    launch(device, blocks, few.threads, form.shared_bytes(few.file, few.most_keys), arguments)
    return out, lse


def _tensor_maps(call: Call) -> list[bytes]:
    """Returns those of the keys and the values, if the copy engine can fetch them."""
    caches = (call.k, call.v)
    is_in_order = call.kv_indices is None and call.k.shape[1] == 1 and not call.rotary
    if not (is_in_order and len(call.k) and all(cache.stride(0) and cache.stride(2) for cache in caches)):
        return []
    keys, _, kv_heads, size = call.k.shape
    return [tensor_map(x.data_ptr(), (size, kv_heads, keys), (x.stride(2), x.stride(0)), (64, 1, 128)) for x in caches]


def _are_dealt(call: Call, rounds: float) -> bool:
    """A counter takes a launch to zero it, which does not pay where tiles are alike and few, or short."""
    return call.keys <= _DEALT_KEYS * call.requests or (not call.is_causal and rounds <= _DEALT_ROUNDS)


def attend_in_tiles(call: Call) -> tuple[Tensor, Tensor]:
    out, lse = call.empty_results()
    form, integers = _prepare(call, may_split(call))
    device = out.get_device()
    blocks = multiprocessors(device)
    queries = out.shape[0]
    slots = (queries * form.group // form.rows + min(call.requests, queries)) * form.kv_heads  # tiles, at most
    zeroed = None
    workspace: list[Tensor | None] = [None] * 4
    if form.splits:
        slots += _MOST_SHARES * blocks
        zeroed = lse.new_empty(1 + slots, _PART_INTEGERS, dtype=torch.int32)
        workspace = [zeroed, zeroed[1:], out.new_empty(slots, form.rows, form.size), lse.new_empty(slots, form.rows)]
    elif slots > blocks and not _are_dealt(call, slots / blocks):
        zeroed = workspace[0] = lse.new_empty((), dtype=torch.int32)
    arguments = _packed(call, [out, lse, *integers, *workspace], slots, 0, 0)
    file = "latent_hopper.cu" if call.rotary else "paged_hopper.cu"
    maps = _tensor_maps(call)
    launch = kernel(file, form._replace(is_boxed=bool(maps))).launch_struct
    if zeroed is not None:
        zeroed.zero_()  # only now, so that the GPU does not wait for the host between the two
    launch(device, blocks, 384, form.shared_bytes(file), aligned_arguments(*maps, arguments) if maps else arguments)
    if form.splits:
        kernel("paged_merge.cu", form)(slots, 512, arguments, early=True)
    return out, lse
