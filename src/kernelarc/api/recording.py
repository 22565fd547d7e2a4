"""Which modules a run of a model calls itself, how long they take, and their real calls as examples."""

import collections
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from kernelarc.capture import arguments, sizes
from kernelarc.capture.arguments import Call
from kernelarc.problem.errors import InputError
from kernelarc.runtime.gradients import tensors_in

MAX_KINDS = 8
MAX_SHAPES = 8
_GROWING_SHAPES = 3  # that grow by one, as a cache does, are a range
_Shapes = tuple[int, ...]  # the sizes of all tensors of a call


class Calls:
    """Of one module: the first of each kind and shape."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.is_grad_enabled = False
        self.autocast: torch.dtype | None = None
        self.has_many_shapes = False
        self.obstacle = ""
        self._kept: dict[str, dict[_Shapes, Call]] = {}  # by kind, and by shapes

    @property
    def examples(self) -> arguments.Calls:
        return arguments.Calls(call for kind in self._kept.values() for call in kind.values())

    def add(self, call: Call, device: str) -> None:
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if not self._kept:
            self.autocast = autocast
        pytrees = arguments.as_pytrees(
            {str(key): value for key, value in (*enumerate(call.args), *call.kwargs.items())}
        )
        kind = sizes.kind_of(pytrees)
        if autocast != self.autocast or (kind not in self._kept and len(self._kept) == MAX_KINDS):
            return
        self.is_grad_enabled |= torch.is_grad_enabled()
        kept = self._kept.setdefault(kind, {})
        shapes = tuple(size for tensor in tensors_in(pytrees).values() for size in tensor.shape)
        if shapes not in kept and len(kept) == MAX_SHAPES:  # the latest shows how far a cache grows
            kept.popitem()
            self.has_many_shapes = True
        if shapes not in kept or torch.is_grad_enabled():  # a reentrant checkpoint asks for gradients only later
            kept[shapes] = arguments.copied(call, arguments.fresh)
        self.has_many_shapes |= _grow_by_one(list(kept)[-_GROWING_SHAPES:])


def _grow_by_one(latest: list[_Shapes]) -> bool:
    steps = {new - old for before, after in itertools.pairwise(latest) for old, new in zip(before, after, strict=True)}
    return len(latest) == _GROWING_SHAPES and steps <= {0, 1}


class Recording:
    def __init__(self, model: torch.nn.Module, run: Callable[[], Any], device: torch.device) -> None:
        self.calls = collections.defaultdict[str, Calls](Calls)  # by the name of each outermost module that is called
        self.device = device
        self._depth = 0
        self._copying = 0.0  # seconds
        modules = {name: module for name, module in model.named_modules() if "forward" not in vars(module)}
        try:
            for name, module in modules.items():
                recorded = functools.partial(self._forward, name, module.forward)
                vars(module)["forward"] = functools.update_wrapper(recorded, module.forward)
            began = self._now()
            run()
            self.seconds = self._now() - began - self._copying
        finally:
            for module in modules.values():
                vars(module).pop("forward", None)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _forward(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._depth:
            return forward(*args, **kwargs)
        calls = self.calls[name]
        before = self._now()
        try:
            calls.add(Call(args, kwargs), self.device.type)
        except InputError as cause:
            calls.obstacle = str(cause)
        began = self._now()
        self._copying += began - before
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._depth -= 1
            calls.seconds += self._now() - began
