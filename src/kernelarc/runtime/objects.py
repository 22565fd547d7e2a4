"""An argument with state, such as a KV cache, as a dict of plain values. A reference that needs this holds a copy."""

import copy
import enum
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch

Path = tuple[Any, ...]  # attribute names, keys and indices
ABSENT, UNCHANGED = "kernelarc: absent", "kernelarc: unchanged"
_DTYPE, _DEVICE, _OBJECT = "kernelarc: dtype ", "kernelarc: device ", "kernelarc: object "
_COLLECTIONS = (list, dict)
_PLAIN = (torch.Tensor, bool, int, float, str, tuple, types.NoneType)
_OPAQUE = (*_PLAIN, type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType, torch.nn.Module)


def holder(value: Any) -> Any:
    """The list or dict in which it keeps its parts. None if it counts as one value."""
    if isinstance(value, _COLLECTIONS):
        return value
    return None if isinstance(value, _OPAQUE) or not hasattr(value, "__dict__") else vars(value)


def at(root: Any, path: Path) -> Any:
    try:
        for key in path:
            root = (root if isinstance(root, _COLLECTIONS) else vars(root))[key]
    except (LookupError, TypeError):
        return ABSENT
    return root


@functools.cache
def _spelled(value: torch.dtype | torch.device) -> str:
    return (_DTYPE if isinstance(value, torch.dtype) else _DEVICE) + str(value).removeprefix("torch.")


def as_plain(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, (torch.dtype, torch.device)):
        return _spelled(value)
    if isinstance(value, _COLLECTIONS):
        return f"{_OBJECT}{type(value).__name__} of {len(value)}"
    if isinstance(value, enum.Enum):
        return f"{_OBJECT}{value!r}"
    return _OBJECT + (value if isinstance(value, (type, types.FunctionType)) else type(value)).__qualname__


def is_object(plain: Any) -> bool:
    return isinstance(plain, str) and plain.startswith(_OBJECT)


def _assign(root: Any, path: Path, plain: Any) -> None:
    parts = holder(at(root, path[:-1]))
    if not isinstance(plain, str):
        parts[path[-1]] = plain
    elif plain == ABSENT:
        parts.pop(path[-1], None)
    elif plain.startswith(_DTYPE):
        parts[path[-1]] = getattr(torch, plain.removeprefix(_DTYPE))
    elif plain.startswith(_DEVICE):
        parts[path[-1]] = torch.device(plain.removeprefix(_DEVICE))
    elif plain != UNCHANGED and not is_object(plain):
        parts[path[-1]] = plain


class Reach:
    """What a function may read of such an argument, parents first, and what it may assign to."""

    def __init__(self, read: Sequence[Path], written: Sequence[Path], contiguous: Sequence[Path]) -> None:
        """A compiler may lay a tensor out its own way, and the next call expects the `contiguous` ones to be so."""
        self.written, self._contiguous = written, contiguous
        self._names: dict[Path, str] = {}
        for path in read:  # without indices, so that every layer has the same names for its own part of a cache
            name = ".".join(key for key in path if isinstance(key, str)) + "[]" * (
                bool(path) and not isinstance(path[-1], str)
            )
            self._names[path] = f"{name}#{len(self._names)}" if name in self._names.values() else name

    def state(self, argument: Any) -> dict[str, Any] | None:
        return None if argument is None else {name: as_plain(at(argument, path)) for path, name in self._names.items()}

    def made(self, skeleton: Any, state: dict[str, Any] | None) -> Any:
        """A new object, so that no call sees what the one before did."""
        if state is None:
            return None
        root = copy.copy(skeleton)
        for path, name in list(self._names.items())[1:]:
            plain = state[name]
            if is_object(plain) and holder(inner := at(root, path)) is not None:
                plain = copy.copy(inner)
            _assign(root, path, plain)
        return root

    def changes(self, argument: Any, state: dict[str, Any] | None) -> list[Any]:
        """What was assigned since it was `made`."""
        if state is None:
            return [UNCHANGED] * len(self.written)
        found = []
        for path in self.written:
            before, now = state[self._names[path]], as_plain(at(argument, path))
            if now is before or (isinstance(now, str) and now == before):
                now = UNCHANGED
            found.append(now.contiguous() if isinstance(now, torch.Tensor) and path in self._contiguous else now)
        return found

    def write(self, argument: Any, changes: list[Any]) -> None:
        for path, plain in zip(self.written, changes, strict=True) if argument is not None else ():
            _assign(argument, path, plain)
