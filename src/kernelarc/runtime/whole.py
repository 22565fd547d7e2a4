"""Runs a result in the place of a whole function, for as long as that function's digest is the one searched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from . import closed
from .flags import FlagCheck
from .interface import Interface, autocast_of
from .plans import NO_PLAN, UNTUNED, PlanFailed, Plans
from .tally import Tally


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # torch's own functions have none
        return inspect.signature(lambda *args, **kwargs: None)


class WholeFunction:
    def __init__(self, function: Callable[..., Any], plans: Plans, interface: Interface, tally: Tally) -> None:
        assert interface.whole
        self.planned_calls = 0
        self._function = function
        self._signature = signature_of(function)
        self._plans = plans
        self._whole = interface.whole
        self._device = interface.device
        self._entry = plans.solution.forward if interface.trains else plans.solution.run
        self._flags = FlagCheck(interface.flags)
        self._tally = tally

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        why = self.change() or self._flags.difference() or self._other_autocast()
        inputs = None if why else self._inputs(args, kwargs)
        returned = UNTUNED
        if inputs is not None:
            try:
                with torch.autocast(self._device, enabled=False):  # a plan makes its casts itself
                    returned = self.run_plan(inputs)
            except PlanFailed as failure:
                returned = self._function(*args, **kwargs)  # if the inputs are at fault, this raises
                failure.blame_the_plan()
                self._tally.count(f"a plan has failed ({failure})")
                return returned
        if returned is not UNTUNED:
            self.planned_calls += 1
            return returned
        self._tally.count(why or ("its arguments are unlike the examples'" if inputs is None else NO_PLAN))
        return self._function(*args, **kwargs)

    def change(self) -> str:
        """Returns how the function is no longer the one that was searched, if it is not."""
        try:
            return "" if closed.digest(self._function) == self._whole.digest else "its code or a constant differs"
        except closed.NotClosed as cause:
            return str(cause)

    def run_plan(self, inputs: list[Any]) -> Any:
        returned = self._plans.call(self._entry, inputs)
        if returned is UNTUNED or not self._whole.sequence:
            return returned
        kinds = {"list": list, "tuple": tuple}
        return (kinds.get(self._whole.sequence) or getattr(torch.return_types, self._whole.sequence))(returned)

    def _other_autocast(self) -> str:
        autocast = autocast_of(self._device)
        if autocast == self._whole.autocast:
            return ""
        return f"autocast is {autocast or 'off'}, and was {self._whole.autocast or 'off'} in the search"

    @functools.cached_property
    def _takes_only_inputs(self) -> bool:
        parameters = self._signature.parameters
        is_positional = all(one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters.values())
        return is_positional and list(parameters) == self._whole.inputs

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """Returns None if the call differs from the examples in anything but its inputs."""
        if self._takes_only_inputs and not kwargs and len(args) == len(self._whole.inputs):
            return list(args)  # binding takes longer than many kernels
        call = self._signature.bind(*args, **kwargs)
        for name in (call.arguments.keys() | self._whole.constants.keys()).difference(self._whole.inputs):
            default = self._signature.parameters[name].default
            if repr(call.arguments.get(name, default)) != self._whole.constants.get(name, repr(default)):
                return None
        call.apply_defaults()
        return [call.arguments[name] for name in self._whole.inputs]
