"""Runs a kernel's own source on the CPU, in place of `runtime.cuda.nvrtc.Kernel`."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from kernelarc.device import emulator

_EMULATOR = Path(__file__).parent / "emulator"
_STAND_INS = _EMULATOR / "hopper.h"
_FLAGS = ["-ftree-vectorize", "-march=native", "-fno-trapping-math"]
RESIDENT_CLUSTERS = 2  # so that strips wait for each other, and a team takes several


@functools.cache
def _precompiled():
    """Returns a folder with the headers, which take longer to compile than most kernels. It lasts with the process."""
    folder = tempfile.TemporaryDirectory()
    header = shutil.copy(_STAND_INS, folder.name)
    subprocess.run([*emulator.COMPILER, *_FLAGS, "-O2", "-x", "c++-header", header], check=True)
    return folder


class EmulatedKernel:
    def __init__(self, path, name, optimisation="-O2", **macros):
        self._cluster = macros.get("CLUSTER", 1)
        self._shared = macros["SHARED_BYTES"]
        header = Path(_precompiled().name, _STAND_INS.name)
        defined = [f"-D{macro}={int(value) if isinstance(value, bool) else value}" for macro, value in macros.items()]
        self._host = emulator.HostKernel(path, name, [*_FLAGS, optimisation, "-include", str(header), *defined])

    def resident_clusters(self, block, cluster, shared=0):
        return RESIDENT_CLUSTERS

    def __call__(self, grid, block, job, shared=0, cluster=1):
        self._host.run(grid, block, [bytes(job)], cluster=cluster, resident=grid, shared=self._shared)

    def launch_struct(self, device, blocks, threads, shared, job):
        self(blocks, threads, job, cluster=self._cluster)

    def early_launcher(self, blocks, threads, shared, job):
        return lambda: self(blocks, threads, job)


@functools.cache
def in_fp32_emulator(path, name, *options, **macros):
    """Takes the place of `Kernel` for a source that includes gemm/fp32/instructions.cuh."""
    kernel = EmulatedKernel(_EMULATOR / "fp32.h", name, FP32_SOURCE=f'"{path}"', SHARED_BYTES=227 << 10, **macros)
    return lambda *arguments, early, **options: kernel(*arguments, **options)


def in_convolution_emulator(path, name, *options, **macros):
    """The same for a source in convolution/fp32."""
    return in_fp32_emulator(_EMULATOR / "convolution.h", name, CONVOLUTION_SOURCE=f'"{path}"', **macros)
