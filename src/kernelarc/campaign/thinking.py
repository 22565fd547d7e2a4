"""A built-in agent's thinking cannot be cut short as a runner can. So it gets a thread that can be left behind."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from kernelarc.agents.protocol import Finished

LONGEST_SECONDS, AFTER_THE_STOP_SECONDS = 600.0, 10.0
_TICK_SECONDS = 0.1
Thought = TypeVar("Thought")


def in_time(think: Callable[[], Thought], stop: threading.Event) -> Thought:
    """Raises Finished if it takes too long."""
    thought, began = Future[Thought](), time.monotonic()

    def work() -> None:
        try:
            thought.set_result(think())
        except BaseException as error:
            thought.set_exception(error)

    (thread := threading.Thread(target=work, daemon=True)).start()
    deadline = began + LONGEST_SECONDS
    while not wait([thought], _TICK_SECONDS).done:
        if stop.is_set():
            deadline = min(deadline, time.monotonic() + AFTER_THE_STOP_SECONDS)
        if time.monotonic() > deadline and (frame := sys._current_frames().get(thread.ident or 0)):
            calls = traceback.extract_stack(frame, limit=4)
            place = " > ".join(f"{Path(call.filename).stem}.{call.name}" for call in calls)
            raise Finished(f"it is still thinking after {time.monotonic() - began:.0f} s, in {place}")
    return thought.result()
