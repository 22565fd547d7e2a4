"""Changes the settings of torch's compiler for one thread. In torch 2.11, all threads share them."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any


class _Thread(threading.local):
    settings: dict[str, Any] = {}  # which is replaced, and so never changed while it is empty


@functools.cache
def _overlay_on(config: Any) -> _Thread:
    """Makes a config read and write the present thread's own values, for the names that it has any for."""
    thread = _Thread()
    kind: Any = type(config)  # each config has a class of its own
    read = kind.__getattr__
    write = kind.__setattr__

    def read_own(self: Any, name: str) -> Any:
        return thread.settings[name] if name in thread.settings else read(self, name)

    def write_own(self: Any, name: str, value: Any) -> None:
        if name in thread.settings:
            thread.settings[name] = value
        else:
            write(self, name, value)

    kind.__getattr__ = read_own
    kind.__setattr__ = write_own
    return thread


@contextlib.contextmanager
def for_this_thread(config: Any, settings: Mapping[str, Any]) -> Iterator[None]:
    """With shared settings, another thread's `torch.compile` would save these, and put them back for good."""
    if all(isinstance(config._config[name].user_override, ContextVar) for name in settings):
        with config.patch(dict(settings)):
            yield
        return
    thread = _overlay_on(config)
    before = thread.settings
    thread.settings = before | dict(settings)
    try:
        yield
    finally:
        thread.settings = before
