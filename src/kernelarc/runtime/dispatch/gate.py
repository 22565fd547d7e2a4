"""Shape gating: the dispatcher picks a plan by what a call looks like, never by what its tensors hold."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from ..torch_compat.core import current_device, is_any_autocast_enabled, is_transformed
from .tree import tensors_in

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_REMEMBERED = 1 << 14  # signatures


@functools.cache
def _architecture(device: int) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def _default_dtype() -> str:
    """A trace takes it for granted. It goes unsaid if it is the one that torch starts with."""
    default = torch.get_default_dtype()
    return "" if default is torch.float32 else f" with {default} by default"


def _describe(value: Any, mode: str) -> Hashable:
    if isinstance(value, torch.Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            return "needs a gradient"
        if type(value) not in _PLAIN or value.is_neg() or value.is_conj():  # its memory does not tell all
            mode += f" as {type(value).__name__}, negated {value.is_neg()}, conjugated {value.is_conj()}"
        if not value.is_cuda:
            place = "cpu" if value.is_cpu else value.device.type
        elif (device := value.get_device()) == current_device():
            place = _architecture(device)
        else:
            place = "another GPU"
        described = (place + mode, value.dtype, tuple(value.shape))
        return described if value.is_contiguous() else (*described, value.stride())
    if isinstance(value, (list, tuple)):
        return tuple([_describe(item, mode) for item in value])
    if isinstance(value, dict):
        return tuple([(key, _describe(item, mode)) for key, item in value.items()])
    return repr(value)  # tells 1 from 1.0 from True


def describe(value: Any) -> Hashable:
    return _describe(value, _default_dtype())


def signature(*inputs: Any) -> Hashable:
    if is_any_autocast_enabled():  # a plan makes its casts itself
        return "under autocast"
    if is_transformed():
        return "under a transform"
    mode = _default_dtype()
    return tuple([_describe(value, mode) for value in inputs])


class Dispatcher(dict[Hashable, Callable[..., Any] | None]):
    """Plans by the signature that each was tuned at, and then the shape buckets. None means the reference."""

    def __init__(self, plans: Mapping[Hashable, Any], buckets: Sequence[Any] = (), warm_up: Any = None) -> None:
        """The types of `buckets` and `warm_up` are in buckets.py, which only a result with buckets carries."""
        super().__init__(plans)
        self._gradients = {key: plan.gradients for key, plan in plans.items() if hasattr(plan, "gradients")}
        self._buckets = buckets
        self._warm_up = warm_up
        self._found: dict[Hashable, Any] = {}  # the bucket of each signature seen so far

    def plan(self, signature: Hashable, *inputs: Any) -> Any:
        """Gives the plan for a call, or None. A warm-up makes its own inputs from these."""
        plan = self.get(signature)
        if plan or not self._buckets:
            return None if self._gradients and _needs_more(self._gradients.get(signature), inputs) else plan
        bucket = self._found.get(signature, self)
        if bucket is self:
            if len(self._found) >= _REMEMBERED:
                self._found.clear()
            bucket = next((one for one in self._buckets if one.serves(signature)), None)
            self._found[signature] = bucket
        if bucket is None or _needs_more(getattr(bucket.plan, "gradients", None), inputs):
            return None
        if self._warm_up.is_on:
            self._warm_up.before(bucket, self._buckets, signature, inputs)
        return bucket.plan


def _needs_more(gradients: frozenset[int] | None, inputs: Sequence[Any]) -> bool:
    """Whether a call needs another gradient than those which a plan that trains gives, by their tensors' places."""
    if gradients is None or not torch.is_grad_enabled():
        return False
    return any(tensor.requires_grad and place not in gradients for place, tensor in enumerate(tensors_in(inputs)))
