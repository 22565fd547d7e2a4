"""Counts the calls that ran eagerly."""

import collections
import threading
import warnings
from collections.abc import Callable
from typing import Any

# From a function, and why it has no plan, to one that returns its result and whether compiled code made that.
Compiler = Callable[[Callable[..., Any], str], Callable[..., tuple[Any, bool]]]
_MOST_CAUSES = 32
_COUNTING = threading.Lock()


class Tally:
    def __init__(self, parent: "Tally | None" = None) -> None:
        """The kernels of one model or package have one `parent`, and warn once between them."""
        self.causes = collections.Counter[str]()
        self._parent = parent

    @property
    def fallbacks(self) -> int:
        return self.causes.total()

    def clear(self) -> None:
        self.causes.clear()
        if self._parent:
            self._parent.clear()

    def count(self, why: str) -> None:
        with _COUNTING:
            is_new = why not in self.causes
            self.causes["other causes" if is_new and len(self.causes) >= _MOST_CAUSES else why] += 1
            is_first = self.fallbacks == 1
        if self._parent:
            self._parent.count(why)
        elif is_first:
            message = f"KernelArc runs the original for this call: {why}. `fallbacks` counts such calls"
            warnings.warn(message, stacklevel=4)
