"""Chooses the tiling of a launch of sweeps."""

from typing import NamedTuple

from kernelarc.compiler.codegen.sweep_inputs import Input, parts_of, pieces
from kernelarc.compiler.patterns.score_tiles import MATMULS, STATISTICS
from kernelarc.compiler.schedule.score_sweeps import Launch, Sweep, is_split
from kernelarc.kernels.attention.sweeping import Tiling

ENOUGH_BLOCKS = 240  # for two on nearly every multiprocessor
_SMALL_BYTES = 1 << 10  # for barriers and rows' statistics
# One block's warps all multiply, and then all compute. So two small blocks that take turns are usually quicker.
_PAIRED = [Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 2)]
_ALONE = [Tiling(128, 64, 8, 4), Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2)]
_SMALLEST = [Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2), Tiling(32, 16, 4, 1)]


class _Needs(NamedTuple):
    """A sweep's shared memory, in bytes."""

    kept: int  # for each row that a block keeps
    swept: int  # and each that it sweeps over
    loaded: int  # for each element of a tile
    stored: int

    def total(self, tiling: Tiling) -> int:
        """Triton has one copy fewer of what only registers read."""
        tile = tiling.kept * tiling.swept * (max(tiling.stages - 1, 1) * self.loaded + self.stored)
        return tiling.kept * self.kept + tiling.stages * tiling.swept * self.swept + tile + _SMALL_BYTES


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
            swept.update(dict.fromkeys(parts_of(step.arguments[1], step, launch), step.arguments[1].shape[1]))
    stored = sum(result.dtype.itemsize for result in sweep.results if result.step not in (*STATISTICS, *MATMULS))
    row_bytes = [2 * sum(size for width in widths.values() for _, size in pieces(width)) for widths in (kept, swept)]
    return _Needs(row_bytes[0], row_bytes[1], loaded, stored)


def _is_mostly_matmuls(launch: Launch) -> bool:
    """Whether it has little else to do, on tiles that the copy engine reads, and fills the device with large blocks."""
    steps = [*launch.steps(launch.results), *launch.results]
    if any(
        step.step in ("softmax", "exp") or (step.step in ("product", *MATMULS) and is_split(step)) for step in steps
    ):
        return False
    kept = launch.shape[launch.keeps_keys]
    is_filled = -kept % 128 < kept / 4 and 2 * launch.count * (kept // 128) >= ENOUGH_BLOCKS
    return is_filled and launch.shape[1] % 8 == 0 and launch.results[-1].step in MATMULS


def choose_tiling(launch: Launch, shared_memory: int, block: int | None) -> Tiling:
    """`block` asks for so many rows in each, where they fit."""
    needs = [_needs(launch, sweep) for sweep in launch.sweeps]

    def fitting(tilings: list[Tiling], limit: int) -> list[Tiling]:
        return [tiling for tiling in tilings if all(need.total(tiling) <= limit for need in needs)]

    paired = fitting(_PAIRED, shared_memory // 2)
    if any(step.step in ("product", *MATMULS) and is_split(step) for step in launch.results):
        paired.sort(key=lambda tiling: (tiling.swept, tiling.stages))  # FP32 sums leave few registers for a tile
    elif launch.shape[1] % 8 and any(need.loaded for need in needs):
        paired.sort(key=lambda tiling: tiling.stages)  # unaligned tiles wait in registers
    alone = fitting(_ALONE, shared_memory)
    is_alone = _is_mostly_matmuls(launch) if block is None else block == _ALONE[0].kept
    return [*(alone if is_alone else paired), *alone, *fitting(_SMALLEST, shared_memory), _SMALLEST[-1]][0]
