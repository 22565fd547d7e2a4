"""BF16 and FP16 matmuls of few rows, with the norm before them: by matmul.cu on a Hopper GPU, else by PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..cuda.hopper import has_hopper, is_in_units
from ..gemm import hopper
from ..norms import Norm
from . import launch, plain
from .launch import Norms, Stages
from .plain import Vectors
from .tilings import MOST_ROWS, Knobs, has_room_for_norm

__all__ = ["Knobs", "Norm", "linears"]
_USUAL = Knobs()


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
    knobs: Knobs = _USUAL,
    early: bool = False,
    ahead: int = 0,
) -> list[Tensor]:
    """Returns `x @ weight.T` for each weight, after the stages of `hopper.matmul`. Two `gated` weights give one result.

    `x` is `norm(skip + inner_norm(a))`, and a norm's vectors are its weight and its bias. With `skip`, that sum is
    returned too, and with `keeps_normed` so is `x`. `a` is [..., K], and 16 divides K. Several results take only biases
    and factors. More than 16 rows go to `hopper.matmul`.

    If it starts `early`, it reads the weights while earlier kernels run, so none of those may write them. L2 then
    fetches `ahead` more kilobytes for each block.
    """
    biases = biases or [None] * len(weights)
    factors = factors or [None] * len(weights)
    stages = Stages(biases, factors, scale, shift, activation, gated, residual, residual_first)
    norms = Norms(norm, norm_vectors, skip, inner_norm, inner_vectors)
    if not (has_hopper(a) and a.numel()):
        return plain.linears(a, weights, *stages, *norms, keeps_normed)
    k = a.shape[-1]
    rows = a.numel() // k
    a = launch.dense(a)
    is_apart = norm is not None and not has_room_for_norm(rows, k, skip is not None)
    total = None if skip is None else torch.empty_like(a)
    normed = torch.empty_like(a) if keeps_normed or is_apart else None
    kept = [tensor for tensor in (total, normed if keeps_normed else None) if tensor is not None]
    source = launch.Input(a, norms, total, normed)
    with torch.cuda.device(a.get_device()):
        if is_apart:
            assert normed is not None
            launch.normalise(source, early)
            source = launch.Input(normed)
        if rows > MOST_ROWS:
            # That kernel always starts early, but later calls count on one that waits for all earlier work.
            has_waited = early or is_apart
            return _of_many_rows(source.a if has_waited else a.clone(), weights, stages) + kept
        if not all(map(is_in_units, weights)):
            weights = [launch.dense(weight) for weight in weights]
            early = False
        return launch.multiply(source, weights, stages, knobs, early, ahead) + kept


def _of_many_rows(a: Tensor, weights: Sequence[Tensor], stages: Stages) -> list[Tensor]:
    bs = [weight.T for weight in weights]
    if len(bs) > 1 and not stages.gated:
        return hopper.projections(a, bs, stages.biases, stages.factors)
    result = hopper.matmul(
        a,
        bs[0],
        bias=stages.biases[0],
        factor=stages.factors[0],
        scale=stages.scale,
        shift=stages.shift,
        activation=stages.activation,
        up=bs[1] if stages.gated else None,
        up_bias=stages.biases[1] if stages.gated else None,
        residual=stages.residual,
        residual_first=stages.residual_first,
    )
    return [result]
