"""Keeps C++ extensions that candidates build from waiting on each other's locks."""

import fcntl
import os
from pathlib import Path

from torch.utils import cpp_extension

from kernelarc.guard.compiler_caches import EXTENSIONS
from kernelarc.problem.cache import cache_folder
from kernelarc.store.locks import open_lock


class _BuildLock:
    """Torch's own lock is a file's existence, so a killed build would block the next for ever."""

    def __init__(self, path: str) -> None:
        self._path = Path(f"{path}.flock")

    def try_acquire(self) -> bool:
        self._fd = open_lock(self._path)
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        return True  # after another's build, Ninja finds nothing left to do

    def release(self) -> None:
        os.close(self._fd)


def isolate_builds(candidate: str) -> None:
    """Candidates often give their extensions the same name."""
    cpp_extension.FileBaton = _BuildLock  # type: ignore[assignment, misc]
    os.environ["TORCH_EXTENSIONS_DIR"] = str(cache_folder() / EXTENSIONS / candidate)
