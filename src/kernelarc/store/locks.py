"""Locks between processes, which end with their holder and hold on NFS too."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


def open_lock(path: Path) -> int:
    """NFS shares a lock between machines only if it is on a file, and grants it only if that is open for writing."""
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def try_lock(fd: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Says whether the lock is held, which it always is after a `wait`."""
    fd = open_lock(path)
    try:
        if wait:
            fcntl.flock(fd, fcntl.LOCK_EX)
        # Its last holder may have removed the file, and then nobody else would meet this lock.
        yield (wait or try_lock(fd)) and os.fstat(fd).st_nlink > 0
    finally:
        os.close(fd)
