"""Dynamo's limit on the graphs of one function, past which it runs calls eagerly and never asks the backend."""

import threading
import weakref
from types import CodeType

from kernelarc.api.backend import eager_code, subjects
from kernelarc.runtime.torch_compat import dynamo

# Torch's 8 are soon used up by real traffic: a batch of one, a mask or none, and each keyword double the graphs.
_RAISED_LIMIT = 64


def make_room_for_graphs(code: CodeType) -> None:
    """Raises torch's default limit if the graph that Dynamo is making would be the last of this code."""
    if dynamo.room_for_graphs(code) <= 1:
        dynamo.raise_default_recompile_limit(_RAISED_LIMIT)


class MissCounter:
    """Counts one function's calls past the limit. Its graphs' guards are all that runs in such a call."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._is_full = False
        self._tried: dict[int, set[object]] = {}  # by thread: the graphs that its last call tried, unless one ran

    def add_graph(self) -> None:
        """Watches the graph that Dynamo is making. Call it only while Dynamo calls the backend."""
        make_room_for_graphs(self._code)
        self._is_full = dynamo.room_for_graphs(self._code) <= 1
        graph = object()
        dynamo.add_guard(lambda: not self._is_full or self._note_a_try(graph), "", is_first=True)

    def _note_a_try(self, graph: object) -> bool:
        """Counts each new call as a miss, until `note_a_run` takes that back."""
        if not dynamo.is_compiling_a_frame():
            tried = self._tried.setdefault(threading.get_ident(), set())
            if not tried or graph in tried:
                tried.clear()
                subjects.running_subject().count_past_limit(1)
            tried.add(graph)
            eager_code.note_counted()
        return True

    def note_a_run(self) -> None:
        eager_code.note_counted()
        if self._tried and self._tried.pop(threading.get_ident(), set()):
            subjects.running_subject().count_past_limit(-1)


_counters = weakref.WeakValueDictionary[int, MissCounter]()  # by the id of their code. Graphs keep them alive


def counter_for(code: CodeType) -> MissCounter:
    return _counters.setdefault(id(code), MissCounter(code))
