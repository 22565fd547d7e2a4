"""The two measured limits of a roofline: bytes copied and matrix FLOP done per second."""

import time
from collections.abc import Callable

import torch

TF32_BITS = 19


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    work()
    times: list[float] = []
    for _ in range(5):
        if device.type == "cuda":
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            work()  # keeps the GPU busy while the host queues the timed launch
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        else:
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
    return min(times)


def bytes_per_second(device: torch.device) -> float:
    source = torch.ones(512 << 20 if device.type == "cuda" else 128 << 20, dtype=torch.uint8, device=device)
    copy = torch.empty_like(source)
    return 2 * source.numel() / _best_seconds(lambda: copy.copy_(source), device)


def flop_per_second(device: torch.device, dtype: torch.dtype) -> float:
    size = 768 if device.type == "cpu" else 8192 if dtype.itemsize == 2 else 4096
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)  # zeros would run faster than real data
    return 2 * size**3 / _best_seconds(lambda: a @ b.T, device)


def share_of_16_bit_rate(capability: int, dtype: torch.dtype, bits: int | None) -> float:
    """How fast tensor cores can multiply such numbers exactly, or 0 if no faster than the library does."""
    if bits == 4:
        return 4 if capability >= 100 else 1
    if bits == 8:
        return 2 if capability >= 89 else 1
    if dtype == torch.float32 and capability >= 80:
        return 1 / 2 if bits == TF32_BITS else 1 / 3  # as two halves each, which take three products
    return 0
