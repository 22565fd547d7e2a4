"""Matrices with more rows than a cluster holds, and up to `WIDEST` columns.

Below the first rows, each chunk of rows is replaced by the R of its own factorisation. That is an orthogonal change
of basis which leaves the diagonal alone, so the shorter matrix has the same R and tau. Its reflectors and its Q
become the tall one's when their rows are multiplied by the chunks' Qs.
"""

from collections.abc import Iterator

from torch import Tensor

from . import strips
from .layout import column_major
from .tuning import MOST_ROWS, Knobs

WIDEST = 1024
_HEIGHTS = (512, 4 * WIDEST)  # of chunks: few, since each is a kernel to compile
_WHOLE_BYTES = 12 << 20


def _chunks(matrices: Tensor, top: int, count: int) -> Tensor:
    """Views the rows from `top` on as `count` chunks. It is one call, because small matrices are host-bound."""
    batch, rows, columns = matrices.shape
    matrix_stride, row_stride, column_stride = matrices.stride()
    height = (rows - top) // count
    first = int(matrices.storage_offset()) + top * row_stride
    strides = (matrix_stride, height * row_stride, row_stride, column_stride)
    return matrices.as_strided((batch, count, height, columns), strides, first)


def _cut(matrices: Tensor) -> tuple[int, int]:
    """Returns the number of top rows that stay, and the number of chunks below them."""
    _, rows, columns = matrices.shape
    height = next(height for height in _HEIGHTS if height >= 4 * columns)
    count = (rows - columns) // height
    return rows - count * height, count


def _quarters(*chunked: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Splits large tensors in four, because factoring a part takes several copies of it."""
    if chunked[0].nbytes <= _WHOLE_BYTES:
        return iter([chunked])
    batch, count = chunked[0].shape[:2]
    return zip(*(tensor.chunk(4, dim=0 if batch > count else 1) for tensor in chunked), strict=True)


def _shortened(matrices: Tensor, knobs: Knobs) -> Tensor:
    top, count = _cut(matrices)
    columns = matrices.shape[2]
    short = matrices.new_empty(len(matrices), top + count * columns, columns)
    short.narrow(1, 0, top).copy_(matrices.narrow(1, 0, top))
    for chunks, triangles in _quarters(_chunks(matrices, top, count), _chunks(short, top, count)):
        factors, _ = strips.geqrf(chunks.flatten(0, 1), knobs)
        r = factors.narrow(1, 0, columns).triu()
        triangles.copy_(r.view_as(triangles))
        del factors, r  # before the next part's are made
    return short


def _lengthened(short: Tensor, matrices: Tensor, knobs: Knobs) -> Tensor:
    """Multiplies the rows of `short` by the chunks' Qs.

    The chunks are factored again, to the same bits, because keeping their panels would take up to 64 times the input.
    """
    top, count = _cut(matrices)
    columns = matrices.shape[2]
    long = column_major(matrices, *matrices.shape[1:])
    long.narrow(1, 0, top).copy_(short.narrow(1, 0, top))
    for chunks, starts, results in _quarters(*(_chunks(whole, top, count) for whole in (matrices, short, long))):
        results.copy_(strips.qr(chunks.flatten(0, 1), columns, knobs, starts.flatten(0, 1))[0].view_as(results))
    return long


def geqrf(matrices: Tensor, knobs: Knobs) -> tuple[Tensor, Tensor]:
    if matrices.shape[1] <= MOST_ROWS:
        return strips.geqrf(matrices, knobs)
    factors, tau = geqrf(_shortened(matrices, knobs), knobs)
    return _lengthened(factors, matrices, knobs), tau


def qr(matrices: Tensor, knobs: Knobs) -> tuple[Tensor, Tensor]:
    """Returns the reduced Q, and R with zeros under it."""
    if matrices.shape[1] <= MOST_ROWS:
        return strips.qr(matrices, matrices.shape[2], knobs)
    q, factors = qr(_shortened(matrices, knobs), knobs)
    return _lengthened(q, matrices, knobs), factors
