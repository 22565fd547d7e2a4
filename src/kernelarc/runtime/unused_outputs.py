"""Leaves a gradient None where only outputs that the loss ignores depend on it. AdamW would decay on zeros."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .torch_compat.core import gradient_hooks

Hooks = dict[Any, Callable[..., Any]]


def _skipping_none(hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def call(gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else hook(gradient)

    vars(call)["skips_none"] = True
    return call


class SparedHooks(collections.OrderedDict[Any, Callable[..., Any]]):
    """A tensor's hooks, of which none is ever called with None."""

    def __setitem__(self, key: Any, hook: Callable[..., Any]) -> None:
        super().__setitem__(key, _skipping_none(hook))


def spare_hooks(steps: Iterable[Any], hooks: Iterable[Hooks]) -> None:
    """Keeps a dropped gradient from these `hooks`, and from those of the leaves that the `steps` lead to.

    The backward pass would call them with None, where eager code does not call them.
    """
    found = list(hooks)
    waiting = [step for step in steps if step is not None]
    seen = set(waiting)
    for step in waiting:
        if hasattr(step, "variable"):
            found.append(gradient_hooks(step.variable))
        following = {one for one, _ in step.next_functions if one is not None} - seen
        seen |= following
        waiting += following
    for own in found:
        own.update({key: _skipping_none(hook) for key, hook in own.items() if not hasattr(hook, "skips_none")})


class _Dropping(torch.autograd.Function):
    """Passes on only the gradients of the inputs whose positions are in `reached` when the backward pass gets here."""

    @staticmethod
    def forward(context: Any, reached: set[int], positions: list[int], *tensors: torch.Tensor) -> Any:
        context.reached = reached
        context.positions = positions
        context.hooks = list(map(gradient_hooks, tensors))
        context.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        pairs = zip(context.positions, gradients, strict=True)
        kept = [gradient if position in context.reached else None for position, gradient in pairs]
        context.reached.clear()
        dropped = [at for at, gradient in enumerate(kept) if gradient is None]
        spare_hooks([context.next_functions[at][0] for at in dropped], [context.hooks[at] for at in dropped])
        return None, None, *kept


def _note(reached: set[int], positions: Sequence[int], gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        reached.update(positions)


def minding_unused_outputs(plan: Callable[..., Any], reaches: Sequence[Sequence[int]]) -> Callable[..., Any]:
    """`reaches` has, for each output, the inputs that its gradient reaches. The plan returns a list, or None."""
    sets = [set(positions) for positions in reaches if positions]
    optional = sorted(set.union(*sets) - set.intersection(*sets)) if sets else []
    if not optional:
        return plan

    def run(inputs: Sequence[Any]) -> Any:
        positions = [position for position in optional if inputs[position].requires_grad]
        if not (positions and torch.is_grad_enabled()):
            return plan(inputs)
        reached: set[int] = set()
        aliases = _Dropping.apply(reached, positions, *(inputs[position] for position in positions))
        replaced = dict(zip(positions, aliases, strict=True))
        outputs = plan([replaced.get(position, value) for position, value in enumerate(inputs)])
        for output, own in zip(outputs or (), reaches, strict=False):
            if own and output.requires_grad:
                output.register_hook(functools.partial(_note, reached, own))
        return outputs

    return run
