"""Leaves a gradient None where only outputs that the loss ignores depend on it. AdamW would decay on zeros."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch


class _Dropping(torch.autograd.Function):
    """Passes on only the gradients of the inputs whose positions are in `reached` when the backward pass gets here."""

    @staticmethod
    def forward(context: Any, reached: set[int], positions: list[int], *tensors: torch.Tensor) -> Any:
        context.reached = reached
        context.positions = positions
        context.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        pairs = zip(context.positions, gradients, strict=True)
        kept = [gradient if position in context.reached else None for position, gradient in pairs]
        context.reached.clear()
        return None, None, *kept


def _note(reached: set[int], positions: Sequence[int], gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        reached.update(positions)


def _has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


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
        if any(_has_hooks(inputs[position]) for position in positions):  # they would be called with None
            return None
        reached: set[int] = set()
        aliases = _Dropping.apply(reached, positions, *(inputs[position] for position in positions))
        replaced = dict(zip(positions, aliases, strict=True))
        outputs = plan([replaced.get(position, value) for position, value in enumerate(inputs)])
        for output, own in zip(outputs or (), reaches, strict=False):
            if own and output.requires_grad:
                output.register_hook(functools.partial(_note, reached, own))
        return outputs

    return run
