"""Runs the own source of kernels that include kernels/cuda/from_shared.cuh on the CPU."""

import shutil
import struct
import tempfile
from pathlib import Path

from kernelarc.kernels.cuda.tensor_maps import MAP_BYTES
from tests.support.emulation import EmulatedKernel

_STAND_INS = Path(__file__).parent / "emulator" / "warpgroups.h"


def tensor_map(address, sizes, strides, box):
    """Takes the place of `tensor_maps.tensor_map`, for four axes."""
    return struct.pack("12q", address, *sizes, *strides, *box).ljust(MAP_BYTES, b"\0")


class WarpgroupKernel:
    """Takes the place of `Kernel`."""

    def __init__(self, path, name, *_options, **macros):
        with tempfile.TemporaryDirectory() as folder:
            sources = shutil.copytree(path.parent, Path(folder, path.parent.name))
            shutil.copytree(path.parent.with_name("cuda"), Path(folder, "cuda"))
            Path(folder, "cuda", "from_shared.cuh").write_text(f'#include "{_STAND_INS}"\n')
            self._kernel = EmulatedKernel(sources / path.name, name, "-O1", **macros)

    def resident_clusters(self, *_):
        return 1

    def __call__(self, blocks, threads, job, shared=0, early=False):
        self._kernel(blocks, threads, job)
