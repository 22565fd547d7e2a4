"""The real calls of layers that look alike: the first one's as examples, and whether the others do the same work."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelarc.capture import calls, objects, sizes
from kernelarc.capture.dry_run import state_of
from kernelarc.capture.observation import Observation, by_parameter, observe
from kernelarc.problem.errors import InputError
from kernelarc.problem.reference import clone
from kernelarc.runtime.gradients import tensors_in
from kernelarc.runtime.objects import Reach, at, holder

MAX_KINDS = 8
MAX_SHAPES = 8
MAX_CALLS = 4096


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        made: torch.Tensor = clone(tensor.detach())
    return made.requires_grad_(tensor.requires_grad and torch.is_grad_enabled())


class Recording:
    def __init__(self, modules: Sequence[torch.nn.Module], run: Callable[[], Any], device: torch.device) -> None:
        self._modules = modules
        self._device = device.type
        self._weights = [state_of(module).weights for module in modules]
        self._kept: dict[str, dict[str, calls.Arguments]] = {}  # by kind of call, and by its shapes
        self._seen: list[dict[int, Observation]] = [{} for _ in modules]  # the first call of each kind, by number
        self._numbers = [itertools.count() for _ in modules]
        self._covered = collections.Counter[bool]()
        self.trains = False
        self.autocast = self._autocast()
        self.has_many_shapes = False
        try:
            for member, module in enumerate(modules):
                vars(module)["forward"] = functools.wraps(module.forward)(functools.partial(self._forward, member))
            run()
        finally:
            for module in modules:
                vars(module).pop("forward", None)
        if not self._kept:
            raise InputError("it is not called on every run")
        if self._covered[False] > self._covered[True]:
            raise InputError("most of its calls differ from each other in a number or a setting")
        self.examples = calls.Calls(example for kind in self._kept.values() for example in kind.values())

    def _autocast(self) -> torch.dtype | None:
        return torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None

    def _forward(self, member: int, /, *args: Any, **kwargs: Any) -> Any:
        module = self._modules[member]
        number = next(self._numbers[member])
        forward = functools.partial(type(module).forward, module)
        if number >= MAX_CALLS or (member and number not in self._seen[0]):
            return forward(*args, **kwargs)
        before = None if member else objects.copied((args, kwargs), _copy)
        weights = self._weights[member].read()
        seen = observe(module, (args, kwargs), weights, forward)
        if before is None or self._keep(before, seen, weights):
            self._seen[member][number] = seen._replace(returned=None)
        return seen.returned

    def _keep(self, call: calls.Arguments, seen: Observation, weights: dict[str, torch.Tensor]) -> bool:
        """Says whether it is the first of its kind."""
        inputs = by_parameter(self._modules[0], call)
        for name, use in seen.uses.items():
            for path, value in use.before.items():  # a cache holds the other layers' tensors too
                if isinstance(value, torch.Tensor) and path not in use.touched | use.assigned:
                    holder(at(inputs[name], path[:-1]))[path[-1]] = value.new_empty(0)
            inputs[name] = Reach(*objects.reach_of([use])).state(inputs[name])
        tensors = tensors_in(inputs)
        kind = sizes.kind_of(inputs)
        if not self._kept:
            self.autocast = self._autocast()
        is_new = kind not in self._kept
        is_covered = self._autocast() == self.autocast and not (is_new and len(self._kept) == MAX_KINDS)
        self._covered[is_covered] += 1
        if not is_covered:
            return False
        self.trains |= torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors.values(), *weights.values()))
        kept = self._kept.setdefault(kind, {})
        shapes = repr([tensor.shape for tensor in tensors.values()])
        if shapes not in kept and len(kept) == MAX_SHAPES:  # the latest shows how far a cache grows
            kept.popitem()
            self.has_many_shapes = True
        if shapes not in kept or torch.is_grad_enabled():  # a reentrant checkpoint asks for gradients only later
            kept[shapes] = call
        return is_new

    def reaches(self, member: int) -> dict[str, Any] | None:
        """Its own parts of the arguments with state. None if it does other work than the first."""
        first = self._seen[0]
        own = self._seen[member]
        if any(number not in own or own[number].work != seen.work for number, seen in first.items()):
            return None
        names = dict.fromkeys(name for seen in own.values() for name in seen.uses)
        return {
            name: objects.reach_of([seen.uses[name] for seen in own.values() if name in seen.uses]) for name in names
        }
