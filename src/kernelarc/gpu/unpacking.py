"""Embedded files are written out before they are imported, because Triton and NVRTC read their sources back."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path


def cache_home() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kernelarc")
    return Path(os.environ.get("KERNELARC_CACHE") or usual)


def unpacked(files: dict[str, str]) -> Path:
    home = cache_home() / "unpacked"
    if (folder := home / hashlib.sha256(repr(files).encode()).hexdigest()[:32]).is_dir():
        return folder
    try:
        home.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=home))
    except OSError:  # a read-only home
        partial = Path(tempfile.mkdtemp())
    for name, text in files.items():
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).write_text(text, encoding="utf-8")
    with contextlib.suppress(OSError):  # or another process was quicker, and this copy serves as well
        return partial.rename(folder)
    return partial
