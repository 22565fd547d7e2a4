"""What `kernelarc.decode` has done with each model's calls, for `kernelarc.explain`."""

import collections
import threading
import weakref
from typing import Any

TAKEN = ""  # in the place of a reason for handing a call back

_counts = weakref.WeakKeyDictionary[Any, collections.Counter[str]]()
_lock = threading.Lock()


def count(model: Any, reason: str) -> None:
    with _lock:
        _counts.setdefault(model, collections.Counter())[reason] += 1


def counts_of(model: Any) -> dict[str, int]:
    """Returns the number of calls, by the reason for which they were handed back."""
    with _lock:
        return next((dict(counts) for known, counts in _counts.items() if known is model), {})


def forget(model: Any) -> None:
    with _lock:
        _counts.pop(model, None)
