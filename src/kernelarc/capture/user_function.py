"""The user's function with its examples, from which calls at other sizes are made."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelarc.capture import arguments
from kernelarc.capture.arguments import Call
from kernelarc.capture.naming import Holdings
from kernelarc.capture.sizes import Sample
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.examples import first_unusual
from kernelarc.runtime.gradients import tensors_in
from kernelarc.runtime.whole import signature_of


class UserFunction:
    def __init__(self, function: Callable[..., Any], example_inputs: Any, aliases: bool) -> None:
        """Dynamo tells `f(x, x)` from `f(x, y)`. The first stands for both, or without `aliases` for the second."""
        if not callable(function):
            raise InputError(f"optimize takes a function or a module, not a {type(function).__name__}")
        self.function = function
        self.name = _name_of(function)
        self.signature = signature_of(function)
        self.holdings = Holdings(function)
        self.is_recorded = isinstance(example_inputs, arguments.Calls)
        self.calls = list(example_inputs) if self.is_recorded else _both_ways(function, example_inputs, aliases)
        self.tensors = arguments.tensors_of(self.calls)
        if unusual := first_unusual(self.tensors):
            raise InputError(f"an example holds {unusual}, and only dense tensors of torch's own class can be searched")
        self.device = arguments.device_of(self.tensors or list(self.holdings.tensors.values()))
        bound = [self.signature.bind(*call.args, **call.kwargs).arguments for call in self.calls]
        self.given = [name for name in self.signature.parameters if any(name in names for names in bound)]
        self.named = [arguments.by_name(self.signature, call, self.given) for call in self.calls]
        self.examples = list(map(arguments.as_pytrees, self.named))
        # A dtype, say, is no input of the problem.
        self.inputs = [name for name in self.given if not any(arguments.is_constant(one[name]) for one in self.named)]
        self.constants = {name: self.named[0][name] for name in self.given if name not in self.inputs}

    def call_at(self, sample: Sample, make_inputs: Callable[..., Any] | None) -> Call:
        """Its tensors may be the user's own."""
        if make_inputs and sample.sizes:
            torch.manual_seed(0)  # the same call makes the same problem
            made = arguments.as_call(make_inputs(**sample.sizes))
            return Call(*arguments.copied(tuple(made), lambda tensor: tensor.to(self.device), keeps_aliases=False))
        example = self.examples[sample.example]
        pairs = zip(tensors_in(example).values(), tensors_in(sample.inputs(example)).values(), strict=True)
        resized = {id(tensor): other for tensor, other in pairs}
        call: Call = arguments.copied(self.calls[sample.example], lambda tensor: resized.get(id(tensor), tensor))
        return call

    @contextlib.contextmanager
    def trying(self, sample: Sample) -> Iterator[None]:
        """Keeps the random state, and turns an error of the user's code into an InputError."""
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                yield
        except InputError:
            raise
        except Exception as error:
            sizes = ", ".join(f"{name}={size}" for name, size in sample.sizes.items())
            place = f"at {sizes}" if sizes else f"on example {sample.example}"
            taken = ", ".join(f"axis {axis.number} of {axis.path} for {axis.name}" for axis in sample.axes)
            advice = f". It took {taken}; `axes` or `make_inputs` can say otherwise" if taken else ""
            raise InputError(f"the function fails {place}: {one_line(error)}{advice}") from error

    def calling(self, constants: str) -> str:
        """Returns a call of `_function` on the problem's inputs as source. `constants` is a dict of the others."""
        expressions = {name: name if name in self.inputs else f"{constants}[{name!r}]" for name in self.given}
        return f"_function({arguments.passing(self.signature, expressions)})"


def _both_ways(function: Callable[..., Any], example_inputs: Any, aliases: bool) -> list[Call]:
    calls = arguments.read_examples(function, example_inputs)
    aliased = list(filter(arguments.has_aliases, calls))
    apart = [
        arguments.copied(call, arguments.fresh, keeps_aliases=False) if arguments.has_aliases(call) else call
        for call in calls
    ]
    return apart + aliased if aliases else apart


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    owner = getattr(function, "__self__", None) if name == "forward" else None
    return re.sub(r"\W+", "", name if owner is None else type(owner).__name__)[:60] or "function"
