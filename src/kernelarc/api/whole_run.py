"""The user's run of a whole model, always from the same state."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kernelarc.runtime.torch_compat.tracing import uncompiled_under_modes


class Outcome(NamedTuple):
    returned: Any
    gradients: dict[str, torch.Tensor]
    seconds: float
    is_random: bool  # it drew random numbers


class WholeRun:
    def __init__(self, model: torch.nn.Module, run: Callable[..., Any], device: torch.device) -> None:
        takes_model = any(
            one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            for one in inspect.signature(run).parameters.values()
        )
        self._run = run
        self._arguments = [model] if takes_model else []
        self._model = model
        self.device = device
        self.weights = [*model.parameters(), *model.buffers()]
        self._saved = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in self.weights]
        self._gpus = [device] if device.type == "cuda" else []
        self._random = self._random_states()

    def _random_states(self) -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """Weights, buffers, gradients and the random state."""
        parameters = [(parameter, parameter.grad) for parameter in self._model.parameters()]
        try:
            self._model.zero_grad()
            with torch.random.fork_rng(self._gpus):
                torch.set_rng_state(self._random[0])
                for gpu, state in zip(self._gpus, self._random[1:], strict=True):
                    torch.cuda.set_rng_state(state, gpu)
                yield
        finally:
            for parameter, gradient in parameters:
                parameter.grad = gradient
            for tensor, saved in self._saved:  # a version counter misses a batch norm's updates, and fused optimisers'
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(saved)

    def __call__(self, mode: contextlib.AbstractContextManager[Any] | None = None) -> Outcome:
        with self._undone():
            began = self._now()
            with mode or contextlib.nullcontext(), uncompiled_under_modes():
                returned = self._run(*self._arguments)
            seconds = self._now() - began
            found = {name: one.grad for name, one in self._model.named_parameters() if one.grad is not None}
            is_random = not all(map(torch.equal, self._random, self._random_states()))
        return Outcome(returned, found, seconds, is_random)

    def timed_part(self, around: Callable[[Callable[[], Any]], Any]) -> Any:
        """`around` gets the run alone, without the restoring."""
        with self._undone():
            return around(lambda: self._run(*self._arguments))
