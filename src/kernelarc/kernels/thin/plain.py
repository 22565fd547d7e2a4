"""What a thin matmul computes, in plain PyTorch."""

from collections.abc import Sequence

from torch import Tensor

from ..gemm.hopper import unfused
from ..norms import Norm, normalised

Vectors = Sequence[Tensor | None]


def linears(
    a: Tensor,
    weights: Sequence[Tensor],
    biases: Vectors | None = None,
    factors: Sequence[float | None] | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    residual_first: bool = False,
    norm: Norm | None = None,
    norm_vectors: Vectors = (),
    skip: Tensor | None = None,
    inner_norm: Norm | None = None,
    inner_vectors: Vectors = (),
    keeps_normed: bool = False,
) -> list[Tensor]:
    kept = []
    if skip is not None:
        a = skip + normalised(a, inner_norm, *inner_vectors)
        kept.append(a)
    a = normalised(a, norm, *norm_vectors)
    if keeps_normed:
        kept.append(a)
    biases = biases or [None] * len(weights)
    factors = factors or [None] * len(weights)
    if gated:
        results = [unfused(a, weights[0].T, biases[0], activation, weights[1].T, biases[1], residual)]
    else:
        results = [
            unfused(
                a,
                weight.T,
                bias,
                activation,
                residual=residual,
                factor=factor,
                scale=scale,
                shift=shift,
                residual_first=residual_first,
            )
            for weight, bias, factor in zip(weights, biases, factors, strict=True)
        ]
    return [result.contiguous() for result in (*results, *kept)]
