"""Compiles Triton kernels for a card that is not here, in place of launching them."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver


class _AbsentCard:
    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return -self.capability  # Triton caches kernels by device number; no real device is negative

    def get_current_stream(self, device: int) -> int:
        return 0


@contextlib.contextmanager
def compile_only(capability: int) -> Iterator[list[Any]]:
    """Yields the list that receives every kernel compiled inside the block."""
    compiled: list[Any] = []
    launch = JITFunction.run

    def run(function: JITFunction, *args: Any, **kwargs: Any) -> None:
        compiled.append(launch(function, *args, **kwargs | {"warmup": True}))

    with mock.patch.object(driver, "_active", _AbsentCard(capability)), mock.patch.object(JITFunction, "run", run):
        yield compiled


def refills_a_tile_in_use(kernel: Any) -> bool:
    """Triton 3.6 and 3.7 keep one copy fewer of a tile that registers read, even if a Hopper product reads it too."""
    text = kernel.asm["ttgir"]
    sources = dict(re.findall(r"(%\w+) = ttg\.memdesc_\w+ (%\w+)", text))

    def tile(name: str) -> str:
        return tile(sources[name]) if name in sources else name

    multiplied = {tile(name) for pair in re.findall(r"warp_group_dot (%\w+), (%\w+)", text) for name in pair}
    refilled = set(map(tile, re.findall(r"async_copy_global_to_local %\w+, (%\w+)", text)))
    return bool(multiplied & refilled & set(map(tile, re.findall(r"local_load (%\w+)", text))))
