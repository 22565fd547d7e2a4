"""Where compiled kernels and imported references are kept between runs."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kernelarc.problem.errors import MachineError


def cache_folder() -> Path:
    if chosen := os.environ.get("KERNELARC_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "kernelarc"


def private_cache(name: str) -> Path:
    """A folder of the cache that only its owner can read and git ignores, since it holds the user's code or data."""
    folder = cache_folder() / name
    with writing_to(folder):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
    return folder


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Names `path` in an error, which that of a full disk does not do by itself."""
    try:
        yield
    except OSError as error:
        raise MachineError(f"cannot write to {path}: {error.strerror or error}") from error
