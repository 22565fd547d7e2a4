"""Checks compiled code against its graph on the inputs of a real call, and leaves those as they were."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import torch

from kernelarc.api.model_check import Checker
from kernelarc.api.whole_run import Outcome
from kernelarc.capture.graph import GraphCall
from kernelarc.problem.model import Tolerance
from kernelarc.runtime.dispatch.tree import strided_copy
from kernelarc.runtime.torch_compat.core import dry_run


class GraphRun:
    """Each run gets its own copy of the inputs that are updated, and reads all others in place."""

    def __init__(self, call: GraphCall, updated: Collection[int]) -> None:
        self._call = call
        self._updated = sorted(updated)
        self.device = call.device
        self.weights = [value for value in call.inputs if isinstance(value, torch.Tensor)]

    def _random_states(self) -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus_of(self.device))]

    def outcome_of(self, code: Callable[..., Any]) -> Outcome:
        inputs = list(self._call.inputs)
        for place in self._updated:
            inputs[place] = strided_copy(inputs[place].detach())
        before = self._random_states()
        with self._call.signature.modes():
            outputs = list(code(*inputs))
        is_random = not all(map(torch.equal, before, self._random_states()))
        return Outcome([*outputs, *(inputs[place] for place in self._updated)], {}, 0.0, is_random)

    def __call__(self, mode: contextlib.AbstractContextManager[Any] | None = None) -> Outcome:
        def run(*inputs: Any) -> Any:
            with mode or contextlib.nullcontext():
                return self._call.graph.run(*inputs)

        return self.outcome_of(run)


def gpus_of(device: torch.device) -> list[torch.device]:
    return [device] if device.type == "cuda" else []


class Check:
    def __init__(self, call: GraphCall, updated: Collection[int]) -> None:
        """Raises what the graph raises on these inputs."""
        self._run = GraphRun(call, updated)
        self._expected = self._run()
        self.is_random = self._expected.is_random

    def fault(self, code: Callable[..., Any]) -> str | None:
        """Returns how `code` is less accurate than the graph, if it is. Raises what it raises."""
        if self._run.device.type == "cuda":  # where a plan has many compiled parts, whose builds then overlap
            with dry_run():
                self._run.outcome_of(code)
        found = self._run.outcome_of(code)
        with torch.no_grad(), torch.autocast(self._run.device.type, enabled=False):
            return Checker(self._run, self._expected, Tolerance(source="none"), None).fault(found)
