"""Memory layouts and tile counts that the QR kernels share."""

from torch import Tensor


def ceil_div(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def column_major(like: Tensor, rows: int, columns: int) -> Tensor:
    """Returns an empty batch of matrices with the strides of PyTorch's QR results, and the batch size of `like`."""
    return like.new_empty_strided((like.shape[0], rows, columns), (rows * columns, 1, max(rows, 1)))


def shared_pitch(height: int) -> int:
    """Returns a column's stride in shared memory: four times an odd number, which avoids bank conflicts."""
    return (ceil_div(height, 4) | 1) * 4
