"""Runs the decoding kernels' own source on the CPU."""

import functools
import shutil
import tempfile
from pathlib import Path

from kernelarc.kernels.attention import decoding, decoding_launch, decoding_paged
from tests.support.emulation import EmulatedKernel


class _Emulated:
    def __init__(self, path, name, *_options, **macros):
        with tempfile.TemporaryDirectory() as folder:
            sources = shutil.copytree(path.parent, Path(folder, "attention"))
            Path(folder, "cuda").mkdir()
            shutil.copy(Path(__file__).parent / "emulator" / "warps.h", Path(folder, "cuda", "warps.cuh"))
            self._kernel = EmulatedKernel(sources / path.name, name, "-O1", **{"SHARED_BYTES": 1024} | macros)

    def __call__(self, blocks, threads, job, shared=0, early=False):
        self.launch_struct(None, blocks, threads, shared, job)

    def launch_struct(self, device, blocks, threads, shared, job):
        self._kernel.launch_struct(device, blocks, threads, shared, job)


_BUILDERS = [
    (decoding, "kernel"),
    (decoding, "spans_kernel"),
    (decoding_paged, "kernel"),
    (decoding_launch, "merge_kernel"),
]
_CACHED = [functools.cache(getattr(module, name).__wrapped__) for module, name in _BUILDERS]


def emulate(monkeypatch):
    for (module, name), cached in zip(_BUILDERS, _CACHED, strict=True):
        monkeypatch.setattr(module, "Kernel", _Emulated)
        monkeypatch.setattr(module, name, cached)
    for module in (decoding, decoding_paged):
        monkeypatch.setattr(module, "multiprocessors", lambda _: 8)
    monkeypatch.setattr(decoding_paged, "has_hopper", lambda _: True)
