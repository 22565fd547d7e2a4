"""The judge's handle on the fork server."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from kernelarc.guard.compiler_caches import INDUCTOR, TRITON, mended_caches
from kernelarc.guard.ipc import wire
from kernelarc.problem.cache import cache_folder
from kernelarc.problem.errors import MachineError

_PASSED_ON = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TMPDIR|TMP|TEMP|XDG_\w+_HOME|VIRTUAL_ENV|CONDA_PREFIX"
    r"|PYTHON(PATH|HOME|USERBASE|NOUSERSITE|PYCACHEPREFIX)"
    r"|CC|CXX|CUDAHOSTCXX|CPATH|(C|CPLUS)_INCLUDE_PATH|LIBRARY_PATH|LD_LIBRARY_PATH|MAX_JOBS"
    r"|(CUDA|CUTLASS|CUTE|CUBLAS|CUBLASLT|CUDNN|NVCC|NVIDIA|TRITON|FLASHINFER|TORCH|TORCHINDUCTOR|PYTORCH|ATEN)_\w+"
    r"|(G?OMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL)_\w+"
    r"|(HF|HUGGINGFACE|TRANSFORMERS|SENTENCE_TRANSFORMERS|DIFFUSERS|TIMM)_\w+"  # where a reference's models are
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|AUTH|COOKIE|HEADER")
_ADDRESS_WITH_LOGIN = re.compile(r"://[^/\s]*@")
_FOLDER = re.compile(r"(HOME|CACHE|DIR)$")
_REAP_POLL_SECONDS = 0.01
# Collecting garbage would be a fifth of the time that its imports take.
_START = "import gc; gc.disable(); import kernelarc.guard.runner.forkserver as server; server.main()"


def _is_passed_on(name: str, text: str) -> bool:
    return bool(_PASSED_ON.fullmatch(name)) and not (_SECRET.search(name) or _ADDRESS_WITH_LOGIN.search(text))


def runner_environment(device_type: str) -> dict[str, str]:
    kept = {name: text for name, text in os.environ.items() if _is_passed_on(name, text)}
    for name, text in kept.items():
        if _FOLDER.search(name) and os.path.exists(text):  # runners work in a folder of their own
            kept[name] = os.path.abspath(text)
    if "PYTHONPATH" in kept:
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, kept["PYTHONPATH"].split(os.pathsep)))
    kept["PATH"] = os.pathsep.join([kept.get("PATH", os.defpath), sysconfig.get_path("scripts")])  # for Ninja
    return {
        # Idle OpenMP threads spin for milliseconds, on cores that another runner is being timed on.
        "GOMP_SPINCOUNT": "10000",
        # Otherwise whether a temporary costs page faults depends on what its process freed before.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        **kept,
        **({"CUDA_VISIBLE_DEVICES": ""} if device_type == "cpu" else {}),
        "KERNELARC_CACHE": str(cache_folder()),
        "TRITON_CACHE_DIR": str(cache_folder() / TRITON),
        "TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / INDUCTOR),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the runners are the parallelism
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the other check initialises CUDA, which no fork survives
    }


class Launcher:
    def __init__(self, device_type: str, *, preload_inductor: bool, flags: Mapping[str, Any] = {}) -> None:
        """Runners work under torch's global `flags`."""
        self._flags = dict(flags)
        self._caches = contextlib.ExitStack()
        self._caches.enter_context(mended_caches())
        self._connection, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the server)
        self._mutex = threading.Lock()
        self._ready = False
        arguments = [str(theirs.fileno()), device_type, "inductor" if preload_inductor else "nothing"]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *arguments],
                pass_fds=[theirs.fileno()],
                env=runner_environment(device_type),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )

    def _ask(self, message: wire.Message | None, fds: Sequence[int] = ()) -> wire.Message:
        with self._mutex:
            try:
                if not self._ready:
                    wire.receive(self._connection)
                    self._ready = True
                if message is None:
                    return {}
                wire.send(self._connection, message, fds)
                return wire.receive(self._connection)[0]
            except (EOFError, OSError) as error:
                self._log.seek(0)
                last_words = self._log.read().decode(errors="replace").strip()[-500:]
                raise MachineError(f"the fork server stopped: {last_words or 'it was killed'}") from error

    def wait_until_ready(self) -> None:
        self._ask(None)

    def fork(self, connection: int, log: int) -> int:
        return int(self._ask({"flags": self._flags}, [connection, log])["pid"])

    def reap(self, pid: int) -> int:
        """Kills a runner with its process group. Gives its exit status, or minus the signal that ended it."""
        # A CUDA context is slow to go, and other threads must be able to fork meanwhile.
        while (status := self._ask({"pid": pid})["status"]) is None:
            time.sleep(_REAP_POLL_SECONDS)
        return int(status)

    def close(self) -> None:
        self._connection.close()
        if not self._ready:
            self._process.kill()
        self._process.wait()
        self._log.close()
        self._caches.close()
