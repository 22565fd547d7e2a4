"""Runs PyTorch code as if each of its operators had rounded another way, by a few times as much."""

import secrets
from typing import Any

import torch

from kernelarc.guard.correctness.compare import is_fill_value
from kernelarc.guard.correctness.operands import mapped, operator_name
from kernelarc.guard.correctness.traits import RANKING, is_wide_float
from kernelarc.problem.examples import distinct_part
from kernelarc.runtime.torch_compat.core import OpOverload, TorchDispatchMode

# The noise in FP32 and FP64, in units of their epsilon. It is one unit in 16 bits, whose sums are kept in FP32.
_POINTWISE_UNITS = 8
_SUM_UNITS = 64
_TF32_EPSILON = 2**-10
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "_addmm_activation"}
# These move values, or read none.
_EXACT = {"clone", "copy", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd", "_unsafe_view", "set", "fill"}
_EXACT |= {"index", "index_select", "gather", "embedding", "index_put", "index_copy", "scatter", "_local_scalar_dense"}
_EXACT |= {"masked_fill", "tril", "triu", "nonzero", "zero", "equal"}


class Rerounded(TorchDispatchMode):
    """Pointwise operators get noise in their results, and the others in their operands."""

    supports_higher_order_operators = True

    def __init__(self, least_epsilon: float = 0.0) -> None:
        """Sums are taken to round by at least `least_epsilon`, whatever their dtype."""
        super().__init__()
        self._least_epsilon = least_epsilon
        self._generators: dict[torch.device, torch.Generator] = {}  # its own, so that dropout's masks stay the same

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator_name(func)
        if not isinstance(func, OpOverload) or _is_exact(func, name):
            return func(*args, **kwargs)
        if name in RANKING and _ranks(func, args, kwargs):
            return self._rank(func, args, kwargs)
        if torch.Tag.pointwise in func.tags or name == "_to_copy":
            return self._pointwise(func, args, kwargs)
        return func(*self._operands(func, name, args), **kwargs)

    def _normal(self, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(secrets.randbits(63))
        return torch.randn(like.shape, generator=self._generators[like.device], dtype=dtype, device=like.device)

    def _moved(self, values: torch.Tensor, size: float) -> torch.Tensor:
        """A mask's fill value stays, since all that it hides must stay equal."""
        if values.is_complex():
            return torch.view_as_complex(self._moved(torch.view_as_real(values.resolve_conj()), size).contiguous())
        largest = torch.finfo(values.dtype).max
        noise = self._normal(values, torch.promote_types(values.dtype, torch.float32))
        moved = noise.mul_(size).add_(1).mul_(values).clamp_(-largest, largest).to(values.dtype)
        return torch.where(values.isfinite() & ~is_fill_value(values), moved, values)

    def _pointwise(self, func: Any, args: Any, kwargs: Any) -> Any:
        first = args[0].clone() if func._schema.is_mutable and _is_inexact(args[0]) else args[0]
        result = func(*args, **kwargs)
        if not _is_inexact(result):
            return result
        moved = self._moved(result, _noise(result, _POINTWISE_UNITS))
        if isinstance(first, torch.Tensor) and first.device == result.device and _is_inexact(first):
            moved = torch.where(result == first, result, moved)  # what is passed on unchanged is not rounded
        return result.copy_(moved)

    def _rank(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Breaks exact ties at random. Near ties fall by the noise that their values bring along."""
        values = args[0]
        noise = self._normal(values, torch.float64)
        size = 2**-50 if values.dtype == torch.float64 else 2**-40
        result = func(values.double() * (1 + size * noise) + 1e-300 * noise, *args[1:], **kwargs)
        return mapped(lambda part: part.to(values.dtype) if is_wide_float(part) else part, result)

    def _operands(self, func: Any, name: str, args: Any) -> list[Any]:
        def moved(operand: Any) -> Any:
            if not _is_inexact(operand):
                return operand
            size = max(
                _noise(operand, _SUM_UNITS), self._least_epsilon, _TF32_EPSILON if _is_tf32(name, operand) else 0
            )
            copy = operand.new_empty_strided(operand.shape, operand.stride())
            distinct_part(copy).copy_(self._moved(distinct_part(operand), size))
            return copy

        if "batch_norm" in name:  # it updates its statistics, and its schema does not say so
            return [moved(args[0]), *args[1:]]
        specs = func._schema.arguments
        return [arg if spec.alias_info else mapped(moved, arg) for spec, arg in zip(specs, args, strict=False)]


def _is_exact(func: Any, name: str) -> bool:
    reads_no_values = name.endswith("_like") or name.startswith("new_") or torch.Tag.inplace_view in func.tags
    return bool(func.is_view or reads_no_values or name in _EXACT)


def _is_inexact(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or not value.numel():
        return False
    return is_wide_float(value) or value.is_complex()


def _ranks(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether it is free to choose among equal values."""
    is_pointwise = torch.Tag.pointwise in func.tags
    return is_wide_float(args[0]) and not (is_pointwise or func._schema.is_mutable or kwargs.get("stable"))


def _noise(values: torch.Tensor, units_if_fine: int) -> float:
    epsilon = torch.finfo(values.dtype).eps
    return epsilon if epsilon > torch.finfo(torch.float32).eps else units_if_fine * epsilon


def _is_tf32(name: str, operand: torch.Tensor) -> bool:
    if not (operand.is_cuda and operand.dtype == torch.float32):
        return False
    if name in _PRODUCTS:
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    is_cudnn = "convolution" in name or "rnn" in name
    return is_cudnn and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
