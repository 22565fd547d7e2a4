"""Random inputs as SOL-ExecBench draws them: a tensor's name picks its distribution.

The benchmark's tolerances were calibrated on these, so the rules and their order must match its own.
"""

import math
import re

import torch

from kernelarc.problem.model import Input

_WIDE_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_DECAYS = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
_BINARY_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
_BINARY_WORDS = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def draw(spec: Input, device: torch.device, op_type: str = "") -> torch.Tensor | bool | int | float:
    dtype = getattr(torch, spec.dtype)
    if spec.shape is None:
        return _by_dtype((), dtype, torch.device("cpu")).item()
    named = _by_name(spec, spec.shape, dtype, device) if dtype in _WIDE_FLOATS else None
    values = _by_dtype(spec.shape, dtype, device) if named is None else named
    return values.softmax(-1) if (op_type, spec.name) == ("sampling", "probs") else values


def _by_name(spec: Input, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
    name = spec.name
    about = spec.description.lower()

    def normal(kind: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(shape, dtype=kind, device=device)

    if norm := re.fullmatch(r".*norm\d*_(weight|bias)", name):
        return torch.full(shape, float(norm[1] == "weight"), dtype=dtype, device=device)
    square = len(shape) >= 2 and shape[-1] == shape[-2]
    if square and (name in ("attention_mask", "causal_mask") or ("attention mask" in about and "causal" in about)):
        return torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=device).triu(1)
    if name in _BINARY_MASKS or (name.endswith("_mask") and any(word in about for word in _BINARY_WORDS)):
        return torch.randint(2, shape, device=device).to(dtype)
    if re.fullmatch(r"(cos|sin)(_cached)?|rope_(cos|sin)", name):
        angles = normal(torch.float32).clamp(-math.pi, math.pi)
        return (angles.cos() if "cos" in name else angles.sin()).to(dtype)
    if re.fullmatch(r"(.*_)?(rstd|std|var)\d*|variance\d*|.*_variance", name):
        return normal().abs() + 0.1
    if name in _DECAYS:
        decay = torch.empty(shape, dtype=dtype, device=device).uniform_(*_DECAYS[name])
        return decay.cumsum(-1) if name == "A_cumsum" else decay
    if name in ("attn_weights", "attention_weights", "routing_weights") or ("softmax" in about and "output" in about):
        return normal(torch.float32).softmax(-1).to(dtype)
    if len(shape) >= 2 and re.fullmatch(r"(weight|.*_(weights?|projs?|weight_matrix))\d*", name):
        return normal().div_(math.sqrt(max(shape[-1], 1)))
    return None


def _by_dtype(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if dtype in _WIDE_FLOATS:
        return torch.randn(shape, dtype=dtype, device=device)
    if dtype == torch.float4_e2m1fn_x2:
        values = torch.randn(shape, device=device)
        codes = torch.bucketize(values.abs(), values.new_tensor(_E2M1_MIDPOINTS)) + 8 * (values < 0)
        return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, device=device).clamp(-2, 2).to(dtype)
    low, high = {torch.bool: (0, 2), torch.int8: (-128, 128), torch.uint8: (0, 256)}.get(dtype, (-1024, 1024))
    return torch.randint(low, high, shape, dtype=dtype, device=device)
