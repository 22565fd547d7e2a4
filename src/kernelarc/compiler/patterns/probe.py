"""Asks a reference about small inputs that its generator may never draw."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelarc.compiler.patterns.binding import Guess
from kernelarc.compiler.program import Interface
from kernelarc.runtime.torch_compat.core import TorchDispatchMode, pytree

HOST = torch.device("cpu")


def _as_host(argument: Any) -> Any:
    names_a_gpu = isinstance(argument, str | torch.device) and str(argument).partition(":")[0] == "cuda"
    return HOST if names_a_gpu else argument


class _HostForGpu(TorchFunctionMode):
    """Gives the CPU to a reference that names `cuda`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0]
        return func(*map(_as_host, args), **{name: _as_host(given) for name, given in (kwargs or {}).items()})


class _OnlyOnTheHost(TorchDispatchMode):
    """Under a wrong binding an index is out of range, and on a GPU that would end the judge."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in pytree.tree_leaves(result)):
            raise RuntimeError("the reference leaves the CPU")
        return result


@dataclass
class Probe:
    """One input, on which guesses are compared with the reference. On a GPU, their indices must be valid."""

    interface: Interface
    draw: Callable[[dict[str, Any]], dict[str, Tensor]]  # makes the tensors, like the parameters that it is given
    plain: Callable[..., Sequence[Tensor]]
    tolerance: float
    device: torch.device
    _answers: dict[str, list[Tensor] | None] = field(default_factory=dict)

    def mismatch(self, guess: Guess) -> float | None:
        """The largest share of an output that `plain` gets otherwise, or None if the reference does not run."""
        leaves, structure = pytree.tree_flatten(self.interface.inputs)
        arguments = guess.arguments(leaves)
        for name, drawn in self.draw(arguments).items():
            place = guess.places[name]
            if place is not None and isinstance(leaves[place], Tensor):
                arguments[name] = drawn.to(self.device, leaves[place].dtype)
                leaves[place] = guess.turned(name, arguments[name]).clone(memory_format=torch.contiguous_format)
        question = repr((guess.places, guess.reading.swapped))
        if question not in self._answers:
            self._answers[question] = self._ask(pytree.tree_unflatten(leaves, structure))
        outputs = self._answers[question]
        if outputs is None:
            return None
        results = self.plain(**arguments, **guess.reading.options)
        return max(self._share(results[index], output) for index, output in zip(guess.results, outputs, strict=False))

    def _ask(self, inputs: list[Any]) -> list[Tensor] | None:
        with torch.no_grad(), contextlib.ExitStack() as modes:
            if self.device == HOST:
                modes.enter_context(_HostForGpu())
                modes.enter_context(_OnlyOnTheHost())
            try:
                return pytree.tree_leaves(self.interface.function(*inputs))
            except Exception:
                return None

    def _share(self, mine: Tensor, theirs: Tensor) -> float:
        """A NaN is a reference's way to leave a row undefined."""
        if mine.shape != theirs.shape:
            return 1.0
        theirs = theirs.to(mine.device, torch.float32)
        is_close = torch.isclose(mine.float(), theirs, self.tolerance, self.tolerance)
        return (~is_close & ~theirs.isnan()).float().mean().item()
