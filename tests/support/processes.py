"""Starting, killing and looking for KernelArc's processes."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

from tests.support.helpers import COMMAND


def start(marker, *arguments):
    """`marker` is a folder that becomes its TMPDIR, which every descendant inherits."""
    marker.mkdir(exist_ok=True)
    environment = os.environ | {"TMPDIR": str(marker)}
    command = [*COMMAND, *map(str, arguments)]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def descendants(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"TMPDIR={marker}\0".encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def recorded(folder):
    """Each verdict's text, read without KernelArc."""
    if not (folder / "campaign.db").exists():
        return []
    with contextlib.closing(sqlite3.connect(folder / "campaign.db", timeout=30)) as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'attempts'").fetchall():
            return []
        return [body for (body,) in database.execute("SELECT body FROM attempts ORDER BY setup, number")]
