"""The tiles of halo.cu and direct.cu, and models of which is quickest."""

import functools
import math
from typing import NamedTuple

CHUNK = 32  # channels, which are 128 bytes
MOST_BOX = 256  # the copy engine's limit on each side of a box
_ROW_BYTES = 4 * CHUNK
_ROOM = 227 << 10  # of shared memory
_GATHERING_ROOM = 195 << 10  # each load in flight takes a line of the L1 cache, which gets the memory that is left
_BARRIER_BYTES = 512
_MOST_STAGES = 8
_MOST_KEPT_CHUNKS = 16
_MOST_SUMS = 144  # of a thread
_MOST_KEPT_FACTORS = 56  # of a thread of direct.cu
_MOST_SPAN = 512  # rows of its source, over which its loop is unrolled
# For the models alone, which are fitted to an H200:
_MULTIPROCESSORS = 132
_MEMORY_BYTES = 2300  # in a cycle
_L2_BYTES = 36  # for one multiprocessor


class Side(NamedTuple):
    """A spatial axis. By default it has one pixel."""

    length: int = 1  # of the input
    size: int = 1  # of the output
    taps: int = 1
    stride: int = 1
    padding: int = 0  # before the input
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation


class Sizes(NamedTuple):
    """A convolution of one sample."""

    inputs: int
    outputs: int
    groups: int
    y: Side
    x: Side

    @property
    def is_line(self) -> bool:
        return self.y == Side()

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def terms(self) -> int:
        return self.inputs // self.groups * self.taps

    @property
    def chunks(self) -> int:
        return -(-self.inputs // CHUNK)

    @property
    def source_bytes(self) -> int:
        return 4 * self.inputs * self.y.length * self.x.length

    @property
    def out_bytes(self) -> int:
        return 4 * self.outputs * self.y.size * self.x.size


class Layouts(NamedTuple):
    """What a tile's cost depends on, besides the sizes."""

    gathers: bool  # the source's channels are not last
    stages_lines: bool  # the output's are not, and it has one spatial axis


class Patch(NamedTuple):
    """The part of the source that a tile reads. It has a plane for each phase of the horizontal stride."""

    planes: int
    patch_y: int
    patch_x: int
    plane_pixels: int  # with those that fill its last 1,024 bytes

    @property
    def bytes(self) -> int:
        return self.planes * self.plane_pixels * _ROW_BYTES


class Memory(NamedTuple):
    patch_stages: int
    weight_stages: int
    total: int  # bytes


class Tile(NamedTuple):
    """The outputs of a warpgroup of halo.cu."""

    channels: int
    pixels: int
    share: int = 0  # a block's tiles, if it gathers their patches at once and keeps them

    def extents(self, sizes: Sizes) -> tuple[int, int]:
        return (1, self.pixels) if sizes.is_line else (self.pixels // 8, 8)

    def total(self, sizes: Sizes, samples: int) -> int:
        height, width = self.extents(sizes)
        return samples * -(-sizes.outputs // self.channels) * -(-sizes.y.size // height) * -(-sizes.x.size // width)

    def patch(self, sizes: Sizes) -> Patch:
        height, width = self.extents(sizes)
        down = (height - 1) * sizes.y.stride + sizes.y.reach + 1
        across = width + sizes.x.reach // sizes.x.stride
        return Patch(min(sizes.x.stride, sizes.x.reach + 1), down, across, -(-down * across // 8) * 8)

    def memory(self, sizes: Sizes, layouts: Layouts) -> Memory:
        """Patches get two stages, or all that are kept. The rest goes to the ring that holds less work."""
        staged = 256 * (self.pixels + 9) if layouts.stages_lines else 0  # a warp reads a little past its last line
        patch = self.patch(sizes).bytes
        weight = self.channels * _ROW_BYTES
        patches = sizes.chunks if self.share else 2
        weights = 3
        total = patches * patch + weights * weight + _BARRIER_BYTES + staged
        room = _GATHERING_ROOM if layouts.gathers else _ROOM
        while True:
            if weights < min(_MOST_STAGES, patches * sizes.taps) and total + weight <= room:
                weights += 1
                total += weight
            elif not self.share and patches < _MOST_STAGES and total + patch <= room:
                patches += 1
                total += patch
            else:
                return Memory(patches, weights, total)

    def fits(self, sizes: Sizes, layouts: Layouts) -> bool:
        patch = self.patch(sizes)
        is_box = max(patch.patch_y, patch.patch_x * sizes.x.stride) <= MOST_BOX
        return (is_box or layouts.gathers) and self.memory(sizes, layouts).total <= _ROOM

    def cycles(self, sizes: Sizes, layouts: Layouts, samples: int) -> float:
        patch = self.patch(sizes).bytes
        loading = sizes.taps * min(self.channels, sizes.outputs) * _ROW_BYTES / 60
        waiting = max(240, 1000 / (self.memory(sizes, layouts).weight_stages - 1))  # for one step's weights
        multiplying = sizes.taps * max(waiting, self.channels * (self.pixels + 8) / 32)
        storing = self.channels * self.pixels / 4
        count = self.total(sizes, samples)
        if self.share:
            tile = max(sizes.chunks * max(multiplying, loading), storing)
            block = 3000 + sizes.chunks * patch / (14 if sizes.is_line else 10) + self.share * tile + storing
            return -(-count // (self.share * _MULTIPROCESSORS)) * block + 5000
        chunk = max(multiplying, loading + patch / _L2_BYTES)
        gathering = max(1500, patch / (8 if sizes.is_line else 5.5)) if layouts.gathers else 0
        tile = max(sizes.chunks * max(1.2 * chunk if layouts.gathers else chunk, gathering), storing)
        return -(-count // _MULTIPROCESSORS) * tile + gathering + storing + 5000


TILES = [Tile(m, n) for m in (64, 128, 192) for n in range(256, 16, -16) if m * n <= 128 * _MOST_SUMS]


def _sharing(tile: Tile, sizes: Sizes) -> list[Tile]:
    """Its warpgroups get no further registers."""
    if sizes.chunks > _MOST_KEPT_CHUNKS or tile.channels * tile.pixels > 128 * 128:
        return []
    deep = -(-sizes.outputs // tile.channels)
    return [tile._replace(share=share) for share in range(1, deep + 1) if deep % share == 0]


@functools.lru_cache(1024)
def ranked(sizes: Sizes, layouts: Layouts, samples: int) -> list[Tile]:
    sharing = [shared for tile in TILES if layouts.gathers for shared in _sharing(tile, sizes)]
    possible = [tile for tile in TILES + sharing if tile.fits(sizes, layouts)]
    return sorted(possible, key=lambda tile: tile.cycles(sizes, layouts, samples))


def library_cycles(sizes: Sizes, layouts: Layouts, samples: int, has_epilogue: bool) -> float:
    """Of cuDNN, with Inductor's passes for the epilogue and for putting the channels last."""
    terms = samples * sizes.y.size * sizes.x.size * sizes.terms / _MULTIPROCESSORS
    moving = samples * (sizes.source_bytes + sizes.out_bytes) / _MEMORY_BYTES
    product = max(terms * sizes.outputs / 780, 4 * terms / _L2_BYTES, moving)
    turns = layouts.gathers and sizes.taps > 1
    passes = [sizes.source_bytes] if turns else []
    passes += [sizes.out_bytes] if turns or has_epilogue else []
    return 14000 + product + sum(4000 + 2 * samples * size / _MEMORY_BYTES for size in passes)


class Column(NamedTuple):
    """The outputs of a thread of direct.cu."""

    channels: int
    rows: int

    def total(self, sizes: Sizes, samples: int) -> int:
        return samples * sizes.outputs // self.channels * -(-sizes.y.size // self.rows) * sizes.x.size

    def span(self, sizes: Sizes) -> int:
        return (self.rows - 1) * sizes.y.stride + sizes.y.reach + 1

    def fits(self, sizes: Sizes) -> bool:
        keeps_few = self.rows == 1 or self.channels * sizes.taps <= _MOST_KEPT_FACTORS
        return keeps_few and self.channels * self.rows <= 32 and self.span(sizes) <= _MOST_SPAN

    def cycles(self, sizes: Sizes, samples: int) -> float:
        loads = self.span(sizes) + sizes.y.taps * -(-self.channels // 4)
        products = self.rows * self.channels * sizes.y.taps
        instructions = sizes.terms / sizes.y.taps * (products + 3 * loads) + 4 * self.rows * self.channels + 60
        return (self.total(sizes, samples) / (128 * _MULTIPROCESSORS) + 4) * instructions


def ranked_columns(sizes: Sizes, samples: int, has_channels_last: bool) -> list[Column]:
    """With the channels last, a thread's are 16 bytes at most, so that a warp stores whole sectors."""
    widest = math.gcd(sizes.outputs // sizes.groups, 4 if has_channels_last else 16)
    widths = [width for width in (16, 8, 4, 2, 1) if width <= widest]
    columns = [Column(width, rows) for width in widths for rows in (16, 14, 8, 7, 4, 2, 1)]
    possible = [column for column in columns if column.fits(sizes)]
    return sorted(possible, key=lambda column: column.cycles(sizes, samples))
