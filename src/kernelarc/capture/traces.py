"""What is kept of a recorded call: its graphs, and how they stand to its arguments if one graph is all of it."""

import contextlib
import inspect
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from kernelarc.capture import arguments, templates
from kernelarc.capture.arguments import Call
from kernelarc.capture.recorder import Run, Step
from kernelarc.capture.serialize import may_be_secret
from kernelarc.capture.sizes import Sample
from kernelarc.problem.errors import InputError
from kernelarc.problem.examples import first_unusual
from kernelarc.runtime.bridge import flattened, outline_of
from kernelarc.runtime.interface import shapes_in

RETURNED = "_returned"  # the function's result, in an expression
_UNREAD = "kernelarc: unread"  # stands for a string that the function never looks at


class Signature(NamedTuple):
    """One graph, with the parameters and the result of the user's function."""

    arguments: dict[str, Any]  # a template for each parameter
    objects: dict[str, Any]  # the arguments that stand as a dict of their tensors by path, with empty tensors
    results: Any  # a template of the graph's outputs, which are followed by its inputs
    outline: Any  # rebuilds the user's result from the first of those; None if it is that already
    stored: list[str | None]  # where in an object the call leaves each further output, if it does


class Trace(NamedTuple):
    sample: Sample
    steps: list[Step]
    shapes: set[tuple[int, ...]]  # of its arguments' tensors
    signature: Signature | None

    @property
    def drops_an_argument(self) -> bool:
        """Whether None stands in its signature for a tensor or a string that the graph does not use."""
        return self.signature is not None and any(map(templates.has_unused, self.signature.arguments.values()))


def trace_of(run: Run, sample: Sample, parameters: inspect.Signature, names: Sequence[str]) -> Trace:
    signature = _signature(run, parameters, names) if run.is_one_graph else None
    return Trace(sample, run.steps, shapes_in(*run.call), signature)


def _signature(run: Run, parameters: inspect.Signature, names: Sequence[str]) -> Signature | None:
    [step] = run.steps
    [inputs] = run.inputs
    positions = {id(value): position for position, value in enumerate(inputs) if isinstance(value, torch.Tensor)}

    def leaf(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return {"input": positions.pop(id(value))} if id(value) in positions else templates.UNUSED
        if value == _UNREAD:
            return templates.UNUSED
        return templates.NONE if may_be_secret(value, run.words) else {"value": value}

    args = _without_unread_strings(run.call.args, "L['args']", run.guarded)
    kwargs = _without_unread_strings(run.call.kwargs, "L['kwargs']", run.guarded)
    given = arguments.by_name(parameters, Call(args, kwargs), names)
    pytrees = arguments.as_pytrees(given)
    objects = {
        name: arguments.copied(value, lambda _: torch.empty(0))
        for name, value in given.items()
        if first_unusual(value) and not arguments.is_constant(value)
    }
    for name in objects:
        pytrees[name] = {path: tensor for path, tensor in pytrees[name].items() if id(tensor) in positions}
    found = {name: templates.template_of(value, leaf) for name, value in pytrees.items()}
    found |= {name: templates.NONE for name, value in given.items() if arguments.is_constant(value)}
    has_numbers = not all(isinstance(value, torch.Tensor) for value in inputs)
    if has_numbers or not step.weights.keys() >= set(positions.values()):
        return None
    results = _results(run.returned, [*run.outputs[0], *inputs], len(run.outputs[0]))
    return results and Signature(found, objects, *results, _stored(run, parameters, list(objects)))


def _stored(run: Run, parameters: inspect.Signature, objects: Sequence[str]) -> list[str | None]:
    """Returns an expression for each output of the graph that is no leaf of the result, as a cache's tensors are."""
    holders = {RETURNED: run.returned} | arguments.by_name(parameters, run.after, objects)
    returned = set(map(id, flattened(run.returned)))
    others = [output for output in run.outputs[0] if id(output) not in returned]
    paths: dict[int, str] = {}
    for name, holder in holders.items() if others else ():
        with contextlib.suppress(InputError):  # too large to look through
            paths |= {id(tensor): name + path for path, tensor in arguments.located(holder)}
    return [paths.get(id(output)) for output in others]


def _without_unread_strings(value: Any, source: str, guarded: Collection[str]) -> Any:
    """An argument may be a token or a path, and only what the graph uses is stored."""
    if type(value) is dict:
        return {key: _without_unread_strings(item, f"{source}[{key!r}]", guarded) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_without_unread_strings(item, f"{source}[{at}]", guarded) for at, item in enumerate(value))
    return _UNREAD if isinstance(value, str) and source not in guarded else value


def _results(returned: Any, values: Sequence[Any], outputs: int) -> tuple[Any, Any] | None:
    """`values` are the graph's outputs and then its inputs. Returns None if another tensor is returned."""
    positions = {id(value): position for position, value in reversed(list(enumerate(values)))}
    leaves = flattened(returned)
    if any(isinstance(value, torch.Tensor) and id(value) not in positions for value in leaves):
        return None

    def leaf(value: Any) -> Any:
        if id(value) in positions:
            return {"input": positions[id(value)]}
        return templates.NONE if first_unusual(value) else {"value": value}

    found = {positions.get(id(value)) for value in leaves}
    others = [{"input": position} for position in range(outputs) if position not in found]
    is_one_item = isinstance(returned, list | tuple) and len(returned) == 1  # the guard would read that as the item
    if others or is_one_item or first_unusual(returned):
        return {"list": [*map(leaf, leaves), *others]}, [outline_of(returned)]
    return templates.template_of(returned, leaf), None
