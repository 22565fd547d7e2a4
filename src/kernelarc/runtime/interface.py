"""How the user's calls correspond to a result's. It is plain data, which a campaign and a package keep as JSON.

A template is a pytree as JSON: `{"list": [...]}`, `{"tuple": [...]}` or `{"dict": [[key, ...], ...]}`, whose leaves are
`{"value": constant}`, `{"input": position}` for one of a graph's inputs, and `{"unused": true}`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

_MOST_PARTS = 4096  # of a call's arguments, in which its tensors are looked for


class Entry(NamedTuple):
    """A graph that the search saw, on inputs of one kind."""

    digests: list[str]  # one that trains has another without gradients
    names: list[str]  # of its inputs, for messages
    inputs: list[Any]  # see `layout_of`
    autocast: str
    arguments: Any  # the template of the result's arguments; None if the search left it out
    outputs: list[list[Any]]  # the path of each output in what the result returns
    gradients: list[list[int]]  # for each output, the inputs that its gradient reaches
    workload: int = 0  # on which its plan was timed

    def difference(self, inputs: Sequence[Any], autocast: str) -> str:
        """Returns how a call of this graph is unlike the search's, if it is."""
        if autocast != self.autocast:
            return f"autocast is {autocast or 'off'}, and was {self.autocast or 'off'} in the search"
        for name, searched, value in zip(self.names, self.inputs, inputs, strict=True):
            found = layout_of(value)
            if not is_within(found, searched):
                return f"{name} is {_in_words(found)}, and was {_in_words(searched)} in the search"
        return ""


class Whole(NamedTuple):
    """A function that the result replaces whole. See closed.py."""

    digest: str
    inputs: list[str]  # its parameters that the result takes
    constants: dict[str, str]  # the `repr` of each other argument
    sequence: str  # the type of what it returns, if the result gives that as a list
    autocast: str


class Interface(NamedTuple):
    device: str
    flags: dict[str, Any]  # torch's, in the search
    updates: bool  # the result may write to its inputs or weights
    trains: bool = False
    symbolic: bool = False  # its graphs were traced with symbolic sizes
    shapes: list[list[list[int]]] = []  # otherwise, those of each example's tensors
    entries: list[Entry] = []
    whole: Whole | None = None

    def as_json(self) -> dict[str, Any]:
        entries = [entry._asdict() for entry in self.entries]
        return self._asdict() | {"entries": entries, "whole": self.whole and self.whole._asdict()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Interface":
        entries = [Entry(**entry) for entry in saved["entries"]]
        return cls(**saved)._replace(entries=entries, whole=saved["whole"] and Whole(**saved["whole"]))


def autocast_of(device: str) -> str:
    return str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else ""


def layout_of(value: Any) -> list[Any]:
    """Returns a description of an input but for its sizes, and then the least and the most of each size."""
    if not isinstance(value, torch.Tensor):
        return [repr(value)]
    kind = f"{value.device.type} {str(value.dtype).removeprefix('torch.')}"
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_nested:
        return [f"an unusual {kind} {type(value).__name__}"]
    return [kind if value.is_contiguous() else f"non-contiguous {kind}", *([size, size] for size in value.shape)]


def is_within(found: list[Any], searched: list[Any]) -> bool:
    if found[0] != searched[0] or len(found) != len(searched):
        return False
    return all(low <= size <= high for (size, _), (low, high) in zip(found[1:], searched[1:], strict=True))


def _in_words(layout: list[Any]) -> str:
    sizes = ", ".join(str(low) if low == high else f"{low} to {high}" for low, high in layout[1:])
    return f"{layout[0]} [{sizes}]" if sizes else str(layout[0])


def filler(template: Any) -> Callable[[Sequence[Any]], Any]:
    """Returns a function from a graph's inputs to the pytree that the template describes."""
    [(kind, content)] = template.items()
    if kind == "input":
        return operator.itemgetter(content)
    if kind == "dict":
        keyed = [(key, filler(item)) for key, item in content]
        return lambda inputs: {key: fill(inputs) for key, fill in keyed}
    if kind in ("list", "tuple"):
        make = list if kind == "list" else tuple
        fillers = list(map(filler, content))
        return lambda inputs: make([fill(inputs) for fill in fillers])
    constant = None if kind == "unused" else content
    return lambda _: constant


def shapes_in(args: Sequence[Any], kwargs: dict[str, Any]) -> set[tuple[int, ...]]:
    """Returns the shapes of a call's tensors, also of those in an object such as a KV cache."""
    shapes = set()
    parts = [*args, *kwargs.values()]
    for part in parts:
        if isinstance(part, torch.Tensor):
            shapes.add(() if part.is_nested else tuple(part.shape))
        elif len(parts) < _MOST_PARTS and not callable(part):
            if isinstance(part, list | tuple):
                parts += part
            else:
                parts += (part if isinstance(part, dict) else getattr(part, "__dict__", {})).values()
    return shapes
