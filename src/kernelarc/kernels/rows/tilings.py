"""How the threads of a pass share its rows."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

_LARGEST_CLUSTER = 8
_MOST_LANES = 512
MOST_SUMMED_COLUMNS = _LARGEST_CLUSTER * _MOST_LANES * 8  # beside a reduction along the row
_BUSY_THREADS = 512  # on each multiprocessor. With fewer, a pass takes as long as its threads do
_HELD_BYTES = 160  # of a row, by a thread that has 64 registers
_MOST_ELEMENTS = 64


class Work(NamedTuple):
    """What a tiling depends on."""

    rows: int
    columns: int
    groups: int
    row_reductions: int
    column_sums: int
    width: int  # the columns of one load
    read_bytes: int  # for each element
    multiprocessors: int

    @property
    def units(self) -> int:
        return self.columns // self.width


class Knobs(NamedTuple):
    """Zero leaves the choice to the rules below."""

    elements: int = 0  # of a row, that one thread holds
    threads: int = 0  # of a block, unless a row needs more
    stages: int = 0
    waves: int = 0
    lanes: int = 0
    hint: int = 0


class Tiling(NamedTuple):
    """See row_pass.cuh."""

    lanes: int
    height: int
    vectors: int
    spans: int = 1
    chunks: int = 1
    resident: int = 0  # blocks that the compiler must leave registers for

    @property
    def threads(self) -> int:
        return int(cdiv(self.lanes * self.height, 32)) * 32


def tiling_of(work: Work, knobs: Knobs) -> Tiling:
    if work.row_reductions:
        return _for_rows(work, knobs)
    return _for_columns(work, knobs) if work.column_sums else _for_elements(work, knobs)


def _vectors(work: Work, knobs: Knobs, elements: int) -> int:
    """A small pass spreads over more threads, each with less to wait for."""
    if knobs.elements:
        return max(knobs.elements // work.width, 1)
    plenty = work.rows * work.units // (work.multiprocessors * _BUSY_THREADS)
    return max(min(elements // work.width, plenty, 8), 1)


def _for_elements(work: Work, knobs: Knobs) -> Tiling:
    lanes = knobs.threads or 128
    vectors = _vectors(work, knobs, 32 // max(work.read_bytes, 2))
    return Tiling(lanes, 1, vectors, cdiv(work.units, lanes * vectors))


def _for_columns(work: Work, knobs: Knobs) -> Tiling:
    """Narrow, tall blocks leave few partial sums."""
    lanes = work.units if work.units <= 64 else knobs.lanes or 32
    height = min(max((knobs.threads or 512) // lanes, 1), work.rows // work.groups)
    return Tiling(lanes, height, 1, cdiv(work.units, lanes))


def _lanes(units: int, vectors: int) -> int:
    """Part of a warp, or whole warps. One vector more or less may leave fewer of them idle."""

    def needed(count: int) -> int:
        lanes = min(cdiv(units, count), _MOST_LANES)
        return int(next_power_of_2(lanes) if lanes <= 32 else cdiv(lanes, 32) * 32)

    options = [needed(count) for count in (vectors, vectors + 1, vectors - 1) if count]
    return next((lanes for lanes in options if cdiv(units, lanes) * lanes * 0.85 <= units), options[0])


def _for_rows(work: Work, knobs: Knobs) -> Tiling:
    held = max(work.read_bytes + 4 * work.column_sums, 4)
    vectors = _vectors(work, knobs, 16 if held <= 12 else 8)
    roomy = max(_HELD_BYTES // (held * work.width), vectors)
    spans = 1
    while spans < _LARGEST_CLUSTER:
        # A cluster waits for its slowest block, so several small ones should share a multiprocessor.
        is_too_long = work.units > (_MOST_LANES if spans == 1 else spans * _MOST_LANES // 2) * roomy
        leaves_idle = work.rows * spans < work.multiprocessors and work.units > spans * _MOST_LANES * 2
        if not (is_too_long or leaves_idle):
            break
        spans *= 2
    share = cdiv(work.units, spans)
    is_busy = work.rows * spans >= work.multiprocessors
    lanes = knobs.lanes or _lanes(share, roomy if spans > 1 and is_busy else vectors)
    vectors = cdiv(share, lanes)
    if work.column_sums:
        return Tiling(lanes, max((knobs.threads or 512) // lanes, 1) if spans == 1 else 1, vectors, spans)
    if vectors > max(2 * roomy, 1) or vectors * work.width > max(_MOST_ELEMENTS, knobs.elements):
        vectors = max(roomy // 2, 1)
        return Tiling(lanes, 1, vectors, spans, cdiv(share, lanes * vectors))
    height = max((knobs.threads or 128) // lanes, 1) if spans == 1 else 1
    return Tiling(lanes, height, vectors, spans, resident=2 if lanes > _MOST_LANES // 2 and 2 < vectors <= roomy else 0)
