"""Which workloads are too large for the guard's usual copies, and what is done about them."""

import functools
import math
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kernelarc.guard import packing
from kernelarc.guard.client import MEMORY_BYTES
from kernelarc.guard.parts import Part
from kernelarc.problem.model import Problem

# What the judge, an arena and two runners hold of each. The rest of the device is for temporaries and contexts.
_INPUT_COPIES, _OUTPUT_COPIES, _USABLE = 7, 11, 0.6
_PARTS_IN_MEMORY, _SMALL_TENSORS_IN_MEMORY = 48, 4096
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_WORDS_AT_ONCE = 1 << 23


class Large(NamedTuple):
    """A workload whose inputs exist once, on the stage."""

    parts: int
    least: int  # elements of a tensor that is cut into parts
    output_bytes: int
    fits_float64: bool

    def part(self, first: int | None = None) -> Part:
        """A secret one, unless it is given."""
        return Part(secrets.randbelow(self.parts) if first is None else first, self.parts, self.least)


def device_memory(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else MEMORY_BYTES


def can_be_copied(input_bytes: int, device: torch.device) -> bool:
    return 5 * input_bytes <= device_memory(device)


def can_be_staged(input_bytes: int, device: torch.device) -> bool:
    """The next values are drawn beside the stage."""
    return 2.2 * input_bytes <= device_memory(device)


def keep_large_blocks_whole() -> None:
    """Or torch would cut a small, lasting tensor out of a freed input, and could never give the rest back."""
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:512")


def large(inputs: Any, outputs: Any, device: torch.device, *, whole: bool) -> Large | None:
    """With `whole`, the outputs cannot be compared in parts."""
    taken, given, memory = packing.packed_size(inputs), packing.packed_size(outputs), device_memory(device)
    if _INPUT_COPIES * taken + _OUTPUT_COPIES * given <= _USABLE * memory:
        return None
    # An odd count, so that a fault at the edge of every tile shows in every part.
    parts = 1 if whole else math.ceil(given * _PARTS_IN_MEMORY / memory) | 1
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
