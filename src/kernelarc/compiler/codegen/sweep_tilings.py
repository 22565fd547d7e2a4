"""Divides a launch of sweeps among blocks and tiles."""

import math
from typing import NamedTuple

from kernelarc.compiler.codegen.sweep_inputs import Input, inputs_of, parts_of, pieces
from kernelarc.compiler.patterns.score_bands import Band
from kernelarc.compiler.patterns.score_tiles import MATMULS, STATISTICS
from kernelarc.compiler.schedule.score_sweeps import Launch, Sweep, is_split
from kernelarc.kernels.attention.sweeping import Tiling

_MULTIPROCESSORS = 132
_SMALL_BYTES = (1 << 10, 3 << 10)  # for barriers and, where a block keeps keys, a ring of rows' statistics
_LONG_SWEEP = 512
_SHORTEST_SPLIT = 256  # queries
_ROOMY_SUMS = 256  # columns of sums that leave registers for a tile that waits there
# One block's warps all multiply, and then all compute. So two small blocks that take turns are usually quicker.
_PAIRED = [Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2)]
_ALONE = [Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2)]
_STREAMING = Tiling(128, 64, 8, 4)  # for a matmul of saved weights, and nothing else
_ONE_TILE = Tiling(64, 128, 4, 1)
# ptxas 12.8 can miscompile a joint sweep's wgmma on narrower tiles. The last of these has none.
_JOINT = [
    Tiling(128, 64, 8, 2),
    Tiling(64, 64, 4, 2),
    Tiling(128, 64, 8, 1),
    Tiling(64, 64, 4, 1),
    Tiling(32, 32, 4, 1),
]
_SMALLEST = [Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2), Tiling(32, 16, 4, 1)]


class Share(NamedTuple):
    """What one block sums over, where it keeps keys."""

    heads: int = 1  # consecutive matrices
    splits: int = 1  # or one of so many runs of one matrix's queries


class _Needs(NamedTuple):
    """A sweep's shared memory, in bytes."""

    kept: int  # for each row that a block keeps
    swept: int  # and each that it sweeps over
    loaded: int  # for each element of a tile
    stored: int

    def total(self, tiling: Tiling) -> int:
        """Triton has one copy fewer of what only registers read."""
        tile = tiling.kept * tiling.swept * (max(tiling.stages - 1, 1) * self.loaded + self.stored)
        return tiling.kept * self.kept + tiling.stages * tiling.swept * self.swept + tile


def _needs(launch: Launch, sweep: Sweep) -> _Needs:
    kept: dict[Input, int] = {}  # with their widths
    swept: dict[Input, int] = {}
    loaded = 0
    for step in dict.fromkeys([*launch.steps(sweep.results), *sweep.results]):
        if step in launch.stored:
            loaded += 0 if step.step in STATISTICS else step.dtype.itemsize
        elif step.step == "load" and 1 not in step.arguments[0].shape:
            loaded += step.arguments[0].dtype.itemsize
        elif step.step == "product":
            for widths, operand in zip(
                (swept, kept) if launch.keeps_keys else (kept, swept), step.arguments, strict=True
            ):
                widths.update(dict.fromkeys(parts_of(operand, step, launch), operand.shape[1]))
        elif step.step in MATMULS:
            widths = kept if launch.is_joint and step.step == "matmul" else swept
            widths.update(dict.fromkeys(parts_of(step.arguments[1], step, launch), step.arguments[1].shape[1]))
    stored = sum(result.dtype.itemsize for result in sweep.results if result.step not in (*STATISTICS, *MATMULS))
    row_bytes = [2 * sum(size for width in widths.values() for _, size in pieces(width)) for widths in (kept, swept)]
    return _Needs(row_bytes[0], row_bytes[1], loaded, stored)


def _splits_operands(launch: Launch) -> bool:
    steps = [*launch.steps(launch.results), *launch.results]
    return any(step.step in ("product", *MATMULS) and step not in launch.stored and is_split(step) for step in steps)


