"""Calls a function or module on weights that are passed in. A reference that needs this holds a copy of it."""

import base64
import contextlib
import dataclasses
import gc
import io
import pickle
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

# Where a tensor is kept, as (owner, part of the owner, key). Unlike the part itself, that survives pickling.
Place = tuple[Any, str, Any]
_REPLACING = threading.RLock()


class _Cell:
    """A closure's variable, as a container of one item."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __getitem__(self, _: Any) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, _: Any, value: Any) -> None:
        self._cell.cell_contents = value


def holder_of(owner: Any, part: str) -> Any:
    return getattr(owner, part) if part else owner


class Weights:
    def __init__(self, places: Iterable[tuple[str, Place]]) -> None:
        """A tied weight has one name, and several places."""
        self.slots = [(name, holder_of(owner, part), key) for name, (owner, part, key) in places]

    def read(self) -> dict[str, Any]:
        return {name: holder[key] for name, holder, key in self.slots}

    def write(self, weights: Mapping[str, Any]) -> None:
        for name, holder, key in self.slots:
            holder[key] = weights[name]

    @contextlib.contextmanager
    def replaced(self, weights: Mapping[str, Any]) -> Iterator[None]:
        with _REPLACING:
            before = self.read()
            try:
                self.write(weights)
                yield
            finally:
                self.write(before)


def places_in(model: torch.nn.Module) -> list[tuple[str, Place]]:
    names: dict[int, str] = {}
    return [
        (names.setdefault(id(value), f"{path}.{key}".lstrip(".")), (module, part, key))
        for path, module in model.named_modules()
        for part in ("_parameters", "_buffers", "__dict__")
        for key, value in getattr(module, part).items()
        if isinstance(value, torch.Tensor)
    ]


def places_of(tensors: dict[str, torch.Tensor]) -> list[tuple[str, Place]]:
    """Returns each dict, list, attribute and closure that holds one of these tensors, which must be private copies."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    places: list[tuple[str, Place]] = []
    for owner in gc.get_referrers(*tensors.values()):
        holder: Any = owner if isinstance(owner, dict | list) else getattr(owner, "__dict__", {})
        items: Any = enumerate(holder) if isinstance(holder, list) else holder.items()
        if isinstance(owner, types.CellType):
            holder = _Cell(owner)
            items = [(None, owner.cell_contents)]
        if owner is not tensors:
            places += [(names[id(value)], (holder, "", key)) for key, value in items if id(value) in names]
    return places


def parts_of(value: Any) -> dict[Any, Any] | None:
    """Of a container that can be made again from them."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return (
        dict(enumerate(value)) if isinstance(value, list | tuple) else dict(value) if isinstance(value, dict) else None
    )


def flattened(value: Any) -> list[Any]:
    return (
        [value] if (parts := parts_of(value)) is None else [leaf for part in parts.values() for leaf in flattened(part)]
    )


def outline_of(value: Any) -> Any:
    parts = parts_of(value)
    return None if parts is None else (type(value), {key: outline_of(part) for key, part in parts.items()})


def filled(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, parts = outline[0], {key: filled(part, leaves) for key, part in outline[1].items()}
    if issubclass(kind, list | tuple):
        return getattr(kind, "_make", kind)(list(parts.values()))
    return kind(**parts) if hasattr(kind, "__dataclass_fields__") else kind(parts)


def thawed(version: tuple[int, int], text: str, tensors: Callable[[str], torch.Tensor] | None = None) -> Any:
    """Returns a saved value. `tensors` gives each tensor that was left out of it, by name."""
    if tuple(version) != sys.version_info[:2]:
        raise ImportError(
            f"this function was saved as Python {version[0]}.{version[1]}'s bytecode, and needs that version"
        )

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> Any:
            kind, value = saved
            return tensors(value) if tensors and kind == "tensor" else value

    return Unpickler(io.BytesIO(zlib.decompress(base64.b64decode(text)))).load()
