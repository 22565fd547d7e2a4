"""Private names for the allocator's pools. `torch.cuda.MemPool` must not be destroyed while any thread captures."""

import contextlib
from collections.abc import Iterator, Sequence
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


def borrowed_tensors(values: Sequence[Any], kept: Sequence[torch.Tensor] = ()) -> list[Any]:
    """Returns the values, with tensors that share memory as these do but keep none of a pool's allocated.

    What shares a storage with one of the `kept` stays as it is.
    """
    tensors = {id(value): value for value in values if isinstance(value, torch.Tensor)}
    unusual = [one for one in tensors.values() if not one.is_cuda or one.is_conj() or one.is_neg() or not one.numel()]
    staying = {tensor.untyped_storage()._cdata for tensor in (*kept, *unusual)}
    storages: dict[int, torch.UntypedStorage] = {}
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage()
        if storage._cdata not in staying:
            alias = storages.setdefault(storage._cdata, borrowed(storage.data_ptr(), storage.nbytes(), storage.device))
            tensors[key] = tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    return [tensors.get(id(value), value) for value in values]
