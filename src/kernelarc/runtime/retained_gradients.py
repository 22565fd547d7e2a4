"""Refuses `retain_grad`, a hook or `autograd.grad` on an output that feeds another.

A compiled backward pass is one step to autograd, so such an output would see only the gradient from outside.
"""

import collections
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from .autograd_graph import Edge, Step, dependents, edges_behind, with_gradients
from .torch_compat.backward_passes import check_requested_gradients
from .torch_compat.core import future_gradient_hooks
from .unused_outputs import SparedHooks

Feeders = Mapping[int, Sequence[int]]  # for the place of an output, those of the outputs that it is made from
_PARTIAL = (
    "{what} on this output of shape {shape} would miss the gradient that comes through the other outputs of its "
    "compiled graph. Do that inside the function, before the tensor is used, or use the original for this step"
)
# Keys of a step's metadata. Each has a dict, by the number of the step's result.
_FEEDER = "kernelarc.feeder"
_MADE_FROM = "kernelarc.made_from"


class _Feeder:
    """An output that others are made from. It does not keep the tensor alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._shape = list(tensor.shape)
        self._hooks = future_gradient_hooks(tensor, SparedHooks())  # autograd calls them before our check
        if step := tensor.grad_fn:
            _notes(step, _FEEDER).setdefault(tensor.output_nr, []).append(self)

    def refuse(self, what: str) -> NoReturn:
        raise RuntimeError(_PARTIAL.format(what=what, shape=self._shape))

    def refuse_if_watched(self) -> None:
        tensor = self._tensor()
        if tensor is not None and tensor.retains_grad:
            self.refuse("`retain_grad`")
        if not all(map(_is_fsdp_s, self._hooks.values())):
            self.refuse("A hook")


def _notes(step: Step, key: str) -> dict[int, list[_Feeder]]:
    notes: dict[int, list[_Feeder]] = step.metadata.setdefault(key, {})
    return notes


def _noted(edge: Edge, key: str) -> Sequence[_Feeder]:
    step, slot = edge
    return tuple(step.metadata.get(key, {}).get(slot, ()))


def _is_fsdp_s(hook: Callable[..., Any]) -> bool:
    """FSDP hooks every output, only to learn that the backward pass has begun."""
    hook = inspect.unwrap(hook)
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp.")


def feeders_of(examples: Sequence[Any]) -> Feeders:
    """Takes a graph's outputs as they were traced, one operator at a time."""
    fed = collections.defaultdict[tuple[Step, int], int](int)
    for step, places in dependents(examples).items():
        for edge in step.next_functions:
            fed[edge] |= places
    tensors = with_gradients(examples)
    feeds = {place: fed[tensor.grad_fn, tensor.output_nr] for place, tensor in tensors.items()}
    found = {place: [feeder for feeder, places in feeds.items() if places >> place & 1] for place in tensors}
    return {place: feeders for place, feeders in found.items() if feeders}


def refuse_partial_gradients(outputs: Sequence[Any], feeders: Feeders) -> None:
    """Makes the backward pass raise, if it reaches an output that was made from one whose gradient is watched."""
    places = set().union(*feeders.values())
    watched = {place: _Feeder(outputs[place]) for place in places if outputs[place].requires_grad}
    for place, sources in feeders.items():
        output = outputs[place]
        if step := output.grad_fn:
            # A view that was taken of the very tensor is a step of its own.
            inner = [watched[at] for at in sources if at in watched and not _leads_to(step, outputs[at])]
            step.register_prehook(functools.partial(_check, output.output_nr, inner))
            _notes(step, _MADE_FROM).setdefault(output.output_nr, []).extend(inner)
            check_requested_gradients(_check_request)


def _leads_to(step: Step, tensor: torch.Tensor) -> bool:
    return step is not tensor.grad_fn and step.next_functions == ((tensor.grad_fn, tensor.output_nr),)


def _check(slot: int, sources: Sequence[_Feeder], gradients: Sequence[Any]) -> None:
    if gradients[slot] is not None:
        for source in sources:
            source.refuse_if_watched()


def _check_request(roots: Sequence[Edge], requested: Sequence[Edge]) -> None:
    """No hook can tell that a gradient is asked for, and a step that only receives one does not run."""
    feeders = {feeder for edge in requested for feeder in _noted(edge, _FEEDER)}
    for edge in edges_behind(roots) if feeders else ():
        for feeder in feeders.intersection(_noted(edge, _MADE_FROM)):
            feeder.refuse("`autograd.grad`")
