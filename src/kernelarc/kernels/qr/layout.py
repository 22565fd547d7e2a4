"""Memory layouts and tile counts that the QR kernels share."""

import torch
from torch import Tensor

from ...runtime.torch_compat.core import empty_strided_cuda


def ceil_div(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def column_major(like: Tensor, rows: int, columns: int) -> Tensor:
    """Returns an empty batch of matrices with the strides of PyTorch's QR results, and the batch size of `like`."""
    return like.new_empty_strided((like.shape[0], rows, columns), (rows * columns, 1, max(rows, 1)))


def empty_results(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns empty factors and tau for FP32 matrices on the current device, in less time than `new_empty` takes."""
    batch, rows, columns = matrices.shape
    steps = min(rows, columns)
    if not matrices.is_cuda:
        return column_major(matrices, rows, columns), matrices.new_empty(batch, steps)
    factors = empty_strided_cuda((batch, rows, columns), (rows * columns, 1, rows), torch.float32)
    return factors, empty_strided_cuda((batch, steps), (steps, 1), torch.float32)


def shared_pitch(height: int) -> int:
    """Returns a column's stride in shared memory: four times an odd number, which avoids bank conflicts."""
    return (ceil_div(height, 4) | 1) * 4
