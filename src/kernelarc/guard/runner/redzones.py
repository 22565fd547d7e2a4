"""Poisoned buffers with a red zone behind them, so that an unwritten output and a write past its end both show."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelarc.guard.ipc import packing
from kernelarc.runtime.torch_compat.core import TorchDispatchMode

POISON = 255  # NaN in every float format that has one
_REDZONE_BYTES = 16 << 10
_REDZONE_VALUE = 0xA5
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {
    "zeros",
    "zeros_like",
    "new_zeros",
    "ones",
    "ones_like",
    "new_ones",
    "full",
    "full_like",
    "new_full",
    "clone",
}


class Overrun(Exception):
    pass


class Redzones(TorchDispatchMode):
    """While it is active, the buffers that a candidate asks torch for get red zones."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[StorageWeakRef, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would run eagerly under it

    def room(self, size: int, device: torch.device) -> torch.Tensor:
        raw = torch.full((size + _REDZONE_BYTES,), POISON, dtype=torch.uint8, device=device)
        raw[size:].fill_(_REDZONE_VALUE)
        self._sizes[StorageWeakRef(raw.untyped_storage())] = size
        return raw[:size]

    def copy(self, raw: torch.Tensor, device: torch.device) -> torch.Tensor:
        return self.room(raw.numel(), device).copy_(raw)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        name = func.__name__.partition(".")[0]
        if name not in _UNWRITTEN | _FILLED or not _is_ordinary(made) or func._schema.is_mutable:
            return made
        raw = packing.raw_bytes(made)
        room = self.room(raw.numel(), made.device) if name in _UNWRITTEN else self.copy(raw, made.device)
        return made.set_(room.untyped_storage(), 0, made.shape, made.stride())

    def inspect(self, tensors: dict[str, torch.Tensor]) -> None:
        for path, tensor in tensors.items():
            size = self._sizes.get(StorageWeakRef(storage := tensor.untyped_storage()))
            end = tensor.storage_offset() * tensor.itemsize + packing.raw_bytes(tensor).numel()
            if size is None or end > size:  # resized into its band, as `out=` may
                continue
            band = tensor.new_empty(0, dtype=torch.uint8).set_(storage, size, (_REDZONE_BYTES,), (1,))
            if (damaged := (band != _REDZONE_VALUE).nonzero()).numel():
                raise Overrun(f"up to {int(damaged[-1]) + 1} bytes past the end of {path}")


def _is_ordinary(made: Any) -> bool:
    if type(made) is not torch.Tensor or made.layout != torch.strided or made.is_quantized or not made.numel():
        return False
    if made.is_cuda:
        return not torch.cuda.is_current_stream_capturing()
    return made.is_cpu and not (torch.cuda.is_initialized() and made.is_pinned())
