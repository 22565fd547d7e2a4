"""Guards that Dynamo lacks, added to the frame that it is compiling."""

import itertools
from collections.abc import Iterator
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
    traced = dynamo.traced_code()
    _guard(_inlined_methods(traced), "a method was replaced on a class")
    _guard(_named_functions(traced), "a function of torch was replaced")


def _guard(members: list[_Member], otherwise: str) -> None:
    owners = [owner for owner, _ in members]
    names = [name for _, name in members]

    def read() -> list[Any]:
        return list(map(getattr, owners, names, itertools.repeat(None)))

    def read_unpatched() -> list[Any]:
        return list(map(dynamo.without_fx_patch, read()))

    expected = read_unpatched()
    dynamo.add_guard(lambda: read() == expected or read_unpatched() == expected, otherwise)


def _inlined_methods(traced: list[CodeType]) -> list[_Member]:
    """Returns each class that defines or inherits one of these functions, with the name that it has there."""
    wanted = set(map(id, traced))

    def inlined_from(owner: type) -> list[str]:
        members = list(type.__getattribute__(owner, "__dict__").items())
        return [name for name, member in members if not wanted.isdisjoint(_code_ids(member))]

    # Every module inherits these, and reading them all would slow each call. Those that ran have a method inlined.
    of_modules = [*_CALLING, *inlined_from(torch.nn.Module)]
    found = {(id(torch.nn.Module), name): (torch.nn.Module, name) for name in of_modules}
    for owner in _descendants(object):
        if owner is not torch.nn.Module and (names := inlined_from(owner)):
            if issubclass(owner, torch.nn.Module) and "forward" in names:
                names += of_modules
            found |= {(id(heir), name): (heir, name) for heir in (owner, *_descendants(owner)) for name in names}
    return list(found.values())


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


def _descendants(base: type) -> list[type]:
    found: dict[int, type] = {}
    waiting = [base]
    while waiting:
        direct: list[type] = type.__subclasses__(waiting.pop())
        children = [child for child in direct if id(child) not in found]
        found |= {id(child): child for child in children}
        waiting += children
    return list(found.values())


def _code_ids(member: Any) -> Iterator[int]:
    """It looks only at exact types, since reading an attribute of any other object could run its code."""
    if type(member) is FunctionType:
        yield id(member.__code__)
    elif type(member) in (staticmethod, classmethod):
        yield from _code_ids(member.__func__)
    elif type(member) is property:
        yield from _code_ids(member.fget)
