"""Runs a kernel's own source on the CPU, in place of `runtime.cuda.nvrtc.Kernel`."""

import ctypes
import functools
import itertools
import shutil
import subprocess
import tempfile
from pathlib import Path

_EMULATOR = Path(__file__).parent / "emulator"
_STANDARD = _EMULATOR / "standard.h"
_FLAGS = [
    "-std=c++20",
    "-ftree-vectorize",
    "-march=native",
    "-fno-strict-aliasing",
    "-fno-trapping-math",
    "-fPIC",
    "-w",
]
_seeds = itertools.count()
RESIDENT_CLUSTERS = 2  # so that strips wait for each other, and a team takes several


@functools.cache
def _precompiled():
    """Returns a folder with the standard headers, which lasts as long as the process."""
    folder = tempfile.TemporaryDirectory()
    subprocess.run(["g++", *_FLAGS, "-O2", "-x", "c++-header", shutil.copy(_STANDARD, folder.name)], check=True)
    return folder


class EmulatedKernel:
    def __init__(self, path, name, optimisation="-O2", **macros):
        self._cluster = macros.get("CLUSTER", 1)
        macros |= {"SOURCE": f'"{path}"', "KERNEL": name}
        flags = [*_FLAGS, optimisation, "-include", Path(_precompiled().name, _STANDARD.name)]
        with tempfile.NamedTemporaryFile(suffix=".so") as library:
            defined = [
                f"-D{macro}={int(value) if isinstance(value, bool) else value}" for macro, value in macros.items()
            ]
            linking = ["-shared", "-fvisibility=hidden", "-o", library.name]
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


@functools.cache
def in_fp32_emulator(path, name, *options, **macros):
    """Takes the place of `Kernel` for a source that includes gemm/fp32/instructions.cuh."""
    kernel = EmulatedKernel(_EMULATOR / "fp32.h", name, FP32_SOURCE=f'"{path}"', SHARED_BYTES=227 << 10, **macros)
    return lambda *arguments, early, **options: kernel(*arguments, **options)


def in_convolution_emulator(path, name, *options, **macros):
    """The same for a source in convolution/fp32."""
    return in_fp32_emulator(_EMULATOR / "convolution.h", name, CONVOLUTION_SOURCE=f'"{path}"', **macros)
