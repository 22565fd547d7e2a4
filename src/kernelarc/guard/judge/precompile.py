"""A recipe's runner compiles its shapes one after another. Spare runners fill the compilers' caches ahead of it."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from kernelarc.guard.calls import Rejected
from kernelarc.guard.fault import Cancelled
from kernelarc.problem.errors import MachineError


@contextlib.contextmanager
def with_forerunners(
    shapes: Sequence[int], first_call: Callable[[int], None], places: threading.Semaphore, count: int
) -> Iterator[Iterator[int]]:
    """Gives the shapes in order, while forerunners take them from the other end. Nobody waits for a forerunner."""
    left = collections.deque(shapes[1:])

    def forerun() -> None:
        # Whatever goes wrong here is left for the recipe's own runner to find.
        with places, contextlib.suppress(IndexError, Rejected, Cancelled, MachineError, RuntimeError):
            while True:
                first_call(left.pop())

    def in_order() -> Iterator[int]:
        for shape in shapes:
            with contextlib.suppress(ValueError):
                left.remove(shape)
            yield shape

    for _ in range(min(count, len(left))):
        threading.Thread(target=forerun).start()
    try:
        yield in_order()
    finally:
        left.clear()
