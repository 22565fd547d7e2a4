"""A forward plan and a backward plan as one function that autograd can follow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..torch_compat.core import pytree


def differentiable(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    needs: Sequence[int],
    kept: Sequence[int],
    carry: Sequence[int],
) -> Callable[..., Any]:
    """Tensors are counted as they stand in the inputs, or in the outputs.

    `forward` gives its outputs and what it saves. `backward` takes the `kept` inputs, what was saved, and the
    gradients of the outputs that `carry` one; it gives those of the inputs in `needs`. The result has these as
    `gradients`, so that a Dispatcher sends it no call that needs others.
    """

    class Plan(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, inputs: Any, rebuild: list[Any], *tensors: torch.Tensor) -> Any:
            returned, saved = forward(*inputs)
            leaves, structure = pytree.tree_flatten(returned)
            rebuild += leaves, structure
            # A view that was made in here could not be changed in place by the caller.
            outputs = [leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)]
            context.mark_non_differentiable(*(output for index, output in enumerate(outputs) if index not in carry))
            context.save_for_backward(*(tensors[index] for index in kept), *saved)
            context.count = len(tensors)
            context.device = tensors[0].device.type
            return tuple(outputs)

        @staticmethod
        def backward(context: Any, *cotangents: torch.Tensor) -> Any:
            if torch.is_grad_enabled():
                raise RuntimeError("a KernelArc kernel has no second derivative: use the original with create_graph")
            saved = [tensor.detach() for tensor in context.saved_tensors]
            with torch.autocast(context.device, enabled=False):
                found = backward(*saved, *(cotangents[index].contiguous() for index in carry))
            gradients = dict(zip(needs, found, strict=True))
            return None, None, *map(gradients.get, range(context.count))

    def call(*inputs: Any) -> Any:
        tensors = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        rebuild: list[Any] = []
        outputs = iter(Plan.apply(inputs, rebuild, *tensors))
        leaves = [next(outputs) if isinstance(leaf, torch.Tensor) else leaf for leaf in rebuild[0]]
        structure = rebuild[1]
        rebuild.clear()
        return pytree.tree_unflatten(leaves, structure)

    call.gradients = frozenset(needs)  # type: ignore[attr-defined]
    return call
