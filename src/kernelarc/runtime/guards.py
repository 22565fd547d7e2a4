"""Guards that Dynamo lacks, added to the frame that it is compiling."""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from .torch_compat import dynamo

_LIBRARIES = (torch, torch.nn.functional, torch.linalg, torch.fft, torch.special)
_CALLING = ("__call__", "_wrapped_call_impl", "_call_impl", "__getattr__")  # Dynamo stands in for these
_OPERATIONS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OPERATORS = {f"__{side}{name}__" for name in _OPERATIONS for side in ("", "r", "i")}
_OPERATORS |= {f"__{name}__" for name in ("getitem", "setitem", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge")}
_Member = tuple[Any, str]  # a class or a library, and a name in it


def add_missing_guards() -> None:
    dynamo.guard_hooks()
    hooks = dynamo.global_hooks()
    dynamo.add_guard(lambda: dynamo.global_hooks() == hooks, "a hook for all modules was added or removed")
    traced = dynamo.traced_code()
    methods = _Unchanged(functools.partial(_inlined_methods, traced, dynamo.guarded_classes()))
    dynamo.add_guard(methods.holds, "a method was replaced on a class")
    dynamo.add_guard(_Unchanged(functools.partial(_named_functions, traced)).holds, "a function of torch was replaced")


class _Unchanged:
    """Finds its members when it is first asked, which Dynamo does as soon as it has built the frame's guards."""

    def __init__(self, find: Callable[[], list[_Member]]) -> None:
        self._find: Callable[[], list[_Member]] | None = find
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._expected: list[Any] = []

    def _read(self) -> list[Any]:
        return list(map(getattr, self._owners, self._names, itertools.repeat(None)))

    def _read_unpatched(self) -> list[Any]:
        return list(map(dynamo.without_fx_patch, self._read()))

    def holds(self) -> bool:
        if self._find:
            members = self._find()
            self._owners = [owner for owner, _ in members]
            self._names = [name for _, name in members]
            self._expected = self._read_unpatched()
            self._find = None
        return self._read() == self._expected or self._read_unpatched() == self._expected


def _inlined_methods(traced: list[CodeType], guarded: Callable[[], list[type]]) -> list[_Member]:
    """Returns each class in use that defines or inherits one of these functions, with the name that it has there."""
    wanted = set(map(id, traced))

    @functools.cache
    def inlined_from(base: int) -> list[str]:
        members = list(type.__getattribute__(classes[base], "__dict__").items())
        names = [name for name, member in members if not wanted.isdisjoint(_code_ids(member))]
        return [*names, *_CALLING] if classes[base] is torch.nn.Module else names

    heirs = {id(one): one for one in guarded()}
    lines = {key: type.__getattribute__(heir, "__mro__") for key, heir in heirs.items()}
    classes = {id(base): base for line in lines.values() for base in line}
    found = {(key, name) for key, line in lines.items() for base in line for name in inlined_from(id(base))}
    found |= {(key, name) for key in classes for name in inlined_from(key)}  # `super` reaches these
    return [(classes[key], name) for key, name in found]


def _named_functions(traced: list[CodeType]) -> list[_Member]:
    """Returns the functions of torch and the methods of tensors that this code may call, even through each other."""
    found: list[_Member] = []
    waiting = _OPERATORS.union(*(code.co_names for code in traced))
    seen = set(waiting)
    while waiting:
        name = waiting.pop()
        members = [(library, vars(library).get(name)) for library in _LIBRARIES]
        for owner, member in (*members, (torch.Tensor, getattr(torch.Tensor, name, None))):
            if callable(member) and not isinstance(member, type):
                found.append((owner, name))
            if type(member) is FunctionType:
                waiting |= set(member.__code__.co_names) - seen
                seen |= waiting
    return found


def _code_ids(member: Any) -> Iterator[int]:
    """It looks only at exact types, since reading an attribute of any other object could run its code."""
    if type(member) is FunctionType:
        yield id(member.__code__)
    elif type(member) in (staticmethod, classmethod):
        yield from _code_ids(member.__func__)
    elif type(member) is property:
        yield from _code_ids(member.fget)
