"""Keeps C++ extensions that candidates build from waiting on each other's locks."""

import fcntl
import os

from torch.utils import cpp_extension

from kernelarc.problem.cache import cache_folder


class _BuildLock:
    """Torch's own lock is a file's existence, so a killed build would block the next for ever."""

    def __init__(self, path: str) -> None:
        self._path = f"{path}.flock"

    def try_acquire(self) -> bool:
        self._fd = os.open(self._path, os.O_CREAT | os.O_RDONLY, 0o644)
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        return True  # after another's build, Ninja finds nothing left to do

    def release(self) -> None:
        os.close(self._fd)


def isolate_builds(candidate: str) -> None:
    """Candidates often give their extensions the same name."""
    cpp_extension.FileBaton = _BuildLock  # type: ignore[assignment, misc]
    os.environ["TORCH_EXTENSIONS_DIR"] = str(cache_folder() / "extensions" / candidate)
