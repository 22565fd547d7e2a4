"""Builds hopper.cu, and packs its `Arguments`."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from ...runtime.cuda.nvrtc import Kernel
from .tilings import BLOCK_K, Form, Tiling

TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_MAP_BYTES = 128
_MAP_ALIGNMENT = 64
_OTHERS = 3  # the residual, and both kept halves


class Operand(NamedTuple):
    """A matrix as the copy engine sees it: `rows` of M or N, by K."""

    rows: int
    k: int
    stride: int
    is_transposed: bool


@functools.cache
def _compiled(**macros: int | str) -> Kernel:
    return Kernel(Path(__file__).with_name("hopper.cu"), "gemm", "-default-device", **macros)


def kernel(form: Form, tiling: Tiling) -> Kernel:
    return _compiled(
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        STAGES=tiling.stages,
        HELD=tiling.held(form),
        MMA_N=tiling.mma_n,
        A_BOX=tiling.boxes(form)[0],
        B_BOX=tiling.boxes(form)[1],
        CLUSTER_M=tiling.cluster_m,
        CLUSTER_N=tiling.cluster_n,
        SPLIT_K=tiling.split_k,
        TYPE=TYPES[form.dtype],
        A_TRANSPOSED=form.a_transposed,
        B_TRANSPOSED=form.b_transposed,
        PARTS=form.parts,
        ALIGNED=form.aligned,
        BIAS=form.bias,
        ACTIVATION=form.activation or "none",
        GATED=form.gated,
        RESIDUAL=form.residual,
        KEEPS=form.keeps,
    )


def _tensor_map(operand: Operand, box_rows: int, address: int) -> bytes:
    sizes = (operand.rows, operand.k) if operand.is_transposed else (operand.k, operand.rows)
    box = (64, BLOCK_K) if operand.is_transposed else (BLOCK_K, box_rows)
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        address,
        list(map(driver.cuuint64_t, sizes)),
        [driver.cuuint64_t(2 * operand.stride)],
        list(map(driver.cuuint32_t, box)),
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"the copy engine cannot address {operand}: {status.name}")
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)


class Launch:
    """All of a call but its addresses. It writes those into its own `Arguments`, so it serves one thread.

    `address` is any aligned one on the current device.
    """

    def __init__(self, form: Form, tiling: Tiling, a: Operand, bs: Sequence[Operand], address: int) -> None:
        self._kernel = kernel(form, tiling)
        self._device = torch.cuda.current_device()
        self._threads = tiling.threads
        self._shared = tiling.shared_bytes
        out_n = tiling.block_n // (1 + form.gated)
        firsts = [sum(-(-b.rows // out_n) for b in bs[:index]) for index in range(len(bs))]
        rows, columns, turns = tiling.grid(a.rows, [b.rows for b in bs], form.gated)
        waves = -(-turns // self._kernel.resident_clusters(self._threads, tiling.cluster, self._shared))
        # No more clusters than it takes to finish in as few waves: idle multiprocessors leave power to the others.
        self._blocks = tiling.cluster * (turns if tiling.split_k > 1 else -(-turns // waves))
        a_box, b_box = tiling.boxes(form)
        maps = [
            _tensor_map(operand, height, address)
            for operand, box in [(a, a_box), *((b, b_box) for b in bs)]
            for height in (box, operand.rows % box or box)
        ]
        parts = [struct.pack("16xii", b.rows, first) for b, first in zip(bs, firsts, strict=True)]
        order = (max(1, min(tiling.band, rows)), "a" in tiling.streamed, "b" in tiling.streamed)
        sizes = struct.pack(f"{8 * _OTHERS}x8i", a.rows, -(-a.k // BLOCK_K), rows, columns, turns, *order)
        packed = b"".join([*maps, *parts, sizes])
        self._memory = ctypes.create_string_buffer(len(packed) + 2 * _MAP_ALIGNMENT)
        start = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % _MAP_ALIGNMENT
        self._arguments = (ctypes.c_char * (len(packed) + -len(packed) % _MAP_ALIGNMENT)).from_address(start)
        ctypes.memmove(start, packed, len(packed))
        self._maps = [driver.CUtensorMap(_ptr=start + index * _MAP_BYTES) for index in range(len(maps))]
        self._words = (ctypes.c_uint64 * (3 * len(bs) + _OTHERS)).from_address(start + len(maps) * _MAP_BYTES)

    def __call__(
        self,
        operands: Sequence[int],
        outs: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        others: Sequence[Tensor | None],
    ) -> None:
        """`operands` are the addresses of a and of each b."""
        for index, tensor_map in enumerate(self._maps):
            if status := driver.cuTensorMapReplaceAddress(tensor_map, operands[index // 2])[0]:
                raise RuntimeError(f"the copy engine cannot address an operand: {status.name}")
        for index, out in enumerate(outs):
            self._words[3 * index] = out.data_ptr()
        for index, bias in enumerate(biases):
            self._words[3 * index + 1] = 0 if bias is None else bias.data_ptr()
        for index, other in enumerate(others, -_OTHERS):
            self._words[index] = 0 if other is None else other.data_ptr()
        self._kernel.launch_struct(self._device, self._blocks, self._threads, self._shared, self._arguments.raw)
