"""Builds the kernels of pipeline.cuh, and packs their `Arguments`."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import driver

from ...runtime.cuda.nvrtc import Kernel
from ..cuda.hopper import multiprocessors
from ..cuda.tensor_maps import MAP_ALIGNMENT, MAP_BYTES, tensor_map
from .ranking import fastest, ranked
from .tilings import BLOCK_K, Form, Tiling, is_possible

TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
Tilings = Tiling | tuple[Tiling, ...] | None  # one; a few, for any M; or the default
Macros = tuple[tuple[str, int | str], ...]
_FILES = {
    "": "hopper.cu",
    "derivative": "derivative.cu",
    "exponentials": "exponentials.cu",
    "fp32_sums": "fp32_sums.cu",
}
OTHERS = 5  # words of 8 bytes in `EpilogueTensors`


class Operand(NamedTuple):
    """A matrix as the copy engine sees it: `rows` of M or N, by K."""

    rows: int
    k: int
    stride: int
    is_transposed: bool


@functools.cache
def _compiled(file: str, own: Macros, **macros: int | str) -> Kernel:
    return Kernel(Path(__file__).parent / file, "gemm", "-default-device", **macros | dict(own))


def kernel(form: Form, tiling: Tiling, own: Macros = ()) -> Kernel:
    """The macros of a kernel's `own` epilogue take the place of those of `form`."""
    is_split = form.dtype == torch.float32
    scaled = {"OPERAND_BYTES": form.scaled, "PIECE_N": tiling.piece_n(form), "ONE_BLOCK": form.one_block}
    return _compiled(
        "scaled.cu" if form.scaled else "fp32/halves.cu" if is_split else _FILES[form.epilogue],
        own,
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
        TYPE="f16" if is_split else TYPES[form.dtype],
        A_TRANSPOSED=form.a_transposed,
        B_TRANSPOSED=form.b_transposed,
        PARTS=form.parts,
        SUMMED=form.terms,
        ALIGNED=form.aligned,
        BIAS=form.bias,
        ACTIVATION=form.activation or "none",
        GATED=form.gated,
        RESIDUAL=form.residual,
        KEEPS=form.keeps,
        FACTOR=form.factor,
        SCALE=form.scale,
        SHIFT=form.shift,
        RESIDUAL_FIRST=form.residual_first,
        SHORT_SUMS=form.short_sums,
        ROUNDS=form.rounds,
        SAVED=form.saved,
        COLUMN_SUMS=form.column_sums,
        **(scaled if form.scaled else {}),
    )


@functools.cache
def _loaded(form: Form, tiling: Tiling, device: int, own: Macros) -> tuple[Kernel, int]:
    """Returns the kernel, and how many of its clusters the device holds at once."""
    built = kernel(form, tiling, own)
    return built, built.resident_clusters(tiling.threads, tiling.cluster, tiling.shared_bytes(form))


@functools.cache
def _load_all(form: Form, tilings: tuple[Tiling, ...], device: int) -> None:
    """Builds them side by side, since NVRTC lets other threads run."""

    def build(tiling: Tiling) -> None:
        with torch.cuda.device(device):
            kernel(form, tiling)

    with ThreadPoolExecutor(len(tilings)) as threads:
        list(threads.map(build, tilings))
    for tiling in tilings:
        _loaded(form, tiling, device, ())


def choose(given: Tilings, form: Form, m: int, widths: tuple[int, ...], k: int, device: int) -> Tiling:
    """Returns the tiling for this M. All that are given get loaded, so that no later M has to wait for a build."""
    offered = (given,) if isinstance(given, Tiling) else given or ()
    possible = _possible(offered, form, k)
    if not possible:
        return ranked(form, m, widths, k, multiprocessors(device))[0]
    if len(possible) == 1:
        return possible[0]
    _load_all(form, possible, device)
    # Tiles are multiples of 64 high, so one answer serves as many values of M.
    return fastest(possible, form, m + -m % 64, widths, k, multiprocessors(device))


