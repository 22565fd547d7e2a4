"""How an interpreter whose only job is a command or a campaign starts and ends."""

import contextlib
import gc
import signal
import sys
from collections.abc import Iterator
from types import ModuleType


def _reports_leaks(triton_ir: ModuleType | None) -> bool:
    """Newer Tritons are built with nanobind, which prints a page about whatever is left uncollected at the exit."""
    return type(getattr(triton_ir, "builder", None)).__module__ == "nanobind"


@contextlib.contextmanager
def whole_process() -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(700, 10, 1000)  # full collections would be a fifth of the time that importing torch takes
    try:
        yield
    finally:
        if not _reports_leaks(sys.modules.get("triton._C.libtriton.ir")):
            gc.freeze()  # or the exit spends a second collecting torch's objects
