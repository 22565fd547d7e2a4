"""The floating-point operations of a call, for its roofline."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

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


def count_flop(call: Callable[[], Any]) -> int:
    names = [f"_scaled_dot_product_{name}{way}" for name in _ATTENTIONS for way in ("", "_backward")]
    operators = [getattr(torch.ops.aten, name) for name in names]
    formulas = {operator: functools.partial(_attention, operator) for operator in operators}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        call()
    return int(counter.get_total_flops())
