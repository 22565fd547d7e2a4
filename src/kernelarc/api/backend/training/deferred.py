"""A tensor that is computed only if it is used, for the logits that a model returns beside its loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelarc.runtime.torch_compat.core import pytree, without_torch_function, wrapper_tensor

Function = Callable[..., Tensor]
Shape = tuple[int, ...]
_COPIES = ("float", "clone")  # which Accelerate and DistributedDataParallel make of every output
# These read a tensor's memory or its type without calling an operator.
_NEEDING_A_PLAIN_TENSOR = {
    *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_"),
    *("__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
}


class DeferredTensor(Tensor):
    """Has the shape, dtype and gradient of its value, which the first operator on it computes."""

    _compute: Callable[[], Tensor] | None
    _value: Tensor

    @staticmethod
    def __new__(cls: Any, compute: Callable[[], Tensor], shape: Shape, dtype: torch.dtype, device: torch.device) -> Any:
        tensor = wrapper_tensor(cls, shape, dtype=dtype, device=device)
        tensor._compute = compute
        return tensor

    def value(self) -> Tensor:
        if compute := self._compute:
            with torch.inference_mode(False), torch.no_grad():
                self._value = compute().contiguous()
            self._compute = None  # which frees its operands
        return self._value

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        with without_torch_function():
            if name in _COPIES and len(args) == 1 and not kwargs and args[0]._compute:
                return _copy_of(args[0], name)
            if name in _NEEDING_A_PLAIN_TENSOR:
                args = (args[0].value(), *args[1:])
            return function(*args, **kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, cls.value, (args, kwargs or {}))
        return operator(*args, **kwargs)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, original: Any, dtype: torch.dtype) -> Tensor:
        compute = original._compute  # not its value, which may be written to meanwhile
        copy: Tensor = DeferredTensor(lambda: compute().to(dtype), original.shape, dtype, original.device)
        return copy

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return gradients[0], None


def _copy_of(tensor: Tensor, method: str) -> Tensor:
    if method == "float" and tensor.dtype == torch.float32:
        return tensor
    copy: Tensor = _Copy.apply(tensor, torch.float32 if method == "float" else tensor.dtype)
    return copy


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: Function, shape: Shape, dtype: torch.dtype, *operands: Tensor) -> Tensor:
        # Not as saved tensors: a backward pass frees those, and a checkpoint around the call would count them.
        context.operands = held = [operand.detach() for operand in operands]
        context.function = function
        tensor: Tensor = DeferredTensor(lambda: function(*held), shape, dtype, held[0].device)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        needs = context.needs_input_grad[3:]
        leaves = [operand.detach().requires_grad_(need) for operand, need in zip(context.operands, needs, strict=True)]
        with torch.enable_grad():
            value = context.function(*leaves)
        found = iter(torch.autograd.grad(value, [leaf for leaf in leaves if leaf.requires_grad], gradients))
        return None, None, None, *(next(found) if need else None for need in needs)


def deferred(function: Function, shape: Shape, dtype: torch.dtype, *operands: Tensor) -> Tensor:
    """Returns `function(*operands)`, which has this shape and dtype. Nothing may write to the operands."""
    tensor: Tensor = _Defer.apply(function, shape, dtype, *operands)
    return tensor


def computed(value: Any) -> Any:
    """Returns a plain tensor for a deferred one, and anything else as it is."""
    return value.view_as(value) if type(value) is DeferredTensor else value
