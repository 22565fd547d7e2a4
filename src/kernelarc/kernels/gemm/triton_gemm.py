"""`epilogue(a @ b, ..., extras)` as one Triton kernel: one program a tile, persistent, or persistent with TMA."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    warps: int
    group_m: int  # rows of tiles that run together and so share their part of b in L2
    schedule: str  # "tiled", "persistent" or "tma"
    precision: str = "ieee"  # FP32 operands only: "tf32x3" keeps FP32 accuracy on tensor cores


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the sigmoid form cancels, and three terms of the series are exact in FP32.
    series = x * (1 + x * x * (x * x * (2 / 15) - 1 / 3))
    return tl.where(tl.abs(x) < 0.1, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def mish_factor(x: tl.tensor) -> tl.tensor:
    """tanh(softplus(x)), in a form that never cancels."""
    grown = tl.exp(tl.minimum(x, 20.0))
    return grown * (grown + 2) / (grown * (grown + 2) + 2)


@triton.jit
def _tile(
    matrix: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """Addresses and mask of one tile. `matrix` is (pointer, row stride, column stride)."""
    down = (row + tl.arange(0, HEIGHT))[:, None]
    across = (column + tl.arange(0, WIDTH))[None, :]
    inside = (down < rows) & (across < columns)
    if WIDE:
        down = down.to(tl.int64)
        across = across.to(tl.int64)
    return matrix[0] + down * matrix[1] + across * matrix[2], inside


@triton.jit
def load_tile(
    matrix: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> tl.tensor:
    if ACCESS == "tma":
        values = matrix.load([row, column])
    elif ACCESS == "tma_transposed":
        values = matrix.load([column, row]).T
    else:
        addresses, inside = _tile(matrix, row, column, rows, columns, HEIGHT, WIDTH, WIDE)
        values = tl.load(addresses, mask=inside, other=0)
    return values


@triton.jit
def store_tile(
    matrix: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    WIDE: tl.constexpr,
) -> None:
    addresses, inside = _tile(matrix, row, column, rows, columns, values.shape[0], values.shape[1], WIDE)
    tl.store(addresses, values, mask=inside)


@triton.jit
def _finish(
    first: tl.tensor,
    second: tl.tensor,
    extras: tl.tuple,
    out: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    EPILOGUE: tl.constexpr,
    WIDE: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = first.shape[0]
    WIDTH: tl.constexpr = first.shape[1]
    tiles = [load_tile(extra, row, column, m, n, HEIGHT, WIDTH, WIDE, "pointer").to(tl.float32) for extra in extras]
    values = EPILOGUE(first, second, tiles)
    if TMA:
        out.store([row, column], values)
    else:
        store_tile(out, row, column, m, n, values, WIDE)


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def tile_corner(
    tile: tl.tensor, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr
) -> tl.tuple:
    per_group = GROUP_M * tl.cdiv(n, BLOCK_N)
    top = tile // per_group * GROUP_M
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - top, GROUP_M)
    return (top + tile % per_group % height) * BLOCK_M, tile % per_group // height * BLOCK_N


@triton.jit
def _add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """In "tf32x3" it adds a quarter of the product, since the largest FP32 numbers would round to infinity."""
    if PRECISION == "tf32x3":
        left *= 0.5
        right *= 0.5
    return tl.dot(left, right, sums, input_precision=PRECISION)


@triton.jit
def gemm(
    a: tl.tuple,
    b: tl.tuple,
    twin: tl.tuple,
    extras: tl.tuple,
    out: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    PERSISTENT: tl.constexpr,
    A_ACCESS: tl.constexpr,
    B_ACCESS: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    # The epilogue counts tiles by itself: sharing the loop's counter would stop it overlapping the next tile's loads.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        row, column = tile_corner(tile, m, n, BLOCK_M, BLOCK_N, GROUP_M)
        first = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        second = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            left = load_tile(a, row, step * BLOCK_K, m, k, BLOCK_M, BLOCK_K, WIDE, A_ACCESS)
            right = load_tile(b, step * BLOCK_K, column, k, n, BLOCK_K, BLOCK_N, WIDE, B_ACCESS)
            first = _add_product(first, left, right, PRECISION)
            if twin is not None:
                right = load_tile(twin, step * BLOCK_K, column, k, n, BLOCK_K, BLOCK_N, WIDE, B_ACCESS)
                second = _add_product(second, left, right, PRECISION)
        if PRECISION == "tf32x3":
            first *= 4
            second *= 4
        finished += tl.num_programs(0)
        row, column = tile_corner(finished, m, n, BLOCK_M, BLOCK_N, GROUP_M)
        if A_ACCESS == "pointer":
            _finish(first, second, extras, out, row, column, m, n, EPILOGUE, WIDE, False)
        else:
            # A TMA store stages its tile in shared memory; half at a time leaves room for one more pipeline stage.
            firsts = _halves(first)
            seconds = _halves(second)
            _finish(firsts[0], seconds[0], extras, out, row, column, m, n, EPILOGUE, WIDE, True)
            _finish(firsts[1], seconds[1], extras, out, row, column + BLOCK_N // 2, m, n, EPILOGUE, WIDE, True)


def _tma_access(matrix: torch.Tensor) -> str | None:
    """TMA needs one unit stride, and 16-byte alignment of the start and of the other stride."""
    for access, (outer, inner) in (("tma", matrix.stride()), ("tma_transposed", matrix.stride()[::-1])):
        if inner == 1 and outer > 0 and outer * matrix.itemsize % 16 == 0 and matrix.data_ptr() % 16 == 0:
            return access
    return None


def operand(matrix: torch.Tensor, access: str = "pointer", height: int = 0, width: int = 0) -> Any:
    if access == "tma":
        return TensorDescriptor.from_tensor(matrix, [height, width])
    if access == "tma_transposed":
        return TensorDescriptor.from_tensor(matrix.T, [width, height])
    return (matrix, *matrix.stride())


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    # Off a GPU (the interpreter, or compiling for another card) any grid size is right.
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 2


def matmul(
    a: torch.Tensor,
    bs: Sequence[torch.Tensor],
    extras: Sequence[torch.Tensor],
    epilogue: Any,
    dtype: torch.dtype,
    config: Config,
) -> torch.Tensor:
    """`a` is [..., K]; `bs` is one [K, N] matrix, or the two of a gated pair; `extras` broadcast to [..., N].

    `epilogue(first, second, extras)` is a Triton function from FP32 tiles to a tile of `dtype`.
    """
    k, n = bs[0].shape
    result = a.new_empty((*a.shape[:-1], n), dtype=dtype)
    a, out = a.reshape(-1, k), result.view(-1, n)
    m = a.shape[0]
    extras = [extra.expand(result.shape).reshape(m, n) for extra in extras]
    a_access = b_access = out_access = "pointer"
    if config.schedule == "tma":
        found = [_tma_access(matrix) for matrix in (a, out, *bs)]
        if found[0] and found[1] == "tma" and found[2] and found[2] == found[-1]:
            a_access = found[0]
            out_access = "tma"
            b_access = found[2]
    tiles = -(-m // config.block_m) * -(-n // config.block_n)
    persistent = config.schedule != "tiled"
    extent = max(x.shape[0] * x.stride(0) + x.shape[1] * x.stride(1) for x in (a, out, *bs, *extras))
    # Two arguments, not a tuple: Triton 3.6 cannot launch with a descriptor inside one.
    b, twin, *_ = [*(operand(matrix, b_access, config.block_k, config.block_n) for matrix in bs), None]
    gemm[(min(tiles, _multiprocessors(a.device)) if persistent else tiles,)](
        operand(a, a_access, config.block_m, config.block_k),
        b,
        twin,
        tuple(operand(extra) for extra in extras),
        operand(out, out_access, config.block_m, config.block_n // 2),
        m,
        n,
        k,
        epilogue,
        config.block_m,
        config.block_n,
        config.block_k,
        config.group_m,
        persistent,
        a_access,
        b_access,
        config.precision,
        extent >= 2**31,
        num_stages=config.stages,
        num_warps=config.warps,
    )
    return result