def _is_mostly_matmuls(launch: Launch) -> bool:
    """Whether it has little else to do in its long sweeps, and fills the device with large blocks."""
    has_softmax = any(step.step in ("softmax", "exp") for step in launch.steps(launch.results))
    if has_softmax or launch.results[-1].step not in MATMULS:
        return False
    kept, swept = launch.shape[::-1] if launch.keeps_keys else launch.shape
    is_filled = -kept % 128 < kept / 4 and launch.count * (kept // 128) >= 0.9 * _MULTIPROCESSORS
    return is_filled and swept >= _LONG_SWEEP


def _preferred(launch: Launch, needs: list[_Needs]) -> list[Tiling]:
    keys = launch.shape[1]
    sums = sum(result.arguments[1].shape[1] for result in launch.results if result.step in MATMULS)
    if keys % 8 and any(need.loaded for need in needs):  # unaligned tiles wait in registers, for one step
        is_roomy = sums <= _ROOMY_SUMS and not (_splits_operands(launch) and sums > _ROOMY_SUMS // 2)
        return [tiling for tiling in _PAIRED if tiling.stages == 2 and (is_roomy or tiling.swept == 32)]
    is_bare = len(launch.results) == 1 and not needs[0].kept and not any(item.parts for item in inputs_of(launch))
    if is_bare and _is_mostly_matmuls(launch):
        return [_STREAMING]
    if _splits_operands(launch):
        return sorted(_PAIRED, key=lambda tiling: tiling.swept) if sums > _ROOMY_SUMS // 4 else _PAIRED
    if len(launch.sweeps) > 1 and _ONE_TILE.swept // 2 < keys <= _ONE_TILE.swept:
        return [_ONE_TILE, *_PAIRED]
    return _ALONE if _is_mostly_matmuls(launch) else _PAIRED


def choose_tiling(launch: Launch, shared_memory: int, block: int | None) -> Tiling:
    """`block` asks for so many rows in each, where they fit."""
    needs = [_needs(launch, sweep) for sweep in launch.sweeps]

    def fits(tiling: Tiling, blocks: int = 1) -> bool:
        return all(need.total(tiling) + _SMALL_BYTES[launch.keeps_keys] <= shared_memory // blocks for need in needs)

    asked = [tiling for tiling in (*_PAIRED, *_ALONE) if tiling.kept == block]
    preferred = [tiling for tiling in asked or _preferred(launch, needs) if fits(tiling, 128 // tiling.kept)]
    return [*preferred, *filter(fits, (*_ALONE, *_SMALLEST)), _SMALLEST[-1]][0]


def choose_joint_tiling(launch: Launch, shared_memory: int, block: int | None) -> Tiling | None:
    """A block also stages the tiles and the sums of the results that it adds to memory."""
    need = _needs(launch, Sweep(launch.results, launch.sweeps[0].band))
    added = [result for result in launch.results if result.step == "matmul"]
    need = need._replace(stored=need.stored + sum(6 if is_split(result) else 2 for result in added))
    outgoing = 4 * sum(result.arguments[1].shape[1] for result in added)
    has_scores = sum(step.step == "product" for step in launch.steps(launch.results)) > 1
    most = block or (64 if launch.shape[1] <= 64 else 128)

    def fits(tiling: Tiling) -> bool:
        """Without a ring or scores, the queries take the place of the gradient."""
        shared = need.swept // 2 if tiling.stages == 1 and not has_scores else 0
        return need.total(tiling) + tiling.swept * (outgoing - shared) + _SMALL_BYTES[True] <= shared_memory

    return next((tiling for tiling in _JOINT if tiling.kept <= most and fits(tiling)), None)


def choose_share(launch: Launch, tiling: Tiling, group: int) -> Share:
    """`group` is the number of matrices over which the reference sums all of its results."""
    if not launch.keeps_keys:
        return Share()
    queries, keys = launch.shape
    waves = launch.count * math.ceil(keys / tiling.kept) / (_MULTIPROCESSORS * 128 // tiling.kept)
    is_even = launch.sweeps[0].band == Band.whole(launch.shape)
    if is_even and (splits := min(int(1 / waves), queries // _SHORTEST_SPLIT)) > 1:
        return Share(splits=splits)

    def fills_its_waves(heads: int) -> bool:
        """Blocks of uneven length need several to balance."""
        return math.ceil(waves / heads) * heads <= 1.1 * math.ceil(waves) and (is_even or waves >= 3 * heads)

    divisors = [heads for heads in range(2, group + 1) if group % heads == 0]
    return Share(heads=max(filter(fills_its_waves, divisors), default=1))
