"""Mends the caches of Inductor, Triton and C++ extensions, which trust any file that they find.

A judge that opens or closes with no other about notes each file's size, and removes what has shrunk or is half gone.
"""

import contextlib
import fcntl
import json
import math
import os
import re
import shutil
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from kernelarc.problem.cache import cache_folder, private_cache
from kernelarc.store.locks import open_lock, try_lock

INDUCTOR = "inductor"
TRITON = "triton"
EXTENSIONS = "extensions"
# Entries are named by hashes. Nothing else is ever removed, wherever the user has put the cache.
_ENTRY = re.compile(rf"({TRITON}/[A-Z2-7]{{52}}|{EXTENSIONS}/[0-9a-f]{{8,}})/.+|{INDUCTOR}/.*[a-z0-9]{{40}}.*")
_ELF_HEADER = struct.Struct("<4s36xQ10xHH")  # the magic number; the section table's offset, entry size and length
_WRITING_SECONDS = 1.0  # a file that is newer may be another program's, and still being written


def _files() -> dict[str, os.stat_result]:
    """By their paths within the cache."""
    root = str(cache_folder())
    found = {}
    for cache in (INDUCTOR, TRITON, EXTENSIONS):
        for folder, _, names in os.walk(os.path.join(root, cache)):
            for name in names:
                path = os.path.join(folder, name)
                with contextlib.suppress(FileNotFoundError):
                    found[path[len(root) + 1 :]] = os.lstat(path)
    return found


def _is_cut_short(library: Path) -> bool:
    """A runner that is killed while it links leaves such a file. Loading it can crash the process."""
    with library.open("rb") as file:
        header = file.read(_ELF_HEADER.size)
        size = file.seek(0, os.SEEK_END)
    if len(header) < _ELF_HEADER.size:
        return True
    magic, table, entry_size, entries = _ELF_HEADER.unpack(header)
    return bool(magic != b"\x7fELF" or table + entry_size * entries > size)


def _remove(name: str) -> None:
    """Inductor builds any one file again. The others' files belong together, a folder for each entry."""
    if ".." in name or not (found := _ENTRY.fullmatch(name)):
        return
    if found[1]:
        shutil.rmtree(cache_folder() / found[1], ignore_errors=True)
    else:
        (cache_folder() / name).unlink(missing_ok=True)


def _was_left_unfinished(name: str, size: int) -> bool:
    """A power cut leaves new files empty."""
    if name.endswith((".so", ".o")):
        return _is_cut_short(cache_folder() / name)
    return size == 0 and not name.endswith("lock")


def _mend(notes: Path) -> None:
    present = _files()
    try:
        noted = json.loads(notes.read_bytes())
    except (OSError, ValueError):  # then no entry is known to be whole
        noted = dict.fromkeys(present, math.inf)
    damaged = {name for name, size in noted.items() if name not in present or present[name].st_size < size}
    for name in present.keys() - noted.keys():
        if _was_left_unfinished(name, present[name].st_size):
            if time.time() - present[name].st_mtime > _WRITING_SECONDS:
                damaged.add(name)
            del present[name]
    for name in damaged:
        _remove(name)
    if damaged:
        present = {name: status for name, status in present.items() if (cache_folder() / name).exists()}
    notes.write_text(json.dumps({name: status.st_size for name, status in present.items()}))


def _mend_if_alone(lock: int, notes: Path) -> None:
    if try_lock(lock):
        with contextlib.suppress(OSError):  # a full disk is reported by whatever needs the room
            _mend(notes)


@contextlib.contextmanager
def mended_caches() -> Iterator[None]:
    """For as long as runners compile. While any other judge is open, nothing is removed."""
    folder = private_cache("upkeep")
    lock = open_lock(folder / "lock")
    try:
        _mend_if_alone(lock, folder / "sizes.json")
        fcntl.flock(lock, fcntl.LOCK_SH)
        for cache in (INDUCTOR, TRITON, EXTENSIONS):
            private_cache(cache)
        yield
        _mend_if_alone(lock, folder / "sizes.json")
    finally:
        os.close(lock)
