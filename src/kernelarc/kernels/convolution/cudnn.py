"""A convolution on the quickest of cuDNN's kernels, without `torch.backends.cudnn.benchmark` for the whole process."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_compat import core

_is_local: dict[Any, bool] = {}  # by all that decides the quickest kernel


def _quickest(source: Tensor, weight: Tensor, form: tuple[Any, ...], may_round: bool) -> Tensor:
    """Torch remembers one choice for each shape and set of flags, however it was made.

    Asking for a deterministic kernel keeps this choice apart from the one that the rest of the program gets.
    """
    flags: dict[str, Any] = {"benchmark": True, "deterministic": True, "allow_tf32": may_round}
    flags["cudnn_enabled"] = torch.backends.cudnn.enabled
    return core.convolution(source, weight, None, *form, **flags)


def _keeps_nan_local(source: Tensor, weight: Tensor, form: tuple[Any, ...], may_round: bool) -> bool:
    """Winograd's and FFT kernels spread one NaN over a whole tile, beyond the windows that hold it."""
    probe = torch.zeros_like(source)
    for sample, share in ((0, 2), (-1, 3)):
        probe[(sample, 0, *(size // share for size in source.shape[2:]))] = torch.nan
    is_spoilt = _quickest(probe, weight, form, may_round).isnan()
    is_spared = torch.convolution(probe, weight, None, *form).isnan().logical_not_()
    return not is_spoilt.logical_and_(is_spared).any()


def searched(source: Tensor, weight: Tensor, *form: Any) -> Tensor:
    """The first call at a shape times them. `form` is what `torch.convolution` takes after the bias."""
    may_round = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    layouts = source.shape, source.stride(), weight.shape, weight.stride()
    key = source.device, source.dtype, layouts, repr(form), may_round
    if key not in _is_local:
        _is_local[key] = _keeps_nan_local(source, weight, form, may_round)
    return (
        _quickest(source, weight, form, may_round) if _is_local[key] else torch.convolution(source, weight, None, *form)
    )
