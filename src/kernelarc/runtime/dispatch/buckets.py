"""Plans that serve a shape bucket, which is a range of sizes. After a warm-up, none of them compiles."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch


class Bucket(NamedTuple):
    plan: Callable[..., Any] | None  # None where the reference is the fastest
    limits: Sequence[tuple[int, int]]  # of each size
    rulers: Sequence[Sequence[int]]  # where in a signature each size stands
    signature: Callable[..., Hashable]  # at given sizes
    points: Sequence[Sequence[int]]  # the sizes that it was checked at, the tuned ones first
    family: int | None  # buckets whose inputs can be cut or tiled from each other's
    updates: bool = False  # its inputs, in place

    def serves(self, signature: Any) -> bool:
        sizes = []
        for ruler, (low, high) in zip(self.rulers, self.limits, strict=True):
            size = signature
            for index in ruler:
                size = size[index] if isinstance(size, tuple) and index < len(size) else None
            if not (isinstance(size, int) and low <= size <= high):
                return False
            sizes.append(size)
        return bool(self.signature(*sizes) == signature)


def tiled(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int] | None = None) -> torch.Tensor:
    """A new tensor with its values, cut or repeated."""
    values = tensor.detach()
    made = values.new_empty(shape) if strides is None else values.new_empty_strided(shape, strides)
    distinct = [min(size, 1) if stride == 0 else size for size, stride in zip(shape, made.stride(), strict=True)]
    for axis, size in enumerate(distinct):
        if size != values.shape[axis]:
            values = values.index_select(axis, torch.arange(size, device=values.device) % values.shape[axis])
    made.as_strided(distinct, made.stride()).copy_(values)
    return made.requires_grad_(tensor.requires_grad)


def _fitted(value: Any, described: Any, copied: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return tiled(value, *described[2:]) if copied or value.shape != described[2] else value
    if isinstance(value, dict):
        return {key: _fitted(value[key], part, copied) for key, part in described}
    if type(value) in (list, tuple):
        return type(value)(_fitted(item, part, copied) for item, part in zip(value, described, strict=True))
    return value


class WarmUp:
    """Compiles related buckets in the first call that any of them gets, so that no later call compiles."""

    def __init__(self) -> None:
        self.is_on = False  # the guard compiles each bucket only when it judges it
        self._warm: set[Hashable] = set()
        self._lock = threading.RLock()
        self._compiling_thread = 0

    def may_compile(self) -> bool:
        return not self.is_on or self._compiling_thread == threading.get_ident()

    def before(self, bucket: Bucket, buckets: Sequence[Bucket], signature: Hashable, inputs: Sequence[Any]) -> None:
        # Dynamo compiles for one of these modes at a time.
        key = (
            id(bucket) if bucket.family is None else bucket.family,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        )
        if key in self._warm:
            return
        if bucket.family is None:
            calls = [(bucket, signature)]
        else:
            related = [other for other in buckets if other.family == bucket.family]
            calls = [(other, other.signature(*sizes)) for other in related for sizes in other.points]
        with self._lock:
            if key not in self._warm:
                self.run(calls, inputs)
                self._warm.add(key)

    def run(self, calls: Sequence[tuple[Bucket, Hashable]], inputs: Sequence[Any]) -> None:
        """Calls each bucket's plan on the inputs, cut or repeated to fit that signature."""
        self._compiling_thread = threading.get_ident()
        try:
            # A checkpoint around this call must not count what these save.
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
                for bucket, signature in calls:
                    if bucket.plan:
                        bucket.plan(*_fitted(inputs, signature, bucket.updates))
        finally:
            self._compiling_thread = 0
