"""Plans that serve a shape bucket, which is a range of sizes. After a warm-up, none of them compiles."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ..inductor.compiled_copy import private_copy
from ..inductor.options import apart_or_eagerly, safe_settings

_REMEMBERED = 1 << 14  # signatures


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


class Ranges:
    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self.warms_up = False  # the guard compiles each bucket only when it judges it
        self._found: dict[Hashable, Bucket | None] = {}
        self._warm: set[Hashable] = set()
        self._lock = threading.RLock()
        self._compiling_thread = 0

    def plan(self, signature: Hashable, *inputs: Any) -> Callable[..., Any] | None:
        if (bucket := self._found.get(signature, self)) is self:
            if len(self._found) >= _REMEMBERED:
                self._found.clear()
            bucket = self._found[signature] = next((one for one in self.buckets if one.serves(signature)), None)
        if not isinstance(bucket, Bucket):
            return None
        # Dynamo compiles for one of these modes at a time.
        key = (
            id(bucket) if bucket.family is None else bucket.family,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        )
        if self.warms_up and key not in self._warm:
            with self._lock:
                if key not in self._warm:
                    self._warm_up(bucket, signature, inputs)
                    self._warm.add(key)
        return bucket.plan

    def _warm_up(self, first: Bucket, signature: Hashable, inputs: Sequence[Any]) -> None:
        related = [bucket for bucket in self.buckets if bucket.family == first.family]
        calls = [(bucket, bucket.signature(*sizes)) for bucket in related for sizes in bucket.points]
        self._compiling_thread = threading.get_ident()
        try:
            # A checkpoint around this call must not count what these save.
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
                for bucket, described in [(first, signature)] if first.family is None else calls:
                    if bucket.plan:
                        bucket.plan(*_fitted(inputs, described, bucket.updates))
        finally:
            self._compiling_thread = 0

    def _may_compile(self) -> bool:
        return not self.warms_up or self._compiling_thread == threading.get_ident()

    def compiled(
        self, moving: Mapping[int, Sequence[int]], mutates: bool = False, **settings: Any
    ) -> Callable[..., Any]:
        """`torch.compile`, for a function whose arguments change size along the `moving` axes, by position.

        Once warm, a call that Dynamo would compile again for runs eagerly.
        """

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            from ..torch_compat.inductor import dynamo

            compiling = torch.compile(function, **safe_settings(settings))
            frozen = dynamo.run(function)
            is_new = True

            def call(*arguments: Any) -> Any:
                nonlocal is_new
                if not self._may_compile():
                    return frozen(*arguments)
                given = list(arguments)
                for position, axes in moving.items() if is_new or self.warms_up else ():
                    # A mark stays on its tensor, so it goes on an alias.
                    given[position] = given[position].detach().requires_grad_(given[position].requires_grad)
                    dynamo.maybe_mark_dynamic(given[position], list(axes))
                is_new = False
                return compiling(*given)

            return apart_or_eagerly(call, function) if mutates else call

        return decorate

    def compiled_copy(
        self, module: ModuleType, entry: str = "run", mutates: bool = False, **settings: Any
    ) -> Callable[..., Any]:
        """Likewise, for the whole of a reference."""
        ways: list[Callable[..., Any]] = []

        def call(*inputs: Any) -> Any:
            if not ways:
                from ..torch_compat.inductor import dynamo

                copy = private_copy(module)
                ways[:] = copy.compiled_run(**safe_settings(settings)), dynamo.run(getattr(copy, entry))
            return ways[not self._may_compile()](*inputs)

        return apart_or_eagerly(call, getattr(module, entry)) if mutates else call
