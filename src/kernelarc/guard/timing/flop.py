"""The floating-point operations of a call, for its roofline."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from kernelarc.device.ceilings import TF32_BITS
from kernelarc.guard.correctness.operands import tensors_in
from kernelarc.runtime.torch_compat.core import OpOverload, fp32_precision

_QUANTISED_BITS = {torch.float4_e2m1fn_x2: 4, torch.float8_e4m3fn: 8, torch.float8_e5m2: 8}
_CONVOLUTIONS = (torch.ops.aten.convolution, torch.ops.aten.convolution_backward)
_ATTENTIONS = ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")


def _attention(operator: Any, *args: Any, out_shape: Any = None, **kwargs: Any) -> int:
    """Torch's own formula counts what a causal mask hides, and in 2.11 fails on grouped keys."""
    given = dict(zip((one.name for one in operator.default._schema.arguments), args, strict=False)) | kwargs
    query = given["query"]
    key = given["key"]
    value = given["value"]
    queries = query[-2]
    keys = key[-2]
    corner = min(queries, keys) if given.get("is_causal") else 0
    scores = corner * (corner + 1) // 2 + (queries - corner) * keys
    passes = 2 if operator.__name__.endswith("backward") else 1
    return int(2 * passes * query[:-2].numel() * scores * (query[-1] + value[-1]))


def _counter() -> FlopCounterMode:
    names = [f"_scaled_dot_product_{name}{way}" for name in _ATTENTIONS for way in ("", "_backward")]
    operators = [getattr(torch.ops.aten, name) for name in names]
    formulas = {operator: functools.partial(_attention, operator) for operator in operators}
    return FlopCounterMode(display=False, custom_mapping=formulas)


def count_flop(call: Callable[[], Any]) -> int:
    with _counter() as counter:
        call()
    return int(counter.get_total_flops())


@functools.cache
def _hides_others(func: Any) -> bool:
    """Whether it stands for other operators, as `linear` does in inference mode."""
    if not isinstance(func, OpOverload):
        return True
    try:
        return bool(func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))
    except RuntimeError:  # the dispatcher does not know it, as with a tensor's own `device`
        return False


def _narrow_bits(func: Any, tensor: torch.Tensor) -> int | None:
    if tensor.dtype == torch.float32 and getattr(func, "overloadpacket", None) in _CONVOLUTIONS:
        return TF32_BITS if fp32_precision("cuda", "conv") == "tf32" else None
    return _QUANTISED_BITS.get(tensor.dtype)


class FlopTally:
    """Counts the operators that another dispatch mode sees, which saves `count_flop` a run of its own."""

    def __init__(self) -> None:
        self._formulas = _counter().flop_registry
        self.flop = 0
        self.is_complete = True
        self.bits: int | None = None  # of the narrowest floats that are quantised, or rounded to TF32

    def add(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        for tensor in tensors_in((args, result)):
            if bits := _narrow_bits(func, tensor):
                self.bits = min(bits, self.bits or bits)
        if _hides_others(func):
            self.is_complete = False
        elif formula := self._formulas.get(func.overloadpacket):
            try:
                self.flop += int(formula(*args, **kwargs, out_val=result))
            except Exception:  # the run that it rides on must go on
                self.is_complete = False
