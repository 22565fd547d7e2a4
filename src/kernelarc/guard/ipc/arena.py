"""Memory that the judge and one runner share: CUDA IPC on a GPU, otherwise a file in memory."""

import ctypes
import mmap
import os
import threading
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

from kernelarc.guard.ipc.wire import Message
from kernelarc.problem.errors import NoRoom

CONTEXT_BYTES = 3 << 29  # a runner's context, its libraries and the L2 flush
_COPIES_AT_WORK = 16  # of the arena's size, in a check against float64
_MFD_CLOEXEC = 1
_HANDLE_BYTES = 64  # CU_IPC_HANDLE_SIZE; not every release of the bindings has them as a field


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {reply[0].name}")
    return reply[-1]


def _device_bytes(pointer: Any, size: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (int(pointer), False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))


def _file_in_memory() -> int:
    """Through the C library, since conda's Python is built without `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kernelarc-arena", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _host_bytes(fd: int, size: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(fd, size), dtype=torch.uint8)


class Arena:
    """The judge's side. It has an allocation to itself, because an IPC handle exposes a whole one."""

    def __init__(self, size: int, device: torch.device, working_bytes: int | None = None) -> None:
        self._device = device
        self._pointer = None
        self._users = 1
        self._working_bytes = 3 * size if working_bytes is None else working_bytes  # of an honest runner
        self._mutex = threading.Lock()
        self.invitation: Message = {"size": size}
        self.fds: list[int] = []
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # gives this thread the device's context
            self._pointer = _checked(driver.cuMemAlloc(size))
            self.bytes = _device_bytes(self._pointer, size)
            handle = _checked(driver.cuIpcGetMemHandle(self._pointer))
            self.invitation["handle"] = ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()
        else:
            self.fds = [_file_in_memory()]
            os.ftruncate(self.fds[0], size)
            self.bytes = _host_bytes(self.fds[0], size)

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
        self.bytes = torch.empty(0, dtype=torch.uint8)
        while self.fds:
            os.close(self.fds.pop())
        if self._pointer is not None:
            torch.cuda.synchronize(self._device)
            _checked(driver.cuMemFree(self._pointer))
            self._pointer = None


def join(invitation: Message, fds: list[int]) -> torch.Tensor:
    """The runner's side."""
    if fds:
        return _host_bytes(fds[0], invitation["size"])
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), bytes.fromhex(invitation["handle"]), _HANDLE_BYTES)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    return _device_bytes(_checked(driver.cuIpcOpenMemHandle(handle, flags)), invitation["size"])
