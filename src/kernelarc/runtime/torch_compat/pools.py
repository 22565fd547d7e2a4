"""Private names for the allocator's pools. `torch.cuda.MemPool` must not be destroyed while any thread captures."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .core import bindings


def hold(device: int, pool: Any) -> None:
    """Makes the pool, which keeps its memory until `release`."""
    bindings._cuda_beginAllocateCurrentThreadToPool(device, pool)
    bindings._cuda_endAllocateToPool(device, pool)


def release(device: int, pool: Any) -> None:
    bindings._cuda_releasePool(device, pool)


@contextlib.contextmanager
def allocating_in(device: int, pool: Any) -> Iterator[None]:
    """Only for this thread."""
    bindings._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        bindings._cuda_endAllocateToPool(device, pool)
        release(device, pool)


def borrowed(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """Returns a storage over these bytes, which does not keep them allocated."""
    found: torch.UntypedStorage = bindings._construct_storage_from_data_pointer(address, device, size)
    return found
