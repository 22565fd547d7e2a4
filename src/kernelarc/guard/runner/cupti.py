"""CUPTI's activity records, read from the copy of the library that torch brings.

Each release of `cupti-python` needs one release of CUDA, so depending on it would replace the user's torch. The
fields used here lie at the same offsets from CUDA 12.6 to 13.5.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

MEMCPY = 1  # this and the next two are of CUpti_ActivityKind
MEMSET = 2
CONCURRENT_KERNEL = 10
_BUFFER_BYTES = 1 << 20
_REQUEST = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_COMPLETE = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
_callbacks: list[Any] = []  # the library may call one for as long as the process lives


class MemoryRecord(ctypes.Structure):
    """The start of CUpti_ActivityMemcpy and CUpti_ActivityMemset. Unused fields begin with an underscore."""

    _fields_ = (
        ("kind", c_uint32),
        ("_kinds_or_value", c_uint32),
        ("bytes", c_uint64),
        ("start", c_uint64),
        ("end", c_uint64),
        ("_device_and_context", c_uint32 * 2),
        ("streamId", c_uint32),
    )


class KernelRecord(ctypes.Structure):
    """The start of CUpti_ActivityKernel."""

    _fields_ = (
        ("kind", c_uint32),
        ("_cache_and_shared_memory_config", c_uint8 * 2),
        ("registersPerThread", c_uint16),
        ("_partitioned_cache", c_uint32 * 2),
        ("start", c_uint64),
        ("end", c_uint64),
        ("_completed", c_uint64),
        ("_device_and_context", c_uint32 * 2),
        ("streamId", c_uint32),
        ("gridX", c_int32),
        ("gridY", c_int32),
        ("gridZ", c_int32),
        ("blockX", c_int32),
        ("blockY", c_int32),
        ("blockZ", c_int32),
        ("staticSharedMemory", c_int32),
        ("dynamicSharedMemory", c_int32),
        ("_before_name", c_uint8 * 20),
        ("name", c_char_p),
        ("_after_name", c_uint8 * 80),
        ("localMemoryTotal_v2", c_uint64),
    )


Record = MemoryRecord | KernelRecord
_LAYOUTS: dict[int, type[Record]] = {MEMCPY: MemoryRecord, MEMSET: MemoryRecord, CONCURRENT_KERNEL: KernelRecord}


@functools.cache
def library() -> ctypes.CDLL:
    """The loader finds by name the copy that torch has loaded. Raises OSError if there is none."""
    major = str(torch.version.cuda).partition(".")[0]
    name = f"libcupti.so.{major}"
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    try:
        return ctypes.CDLL(name)
    except OSError:
        for folder in (wheels / f"cu{major}/lib", wheels / "cuda_cupti/lib", toolkit / "extras/CUPTI/lib64"):
            if (folder / name).is_file():
                return ctypes.CDLL(str(folder / name))
        raise


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUPTI status {status}")


def timestamp() -> int:
    _call("cuptiGetTimestamp", byref(nanoseconds := c_uint64()))
    return nanoseconds.value


def enable(kind: int) -> None:
    _call("cuptiActivityEnable", kind)


def disable(kind: int) -> None:
    _call("cuptiActivityDisable", kind)


def flush() -> None:
    _call("cuptiActivityFlushAll", 0)


def deliver_to(take: Callable[[Record], None]) -> None:
    """`take` gets every record from now on, by the end of the next `flush`. A record is valid only during that call."""
    buffers: dict[int, Any] = {}
    next_record = library().cuptiActivityGetNextRecord

    def request(address: Any, size: Any, most_records: Any) -> None:
        buffer = (c_uint64 * (_BUFFER_BYTES // 8))()  # records are aligned to 8 bytes
        buffers[ctypes.addressof(buffer)] = buffer
        address[0] = ctypes.addressof(buffer)
        size[0] = _BUFFER_BYTES
        most_records[0] = 0  # as many as fit

    def complete(context: int, stream: int, address: int, size: int, filled: int) -> None:
        buffer = buffers.pop(address)
        record = c_void_p()
        while filled and not next_record(buffer, c_size_t(filled), byref(record)) and record.value:
            if layout := _LAYOUTS.get(c_uint32.from_address(record.value).value):
                take(layout.from_address(record.value))

    _callbacks.extend([_REQUEST(request), _COMPLETE(complete)])
    _call("cuptiActivityRegisterCallbacks", *_callbacks[-2:])
