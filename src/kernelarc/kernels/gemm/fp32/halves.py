"""Splits FP32 operands in a pass of their own, and launches halves.cu on them. That pays for large products.

As in the QR kernels, a number is two FP16 numbers, `high + low / 2048`, and three products of those stand for one.
Each row of `a` and column of `b` is first scaled by a power of two, so that its largest entry fills FP16's range.
Entries under 2**-28 of that lose bits. Where this could show in a result, the kernel notes a doubt.
"""

import functools
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ....runtime.cuda.nvrtc import Kernel
from .. import launch
from ..tilings import Form, Tiling
from .epilogue import Ending, Epilogue
from .thirds import Doubts

_TERMS = 32  # high halves, and then as many low ones, make a row of one of the kernel's stages
_ROWS = 32  # that a cluster of halving.cu has
_USUAL_WARPS = 8
_MOST_WARPS = 16
_MOST_BLOCKS = 8
_OPERAND = struct.Struct("Q2q3Qi4x")
_DOUBT_SIDE = 16  # rows, and columns, of the results that share a doubt


class Halves(NamedTuple):
    shifts: Tensor  # for each term, the exponent of a power of two by which it was multiplied
    numbers: Tensor  # [rows, twice K], with zeros up to a whole stage
    notes: Tensor  # for each row: twice the exponent that takes it back to its true size, plus one if it lost bits


@functools.cache
def halving_kernel(name: str) -> Kernel:
    return Kernel(Path(__file__).with_name("halving.cu"), name, "-default-device")


def _empty(matrix: Tensor, shifts: Tensor) -> Halves:
    """It has one more note than rows, for whether a product has any doubt."""
    numbers = matrix.new_empty((len(matrix), 2 * len(shifts)), dtype=torch.float16)
    return Halves(shifts, numbers, matrix.new_empty(len(matrix) + 1, dtype=torch.int32))


def _halve(matrices: Sequence[Tensor], halves: Sequence[Halves]) -> None:
    """Fills in the halves of one matrix, or those of two and their shifts."""
    k = matrices[0].shape[1]
    steps = -(-k // _TERMS)
    blocks = 1
    while blocks < _MOST_BLOCKS and blocks * _USUAL_WARPS < steps:
        blocks *= 2
    warps = min(_MOST_WARPS, -(-steps // blocks))
    operands = b"".join(
        _OPERAND.pack(matrix.data_ptr(), *matrix.stride(), *map(Tensor.data_ptr, own), len(matrix))
        for matrix, own in zip(matrices, halves, strict=True)
    )
    balances = len(matrices) == 2
    arguments = operands.ljust(2 * _OPERAND.size, b"\0") + struct.pack("3i4x", k, blocks, balances)
    if balances:
        halving_kernel("balance")(steps, _TERMS, arguments, early=True)
    clusters = sum(-(-len(matrix) // _ROWS) for matrix in matrices)
    shared = 4608 * (1 + warps)  # the extremes, and then a square for each warp
    halving_kernel("halve")(clusters * blocks, 32 * warps, arguments, shared=shared, cluster=blocks, early=True)


def of_both(a: Tensor, b: Tensor) -> tuple[Halves, Halves]:
    """Splits `a` [M, K] and `b` [N, K], with K equilibrated: the shifts of each term cancel."""
    k = a.shape[1]
    shifts = a.new_empty((2, k + -k % _TERMS), dtype=torch.int8)
    both = (_empty(a, shifts[0]), _empty(b, shifts[1]))
    _halve((a, b), both)
    return both


def of_another(b: Tensor, shifts: Tensor) -> Halves:
    """Splits a further `b` for the same `a`, with the shifts of the first."""
    halves = _empty(b, shifts)
    _halve((b,), (halves,))
    return halves


def form_of(k: int) -> Form:
    # Truncation costs a sum of like signs as much as FP32's rounding does over 16 times as many terms.
    return Form(torch.float32, short_sums=k < 16 * _TERMS)


def kernel(form: Form, ending: Ending, tiling: Tiling) -> Kernel:
    return launch.kernel(form, tiling, tuple(ending.macros().items()))


@functools.lru_cache(1024)
def _launch(
    m: int, n: int, k: int, ending: Ending, tiling: Tiling, words: int, device: int, thread: int
) -> launch.Launch:
    length = 2 * (k + -k % _TERMS)
    a, b = (launch.Operand(rows, length, length, False) for rows in (m, n))
    return launch.Launch(form_of(k), tiling, a, [b], [1.0], tuple(ending.macros().items()), words)


def multiply(a: Halves, b: Halves, k: int, epilogue: Epilogue, out: Tensor, tiling: Tiling) -> Doubts:
    """Returns where the results are in doubt."""
    m, n = out.shape
    doubts = out.new_empty((-(-m // _DOUBT_SIDE), -(-n // _DOUBT_SIDE)), dtype=torch.int8)
    results = epilogue._replace(bias=None).packed(out)
    words = [*struct.unpack(f"{len(results) // 8}Q", results), *(x.data_ptr() for x in (a.notes, b.notes, doubts))]
    bias = 0 if epilogue.bias is None else epilogue.bias.data_ptr()
    start = _launch(m, n, k, epilogue.ending, tiling, len(words), out.get_device(), threading.get_ident())
    start([a.numbers.data_ptr(), b.numbers.data_ptr()], [out.data_ptr(), bias, *words])
    return Doubts(doubts, b.notes[n:])
