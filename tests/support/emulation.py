"""Runs a kernel's own source on the CPU, in place of `runtime.cuda.nvrtc.Kernel`."""

import ctypes
import itertools
import subprocess
import tempfile
from pathlib import Path

_EMULATOR = Path(__file__).parent / "emulator"
_seeds = itertools.count()
RESIDENT_CLUSTERS = 2  # so that strips wait for each other, and a team takes several


class EmulatedKernel:
    def __init__(self, path, name, optimisation="-O2", **macros):
        self._cluster = macros.get("CLUSTER", 1)
        macros |= {"SOURCE": f'"{path}"', "KERNEL": name}
        flags = [
            "-std=c++20",
            optimisation,
            "-ftree-vectorize",
            "-march=native",
            "-fno-strict-aliasing",
            "-fno-trapping-math",
            "-w",
        ]
        with tempfile.NamedTemporaryFile(suffix=".so") as library:
            defined = [
                f"-D{macro}={int(value) if isinstance(value, bool) else value}" for macro, value in macros.items()
            ]
            linking = ["-shared", "-fPIC", "-fvisibility=hidden", "-o", library.name]
            subprocess.run(["g++", *flags, *defined, *linking, _EMULATOR / "launch.cpp"], check=True)
            self._launch = ctypes.CDLL(library.name).launch
        self._launch.restype = ctypes.c_char_p

    def resident_clusters(self, block, cluster, shared=0):
        return RESIDENT_CLUSTERS

    def __call__(self, grid, block, job, shared=0, cluster=1):
        failure = self._launch(grid, block, cluster, next(_seeds), job, ctypes.c_size_t(len(job)))
        assert not failure, failure

    def launch_struct(self, device, blocks, threads, shared, job):
        self(blocks, threads, job, cluster=self._cluster)
