"""The user's run of a whole model: always from the same state, compared and timed."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kernelarc.problem.errors import InputError, one_line
from kernelarc.runtime.bridge import flattened

_LEAST_NOISE, _EPSILONS = 0.01, 4  # of an output's root mean square
_SMALL_GRADIENT = 0.05  # of the largest. One below that, such as that of a key's bias, is mostly rounding


class Outcome(NamedTuple):
    returned: Any
    gradients: dict[str, torch.Tensor]
    seconds: float


class WholeRun:
    def __init__(self, model: torch.nn.Module, run: Callable[..., Any], device: torch.device) -> None:
        takes_model = any(
            one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            for one in inspect.signature(run).parameters.values()
        )
        self._run, self._arguments, self._model, self._device = run, [model] * takes_model, model, device
        self._saved = [
            (tensor, tensor.detach().to("cpu", copy=True)) for tensor in (*model.parameters(), *model.buffers())
        ]
        self._gpus = [device] * (device.type == "cuda")
        self._random = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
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

    def __call__(self) -> Outcome:
        with self._undone():
            began = self._now()
            returned = self._run(*self._arguments)
            seconds = self._now() - began
            found = {name: one.grad for name, one in self._model.named_parameters() if one.grad is not None}
        return Outcome(returned, found, seconds)

    def timed_part(self, around: Callable[[Callable[[], Any]], Any]) -> Any:
        """`around` gets the run alone, without the restoring."""
        with self._undone():
            return around(lambda: self._run(*self._arguments))


class Checker:
    def __init__(
        self,
        expected: Outcome,
        coarsest: float,
        atol: float | None,
        rtol: float | None,
        check: Callable[..., Any] | None,
    ) -> None:
        """`coarsest` is the largest epsilon of the dtypes that the model computes in."""
        self._expected, self._check = expected, check
        self._noise = max(_LEAST_NOISE, _EPSILONS * coarsest)
        given = [0.01 if value is None else value for value in (atol, rtol)]
        self._tolerance = None if atol is None and rtol is None else given
        if not (check or _outputs(expected) or expected.gradients):
            raise InputError("`run` returns no tensor and makes no gradient, so the model could not be checked")

    def fault(self, found: Outcome) -> str | None:
        expected = self._expected
        if self._check:
            try:
                answer = self._check(found.returned, expected.returned)
            except AssertionError as error:
                answer = one_line(error)
            if isinstance(answer, str) or not (answer is None or answer):
                return f"`check` refused it: {answer or 'no reason given'}"
        elif fault := self._first_fault(_outputs(found), _outputs(expected), 0):
            return fault
        least = _SMALL_GRADIENT * max(map(_size, expected.gradients.values()), default=0)
        mine, theirs = ({f"the gradient of {k}": v for k, v in side.gradients.items()} for side in (found, expected))
        return self._first_fault(mine, theirs, least)

    def _first_fault(
        self, found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], least: float
    ) -> str | None:
        for name in expected | found:
            mine, theirs = found.get(name), expected.get(name)
            if mine is None or theirs is None or (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
                return f"{name} has another shape or dtype"
            if not (theirs.is_floating_point() or theirs.is_complex()):
                if not torch.equal(mine, theirs):
                    return (
                        f"{name} has other integers (a near tie can pick another token: return logits, or give `check`)"
                    )
            elif self._tolerance:
                if not torch.allclose(mine, theirs, self._tolerance[1], self._tolerance[0], equal_nan=True):
                    return f"{name} misses the tolerance"
            else:
                is_same = (mine == theirs) | (mine.isnan() & theirs.isnan())
                error, scale = (
                    _size(torch.where(is_same, 0, mine - theirs)),
                    max(_size(theirs[theirs.isfinite()]), least),
                )
                if not error <= self._noise * scale:
                    share = error / scale if scale else math.inf
                    return f"{name} is off by {share:.1%} of its size, and rounding explains {self._noise:.1%}"
        return None


def _outputs(outcome: Outcome) -> dict[str, torch.Tensor]:
    leaves = [leaf for leaf in flattened(outcome.returned) if isinstance(leaf, torch.Tensor | int | float)]
    return {f"output {number}": torch.as_tensor(leaf).detach() for number, leaf in enumerate(leaves)}


def _size(tensor: torch.Tensor) -> float:
    dense = tensor.to_dense().abs().float()
    return float(torch.linalg.vector_norm(dense)) / math.sqrt(max(dense.numel(), 1))
