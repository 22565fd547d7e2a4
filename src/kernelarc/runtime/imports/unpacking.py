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
    """A folder that holds the files. Any that a cleaner or a crash has damaged is written again."""
    folder = cache_home().absolute() / "unpacked" / hashlib.sha256(repr(files).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):  # a read-only home or a full disk
        return _filled(folder, files)
    return _filled(Path(tempfile.mkdtemp()), files)


def _filled(folder: Path, files: dict[str, str]) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, text in files.items():
        path = folder / name
        if not (path.is_file() and path.read_bytes() == text.encode()):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
                partial.write(text.encode())
            os.replace(partial.name, path)  # so that another process never reads half of it
    for bytecode in folder.rglob("*.pyc"):  # Python would trust a truncated one
        bytecode.unlink(missing_ok=True)
    return folder
