"""Choosing a device, and naming it and its software."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from cuda.bindings import driver

from kernelarc import __version__
from kernelarc.device.target import present_target
from kernelarc.problem.errors import InputError, MachineError

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA = "0x10de"
_DISPLAY_CONTROLLER = "0x03"


class Identity(NamedTuple):
    device_type: str
    uuid: str
    traits: dict[str, str]  # judges of one campaign have the same

    def differences(self, other: "Identity") -> str:
        unlike = [name for name, value in other.traits.items() if self.traits.get(name) != value]
        return ", ".join(f"{name} {self.traits.get(name)} (not {other.traits[name]})" for name in unlike)


def _why_no_more_gpus(count: int) -> str:
    if not torch.version.cuda:
        return "this torch was built without CUDA; `pip install --force-reinstall torch` brings a build with it"
    if count:
        return f"this machine has {count} usable GPU{'s' if count > 1 else ''}"
    needed = f"an NVIDIA driver for CUDA {torch.version.cuda}"
    if shutil.which("nvidia-smi"):
        return f"torch finds no GPU; see that `nvidia-smi` shows {needed}, and that CUDA_VISIBLE_DEVICES hides none"
    return f"this machine lacks {needed}; on Ubuntu, `sudo ubuntu-drivers install` brings one"


def _has_nvidia_card() -> bool:
    """The bus shows a card that has no driver. Under WSL only the driver's tool does."""
    if shutil.which("nvidia-smi"):
        return True
    for card in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            is_display = (card / "class").read_text().startswith(_DISPLAY_CONTROLLER)
            if is_display and (card / "vendor").read_text().startswith(_NVIDIA):
                return True
    return False


def unusable_gpu() -> str:
    """Says why, if this machine has a GPU that torch cannot use. Otherwise it is empty."""
    if torch.cuda.is_available() or not _has_nvidia_card():
        return ""
    return f"this runs on the CPU, since torch cannot use the machine's GPU: {_why_no_more_gpus(0)}"


def require_shareable(device: torch.device) -> None:
    """The judge and each runner have a CUDA context of their own. Asking about the mode makes none."""
    if device.type != "cuda":
        return
    driver.cuInit(0)
    _, card = driver.cuDeviceGet(device.index or 0)

    def attribute(name: str) -> int | None:
        failed, value = driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, name), card)
        return None if failed else int(value)

    mode = attribute("CU_DEVICE_ATTRIBUTE_COMPUTE_MODE")
    if mode == int(driver.CUcomputemode.CU_COMPUTEMODE_PROHIBITED):
        fault = "is in prohibited compute mode, where no process can use it"
    elif mode == int(driver.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS):
        if attribute("CU_DEVICE_ATTRIBUTE_MPS_ENABLED"):  # its server is the one process
            return
        fault = "is in exclusive-process mode, and the judge and its runners are several processes"
    else:
        return
    raise MachineError(f"{device} {fault}: `sudo nvidia-smi --compute-mode=DEFAULT` changes that")


def choose_device(text: str | None) -> torch.device:
    """With no wish, the first GPU if there is one."""
    text = text or ("cuda" if torch.cuda.is_available() else "cpu")
    if text == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d{1,3}))?", text)):
        raise InputError(f"--device is cpu, cuda or cuda:N (for optimize also cuda:0,cuda:1 or cuda:all), not {text!r}")
    index = int(match[1] or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        raise InputError(f"there is no {text}: {_why_no_more_gpus(count)}")
    return torch.device("cuda", index)


def choose_devices(text: str | None) -> list[torch.device]:
    """Those that are listed must be alike. Of `cuda:all`, the unlike are left out later, with a note."""
    if text == "cuda:all":
        return [choose_device("cuda"), *(torch.device("cuda", index) for index in range(1, torch.cuda.device_count()))]
    if not text or "," not in text:
        return [choose_device(text)]
    chosen = [choose_device(part) for part in filter(None, map(str.strip, text.split(",")))] or [choose_device(text)]
    if len(set(chosen)) < len(chosen):
        raise InputError(f"--device {text} names a device twice")
    for device in chosen[1:]:
        if (name := present_target(device).name) != (first := present_target(chosen[0]).name):
            raise InputError(f"unlike devices are never mixed: {chosen[0]} is {first}, and {device} is {name}")
    return chosen


def visible_name(device: torch.device) -> str:
    """As CUDA_VISIBLE_DEVICES takes it, whatever that hides now."""
    if device.type == "cpu":
        return ""
    card: Any = torch.cuda.get_device_properties(device)
    return f"{'MIG' if ' MIG ' in card.name else 'GPU'}-{card.uuid}"


def identify(device: torch.device) -> Identity:
    traits = {"device": present_target(device).name, "KernelArc": __version__, **versions(device)}
    return Identity(device.type, visible_name(device), traits)


def versions(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"torch": str(torch.__version__), "threads": str(torch.get_num_threads())}
    return {"torch": str(torch.__version__), "triton": triton.__version__, "cuda": str(torch.version.cuda)}
