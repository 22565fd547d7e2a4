"""The tilings of one product, the most promising first."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from .tilings import BLOCK_K, Form, Tiling, is_possible

CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))
SPLITS = (1, 2, 4, 8)
_HEIGHTS = (64, 128, 192, 256)
_WIDTHS = (*range(16, 256, 16), *range(256, 385, 32))
_FP32_KNOBS = ((64, 128), (64, 80, 96, 112, 128), CLUSTERS[:2], SPLITS[:1])
_STAYS_IN_L2 = 16 << 20
_BAND_ROWS = 2048
_USUAL_ROWS = (50, 300, 700, 1300, 2300, 3700, 6000, 20000)
_MOST_BUILDS = 3  # for one product whose M varies
_NARROW = Tiling(64, 16, 8, split_k=4)
_NARROW_DEPTHS = range(2048, 4097)
_MOST_NARROW_TILES = 48
_LAUNCH = 10  # microseconds of the host's. A kernel gains little by being quicker than that


def suits_narrow_tiles(form: Form, m: int, n: int, k: int) -> bool:
    """A small result with long sums is bound by latency, which `microseconds` leaves out."""
    tiles = math.ceil(m / _NARROW.block_m) * math.ceil(n / _NARROW.block_n)
    is_plain = form == Form(form.dtype) and form.dtype != torch.float32
    return is_plain and k in _NARROW_DEPTHS and tiles <= _MOST_NARROW_TILES


@functools.lru_cache(256)
def ranked(form: Form, m: int, widths: tuple[int, ...], k: int, multiprocessors: int = 132) -> list[Tiling]:
    found = []
    knobs = _FP32_KNOBS if form.dtype == torch.float32 else (_HEIGHTS, _WIDTHS, CLUSTERS, SPLITS)
    for block_m, block_n, (down, across), split_k in itertools.product(*knobs):
        tiling = Tiling(block_m, block_n, Tiling(block_m, block_n, 0).most_stages(form), down, across, split_k)
        fills_cluster = (down - 1) * block_m < m and (across - 1) * block_n < sum(widths)
        if fills_cluster and is_possible(tiling, form, k):
            found.append((microseconds(tiling, form, m, widths, k, multiprocessors), tiling))
    if suits_narrow_tiles(form, m, sum(widths), k):
        found.append((0.0, _NARROW))
    return [_ordered(tiling, form, widths, k) for _, tiling in sorted(found)]


@functools.lru_cache(4096)
def fastest(
    tilings: tuple[Tiling, ...], form: Form, m: int, widths: tuple[int, ...], k: int, multiprocessors: int = 132
) -> Tiling:
    return min(tilings, key=lambda tiling: microseconds(tiling, form, m, widths, k, multiprocessors))


@functools.lru_cache(256)
def for_any_rows(first: Tiling, form: Form, widths: tuple[int, ...], k: int) -> tuple[Tiling, ...]:
    """Returns `first`, and the few tilings that do the most for other values of M."""
    candidates = dict.fromkeys([first, *(ranked(form, m, widths, k)[0] for m in _USUAL_ROWS)])
    costs = {one: [microseconds(one, form, m, widths, k) + _LAUNCH for m in _USUAL_ROWS] for one in candidates}

    def overall(tilings: Sequence[Tiling]) -> float:
        return math.prod(min(costs[tiling][index] for tiling in tilings) for index in range(len(_USUAL_ROWS)))

    others = itertools.combinations(list(candidates)[1:], min(_MOST_BUILDS, len(candidates)) - 1)
    return min(((first, *rest) for rest in others), key=overall)


def least_microseconds(form: Form, m: int, n: int, k: int) -> float:
    return microseconds(ranked(form, m, (n,), k)[0], form, m, (n,), k)


def library_microseconds(dtype: torch.dtype, m: int, n: int, k: int) -> float:
    """On the same scale. cuBLAS has tiles of every width in any layout, and may turn a product to fill its waves."""
    return min(least_microseconds(Form(dtype), m, n, k), least_microseconds(Form(dtype), n, m, k))


def _ordered(tiling: Tiling, form: Form, widths: Sequence[int], k: int) -> Tiling:
    """If b can stay in L2, the rows of a pass by it once. Otherwise the tiles that run together form a square."""
    is_small = 2 * k * sum(widths) <= _STAYS_IN_L2
    tiling = tiling._replace(band=2 if is_small else _BAND_ROWS // (tiling.block_m * tiling.cluster_m))
    # What is saved for a backward pass is far more than the operands, and would push those out of L2.
    return tiling._replace(streamed="") if form.keeps or form.saved else tiling


def microseconds(
    tiling: Tiling, form: Form, m: int, widths: Sequence[int], k: int, multiprocessors: int = 132
) -> float:
    """Less what all tilings share. The constants are a fit to times measured on an H100 and an H200."""
    rows, columns, turns = tiling.grid(m, widths, form.gated)
    # Larger clusters leave some of each GPC's multiprocessors unused.
    resident = (multiprocessors if tiling.cluster <= 2 else multiprocessors * 10 // 11) // tiling.cluster
    waves = -(-turns // max(resident, 1))
    area = tiling.block_m * tiling.block_n
    if form.dtype == torch.float32:
        return _fp32_microseconds(tiling, turns, waves, k, multiprocessors)
    # Narrow instructions wait for shared memory, and no step is quicker than the barriers.
    cycles = max(area / 32 * max(1, (64 + tiling.mma_n) / (2 * tiling.mma_n)), 250)
    tile = -(-k // (BLOCK_K * tiling.split_k)) * cycles / 1800
    busiest = waves * tile
    mean = turns * tiling.cluster * tile / multiprocessors
    down = -(-m // tiling.block_m)
    left_over = max(0, down - rows * tiling.cluster_m)
    from_l2 = 2 * k * (m * columns + sum(widths) * (rows + left_over)) / 9e6
    from_memory = 2 * k * (m + sum(widths)) / 2.8e6
    bound = (busiest**6 + from_l2**6 + from_memory**6) ** (1 / 6)
    streaming = 1.03 * bound - 0.26 * mean * m / (down * tiling.block_m) + 0.07 * from_l2
    stalls = busiest * (0.03 * (tiling.stages < 4) + 0.01 * (tiling.mma_n < 128))
    size = area / 32768
    exposed = 1 - tiling.held(form) / tiling.chunks(form)
    each_wave = (
        0.94 + 1.5 * size * exposed * (1 + form.residual + form.keeps) + (tiling.split_k > 1) * (1.5 + 0.57 * size)
    )
    each_wave += 0.3 * (tiling.block_n % (32 + 32 * form.gated) > 0)
    # A short main loop does not hide an activation. More warps get through it sooner.
    if form.activation:
        each_wave += 6 * size / tiling.groups / (1 + form.gated) * max(0, 1 - k / 512)
    last_stores = (0.97 * size + 2 * max(0, size - 0.5)) / tiling.split_k / (1 + form.gated)
    return float(streaming + stalls + waves * each_wave + last_stores)


def _fp32_microseconds(tiling: Tiling, turns: int, waves: int, k: int, multiprocessors: int) -> float:
    size = tiling.block_m * tiling.block_n / 16384
    rows = (tiling.block_m + tiling.block_n) / 256  # of operands in a stage
    steps = -(-k // 32)
    each_wave = steps * max(0.41 * size, 0.3 * rows) + 2 * size + 0.4
    traffic = 0.114 * steps * rows * turns * tiling.cluster / multiprocessors
    # A cluster is slower to start, and saves power in a long run.
    sharing = 1 if tiling.cluster == 1 else 1.01 if waves < 4 else 0.99
    return (waves * each_wave + traffic) * sharing
