"""Where matrices lie in memory."""

from torch import Tensor


def column_major(batch_of: Tensor, rows: int, columns: int) -> Tensor:
    """As PyTorch's results are."""
    return batch_of.new_empty_strided((batch_of.shape[0], rows, columns), (rows * columns, 1, max(rows, 1)))


def shared_pitch(height: int) -> int:
    """Of a column in shared memory: four times an odd number, which spreads a row over the banks."""
    return (-(-height // 4) | 1) * 4
