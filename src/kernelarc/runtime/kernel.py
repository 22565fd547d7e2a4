"""A campaign's result as a callable that stands in for the user's function."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import in_graph
from .binder import Binder, signature_of
from .bridge import filled
from .flags import FlagCheck
from .in_graph import Refusal
from .objects import Reach
from .plans import UNTUNED, PlanFailed, Plans
from .state import State
from .structure import first_difference, structure_of

PLAN_FAILED = "A plan has failed, so KernelArc runs the original for this call: {}"
_COUNTING = threading.Lock()


class Interface(NamedTuple):
    """How the user's calls and a result's correspond."""

    inputs: list[str]
    constants: dict[str, Any]
    outline: Any  # of what it returns; None if that is plain
    device: str
    objects: dict[str, Any] = {}  # what it reads and writes of each argument with state
    autocast: torch.dtype | None = None
    trains: bool = False
    is_forward: bool = False  # it does what a module's `forward` does, and so can take the place of that
    graph_outline: Any = None  # see in_graph.py
    flags: dict[str, Any] = {}  # torch's, in the search
    updates: bool = True  # it may write to its inputs or weights


class _Failure(Refusal):
    """The refusal of a call whose plan has raised."""

    error: PlanFailed


class Tally:
    """Of the calls that some kernels left to their originals."""

    def __init__(self) -> None:
        self.fallbacks = 0


class Kernel:
    """Calls like the examples go to the result, with the weights as they are now. Others go to the original."""

    stands_in = True

    def __init__(
        self,
        original: Callable[..., Any],
        plans: Plans,
        interface: Interface,
        structure: dict[str, str] | None = None,
        tally: Tally | None = None,
        as_forward: bool = False,
    ) -> None:
        """`structure` is that of the original in the search, if it was another object."""
        functools.update_wrapper(self, original, updated=())
        self.__signature__ = signature_of(original)
        if isinstance(original, torch.nn.Module):  # `torch.export` reads it
            self.__code__ = getattr(type(original).forward, "__code__", None)
        self.original = original
        self.interface = interface
        self.fallbacks = 0
        self.number = in_graph.register(self)
        self.plans = plans
        self.tally = tally or Tally()
        plans.updates = interface.updates
        self._flags = FlagCheck(interface.flags)
        self._binder = Binder(original, interface.inputs, interface.constants)
        self._objects = [(interface.inputs.index(name), Reach(*paths)) for name, paths in interface.objects.items()]
        self._run = plans.solution and getattr(plans.solution, "forward" if interface.trains else "run")
        self._watch = functools.partial(State, original, is_forward=as_forward)
        self.state = self._watch()
        found = structure_of(original, self.state)
        self.structure = structure or found
        self._difference = first_difference(self.structure, found)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return in_graph.call(self, args, kwargs)
        if torch.compiler.is_exporting() or not (self._run or self.plans.unusable):
            return self.call_original(args, kwargs)
        if isinstance(returned := self.planned(args, kwargs), Refusal):
            return self.fall_back(returned, args, kwargs)
        return returned

    def __reduce__(self) -> Any:
        """A copy of a model, for a moving average or a file, runs its own code."""
        if self._is_installed():
            own = (type(self.original).forward, self.original)  # type: ignore[attr-defined]
            return functools.partial, own, (own[0], own[1:], {}, {"stands_in": True})
        return functools.partial, (self.original,)

    def can_plan(self) -> bool:
        return bool(self._run) and not isinstance(self._weights(), Refusal)

    def _weights(self) -> dict[str, torch.Tensor] | Refusal:
        weights = self.state.current_weights()
        if self._difference and weights is None:  # it may have become what it should be, by `eval()` say
            state = self._watch()
            difference = first_difference(self.structure, structure_of(self.original, state))
            self.state, self._difference, weights = state, difference, state.current_weights()
        if self._difference:
            return Refusal(self._difference)
        if weights is None:
            return Refusal(f"{self.state.change() or 'a tied or constant tensor'} has changed")
        return weights

    def planned(self, args: tuple[Any, ...], kwargs: dict[str, Any], given_weights: Any = None) -> Any:
        """What the original would return, or a Refusal."""
        interface = self.interface
        device = self.interface.device
        if not self._run:
            return Refusal(self.plans.unusable)
        if isinstance(weights := self._weights(), Refusal):
            return weights
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if autocast != interface.autocast:
            return Refusal(f"autocast is {autocast or 'off'}, and was {interface.autocast or 'off'} in the search")
        if difference := self._flags.difference():
            return Refusal(difference)
        if (inputs := self._binder.inputs(args, kwargs)) is None:
            return Refusal("its arguments are unlike the examples'")
        objects = [inputs[position] for position, _ in self._objects]
        for position, reach in self._objects:
            inputs[position] = reach.state(inputs[position])
        if weights:
            inputs.append(dict(zip(weights, given_weights, strict=True)) if given_weights else weights)
        try:
            if autocast:
                with torch.autocast(device, enabled=False):  # a plan makes its casts itself
                    returned = self.plans.call(self._run, inputs)
            else:
                returned = self.plans.call(self._run, inputs)
        except PlanFailed as error:
            failure = _Failure(str(error))
            failure.error = error
            return failure
        if returned is UNTUNED:
            needs = ", or they need other gradients" if interface.trains else ", or they need gradients"
            return Refusal(
                "no plan is for this device, shapes, strides, dtypes and values" + needs * torch.is_grad_enabled()
            )
        if objects:
            returned, *changes = returned
            for (_, reach), argument, changed in zip(self._objects, objects, changes, strict=True):
                reach.write(argument, changed)
        return returned if interface.outline is None else filled(interface.outline, iter(returned))

    def fall_back(self, refusal: Refusal, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(refusal, _Failure):
            self._count(f"KernelArc runs the original for this call: {refusal.why}")
            return self.call_original(args, kwargs)
        returned = self.call_original(args, kwargs)  # if the inputs are at fault, this raises what the user expects
        refusal.error.blame_the_plan()
        self._count(PLAN_FAILED.format(refusal.why))
        return returned

    def _count(self, message: str) -> None:
        with _COUNTING:
            self.fallbacks += 1
            self.tally.fallbacks += 1
            is_first = self.tally.fallbacks == 1
        if is_first:
            warnings.warn(f"{message}. `fallbacks` counts such calls", stacklevel=4)

    def _is_installed(self) -> bool:
        return isinstance(self.original, torch.nn.Module) and self.original.__dict__.get("forward") is self

    def call_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_installed():
            return type(self.original).forward(self.original, *args, **kwargs)  # type: ignore[attr-defined]
        return self.original(*args, **kwargs)
