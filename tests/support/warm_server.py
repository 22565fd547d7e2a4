"""Fork servers that are themselves forked from a process with their imports, which would take each five seconds.

A command in a new interpreter, a GPU, or another environment still gets a server that starts from nothing.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

from kernelarc.guard.ipc import launcher
from kernelarc.problem.candidate import content_hash

_ADDRESS = "WARM_SERVER"
_ENVIRONMENT = "WARM_SERVER_ENVIRONMENT"
_SWITCH = "TORCH_COMPILE_DISABLE"  # the one variable in which a warm server may differ from its parent


def _digest(environment):
    return content_hash(repr(sorted(pair for pair in environment.items() if pair[0] != _SWITCH)))


def follow_the_switch():
    """Dynamo reads it only as it is imported, which a forked process does not do again."""
    if config := sys.modules.get("torch._dynamo.config"):
        config.disable = os.environ.get(_SWITCH) == "1"


@contextlib.contextmanager
def serving(patch):
    environment = launcher.runner_environment("cpu")
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        patch.setenv(_ADDRESS, address)
        patch.setenv(_ENVIRONMENT, _digest(environment))
        use(patch.setattr)
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], env=environment, stdin=subprocess.PIPE):
            listener.close()
            yield


def use(assign=setattr):
    assign(launcher, "subprocess", SimpleNamespace(Popen=_start, DEVNULL=subprocess.DEVNULL))


def _start(command, **options):
    if _digest(options["env"]) != os.environ.get(_ENVIRONMENT):
        return subprocess.Popen(command, **options)
    (line := socket.socket(socket.AF_UNIX)).connect(os.environ[_ADDRESS])
    switch = b"1" if options["env"].get(_SWITCH) == "1" else b"0"
    socket.send_fds(line, [switch], [*options["pass_fds"], options["stdout"].fileno()])

    def wait():
        with line, contextlib.suppress(OSError):  # it may be waited for twice
            line.recv(1)

    return SimpleNamespace(kill=lambda: None, wait=wait)  # it ends as soon as it finds its connection closed


def _serve(listener):
    def is_called():
        return sys.stdin not in select.select([listener, sys.stdin], [], [])[0]

    if not is_called():
        return
    gc.disable()
    from kernelarc.guard.runner import forkserver

    forkserver.preload_inductor(on_cpu=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while is_called():
        with listener.accept()[0] as line:
            switch, (connection, log), *_ = socket.recv_fds(line, 1, 2)
            if os.fork() == 0:
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(log, 1)
                os.dup2(log, 2)
                os.environ[_SWITCH] = switch.decode()
                follow_the_switch()
                sys.argv[1:] = [str(connection), "cpu", "nothing"]
                forkserver.main()
            os.close(connection)
            os.close(log)
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
