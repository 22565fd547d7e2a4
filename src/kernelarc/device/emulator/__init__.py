"""Runs a CUDA kernel's own source on the CPU. fibers.cuh has its threads, and built_ins.cuh the words of CUDA."""

import ctypes
import functools
import itertools
import math
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kernelarc.runtime.cuda import nvrtc

_MOST_SHARED_BYTES = 227 << 10  # as in fibers.cuh
_MOST_PARAMETERS = 1024
_MOST_THREADS = 1024
_FOLDER = Path(__file__).parent
# Fortified code may not jump between stacks.
_FLAGS = ("-std=c++20", "-w", "-fno-strict-aliasing", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE")
COMPILER = ("g++", *_FLAGS, f"-I{_FOLDER}")
_DYNAMIC_SHARED = r"extern\s+__shared__\s+(?:(?:__align__|alignas)\(\w+\)\s+)?([^;\[]+?)\s+(\w+)\s*\[\s*\]\s*;"
_ITS_ADDRESS = r"reinterpret_cast<\1*>(emulator::block().memory)"


class NotEmulated(Exception):
    """The kernel needs more of a GPU than the emulator has."""


class HostKernel:
    """One `__global__` function, compiled for the CPU with these further options."""

    def __init__(self, path: Path, name: str, options: Sequence[str]) -> None:
        self._name = name
        self._seeds = itertools.count()
        command = [*COMPILER, *options, f'-DSOURCE="{path}"', f"-DKERNEL={name}", "-shared", "-x", "c++"]
        with tempfile.NamedTemporaryFile(suffix=".so") as library:
            try:
                subprocess.run([*command, _FOLDER / "launch.cu", "-o", library.name], check=True, capture_output=True)
                self._library = ctypes.CDLL(library.name)
            except OSError as error:
                raise NotEmulated(f"{name} cannot be built by g++: {error}") from error
            except subprocess.CalledProcessError as error:
                findings = re.findall("error: (.*)", error.stderr.decode(errors="replace"))
                raise NotEmulated(f"{name} uses more of CUDA than the emulator has: {findings[:3]}") from error
        sizes = (ctypes.c_int * _MOST_PARAMETERS)()
        count = self._library.emulated_parameters(sizes)
        self._sizes = sizes[:count]

    def run(
        self,
        grid: nvrtc.Dimensions,
        block: nvrtc.Dimensions,
        arguments: Sequence[Any],
        *,
        cluster: int,
        resident: int,
        shared: int,
    ) -> None:
        """`resident` blocks run at a time, and each has `shared` bytes that start as NaN."""
        blocks = nvrtc._three(grid)
        threads = nvrtc._three(block)
        if len(arguments) != len(self._sizes):
            raise TypeError(f"{self._name} takes {len(self._sizes)} arguments, and was given {len(arguments)}")
        if not 0 < math.prod(threads) <= _MOST_THREADS or blocks[0] % cluster or shared > _MOST_SHARED_BYTES:
            launch = f"grid {grid}, block {block}, cluster {cluster} and {shared} bytes of shared memory"
            raise ValueError(f"{self._name} cannot be launched with {launch}")
        given = [one.data_ptr() if isinstance(one, torch.Tensor) else one for one in arguments]
        packed = list(map(nvrtc._argument, given, self._sizes))
        addresses = (ctypes.c_void_p * len(packed))(*map(ctypes.addressof, packed))
        sides = (ctypes.c_uint * 6)(*blocks, *threads)
        if not self._library.emulated_launch(sides, cluster, resident, shared, next(self._seeds), addresses):
            raise NotEmulated(f"the threads of {self._name} wait for each other for ever in the emulator")


@functools.cache
def _built(kernel: Any, has_clusters: bool) -> HostKernel:
    sources = nvrtc._with_includes(kernel._path, {}, kernel._text)
    # Outside a function, it must be looked up at each use.
    text = re.sub(f"(?m)^{_DYNAMIC_SHARED}", rf"#define \2 {_ITS_ADDRESS}\n", sources.pop(kernel._path))
    text = re.sub(_DYNAMIC_SHARED, rf"\1* const \2 = {_ITS_ADDRESS};", text)
    whole = "".join([text, *sources.values()])
    if has_clusters and "__shared__" in whole:
        raise NotEmulated("in the emulator, a cluster has only dynamic shared memory")
    if not has_clusters and "__cluster_dims__" in whole:
        raise NotEmulated("the emulator takes a cluster's size from `cluster=` alone")
    macros = [option for option in kernel._options if option.startswith("-D")]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "kernel.cu")
        source.write_text(text, encoding="utf-8")
        Path(scratch, "nv").mkdir()
        shutil.copy(_FOLDER / "target.cuh", Path(scratch, "nv", "target"))
        folders = [f"-I{folder}" for folder in (kernel._path.parent, scratch, *nvrtc._header_folders())]
        return HostKernel(source, kernel._name, ["-O1", *folders, *macros])


def launch(kernel: Any, grid: Any, block: Any, *arguments: Any, cluster: Any = 1, shared: int = 0, **_: Any) -> None:
    """Takes the place of `Kernel.__call__`, with tensors on the CPU. One cluster runs at a time."""
    size, *others = nvrtc._three(cluster)
    if others != [1, 1]:
        raise NotEmulated("the emulator has clusters along x alone")
    _built(kernel, size > 1).run(grid, block, arguments, cluster=size, resident=size, shared=shared)
