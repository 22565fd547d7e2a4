"""Workloads that are too large for the guard's usual copies. Their inputs exist once, in memory that is shared."""

import functools
import math
import secrets
from collections.abc import Mapping
from typing import Any

import torch

from kernelarc.guard.ipc import packing
from kernelarc.guard.ipc.arena import Arena
from kernelarc.guard.ipc.client import MEMORY_BYTES
from kernelarc.guard.runner.output_parts import Part
from kernelarc.problem.errors import NoRoom
from kernelarc.problem.model import Problem
from kernelarc.problem.shapes import Large
from kernelarc.runtime.torch_compat.measuring import set_allocator_settings

# What the judge, an arena and two runners hold of each. The rest of the device is for temporaries and contexts.
_INPUT_COPIES = 7
_OUTPUT_COPIES = 11
_USABLE = 0.6
_USABLE_IF_SPARING = 0.1
_RUNS_AT_ONCE = 3  # whose temporaries stay with the allocators of the judge and two runners
_PART_OF_MEMORY = 1 / 48
_SMALL_TENSORS_IN_MEMORY = 4096
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_WORDS_AT_ONCE = 1 << 23
_SHIFTS = 64


def part_of(large: Large, first: int | None = None) -> Part:
    """A secret part of its outputs, unless `first` is given."""
    return Part(secrets.randbelow(large.parts) if first is None else first, large.parts, large.least)


def device_memory(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else MEMORY_BYTES


def can_be_copied(input_bytes: int, device: torch.device) -> bool:
    return 5 * input_bytes <= device_memory(device)


def can_be_shared(input_bytes: int, device: torch.device) -> bool:
    """The next values are drawn beside the shared ones."""
    return 2.2 * input_bytes <= device_memory(device)


def keep_large_blocks_whole() -> None:
    """Or torch would cut a small, lasting tensor out of a freed input, and could never give the rest back."""
    set_allocator_settings("max_split_size_mb:512")


def is_large(inputs: Any, outputs: Any, peak_bytes: int, device: torch.device, *, sparing: bool) -> bool:
    """`sparing` is for a judge that has run out of memory: temporaries then count too, and far less is usable."""
    held = _INPUT_COPIES * packing.packed_size(inputs) + _OUTPUT_COPIES * packing.packed_size(outputs)
    if sparing:
        return held + _RUNS_AT_ONCE * peak_bytes > _USABLE_IF_SPARING * device_memory(device)
    return held > _USABLE * device_memory(device)


def large(inputs: Any, outputs: Any, device: torch.device, *, whole: bool) -> Large:
    """With `whole`, the outputs cannot be compared in parts."""
    taken = packing.packed_size(inputs)
    given = packing.packed_size(outputs)
    memory = device_memory(device)
    # An odd count, so that a fault at the edge of every tile shows in every part.
    parts = 1 if whole else math.ceil(given / (_PART_OF_MEMORY * memory)) | 1
    widened = 8 * sum(tensor.numel() for tensor in packing.tensors((inputs, outputs)))
    return Large(parts, memory // _SMALL_TENSORS_IN_MEMORY, given, taken + widened <= _USABLE * memory)


def notes_on_large(problem: Problem, found: Mapping[int, Large]) -> list[str]:
    labels = "; ".join(problem.workloads[index].label for index in found if not found[index].fits_float64)
    return [f"at {labels} the device is full, so float64 does not run, and other roundings calibrate"] if labels else []


@functools.cache
def _secret_weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(secrets.randbits(63))
    return torch.randint(1 << 62, (_WORDS_AT_ONCE,), generator=generator, device=device) | 1


def fingerprint(tensor: torch.Tensor) -> list[int]:
    """Stands in for a copy. It changes with any one word, and with several but for a chance of one in a billion."""
    words = packing.raw_bytes(tensor).view(_WORDS[min(tensor.itemsize, 4)])
    weights = _secret_weights(tensor.device)
    return torch.stack([(run * weights[: len(run)]).sum() for run in words.split(_WORDS_AT_ONCE)]).tolist()


def _end_of(values: Any, start: int) -> int:
    """Returns an aligned byte beyond these values, if they are packed from `start`."""
    return start + packing.packed_size(values) // packing.ALIGNMENT * packing.ALIGNMENT + packing.ALIGNMENT


class LargeInputs:
    """One arena for the judge and all runners, in which a large workload's inputs are used where they lie.

    `put` overwrites the inputs before, so its caller must hold the device until they are checked.
    """

    def __init__(self, size: int, output_bytes: int, device: torch.device) -> None:
        self._device = device
        self.needed_bytes = max(size, output_bytes)  # beside it: for the next draw, and then for the reference
        self.clear_cache()
        try:
            self.arena = Arena(size, device, working_bytes=output_bytes)
        except RuntimeError as error:
            raise NoRoom(f"{device} cannot share {size / 1e9:.1f} GB of inputs with a runner: {error}") from error
        self.inputs: list[Any] = []
        self.packed: Any = None
        self.free_from = 0  # the byte at which outputs may start

    def put(self, inputs: list[Any], weights: int | None = None) -> list[Any]:
        """The input at the position `weights` always goes to one place, where a CUDA graph may read it."""
        moving = [value for position, value in enumerate(inputs) if position != weights]
        start = 0 if weights is None else _end_of(inputs[weights], 0)
        start += secrets.randbelow(_SHIFTS) * packing.ALIGNMENT  # as any call gets other addresses
        self.packed = packing.pack(moving, self.arena.bytes, keep_strides=True, start=start)
        if weights is not None:
            self.packed["list"].insert(weights, packing.pack(inputs[weights], self.arena.bytes, keep_strides=True))
        self.inputs = list(packing.unpack(self.packed, self.arena.bytes, packing.in_place))
        self.free_from = _end_of(moving, start)
        return self.inputs

    def clear_cache(self) -> None:
        """What torch keeps for the judge is lost to a runner."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def free_bytes(self) -> float:
        return torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else math.inf
