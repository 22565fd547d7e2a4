"""A GPU's memory as a file descriptor that other processes can map, by CUDA's virtual memory calls.

`cuIpcOpenMemHandle` would be shorter, but an H200 reads what that maps at half its bandwidth, and a large workload's
inputs are timed where they lie.
"""

from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {reply[0].name}")
    return reply[-1]


def _properties(device: torch.device) -> Any:
    torch.cuda.synchronize(device)  # gives this thread a context
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = torch.cuda.current_device() if device.index is None else device.index
    properties.requestedHandleTypes = _DESCRIPTOR
    return properties


def _in_whole_pages(size: int, properties: Any) -> int:
    recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    page: int = _checked(driver.cuMemGetAllocationGranularity(properties, recommended))
    return -(-size // page) * page


def allocate(size: int, device: torch.device) -> int:
    """The memory lasts until its last descriptor is closed, and no process has it mapped."""
    properties = _properties(device)
    handle = _checked(driver.cuMemCreate(_in_whole_pages(size, properties), properties, 0))
    try:
        return int(_checked(driver.cuMemExportToShareableHandle(handle, _DESCRIPTOR, 0)))
    finally:
        driver.cuMemRelease(handle)


def mapped(fd: int, size: int, device: torch.device) -> torch.Tensor:
    properties = _properties(device)
    length = _in_whole_pages(size, properties)
    handle = _checked(driver.cuMemImportFromShareableHandle(fd, _DESCRIPTOR))
    try:
        address = _checked(driver.cuMemAddressReserve(length, 0, 0, 0))
        _checked(driver.cuMemMap(address, length, 0, handle, 0))
    finally:
        driver.cuMemRelease(handle)
    access = driver.CUmemAccessDesc()
    access.location.type = properties.location.type
    access.location.id = properties.location.id
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _checked(driver.cuMemSetAccess(address, length, [access], 1))
    interface = {"shape": (size,), "typestr": "|u1", "data": (int(address), False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))


def unmap(whole: torch.Tensor) -> None:
    length = _in_whole_pages(whole.numel(), _properties(whole.device))
    _checked(driver.cuMemUnmap(whole.data_ptr(), length))
    _checked(driver.cuMemAddressFree(whole.data_ptr(), length))