@functools.lru_cache(256)
def _possible(tilings: tuple[Tiling, ...], form: Form, k: int) -> tuple[Tiling, ...]:
    return tuple(tiling for tiling in tilings if is_possible(tiling, form, k))


def _any_address(device: int) -> int:
    return torch.empty(1, device=device).data_ptr()


@functools.lru_cache(4096)
def _tensor_map(operand: Operand, box_rows: int, device: int) -> bytes:
    """Each launch gives it another address."""
    sizes = (operand.rows, operand.k) if operand.is_transposed else (operand.k, operand.rows)
    box = (64, BLOCK_K) if operand.is_transposed else (BLOCK_K, box_rows)
    return tensor_map(_any_address(device), sizes, (operand.stride,), box)


class Launch:
    """All of a call on the current device but its addresses. It writes those in place, so it serves one thread."""

    def __init__(
        self,
        form: Form,
        tiling: Tiling,
        a: Operand,
        bs: Sequence[Operand],
        factors: Sequence[float],
        own: Macros = (),
        others: int = OTHERS,
        later_terms: Sequence[Sequence[Operand]] = (),
    ) -> None:
        """Each of `later_terms` is another a and its bs, whose products are added to those of the first."""
        terms = [(a, *bs), *later_terms]
        device = torch.cuda.current_device()
        built, resident = _loaded(form, tiling, device, own)
        out_n = tiling.block_n // (1 + form.gated)
        rows, columns, turns = tiling.grid(a.rows, [b.rows for b in bs], form.gated)
        waves = -(-turns // resident)
        # No more clusters than it takes to finish in as few waves: idle multiprocessors leave power to the others.
        blocks = tiling.cluster * (turns if tiling.split_k > 1 else -(-turns // waves))
        a_box, b_box = tiling.boxes(form)
        maps = [
            _tensor_map(operand, height, device)
            for term in terms
            for operand, box in zip(term, (a_box, *[b_box] * len(bs)), strict=True)
            for height in (box, operand.rows % box or box)
        ]
        words = 2 * len(bs) + others
        if form.scaled:
            words += 1 + len(bs)
        packed = b"".join(maps) + bytes(8 * words)
        first_column = 0
        for b, factor in zip(bs, factors, strict=True):
            packed += struct.pack("iif", b.rows, first_column, factor)
            first_column += -(-b.rows // out_n)
        order = (max(1, min(tiling.band, rows)), "a" in tiling.streamed, "b" in tiling.streamed)
        starts = list(itertools.accumulate((-(-term[0].k // BLOCK_K) for term in terms), initial=0))
        packed += struct.pack("8i", a.rows, starts[-1], rows, columns, turns, *order)
        if later_terms:
            packed += struct.pack(f"{len(starts)}i", *starts)
        self._memory = ctypes.create_string_buffer(len(packed) + 2 * MAP_ALIGNMENT)
        start = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % MAP_ALIGNMENT
        arguments = (ctypes.c_char * (len(packed) + -len(packed) % MAP_ALIGNMENT)).from_address(start)
        ctypes.memmove(start, packed, len(packed))
        self._maps = [driver.CUtensorMap(_ptr=start + index * MAP_BYTES) for index in range(len(maps))]
        self._operands = [0] * sum(map(len, terms))
        self._words = (ctypes.c_uint64 * words).from_address(start + len(maps) * MAP_BYTES)
        self._launch = built.early_launcher(blocks, tiling.threads, tiling.shared_bytes(form), arguments)

    def __call__(self, operands: Sequence[int], others: Sequence[int]) -> None:
        """Takes the addresses of each term's a and bs; then of the outputs, the biases, the `OTHERS` and any scales."""
        for index, address in enumerate(operands):
            if address != self._operands[index]:
                self._operands[index] = 0
                for own_map in self._maps[2 * index : 2 * index + 2]:
                    if status := driver.cuTensorMapReplaceAddress(own_map, address)[0]:
                        raise RuntimeError(f"the copy engine cannot address an operand: {status.name}")
                self._operands[index] = address
        self._words[:] = [*others]
        self._launch()
