"""Asks a reference, on the CPU, about small inputs that its generator may never draw."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from kernelarc.moves.binding import Guess
from kernelarc.moves.program import Interface


class _OnTheHost(TorchDispatchMode):
    """Under a wrong binding an index is out of range, and on a GPU that would end the judge."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in pytree.tree_leaves(result)):
            raise RuntimeError("the reference leaves the CPU")
        return result


def mismatch(
    guess: Guess, interface: Interface, draw: Callable[[dict[str, Any]], dict[str, Tensor]],
    plain: Callable[..., Sequence[Tensor]], close: float,
) -> float | None:  # fmt: skip
    """The largest share of an output that `plain` gets otherwise, or None if the reference does not run.

    `draw` makes the tensors, like the parameters that it is given. A NaN is a reference's way to leave a row undefined.
    """
    leaves, structure = pytree.tree_flatten(interface.inputs)
    arguments = guess.arguments(leaves)
    for name, drawn in draw(arguments).items():
        if (place := guess.places[name]) is not None and isinstance(leaves[place], Tensor):
            arguments[name] = drawn.to(leaves[place].dtype)
            leaves[place] = guess.turned(name, arguments[name]).clone(memory_format=torch.contiguous_format)
    try:
        with torch.no_grad(), _OnTheHost():
            outputs = pytree.tree_leaves(interface.function(*pytree.tree_unflatten(leaves, structure)))
    except Exception:
        return None
    results = plain(**arguments, **guess.reading.options)
    return max(_share(results[index], output, close) for index, output in zip(guess.results, outputs, strict=False))


def _share(mine: Tensor, theirs: Tensor, close: float) -> float:
    if mine.shape != theirs.shape:
        return 1.0
    return (~torch.isclose(mine.float(), theirs.float(), close, close) & ~theirs.isnan()).float().mean().item()
