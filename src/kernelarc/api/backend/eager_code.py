"""What never reaches the backend: calls in which no graph runs, and the code that Dynamo cannot trace."""

import functools
import sys
import threading
from collections.abc import Callable

from kernelarc.runtime.torch_compat.backend_hooks import why_dynamo_is_off


class _Thread(threading.local):
    counted = 0  # grows whenever a graph runs, or a call is past the recompile limit


_thread = _Thread()


def note_counted() -> None:
    """Says that the compiled calls which this thread is in are counted elsewhere."""
    _thread.counted += 1


def before_call() -> Callable[[], None]:
    return functools.partial(_after_call, _thread.counted, sys.exc_info()[1])


def _after_call(counted: int, handled: BaseException | None) -> None:
    """A call that raises is not counted. `handled` is what its caller was handling already."""
    if counted == _thread.counted and sys.exc_info()[1] is handled:
        from kernelarc.api.backend import subjects

        subjects.running_subject().count_without_graph(why_dynamo_is_off())


def note_graph_break(place: str, cause: str) -> None:
    from kernelarc.api.backend import subjects

    subjects.running_subject().add_untraced(f"{cause} ({place})" if place else cause)
