"""Private names for a tensor that has a shape, a type and a device, but no memory."""

from typing import Any, Self

import torch


class HollowTensor(torch.Tensor):
    """Only a dispatch mode can compute with it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: torch.Tensor, device: torch.device) -> Self:
        made: Self = cls._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented
