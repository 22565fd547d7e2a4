"""A judge for another device of this machine. Each call has a socket of its own, which no runner ever sees."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from kernelarc.guard import devices
from kernelarc.guard.ipc import wire
from kernelarc.guard.remote.server import JudgeServer
from kernelarc.guard.remote.transport import Lost

_START = "import kernelarc.guard.remote.process as process; process.main()"


class ProcessTransport:
    is_here = True

    def __init__(self, device: torch.device, sharers: int) -> None:
        self.name = str(device)
        self.sharers = sharers
        self._mutex = threading.Lock()
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the transport)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": devices.visible_name(device)},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )

    def call(self, method: str, *arguments: Any) -> Any:
        mine, theirs = socket.socketpair()
        try:
            with Connection(mine.detach()) as connection:
                with theirs, self._mutex:
                    wire.send(self._control, {}, [theirs.fileno()])
                connection.send((method, arguments))
                answer = connection.recv()
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2][-300:]
            raise Lost("its process stopped" + (last_line and f": {last_line}")) from error
        if isinstance(answer, Exception):
            raise answer
        return answer

    def deliver(self, files: Mapping[str, Path]) -> dict[str, Path]:
        return dict(files)

    def close(self) -> None:
        self._process.kill()  # its fork server then ends the runners
        self._process.wait()
        self._control.close()


def _answer(server: JudgeServer, fd: int) -> None:
    with Connection(fd) as connection, contextlib.suppress(EOFError, OSError):
        connection.send(server.answer(*connection.recv()))


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    server = JudgeServer()
    with contextlib.suppress(EOFError, ConnectionError):  # it closes however the campaign ends
        while True:
            [fd] = wire.receive(control, max_fds=1)[1]
            threading.Thread(target=_answer, args=(server, fd), daemon=True).start()
    os._exit(0)
