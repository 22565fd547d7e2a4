"""Names for the tensors that a function holds, and its modules. No result depends on finding them all."""

import collections
import contextlib
import functools
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from kernelarc.capture.serialize import is_own, may_be_secret
from kernelarc.problem.errors import InputError
from kernelarc.runtime.bridge import Weights, places_in
from kernelarc.runtime.torch_compat.core import AnyDropout

_MOST_VALUES = 20_000
_WORD = re.compile(r"[a-z]{0,12}\d{0,3}")


class Holdings:
    def __init__(self, function: Any) -> None:
        self.modules: dict[str, torch.nn.Module] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}
        self._function = function
        self.update()

    def update(self) -> None:
        """Looks for them again, since a call may have filled a cache."""
        seen: dict[int, Any] = {}
        waiting = collections.deque([("", self._function)])
        while waiting and len(seen) < _MOST_VALUES:
            path, value = waiting.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, torch.Tensor):
                self.name(value, path)
            elif isinstance(value, torch.nn.Module):
                self.modules |= {_joined(path, name): module for name, module in value.named_modules()}
                for name, tensor in Weights(places_in(value)).read().items():
                    self.name(tensor, _joined(path, name))
            else:
                waiting += _held_by(path, value)

    def known_name(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(id(tensor))

    def name(self, tensor: torch.Tensor, wish: str = "") -> str:
        """Returns its name, and gives it one if it has none."""
        if id(tensor) not in self._names:
            name = wish if wish and wish not in self.tensors else f"{wish or 'tensor'}#{len(self.tensors)}"
            self._names[id(tensor)] = name
            self.tensors[name] = tensor
        return self._names[id(tensor)]

    def refuse_dropout(self) -> None:
        for path, module in self.modules.items():
            rates = {_joined(path, key): value for key, value in vars(module).items() if "drop" in key.lower()}
            if isinstance(module, AnyDropout):
                rates = {path or "the module": module.p}
            for name, rate in rates.items():
                if module.training and isinstance(rate, float) and rate > 0:
                    raise InputError(
                        f"the answer is random, since dropout is on in {name} (p = {rate:g}), and no kernel can be "
                        "checked against it: call eval(), or enable gradients to optimise it for training"
                    )


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}".strip(".")


def _shown(key: Any, position: int) -> str:
    """Names become part of the graph's source, and a dict's key may be a token, a path or an address."""
    is_a_name = isinstance(key, str) and all(map(_WORD.fullmatch, re.split("[._]", key)))
    is_short = isinstance(key, str) and key.isidentifier() and not may_be_secret(key, ())
    return str(key) if is_a_name or is_short or (type(key) is int and abs(key) < 1000) else f"item_{position}"


def _held_by(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.MethodType):
        yield from [(path, value.__self__), (path, value.__func__)]
    elif isinstance(value, functools.partial):
        yield from [(path, value.func), (path, value.keywords), (path, value.args)]
    elif isinstance(value, types.FunctionType):
        yield from _read_by(value) if is_own(value.__module__) else ()
    elif type(value) in (list, tuple):
        yield from ((_joined(path, index), item) for index, item in enumerate(value[:_MOST_VALUES]))
    elif type(value) in (dict, collections.OrderedDict):
        yield from ((_joined(path, _shown(key, at)), item) for at, (key, item) in enumerate(value.items()))
    elif isinstance(value, types.SimpleNamespace) or is_own(type(value).__module__):
        yield path, getattr(value, "__dict__", None)


def _read_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents
    codes = [code]
    for one in codes:
        codes += [constant for constant in one.co_consts if isinstance(constant, types.CodeType)]
        yield from ((name, function.__globals__[name]) for name in one.co_names if name in function.__globals__)
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
