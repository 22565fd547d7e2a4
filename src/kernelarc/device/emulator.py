"""Runs a plain CUDA kernel on the CPU, in place of its launch. See emulator.cu."""

import ctypes
import functools
import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

from kernelarc.runtime.cuda import nvrtc

_HEADER = Path(__file__).with_name("emulator.cu")
_FLAGS = ("-std=c++20", "-O1", "-w", "-fno-strict-aliasing", "-fPIC", "-shared", "-U_FORTIFY_SOURCE", "-x", "c++")
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+(?:(?:__align__|alignas)\(\w+\)\s+)?([^;\[]+?)\s+(\w+)\s*\[\s*\]")
_MOST_PARAMETERS = 1024
_MOST_THREADS = 1024


class NotEmulated(Exception):
    """The kernel needs more of a GPU than the emulator has."""


@functools.cache
def _built(kernel: Any) -> ctypes.CDLL:
    text = kernel._text or kernel._path.read_text(encoding="utf-8")
    text = _DYNAMIC_SHARED.sub(r"\1* const \2 = reinterpret_cast<\1*>(emulator::dynamic_shared)", text)
    macros = [option for option in kernel._options if option.startswith("-D")]
    folders = [f"-I{folder}" for folder in (kernel._path.parent, *nvrtc._header_folders())]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "kernel.cu")
        source.write_text(text, encoding="utf-8")
        library = str(source.with_suffix(".so"))
        names = [f'-DSOURCE="{source}"', f"-DKERNEL={kernel._name}"]
        try:
            command = ["g++", *_FLAGS, *macros, *folders, *names, "-o", library, str(_HEADER)]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(library)
        except (OSError, subprocess.CalledProcessError) as error:
            raise NotEmulated(f"{kernel._name} uses more of CUDA than the emulator has, or g++ is missing") from error


def launch(kernel: Any, grid: Any, block: Any, *arguments: Any, cluster: Any = 1, **_: Any) -> None:
    """Takes the place of `Kernel.__call__`, with tensors on the CPU."""
    if cluster != 1:
        raise NotEmulated("the emulator has no clusters")
    library = _built(kernel)
    sizes = (ctypes.c_int * _MOST_PARAMETERS)()
    if (count := library.parameter_sizes(sizes)) != len(arguments):
        raise TypeError(f"{kernel._name} takes {count} arguments, and was given {len(arguments)}")
    if not 0 < math.prod(nvrtc._three(block)) <= _MOST_THREADS:
        raise ValueError(f"{kernel._name} cannot be launched with block {block}")
    given = [one.data_ptr() if isinstance(one, torch.Tensor) else one for one in arguments]
    packed = [nvrtc._argument(one, size) for one, size in zip(given, sizes, strict=False)]
    sides = (ctypes.c_uint * 6)(*nvrtc._three(grid), *nvrtc._three(block))
    if not library.launch(sides, (ctypes.c_void_p * count)(*map(ctypes.addressof, packed))):
        raise NotEmulated(f"the threads of {kernel._name} wait for each other in a way that the emulator cannot follow")
