"""One arena for the judge and all runners of a problem with a large workload, whose inputs are used where they lie."""

import math
import secrets
from typing import Any

import torch

from kernelarc.guard import packing
from kernelarc.guard.arena import Arena
from kernelarc.problem.errors import MachineError

_SHIFTS = 64


class Stage:
    """Putting inputs on it overwrites those before, so whoever does must hold the device until they are checked."""

    def __init__(self, size: int, output_bytes: int, device: torch.device) -> None:
        self._device = device
        self.needed_bytes = max(size, output_bytes)  # beside it: for the next draw, and then for the reference
        self.clear_cache()
        try:
            self.arena = Arena(size, device, working_bytes=output_bytes)
        except RuntimeError as error:
            raise MachineError(f"{device} cannot share {size / 1e9:.1f} GB of inputs with a runner: {error}") from error
        self.inputs: list[Any] = []
        self.packed: Any = None
        self.free_from = 0  # the byte at which outputs may start

    def put(self, inputs: list[Any]) -> list[Any]:
        shift = secrets.randbelow(_SHIFTS) * packing.ALIGNMENT  # as any call gets other addresses
        self.packed = packing.pack(inputs, self.arena.bytes, keep_strides=True, start=shift)
        self.inputs = list(packing.unpack(self.packed, self.arena.bytes, packing.in_place))
        self.free_from = (
            shift + packing.packed_size(inputs) // packing.ALIGNMENT * packing.ALIGNMENT + packing.ALIGNMENT
        )
        return self.inputs

    def clear_cache(self) -> None:
        """What torch keeps for the judge is lost to a runner."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def free_bytes(self) -> float:
        return torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else math.inf
