"""The gradient of A = QR, for A of full rank, in operations that can be differentiated again."""

import torch
from torch import Tensor


def qr_gradient(q: Tensor, r: Tensor, q_gradient: Tensor, r_gradient: Tensor) -> Tensor:
    rows = q.shape[-2]
    columns = r.shape[-1]
    inner = r_gradient @ r.mT - q.mT @ q_gradient
    if rows >= columns:
        symmetric = inner.triu() + inner.triu(1).mT
        return _over_transposed(q_gradient + q @ symmetric, r)
    square = _over_transposed(q @ (inner.mT - inner).tril(), r[..., :rows])
    return torch.nn.functional.pad(square, (0, columns - rows)) + q @ r_gradient


def _over_transposed(matrix: Tensor, r: Tensor) -> Tensor:
    """Returns `matrix` times the inverse of R transposed."""
    return torch.linalg.solve_triangular(r.mT, matrix, upper=False, left=False)  # type: ignore[no-any-return]
