"""Refuses `retain_grad` on an output that feeds another.

A compiled backward pass is one step to autograd, so such an output would retain only the gradient from outside.
"""

import collections
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .autograd_graph import Step, dependents, with_gradients

Feeders = Mapping[int, Sequence[int]]  # for the place of an output, those of the outputs that it is made from
_PARTIAL = (
    "`retain_grad` on this output of shape {shape} would miss the gradient that comes through the other outputs of its "
    "compiled graph. Call it inside the function, before the tensor is used, or use the original for this step"
)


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
    """Makes the backward pass raise, if it reaches an output that was made from one that retains its gradient."""
    for place, sources in feeders.items():
        output = outputs[place]
        if step := output.grad_fn:
            # A view that was taken of the very tensor is a step of its own.
            inner = [weakref.ref(outputs[source]) for source in sources if not _leads_to(step, outputs[source])]
            step.register_prehook(functools.partial(_check, output.output_nr, inner))


def _leads_to(step: Step, tensor: torch.Tensor) -> bool:
    return step is not tensor.grad_fn and step.next_functions == ((tensor.grad_fn, tensor.output_nr),)


def _check(slot: int, sources: Sequence["weakref.ref[torch.Tensor]"], gradients: Sequence[Any]) -> None:
    if gradients[slot] is None:
        return
    for source in sources:
        tensor = source()
        if tensor is not None and tensor.retains_grad:
            raise RuntimeError(_PARTIAL.format(shape=list(tensor.shape)))
