"""Runs one site's kernel alone, on random operands that are drawn anew for each request."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelarc.guard.ipc.wire import Message
from kernelarc.guard.runner import clocks

_HEAD_START = 5e-4  # a plan replays its launches from a graph, so the host's gaps between them must not count


def _draw(operands: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    tensors = []
    for dtype, shape, strides, deviation, mean in operands:
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        storage = torch.empty(span, device=device).normal_(mean, deviation).to(getattr(torch, dtype))
        tensors.append(storage.as_strided(shape, strides))
    return tensors


def compare(kernel: Callable[..., Any], plain: Callable[..., Any], operands: Any, device: torch.device) -> Message:
    """Returns, for each result, the largest difference from the plain calls as a share of their largest value."""
    inputs = _draw(operands, device)
    errors = []
    # The kernel runs first, so that no freed buffer holds the answer.
    for found, expected in zip(kernel(*inputs), plain(*inputs), strict=True):
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            raise ValueError("a result has another shape or dtype than the plain calls give")
        errors.append(float((found - expected).abs().max() / expected.abs().max().clamp(min=1)))
    return {"errors": errors}


def time(kernel: Callable[..., Any], operands: Any, device: torch.device, clock: clocks.Clock, calls: int) -> Message:
    inputs = _draw(operands, device)
    if device.type == "cuda" and isinstance(clock, clocks.WallClock):
        clock = clocks.EventClock()  # see the head start
    for _ in range(calls):
        clock.time(lambda: kernel(*inputs), _HEAD_START)
    return {"seconds": clock.collect()}
