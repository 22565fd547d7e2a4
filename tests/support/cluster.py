"""A real Ray cluster on one machine, in a network namespace that has loopback alone."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import descendants, wait_until

ADDRESS = "127.0.0.1:6399"
_LOOPBACK_UP = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
print(*(name for _, name in socket.if_nameindex()), flush=True)
sys.stdin.read()
"""
_AS_ROOT = [] if os.getuid() == 0 else ["--map-root-user"]


def can_isolate():
    command = ["unshare", "--net", *_AS_ROOT, "true"]
    return bool(shutil.which("unshare") and shutil.which("nsenter")) and subprocess.run(command).returncode == 0


class Cluster:
    def __init__(self, namespace, folder):
        self._folder = folder
        self._nodes = []
        self.environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.prefix = [
            "nsenter",
            f"--target={namespace}",
            "--net",
            *["--user", "--preserve-credentials"] * len(_AS_ROOT),
        ]

    def add_nodes(self, *environments):
        """The first of all is the head. A node's processes are known by their TMPDIR, so titles spare it."""
        for environment in environments:
            (marker := self._folder / str(len(self._nodes))).mkdir()
            role = [f"--address={ADDRESS}"]
            if not self._nodes:
                role = ["--head", "--port=6399", "--include-dashboard=false", f"--temp-dir={self._folder}/ray"]
            options = ["--node-ip-address=127.0.0.1", "--num-cpus=0", "--num-gpus=0", "--object-store-memory=200000000"]
            ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", *role, *options]
            own = self.environment | {"TMPDIR": str(marker), "SPT_NOENV": "1"} | environment
            self._nodes.append(marker)
            with open(marker / "log", "w+") as log:
                started = subprocess.run([*self.prefix, *ray], env=own, stdout=log, stderr=log)
            assert started.returncode == 0, (marker / "log").read_text()

    def kill(self, node):
        def is_gone():
            for pid in (left := descendants(self._nodes[node])):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not left

        wait_until(is_gone)

    def close(self):
        for node in range(len(self._nodes)):
            self.kill(node)


@contextlib.contextmanager
def isolated_cluster():
    holder = ["unshare", "--net", *_AS_ROOT, sys.executable, "-c", _LOOPBACK_UP]
    with (
        subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as namespace,
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,  # sockets need a short path
    ):
        assert "lo" in namespace.stdout.readline().split()
        with contextlib.closing(Cluster(namespace.pid, Path(folder))) as cluster:
            yield cluster
