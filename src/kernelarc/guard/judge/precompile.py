"""A recipe's runner compiles its shapes one after another. Spare runners fill the compilers' caches ahead of it."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from kernelarc.guard.calls import Rejected
from kernelarc.guard.fault import Cancelled
from kernelarc.problem.errors import MachineError


@contextlib.contextmanager
def with_precompilation(
    shapes: Sequence[int], first_call: Callable[[int], None], free_runners: threading.Semaphore, count: int
) -> Iterator[Iterator[int]]:
    """Gives the shapes in order, while spare runners precompile them from the other end. Nobody waits for those."""
    left = collections.deque(shapes[1:])

    def precompile() -> None:
        # Whatever goes wrong here is left for the recipe's own runner to find.
        with free_runners, contextlib.suppress(IndexError, Rejected, Cancelled, MachineError, RuntimeError):
            while True:
                first_call(left.pop())

    def in_order() -> Iterator[int]:
        for shape in shapes:
            with contextlib.suppress(ValueError):
                left.remove(shape)
            yield shape

    for _ in range(min(count, len(left))):
        threading.Thread(target=precompile).start()
    try:
        yield in_order()
    finally:
        left.clear()
