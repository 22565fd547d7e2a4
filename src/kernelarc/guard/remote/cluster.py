"""Judges on a Ray cluster: an actor for each GPU, or for each node if the device is the CPU."""

import contextlib
import hashlib
import logging
import os
import re
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelarc.guard.remote.transport import Lost
from kernelarc.problem.cache import private_cache, writing_to
from kernelarc.problem.errors import InputError, one_line

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as missing:
    raise InputError("--ray needs Ray here and on every node: pip install 'ray>=2.50'") from missing

_CONNECT_SECONDS = 5
_CHUNK_BYTES = 64 << 20
_MOST_CALLS = 64
# These change times or answers, so every judge gets the campaign's. Ray sets the first by itself.
_CARRIED = (
    "OMP_NUM_THREADS",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "NVIDIA_TF32_OVERRIDE",
    "CUBLAS_WORKSPACE_CONFIG",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ATEN_CPU_CAPABILITY",
)


class _Actor:
    def __init__(self, environment: dict[str, str]) -> None:
        for name in _CARRIED:
            os.environ.pop(name, None)
        os.environ.update(environment)
        from kernelarc.guard.remote.server import JudgeServer  # torch reads them as it loads

        self._server = JudgeServer()

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return self._server.answer(method, arguments)

    def begin_file(self, digest: str) -> tuple[Path, Path | None]:
        """Its place in this node's cache; and unless it is there and whole, a file to gather it in."""
        path = private_cache("data") / f"{digest}.safetensors"
        with contextlib.suppress(OSError), path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest().startswith(digest):
                return path, None
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            return path, Path(partial.name)

    def append(self, partial: Path, chunk: bytes) -> None:
        with writing_to(partial), partial.open("ab") as file:
            file.write(chunk)

    def end_file(self, partial: Path, path: Path) -> None:
        partial.replace(path)


class RayTransport:
    def __init__(self, node: dict[str, Any], gpu: int | None, uploading: threading.Lock) -> None:
        """The transports to one node share `uploading`, so that a file goes there once."""
        self.is_here = node["NodeID"] == ray.get_runtime_context().get_node_id()
        self._uploading = uploading
        self.name = f"{node['NodeManagerHostname']}/{node['NodeID'][:6]}" + ("" if gpu is None else f"/gpu{gpu}")
        self.sharers = 1 if gpu is None else int(node["Resources"]["GPU"])
        placed = ray.remote(_Actor).options(
            num_cpus=0,
            num_gpus=int(gpu is not None),
            max_concurrency=_MOST_CALLS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        )
        self._actor: Any = placed.remote({name: os.environ[name] for name in _CARRIED if name in os.environ})

    def _ask(self, method: Any, *arguments: Any) -> Any:
        try:
            return ray.get(method.remote(*arguments))
        except ray.exceptions.RayError as error:
            raised = re.findall(r"(?m)^(?:\w+\.)*(\w+Error: .*)", str(error))  # Ray's messages hold whole tracebacks
            raise Lost(raised[-1][:300] if raised else "its node or its process has gone") from error

    def call(self, method: str, *arguments: Any) -> Any:
        if isinstance(answer := self._ask(self._actor.answer, method, arguments), Exception):
            raise answer
        return answer

    def deliver(self, files: Mapping[str, Path]) -> dict[str, Path]:
        with self._uploading:
            return {digest: self._send(digest, path) for digest, path in files.items()}

    def _send(self, digest: str, source: Path) -> Path:
        path, partial = self._ask(self._actor.begin_file, digest)
        if partial:
            with source.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    self._ask(self._actor.append, partial, chunk)
            self._ask(self._actor.end_file, partial, path)
        return Path(path)

    def close(self) -> None:
        ray.kill(self._actor)


def _require_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if not (match := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)) or int(match[2]) > 65535:
        raise InputError(f"--ray is the HOST:PORT that `ray start --head` printed, or auto; not {address!r}")
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}") from error


@contextlib.contextmanager
def join_cluster(address: str, device_type: str, *, is_chosen: bool) -> Iterator[list[RayTransport]]:
    """This machine is one of its nodes. `is_chosen` says that the user named the device."""
    if address != "auto":
        _require_reachable(address)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        hint = "this must be one of its nodes (`ray start --address`), with the same Python, Ray and RAY_AUTH_MODE"
        if type(error).__name__ == "AuthenticationError":  # older Rays have no such class
            advice = "set RAY_AUTH_TOKEN to it, and RAY_AUTH_MODE=token"
            raise InputError(f"the Ray cluster at {address} wants its token: {advice}") from error
        raise InputError(f"cannot join the Ray cluster at {address}; {hint}: {one_line(error)}") from error
    try:
        signal.signal(signal.SIGTERM, on_terminate)  # Ray's own would end the campaign without a word
        nodes = [node for node in ray.nodes() if node["Alive"]]
        own = ray.get_runtime_context().get_node_id()
        gpus = [(node, index) for node in nodes for index in range(int(node["Resources"].get("GPU", 0)))]
        if device_type == "cpu" and gpus and not is_chosen:
            raise InputError("the cluster has GPUs and this machine has none: run this on a node that has one")
        places = gpus if device_type == "cuda" else [(node, None) for node in nodes if node["NodeID"] != own]
        locks = {node["NodeID"]: threading.Lock() for node in nodes}
        yield [RayTransport(node, gpu, locks[node["NodeID"]]) for node, gpu in places]
    finally:
        ray.shutdown()
