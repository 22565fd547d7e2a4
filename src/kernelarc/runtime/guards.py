"""Guards that Dynamo lacks, added to the frame that it is compiling."""

import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from .torch_compat import dynamo


def add_missing_guards() -> None:
    dynamo.guard_hooks()
    classes, names = _inlined_methods(dynamo.traced_code())

    def read() -> list[Any]:
        return list(map(getattr, classes, names, itertools.repeat(None)))

    if classes:
        methods = read()
        dynamo.add_guard(lambda: read() == methods, "a method was replaced on a class")


def _inlined_methods(traced: list[CodeType]) -> tuple[list[type], list[str]]:
    """Returns each class that defines or inherits one of these functions, and beside it the name that it has there."""
    wanted = set(map(id, traced))
    found: dict[tuple[int, str], type] = {}
    # Every module inherits the methods of `Module`, and reading them all would slow each call.
    for owner in _descendants(object):
        if owner is not torch.nn.Module:
            for name, member in list(type.__getattribute__(owner, "__dict__").items()):
                if not wanted.isdisjoint(_code_ids(member)):
                    found |= {(id(heir), name): heir for heir in (owner, *_descendants(owner))}
    return list(found.values()), [name for _, name in found]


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
