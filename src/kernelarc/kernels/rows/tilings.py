"""How the threads of a pass share its rows."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

_LARGEST_CLUSTER = 8
_MOST_LANES = 512
MOST_SUMMED_COLUMNS = _LARGEST_CLUSTER * _MOST_LANES * 8  # beside a reduction along the row
_BUSY_THREADS = 512  # on each multiprocessor. With fewer, a pass takes as long as its threads do
_HELD_BYTES = 160  # of a row, by a thread that has 64 registers
_SUMMING_BYTES = 352  # of this row, the next and the column sums, by one that has 128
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
    lanes = work.units if work.units <= 64 else 32
    height = min(max((knobs.threads or 512) // lanes, 1), work.rows // work.groups)
    return Tiling(lanes, height, 1, cdiv(work.units, lanes))


def _lanes(units: int, vectors: int) -> int:
    """Part of a warp, or whole warps. One vector more or less may leave fewer of them idle."""

    def needed(count: int) -> int:
        lanes = min(cdiv(units, count), _MOST_LANES)
        return int(next_power_of_2(lanes) if lanes <= 32 else cdiv(lanes, 32) * 32)

    options = [needed(count) for count in (vectors, vectors + 1, vectors - 1) if count]
    return next((lanes for lanes in options if cdiv(units, lanes) * lanes * 0.85 <= units), options[0])


def _spans(work: Work, roomy: int) -> int:
    """Returns how many blocks share a row, if a thread has room for so many vectors."""
    spans = 1
    while spans < _LARGEST_CLUSTER:
        # A cluster waits for its slowest block, so several small ones should share a multiprocessor.
        lanes = _MOST_LANES if spans == 1 or work.column_sums else _MOST_LANES // 2
        leaves_idle = work.rows * spans < work.multiprocessors and work.units > spans * _MOST_LANES * 2
        if work.units <= spans * lanes * roomy and not leaves_idle:
            break
        spans *= 2
    return spans


def _for_rows(work: Work, knobs: Knobs) -> Tiling:
    held = max(work.read_bytes, 4)
    vectors = _vectors(work, knobs, 16 if held + 4 * work.column_sums <= 12 else 8)
    elements = _SUMMING_BYTES // (2 * held + 4 * work.column_sums) if work.column_sums else _HELD_BYTES // held
    roomy = max(elements // work.width, vectors)
    spans = _spans(work, roomy)
    if spans > 1 and work.rows * spans >= work.multiprocessors:
        vectors = max(vectors, min(32 // work.width, roomy))
    share = cdiv(work.units, spans)
    lanes = _lanes(share, vectors)
    vectors = cdiv(share, lanes)
    threads = knobs.threads or (512 if work.column_sums else 128)
    height = max(threads // lanes, 1) if spans == 1 else 1
    if work.column_sums:
        return Tiling(lanes, height, vectors, spans)
    if vectors > 2 * roomy or vectors * work.width > _MOST_ELEMENTS:
        vectors = max(roomy // 2, 1)
        return Tiling(lanes, 1, vectors, spans, cdiv(share, lanes * vectors))
    is_tight = lanes > _MOST_LANES // 2 and 2 < vectors <= roomy
    return Tiling(lanes, height, vectors, spans, resident=2 if is_tight else 0)
