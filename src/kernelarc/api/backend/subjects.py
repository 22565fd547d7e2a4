"""The modules and functions that were given to `torch.compile`: the graphs of each, and how they share its budget."""

import inspect
import threading
import weakref
from collections import Counter
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from kernelarc.capture.graph import DynamoGraph
from kernelarc.runtime.torch_compat import dynamo

_LEAST_SHARE = 1 / 3  # of what is left, for a graph that is only a part of its model
_FEWEST_CALLS = 8  # of a part that is worth a search without having weights
_NOTHING_TRACED = "Dynamo skips it, or found no operator in it"


class Subject:
    def __init__(self, original: Any) -> None:
        self.kind = _kind_of(original)
        self._name: str = getattr(original, "__qualname__", type(original).__name__)
        self.spent = 0.0  # seconds, on searches
        self.past_limit = 0  # the calls that Dynamo ran eagerly, at its recompile limit
        self.without_graph = Counter[str]()  # the other calls in which no graph ran, by cause
        self.untraced: list[str] = []  # the cause and place of each graph break
        self.first_floats: dict[tuple[CodeType, str], float] = {}  # the value that each float of a frame had at first
        self.first_sides: dict[tuple[CodeType, str], list[int]] = {}  # likewise the sizes of each image
        self._counting = threading.Lock()
        weights = [*original.parameters(), *original.buffers()] if isinstance(original, torch.nn.Module) else []
        self._weight_bytes = sum(weight.numel() * weight.itemsize for weight in weights if not is_lazy(weight))
        self._graphs: list[weakref.ref[Any]] = []  # Dynamo owns them

    @property
    def graphs(self) -> list[Any]:
        return [graph for reference in self._graphs if (graph := reference())]

    def add(self, graph: Any) -> None:
        self._graphs.append(weakref.ref(graph))

    def count_past_limit(self, calls: int) -> None:
        with self._counting:
            self.past_limit += calls

    def count_without_graph(self, cause: str) -> None:
        """With no `cause`, the graph breaks are to blame. Dynamo may have met those in another model of its kind."""
        if not (cause or self.untraced):
            self.untraced = list(_untraced_by_kind.get(self.kind, ()))
        with self._counting:
            self.without_graph[cause or next(iter(self.untraced), _NOTHING_TRACED)] += 1

    def add_untraced(self, cause: str) -> None:
        if cause not in self.untraced:
            self.untraced.append(cause)
        _untraced_by_kind[self.kind] = self.untraced

    def name_for(self, code: CodeType) -> str:
        """Returns the name and place of one of its frames, or its own name if that frame is only a decorator's."""
        if code.co_freevars and code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS:
            return self._name
        name = code.co_qualname.replace("torch_dynamo_resume_in_", "")
        return f"{name} ({Path(code.co_filename).name}:{code.co_firstlineno})"

    def share(self, graph: DynamoGraph, budget: float) -> float:
        """Returns the seconds for one graph. Graphs come one at a time, so a part leaves some for those to come."""
        left = budget - self.spent
        weight_share = graph.weight_bytes / self._weight_bytes if self._weight_bytes else 0.0
        is_broken = any(known.origin.graph_break for known in self.graphs)
        if not is_broken and (weight_share > 0.5 or not self._weight_bytes):
            return left
        if graph.calls < _FEWEST_CALLS and not graph.weights:
            return 0.0
        return min(left, max(weight_share * budget, _LEAST_SHARE * left))


# By id, since a user's class may define equality. A subject stays for as long as its graphs do.
_by_original: dict[int, Subject] = {}
_all = weakref.WeakSet[Subject]()
_untraced_by_kind = weakref.WeakKeyDictionary[Any, list[str]]()


def _unwrapped(compiled: Any) -> Any:
    """Returns the module or function behind `torch.compile`'s wrappers and any decorators."""
    found = inspect.unwrap(compiled, stop=lambda one: isinstance(one, torch.nn.Module) or inspect.ismethod(one))
    if inspect.ismethod(found):
        found = found.__self__ if isinstance(found.__self__, torch.nn.Module) else inspect.unwrap(found.__func__)
    return dynamo.original_module(found)


def _kind_of(original: Any) -> Any:
    return original.__code__ if inspect.isfunction(original) else type(original)


def running_subject() -> Subject:
    """Returns the subject that this thread is running."""
    original = _unwrapped(dynamo.running_compiled())
    subject = _by_original.get(id(original))
    if subject is None:
        subject = Subject(original)
        _all.add(subject)
        if type(original).__weakrefoffset__:
            _by_original[id(original)] = subject
            weakref.finalize(original, _by_original.pop, id(original), None)
    return subject


def subjects_of(compiled: Any) -> list[Subject]:
    """Returns its own subject and its submodules'. Without any, those whose graphs Dynamo would share with it."""
    original = _unwrapped(compiled)
    parts = original.modules() if isinstance(original, torch.nn.Module) else [original]
    own = [_by_original[id(part)] for part in parts if id(part) in _by_original]
    return own or [subject for subject in _all if subject.kind is _kind_of(original) and subject.graphs]


def forget_all() -> None:
    _by_original.clear()
    _all.clear()
    _untraced_by_kind.clear()
