"""A kernel inside the user's `torch.compile`: one custom operator, whose checks run on every call as ever.

A call that needs gradients or autocast, or that updates anything in place, is left to the compiler instead.
"""

import contextlib
import hashlib
import itertools
import weakref
from typing import Any, NamedTuple

import torch

from .bridge import filled, flattened, outline_of
from .torch_compat.core import assume_constant_result, detect_fake_mode

_TENSOR = "kernelarc: tensor"
_KERNELS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_CALLS: dict[str, tuple[Any, list[Any]]] = {}  # each call's outline, and its values other than tensors
_numbers = itertools.count()


class Refusal(NamedTuple):
    """A kernel's answer when it has no plan for a call."""

    why: str


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def register(kernel: Any) -> int:
    _KERNELS[number := next(_numbers)] = kernel
    return number


def _key(number: int, outline: Any, values: list[Any]) -> str:
    """Empty if the kernel has no plans for its original as that is now. Inductor's cache goes by this key too."""
    if not (kernel := _KERNELS[number]).can_plan():
        return ""
    _CALLS[key := _digest((outline, values, kernel.structure))] = (outline, list(values))
    return key


assume_constant_result(_key)


def call(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this."""
    interface = kernel.interface
    if interface.graph_outline is None or torch.is_autocast_enabled(interface.device):
        return kernel.call_original(args, kwargs)
    leaves = flattened((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    values = [_TENSOR if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    if not (key := _key(kernel.number, outline_of((args, kwargs)), values)):
        return kernel.call_original(args, kwargs)
    weights = list(kernel.state.weights.read().values())
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors + weights):
        return kernel.call_original(args, kwargs)
    outline, is_tensor = interface.graph_outline
    results = iter(_operator(kernel.number, key, tensors, weights))
    return filled(outline, iter([next(results) if is_one else None for is_one in is_tensor]))


def _arguments(key: str, tensors: list[torch.Tensor]) -> Any:
    outline, values = _CALLS[key]
    supply = iter(tensors)
    return filled(outline, (next(supply) if isinstance(v, str) and v == _TENSOR else v for v in values))


def _tensors(returned: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flattened(returned) if leaf is not None]


@torch.library.custom_op(f"kernelarc_{_digest(__name__)}::kernel", mutates_args=())
def _operator(number: int, key: str, tensors: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
    kernel = _KERNELS[number]
    args, kwargs = _arguments(key, tensors)
    if isinstance(returned := kernel.planned(args, kwargs, weights), Refusal):
        own = kernel.state.weights.read()
        # They differ only if the graph has updated a weight, and not yet written it back.
        are_own = all(a.data_ptr() == b.data_ptr() for a, b in zip(own.values(), weights, strict=True))
        given = dict(zip(own, weights, strict=True))
        with contextlib.nullcontext() if are_own else kernel.state.weights.replaced(given):
            returned = kernel.fall_back(returned, args, kwargs)
    # An operator's outputs are laid out as it has promised, and share no memory.
    results = []
    taken = {tensor.untyped_storage().data_ptr() for tensor in tensors + weights}
    for result in _tensors(returned):
        is_usable = result.is_contiguous() and not result.storage_offset() and result.data_ptr() not in taken
        results.append(result if is_usable else result.clone(memory_format=torch.contiguous_format))
        taken.add(results[-1].data_ptr())
    return results


@_operator.register_fake
def _(number: int, key: str, tensors: list[torch.Tensor], weights: list[torch.Tensor]) -> list[torch.Tensor]:
    mode: Any = detect_fake_mode(tensors + weights)
    before = mode.allow_non_fake_inputs
    mode.allow_non_fake_inputs = True  # other threads go on using the real weights
    try:
        with torch.no_grad():
            returned = _KERNELS[number].call_original(*_arguments(key, tensors))
    finally:
        mode.allow_non_fake_inputs = before
    return [result.new_empty(result.shape) for result in _tensors(returned)]
