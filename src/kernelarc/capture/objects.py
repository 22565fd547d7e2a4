"""Arguments with state, such as a KV cache: copies of them, and which of their parts a call touches."""

import copy
import enum
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kernelarc.problem.errors import InputError
from kernelarc.problem.examples import MAX_DEPTH, first_unusual
from kernelarc.runtime.objects import ABSENT, Path, as_plain, holder, is_object
from kernelarc.runtime.state import is_same
from kernelarc.runtime.torch_compat.core import pytree

MAX_PARTS = 20_000


class Use(NamedTuple):
    """One call's, of one argument."""

    before: dict[Path, Any]  # every part, parents first
    touched: set[Path]  # the tensors that it read
    assigned: set[Path]
    contiguous: set[Path]  # of those


def is_stateful(value: Any) -> bool:
    return holder(value) is not None and first_unusual(value) is not None


def spelled(name: str, path: Path) -> str:
    return name + "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)


def parts(name: str, root: Any) -> dict[Path, Any]:
    def walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if len(path) > MAX_DEPTH:
            raise InputError(f"the argument {name} holds a nest more than {MAX_DEPTH} deep")
        yield path, value
        if (held := holder(value)) is not None:
            for key, item in enumerate(held) if isinstance(held, list) else held.items():
                yield from walk(item, (*path, key))
        elif not is_object(as_plain(value)):
            if isinstance(value, tuple | torch.Tensor) and (unusual := first_unusual(value)):
                raise InputError(f"the argument {spelled(name, path)} holds {unusual}")
        elif not isinstance(value, type | enum.Enum | types.FunctionType):
            raise InputError(
                f"the argument {spelled(name, path)} holds a {type(value).__name__}, whose state is hidden"
            )

    found = {}
    for path, value in walk(root, ()):
        found[path] = value
        if len(found) > MAX_PARTS:
            raise InputError(f"the argument {name} has over {MAX_PARTS} parts")
    return found


def copied(value: Any, change: Callable[[torch.Tensor], Any], depth: int = 0) -> Any:
    """With `change` of each tensor."""
    if depth > 2 * MAX_DEPTH:
        raise InputError(f"an argument holds a nest more than {MAX_DEPTH} deep")
    if holder(value) is None:
        if type(value) is tuple:
            return tuple(copied(item, change, depth + 1) for item in value)
        return change(value) if isinstance(value, torch.Tensor) else value
    held = holder(made := copy.copy(value))
    for key in range(len(held)) if isinstance(held, list) else list(held):
        held[key] = copied(held[key], change, depth + 1)
    return made


def use_of(name: str, root: Any, before: dict[Path, Any], read: set[int]) -> Use:
    """After a call, which passed the tensors with the ids in `read` to torch."""
    after = parts(name, root)
    assigned = {path for path in before | after if not is_same(before.get(path, ABSENT), after.get(path, ABSENT))}
    for path in sorted(assigned, key=len):
        is_resized = isinstance(before.get(path[:-1]), list | dict) and (path not in before or path not in after)
        if is_resized or any(is_object(as_plain(side.get(path))) for side in (before, after)):
            raise InputError(f"the function adds, removes or replaces {spelled(name, path)}: make it before the call")
    leaves = {path: pytree.tree_leaves(value) for path, value in before.items() if holder(value) is None}
    touched = {path for path, found in leaves.items() if not read.isdisjoint(map(id, found))}
    dense = {path for path in assigned if isinstance(after.get(path), torch.Tensor) and after[path].is_contiguous()}
    return Use(before, touched, assigned, dense)


def role(path: Path) -> Path:
    """The same for every layer's own part of a shared cache."""
    return tuple(key if isinstance(key, str) else "" for key in path)


def reach_of(uses: Sequence[Use]) -> list[list[Path]]:
    """The arguments of a `Reach`. Of a list that the calls go into, only their own items count."""
    written = set[Path]().union(*(use.assigned for use in uses))
    own = written.union(*(use.touched for use in uses))
    on_the_way = {path[:length] for path in own for length in range(len(path) + 1)}
    entered = {path[:-1] for path in on_the_way if path and isinstance(path[-1], int)}

    def counts(path: Path, value: Any) -> bool:
        if any(path[:end] in entered and path[: end + 1] not in on_the_way for end in range(len(path))):
            return False
        return path in own or not isinstance(value, torch.Tensor)

    read = written | {path for use in uses for path, value in use.before.items() if counts(path, value)}
    dense = {path for path in written if all(path in use.contiguous for use in uses if path in use.assigned)}
    return [sorted(paths, key=lambda path: (role(path), repr(path))) for paths in (read, written, dense)]
