"""The user's examples, and which of the function's parameters they make inputs of."""

import enum
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelarc.capture.objects import is_stateful
from kernelarc.problem.errors import InputError
from kernelarc.problem.examples import first_unusual
from kernelarc.runtime.binder import signature_of
from kernelarc.runtime.state import is_same

MAX_EXAMPLES = 64
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_CONSTANTS = (
    torch.dtype,
    torch.device,
    torch.memory_format,
    enum.Enum,
    slice,
    types.FunctionType,
    types.BuiltinFunctionType,
)


class Calls(list[Arguments]):
    """Examples that were recorded, and so have both kinds of argument."""


def is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS)


def as_arguments(example: Any) -> Arguments:
    if isinstance(example, Mapping):
        return (), dict(example)
    return (tuple(example) if isinstance(example, list | tuple) else (example,)), {}


def read_examples(function: Callable[..., Any], given: Any) -> list[Arguments]:
    """A list is several examples, unless it makes sense only as the arguments of one."""
    signature = signature_of(function)

    def mismatch(example: Any) -> str:
        args, kwargs = as_arguments(example)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            return str(error)
        return ""

    is_several = isinstance(given, list) and (
        all(isinstance(item, tuple | Mapping) for item in given) or (mismatch(given) and not any(map(mismatch, given)))
    )
    if not 0 < len(examples := given if is_several else [given]) <= MAX_EXAMPLES:
        raise InputError(f"example_inputs holds {len(examples)} examples, and there must be 1 to {MAX_EXAMPLES}")
    for index, example in enumerate(examples):
        if cause := mismatch(example):
            raise InputError(f"example {index} does not fit the function: {cause}")
    return list(map(as_arguments, examples))


def sort_parameters(function: Callable[..., Any], examples: Sequence[Arguments]) -> tuple[list[str], dict[str, Any]]:
    """Those that are inputs, and those that every example sets to one constant, such as a dtype."""
    signature = signature_of(function)
    calls = [signature.bind(*args, **kwargs) for args, kwargs in examples]
    given = [name for name in signature.parameters if any(name in call.arguments for call in calls)]
    inputs = []
    constants = {}
    for call in calls:
        call.apply_defaults()
    for name in given:
        first, *_ = values = [call.arguments[name] for call in calls]
        if not (unusual := next(filter(None, map(first_unusual, values)), None)):
            inputs.append(name)
        elif is_constant(first) and all(is_same(value, first) for value in values):
            constants[name] = first
        elif all(value is None or (is_stateful(value) and not is_constant(value)) for value in values):
            inputs.append(name)
        else:
            usual = "tensors, numbers, strings and None, in lists, tuples, dicts and the attributes of objects"
            raise InputError(f"the argument {name} holds {unusual}, and arguments that vary may hold only {usual}")
    return inputs, constants


def passing(function: Callable[..., Any], expressions: Mapping[str, str]) -> str:
    """The arguments of a call, as source. `spelling` has an expression for each parameter that is given."""
    words = []
    by_position = True
    for name, parameter in signature_of(function).parameters.items():
        if name not in expressions:
            by_position = False
        elif parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
            words.append("*" * (1 + (parameter.kind == _Parameter.VAR_KEYWORD)) + expressions[name])
        else:
            words.append(
                expressions[name] if by_position and parameter.kind in _POSITIONAL else f"{name}={expressions[name]}"
            )
    return ", ".join(words)
