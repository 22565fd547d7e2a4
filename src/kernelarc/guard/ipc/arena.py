"""Memory that the judge and one runner share through a file descriptor: the GPU's own, or else a file in memory."""

import ctypes
import mmap
import os
import threading

import torch

from kernelarc.guard.ipc import device_memory
from kernelarc.guard.ipc.wire import Message
from kernelarc.problem.errors import NoRoom

CONTEXT_BYTES = 3 << 29  # a runner's context, its libraries and the L2 flush
_COPIES_AT_WORK = 16  # of the arena's size, in a check against float64
_MFD_CLOEXEC = 1


def _file_in_memory() -> int:
    """Through the C library, since conda's Python is built without `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kernelarc-arena", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class Arena:
    """The judge's side. It has an allocation to itself, because a descriptor exposes a whole one."""

    def __init__(self, size: int, device: torch.device, working_bytes: int | None = None) -> None:
        self._device = device
        self._users = 1
        self._working_bytes = 3 * size if working_bytes is None else working_bytes  # of an honest runner
        self._mutex = threading.Lock()
        self.invitation: Message = {"size": size, "device": str(device)}
        if device.type == "cuda":
            self.fds = [device_memory.allocate(size, device)]
        else:
            self.fds = [_file_in_memory()]
            os.ftruncate(self.fds[0], size)
        try:
            self.bytes = join(self.invitation, self.fds)
        except RuntimeError:
            os.close(self.fds[0])
            raise

    def require_room(self) -> None:
        """Once a runner that ran out of memory has gone: would an honest one have fitted?"""
        if self._device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(self._device)
            if free < CONTEXT_BYTES + self._working_bytes:
                raise NoRoom(f"other processes have left only {free / 1e9:.1f} GB of {self._device} free")

    def is_crowded(self) -> bool:
        """The judge's next check, or another runner's call, might not fit on the device."""
        if self._device.type != "cuda":
            return False
        free, total = torch.cuda.mem_get_info(self._device)
        needed = max(_COPIES_AT_WORK * self.invitation["size"], 2 * self._working_bytes)
        return bool(free < min(total // 2, needed))

    def lent(self) -> "Arena":
        """It stays open until it has been closed once more."""
        with self._mutex:
            self._users += 1
        return self

    def close(self) -> None:
        with self._mutex:
            self._users -= 1
            if self._users:
                return
        if self.bytes.is_cuda:
            device_memory.unmap(self.bytes)
        self.bytes = torch.empty(0, dtype=torch.uint8)
        while self.fds:
            os.close(self.fds.pop())


def join(invitation: Message, fds: list[int]) -> torch.Tensor:
    """Maps an arena into this process."""
    size = invitation["size"]
    if (device := torch.device(invitation["device"])).type == "cuda":
        return device_memory.mapped(fds[0], size, device)
    return torch.frombuffer(mmap.mmap(fds[0], size), dtype=torch.uint8)
