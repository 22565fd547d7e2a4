"""Choosing a device, and naming it and its software."""

import re

import torch
import triton

from kernelarc.problem.errors import InputError


def choose_device(text: str | None) -> torch.device:
    """With no wish, the first GPU if there is one."""
    text = text or ("cuda" if torch.cuda.is_available() else "cpu")
    if text == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d{1,3}))?", text)):
        raise InputError(f"--device is cpu, cuda or cuda:N, not {text!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        cause = f"this machine has {count} usable GPUs" if torch.version.cuda else "this torch was built without CUDA"
        raise InputError(f"there is no {text}: {cause}")
    return torch.device("cuda", index)


def versions(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"torch": str(torch.__version__), "threads": str(torch.get_num_threads())}
    return {"torch": str(torch.__version__), "triton": triton.__version__, "cuda": str(torch.version.cuda)}
