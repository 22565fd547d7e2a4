"""Runs the own source of the attention kernels that need no warpgroup on the CPU."""

import functools
import shutil
import tempfile
from pathlib import Path

import torch

from kernelarc.kernels.attention import decoding, decoding_launch, decoding_paged, latent_decoding, paged_hopper
from tests.support.emulation import EmulatedKernel


class _Emulated:
    def __init__(self, path, name, *_options, **macros):
        with tempfile.TemporaryDirectory() as folder:
            sources = shutil.copytree(path.parent, Path(folder, "attention"))
            Path(folder, "cuda").mkdir()
            for header in ("warps", "from_registers"):
                shutil.copy(Path(__file__).parent / "emulator" / f"{header}.h", Path(folder, "cuda", f"{header}.cuh"))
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
    (latent_decoding, "kernel"),
    (paged_hopper, "kernel"),
]
_CACHED = [functools.cache(getattr(module, name).__wrapped__) for module, name in _BUILDERS]


def emulate(monkeypatch):
    for (module, name), cached in zip(_BUILDERS, _CACHED, strict=True):
        monkeypatch.setattr(module, "Kernel", _Emulated)
        monkeypatch.setattr(module, name, cached)
    for module in (decoding, decoding_paged, latent_decoding, paged_hopper):
        monkeypatch.setattr(module, "multiprocessors", lambda _: 8)
    for module in (decoding_paged, latent_decoding, paged_hopper):
        monkeypatch.setattr(module, "has_hopper", lambda _: True)


def gpu_or_emulator(monkeypatch):
    """Returns the GPU, or else the CPU with the kernels in an emulator."""
    if torch.cuda.is_available():
        return "cuda"
    emulate(monkeypatch)
    return "cpu"
