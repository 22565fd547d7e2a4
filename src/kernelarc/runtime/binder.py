"""From a call as the user writes it to a result's inputs, which are its parameters by position."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .state import is_same

_Getter = Callable[[tuple[Any, ...]], Any]
_Parameter = inspect.Parameter


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # torch's own functions have none
        return inspect.signature(lambda *args, **kwargs: None)


class Binder:
    """`Signature.bind` takes longer than many kernels, so it runs once for each way of writing a call."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[str], constants: Mapping[str, Any]) -> None:
        self._signature = signature_of(function)
        self._inputs = inputs
        self._constants = constants
        self._route = functools.lru_cache(64)(self._find_route)

    def _find_route(self, count: int, *keywords: str) -> tuple[list[_Getter], list[tuple[_Getter, Any]]] | None:
        """How to get each input from a call's values; and likewise each value that must be a certain one."""
        getters = [operator.itemgetter(index) for index in range(count + len(keywords))]
        try:
            given = self._signature.bind(
                *getters[:count], **dict(zip(keywords, getters[count:], strict=True))
            ).arguments
        except TypeError:
            return None
        inputs = []
        fixed = []
        for name, parameter in self._signature.parameters.items():
            if name in self._inputs:
                inputs.append(_getter(parameter, given.get(name)))
            elif name in given or name in self._constants:
                fixed.append((_getter(parameter, given.get(name)), self._constants.get(name, parameter.default)))
        return inputs, fixed

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """None if the call differs from the examples in anything but its inputs."""
        if (route := self._route(len(args), *kwargs)) is None:
            return None
        values = (*args, *kwargs.values())
        for get, fixed in route[1]:
            if not is_same(get(values), fixed):
                return None
        return [get(values) for get in route[0]]


def _getter(parameter: inspect.Parameter, given: Any) -> _Getter:
    if parameter.kind == _Parameter.VAR_POSITIONAL:
        return lambda values: tuple(get(values) for get in given or ())
    if parameter.kind == _Parameter.VAR_KEYWORD:
        return lambda values: {key: get(values) for key, get in (given or {}).items()}
    return given or (lambda _: parameter.default)
