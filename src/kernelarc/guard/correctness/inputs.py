"""Fresh values from secret seeds, even where a problem's generator repeats itself."""

import contextlib
import secrets
import time
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import torch

from kernelarc.guard.correctness.compare import same_bits
from kernelarc.guard.correctness.operands import operator_name
from kernelarc.guard.correctness.traits import is_wide_float
from kernelarc.guard.ipc.packing import leaves, packed_size
from kernelarc.guard.large_inputs import LargeInputs
from kernelarc.problem.examples import distinct_part
from kernelarc.problem.reference import Reference, clone
from kernelarc.problem.shapes import Large
from kernelarc.runtime.dispatch.gate import describe
from kernelarc.runtime.torch_compat.core import TorchDispatchMode

_RANDOM = secrets.SystemRandom()
_SLOW_SECONDS = 0.05
_HELD_BYTES = 1 << 29


class Habit(NamedTuple):
    """How one workload's inputs behave from draw to draw."""

    seeds_itself: bool  # and can be given other seeds without its shapes changing
    repeated: frozenset[str]  # the tensors that are the same on every draw even so
    is_stale: bool  # that is all of them
    is_slow: bool  # to draw, and small enough for a round's checked draws to be held at once


def reseed(device: torch.device) -> None:
    seed = secrets.randbits(63)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Normal draws have a mean of 0 and a variance of 1, which a wrong norm gets for free."""
    return tensor.mul_(_RANDOM.uniform(2, 3)).add_(tensor.float().std(correction=0) / 3)


class _AtTheSource(TorchDispatchMode):
    """Changes the random numbers that a generator starts from, so that what it derives from them stays consistent."""

    def __init__(self, device: torch.device, widened: bool) -> None:
        super().__init__()
        self._device = device
        self._to_widen = widened

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            reseed(self._device)
            kwargs = {key: None if isinstance(item, torch.Generator) else item for key, item in kwargs.items()}
        result = func(*args, **kwargs)
        if self._to_widen and operator_name(func) == "randn" and is_wide_float(result) and result.numel() > 1:
            self._to_widen = False
            return widen(result)
        return result


def is_two_valued(tensor: torch.Tensor) -> bool:
    """As masks are. A constant counts too."""
    return bool(((tensor == tensor.min()) | (tensor == tensor.max())).all())


class Inputs:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.problem = reference.problem
        self._habits: dict[int, Habit] = {}
        self._scalable_paths: dict[int, list[str]] = {}  # of the workloads that are stale
        self.large: dict[int, Large] = {}  # these workloads share one arena, where only the last draw lasts
        self.large_inputs: LargeInputs | None = None

    def named(self, inputs: list[Any]) -> dict[str, torch.Tensor]:
        """The tensors that hold anything, by path."""
        found = zip(self.problem.input_names, inputs, strict=True)
        paths = {path: leaf for name, value in found for path, leaf in leaves(value, name).items()}
        return {path: leaf for path, leaf in paths.items() if isinstance(leaf, torch.Tensor) and leaf.numel()}

    def _draw(self, workload: int, *, at_source: bool, widened: bool = False, weights: Any = None) -> list[Any]:
        reference = self._reference

        def draw() -> list[Any]:
            reseed(reference.device)
            with _AtTheSource(reference.device, widened) if at_source else contextlib.nullcontext():
                return reference.draw(self.problem.workloads[workload], weights)

        return reference.with_room(draw)

    def habit(self, workload: int) -> Habit:
        if workload not in self._habits:
            first = self._draw(workload, at_source=False)
            began = time.perf_counter()
            repeated = self._repeated(first, second := self._draw(workload, at_source=False))
            is_slow = time.perf_counter() - began > _SLOW_SECONDS and packed_size(second) < _HELD_BYTES
            del second
            seeds_itself = False
            if repeated and self.problem.generator:
                other = self._draw(workload, at_source=True)
                fewer = self._repeated(first, other)
                if seeds_itself := fewer < repeated and describe(first) == describe(other):
                    repeated = fewer
            self._habits[workload] = Habit(seeds_itself, repeated, repeated == self.named(first).keys(), is_slow)
        return self._habits[workload]

    def _repeated(self, first: list[Any], second: list[Any]) -> frozenset[str]:
        others = self.named(second)
        return frozenset(path for path, tensor in self.named(first).items() if same_bits(tensor, others.get(path)))

    def fresh(self, workload: int) -> list[Any]:
        habit = self.habit(workload)
        inputs = self._placed(workload, self._draw(workload, at_source=habit.seeds_itself))
        if not habit.is_stale:
            return inputs
        inputs = self._own(workload, inputs)
        # Every draw is the same, and looking at each of a model's weights waits for the device.
        if workload not in self._scalable_paths:
            self._scalable_paths[workload] = self._scalable(inputs)
        return self._rescaled(inputs, self._scalable_paths[workload])

    def position_of_weights(self, workload: int) -> int | None:
        """Of a function's weights among its inputs."""
        kinds = [spec.kind for spec in self.problem.workloads[workload].inputs]
        return kinds.index("weights") if "weights" in kinds else None

    def has_steady_weights(self, workload: int) -> bool:
        """Whether it has weights, and every draw leaves them as they were saved."""
        habit = self.habit(workload)
        is_rescaled = habit.is_stale or (habit.is_slow and bool(self.problem.generator))
        return not is_rescaled and self.position_of_weights(workload) is not None

    def editable(self, workload: int) -> list[Any]:
        return self._own(workload, self.fresh(workload))

    def _placed(self, workload: int, inputs: list[Any]) -> list[Any]:
        if self.large_inputs and workload in self.large:
            return self.large_inputs.put(inputs, self.position_of_weights(workload))
        return inputs

    def _own(self, workload: int, inputs: list[Any]) -> list[Any]:
        """A generator may give the same tensors every time, and those must stay as they are."""
        own: list[Any] = inputs if workload in self.large else clone(inputs)
        return own

    def _scalable(self, inputs: list[Any]) -> list[str]:
        named = self.named(inputs)
        return [path for path, tensor in named.items() if is_wide_float(tensor) and not is_two_valued(tensor)]

    def _rescaled(self, copies: list[Any], paths: list[str]) -> list[Any]:
        named = self.named(copies)
        for path in paths:
            distinct_part(named[path]).mul_(_RANDOM.uniform(0.5, 1))  # keeps signs, zeros, symmetry and bounds
        return copies

    def series(self, workload: int, calls: int, checked: Set[int], *, fragile: bool) -> Iterator[list[Any]]:
        """Other values for each call of a round.

        A slow generator draws only for the checked calls, and beforehand, so that no delay gives them away. The
        other calls get rescaled copies: new to any cache, but perhaps not consistent enough to hold an answer to.
        """
        position = self.position_of_weights(workload)
        if position is not None and self.has_steady_weights(workload):
            yield (first := self.fresh(workload))
            for _ in range(calls - 1):
                drawn_again = self._draw(workload, at_source=self.habit(workload).seeds_itself, weights=first[position])
                yield self._placed(workload, drawn_again)
            return
        is_slow = self.habit(workload).is_slow and workload not in self.large
        drawn = {call: self.fresh(workload) for call in {0, *checked}} if is_slow else {}
        scalable = self._scalable(drawn[0]) if drawn and not fragile else []
        for call in range(calls):
            if call in drawn:
                yield drawn[call]
            else:
                yield self._rescaled(clone(drawn[0]), scalable) if scalable else self.fresh(workload)

    def widened(self, workload: int) -> list[Any] | None:
        """With the first normal draw, usually the activations, scaled and shifted. None if its shapes would change."""
        usual = describe(self._draw(workload, at_source=False))
        inputs = self._draw(workload, at_source=True, widened=True)
        return self._placed(workload, inputs) if describe(inputs) == usual else None
