"""The process that runners are forked from. It has imported torch and Triton, and has never touched CUDA."""

import contextlib
import ctypes
import gc
import os
import resource
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch
import triton.runtime.cache

from kernelarc.guard.ipc import wire
from kernelarc.guard.runner.preload import preload_inductor
from kernelarc.guard.runner.runner import Runner
from kernelarc.runtime.flags import set_flags

_PR_SET_PDEATHSIG = 1
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None)


def _leave_network() -> None:
    """Where the system allows it: directly for root, otherwise through a user namespace."""
    user = os.getuid()
    group = os.getgid()
    if _libc.unshare(_CLONE_NEWNET) == 0:
        return
    identity = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    if _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) == 0:
        with contextlib.suppress(OSError):
            for name, text in identity.items():
                Path("/proc/self", name).write_text(text)


def _become_runner(connection: int, log: int, scratch: Path, flags: dict[str, Any]) -> None:
    os.setsid()
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.set_inheritable(connection, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    _leave_network()
    folder = scratch / str(os.getpid())
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    set_flags(flags)
    Runner(socket.socket(fileno=connection), folder).serve()


class _Server:
    def __init__(self, connection: socket.socket, scratch: Path) -> None:
        self._connection = connection
        self._scratch = scratch
        self.children: set[int] = set()

    def fork(self, fds: list[int], flags: dict[str, Any]) -> wire.Message:
        if (pid := os.fork()) == 0:
            try:
                self._connection.close()
                _become_runner(fds[0], fds[1], self._scratch, flags)
            except SystemExit as stop:
                os._exit(stop.code if isinstance(stop.code, int) else 0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for fd in fds:
            os.close(fd)
        self.children.add(pid)
        return {"pid": pid}

    def reap(self, pid: int, options: int = os.WNOHANG) -> wire.Message:
        for kill in (os.killpg, os.kill):  # it may not have made its group yet
            with contextlib.suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)
        ended, status = os.waitpid(pid, options)
        if not ended:
            return {"status": None}
        self.children.discard(pid)
        shutil.rmtree(self._scratch / str(pid), ignore_errors=True)
        return {"status": os.waitstatus_to_exitcode(status)}

    def serve(self) -> None:
        while True:
            message, fds = wire.receive(self._connection, max_fds=2)
            wire.send(self._connection, self.fork(fds, message["flags"]) if fds else self.reap(message["pid"]))


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    device_type = sys.argv[2]
    preload = sys.argv[3]
    if device_type == "cuda":
        triton.runtime.cache.triton_key()  # hashes the whole compiler, once
    if preload == "inductor":
        preload_inductor(device_type == "cpu")
    assert not torch.cuda.is_initialized()
    gc.freeze()
    gc.enable()
    with tempfile.TemporaryDirectory(prefix="kernelarc-", ignore_cleanup_errors=True) as scratch:
        server = _Server(connection, Path(scratch))
        # The connection closes however the judge ends, `kill -9` included.
        with contextlib.suppress(EOFError, ConnectionError):
            wire.send(connection, {})
            server.serve()
        for pid in server.children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        for pid in list(server.children):
            server.reap(pid, options=0)
    os._exit(0)  # skips a second of interpreter teardown
