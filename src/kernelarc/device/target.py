"""The device that code is generated for, which need not be present."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

# Opt-in shared memory per block, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


@dataclass(frozen=True)
class Target:
    name: str
    device: torch.device  # where tensors are made: the CPU, when the card is only described
    capability: int = 0  # 90 for Hopper; 0 for a CPU
    shared_memory: int = 0

    @property
    def is_gpu(self) -> bool:
        return self.capability > 0

    @property
    def has_bf16_cores(self) -> bool:
        return self.capability >= 80

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def is_present(self) -> bool:
        return self.is_gpu == (self.device.type == "cuda")


def present_target(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target(_processor_name(), device)
    card: Any = torch.cuda.get_device_properties(device)
    return Target(card.name, device, 10 * card.major + card.minor, card.shared_memory_per_block_optin)


def described_target(capability: int) -> Target:
    return Target(f"sm_{capability}", torch.device("cpu"), capability, SHARED_MEMORY[capability])


def _processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
