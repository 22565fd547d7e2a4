"""A device in words, for whoever writes kernels for it."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from kernelarc.runtime.cuda.nvrtc import Kernel

_CLUSTERS = (2, 4, 8, 16)


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"vector instructions: {torch.backends.cpu.get_cpu_capability()}"
    card: Any = torch.cuda.get_device_properties(device)
    facts = (
        f"sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, {card.L2_cache_size >> 20} MB of L2; "
        f"an SM has {card.max_threads_per_multi_processor} threads, {card.regs_per_multiprocessor} registers and "
        f"{card.shared_memory_per_multiprocessor >> 10} KB of shared memory, "
        f"of which a block may use {card.shared_memory_per_block_optin >> 10} KB"
    )
    with contextlib.suppress(RuntimeError):  # no NVRTC, or no clusters that large
        for blocks in (1, 2, 3, 4) if card.major >= 9 else ():
            shared, empty = (
                card.shared_memory_per_block_optin // blocks - 1024,
                Kernel(Path(__file__).with_name("empty.cu"), "empty"),
            )
            counts = ", ".join(f"{empty.resident_clusters(32, size, shared)} of {size}" for size in _CLUSTERS)
            facts += f"; at {blocks} of their blocks an SM, these clusters fit at once: {counts}"
    return facts
