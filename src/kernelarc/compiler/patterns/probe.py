"""Asks a reference about small inputs that its generator may never draw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.patterns.binding import Guess
from kernelarc.compiler.program import Interface
from kernelarc.runtime.torch_compat.core import pytree


@dataclass
class Probe:
    """One input, on which guesses are compared with the reference."""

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
        with torch.no_grad():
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
