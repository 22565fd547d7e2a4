"""Runs both passes of a graph on the inputs of a real call, and leaves those, their gradients and their hooks alone."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.api.backend.check import gpus_of
from kernelarc.api.whole_run import Outcome
from kernelarc.capture.graph import GraphCall
from kernelarc.runtime.dispatch.tree import strided_copy
from kernelarc.runtime.torch_compat.checkpoints import has_saved_tensor_hooks

_SCALE = 2.0**-4  # of the outputs' gradients, so that a sum over many rows fits FP16


@contextlib.contextmanager
def apart_from_the_step(call: GraphCall) -> Iterator[None]:
    """Keeps the random state, and hides saved tensors from a checkpoint around the call, which counts them.

    Backward passes run in this thread, since it holds the lock that they need in order to compile.
    """
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    hooks = own_hooks if has_saved_tensor_hooks() else contextlib.nullcontext()
    with torch.random.fork_rng(gpus_of(call.device)), hooks, torch.autograd.set_multithreading_enabled(False):
        yield


def detached(call: GraphCall) -> list[Any]:
    """Returns its inputs as new leaves, with copies of those that the graph may write to."""
    inputs = list(call.inputs)
    state = _state_of(call)
    for place, value in enumerate(inputs):
        if isinstance(value, Tensor):
            leaf = strided_copy(value.detach()) if place in state else value.detach()
            inputs[place] = leaf.requires_grad_(value.requires_grad)
    return inputs


def _state_of(call: GraphCall) -> list[int]:
    """Every buffer counts, since no version counter shows a batch norm's updates."""
    used = {place: call.inputs[place] for place in call.graph.used}
    buffers = [place for place, value in used.items() if type(value) is Tensor and not value.requires_grad]
    return sorted({*call.graph.updated, *buffers})


class StepRun:
    """Every run draws the same random numbers, and gives the outputs the same gradients."""

    def __init__(self, call: GraphCall) -> None:
        self._call = call
        self.device = call.device
        self.weights = [value for value in call.inputs if isinstance(value, Tensor)]

    def outcome_of(self, code: Callable[..., Any], mode: Any = None) -> Outcome:
        inputs = detached(self._call)
        leaves = {f"input {place}": value for place, value in enumerate(inputs) if _needs_a_gradient(value)}
        with apart_from_the_step(self._call), mode or contextlib.nullcontext():
            before = self._random_states()
            began = self._now()
            with self._call.signature.modes():
                outputs = list(code(*inputs))
            is_random = not all(map(torch.equal, before, self._random_states()))
            carrying = list(filter(_needs_a_gradient, outputs))
            seconds = self._now() - began
            cotangents = self._cotangents(carrying)
            began = self._now()
            with torch.autocast(self.device.type, enabled=False):
                found = torch.autograd.grad(carrying, list(leaves.values()), cotangents, materialize_grads=True)
            seconds += self._now() - began
        state = [inputs[place] for place in _state_of(self._call)]
        returned = [value.detach() if isinstance(value, Tensor) else value for value in (*outputs, *state)]
        return Outcome(returned, dict(zip(leaves, found, strict=True)), seconds, is_random)

    def __call__(self, mode: contextlib.AbstractContextManager[Any] | None = None) -> Outcome:
        return self.outcome_of(self._call.graph.run, mode)

    def _cotangents(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Integers, which are the same in a run in another precision."""
        generator = torch.Generator(self.device).manual_seed(0)
        odd = [2 * torch.randint(-4, 4, one.shape, generator=generator, device=self.device) + 1 for one in outputs]
        return [numbers.to(output.dtype) * _SCALE for numbers, output in zip(odd, outputs, strict=True)]

    def _random_states(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus_of(self.device))]

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def _needs_a_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
