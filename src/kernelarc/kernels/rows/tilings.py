"""How the threads of a pass share its rows."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

LARGEST_CLUSTER = 8
MOST_LANES = 512
MOST_SUMMED_COLUMNS = LARGEST_CLUSTER * MOST_LANES * 8  # beside a reduction along the row
_BUSY_THREADS = 512  # on each multiprocessor. With fewer, a pass takes as long as its threads do
_MOST_HELD_BYTES = 128  # of a row, by one thread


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


class Knobs(NamedTuple):
    """Zero leaves the choice to the rules below."""

    elements: int = 0  # of a row, that one thread holds
    threads: int = 0  # of a block, unless a row needs more
    ahead: int = 1
    lanes: int = 0
    resident: int = 0
    cluster: int = 0
    hint: int = 0
    finishers: int = 256
    most: int = 0


class Tiling(NamedTuple):
    """See row_pass.cuh."""

    lanes: int
    height: int
    vectors: int
    spans: int = 1
    chunks: int = 1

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
    plenty = work.rows * work.columns // (work.width * work.multiprocessors * _BUSY_THREADS)
    return max(min(elements // work.width, plenty, 8), 1)


def _for_elements(work: Work, knobs: Knobs) -> Tiling:
    lanes = knobs.threads or 128
    vectors = _vectors(work, knobs, 32 // max(work.read_bytes, 2))
    return Tiling(lanes, 1, vectors, cdiv(work.columns, lanes * vectors * work.width))


def _for_columns(work: Work, knobs: Knobs) -> Tiling:
    """Narrow, tall blocks leave few partial sums."""
    units = work.columns // work.width
    vectors = max(knobs.elements // work.width, 1) if units > 64 else 1
    lanes = units if units <= 64 else knobs.lanes or 32
    height = min(max((knobs.threads or 512) // lanes, 1), work.rows // work.groups)
    return Tiling(lanes, height, vectors, cdiv(units, lanes * vectors))


def _for_rows(work: Work, knobs: Knobs) -> Tiling:
    units = work.columns // work.width
    most_lanes = knobs.lanes or MOST_LANES
    held = work.read_bytes + 4 * work.column_sums
    most_vectors = max(_MOST_HELD_BYTES // (max(held, 2) * work.width), 1)
    vectors = _vectors(work, knobs, 16 if held <= 8 else 8)
    most_vectors = max(vectors, knobs.most // work.width or most_vectors)
    spans = 1
    while spans < (knobs.cluster or LARGEST_CLUSTER):
        is_too_long = units > spans * most_lanes * most_vectors
        leaves_idle = work.rows * spans < work.multiprocessors and units > spans * most_lanes * 2
        if not (is_too_long or leaves_idle):
            break
        spans *= 2
    share = cdiv(units, spans)
    lanes = min(cdiv(share, vectors), most_lanes)
    lanes = next_power_of_2(lanes) if lanes <= 32 else cdiv(lanes, 32) * 32
    vectors = cdiv(share, lanes)
    if vectors > most_vectors and not work.column_sums:
        vectors = max(most_vectors // 2, 1)
        return Tiling(lanes, 1, vectors, spans, cdiv(share, lanes * vectors))
    threads = knobs.threads or (512 if work.column_sums else 128)
    return Tiling(lanes, max(threads // lanes, 1) if spans == 1 else 1, vectors, spans)
