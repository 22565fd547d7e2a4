"""GPU memory that each process maps for itself, from a file descriptor."""

from typing import Any, NamedTuple

from cuda.bindings import driver

_KIND = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_LARGEST_PAGE = 512 << 20


def checked(reply: tuple[Any, ...]) -> Any:
    if reply[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {reply[0].name}")
    return reply[-1]


class Mapping(NamedTuple):
    pointer: Any
    size: int

    def close(self) -> None:
        checked(driver.cuMemUnmap(self.pointer, self.size))
        checked(driver.cuMemAddressFree(self.pointer, self.size))


def _whole_pages(size: int) -> int:
    return size + -size % _LARGEST_PAGE


def _place(location: Any) -> None:
    location.type, location.id = (
        driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE,
        int(checked(driver.cuCtxGetDevice())),
    )


def allocate(size: int) -> int:
    """The memory lasts as long as this descriptor, or any mapping of it."""
    properties = driver.CUmemAllocationProp()
    properties.type, properties.requestedHandleTypes = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, _KIND
    _place(properties.location)
    handle = checked(driver.cuMemCreate(_whole_pages(size), properties, 0))
    try:
        return int(checked(driver.cuMemExportToShareableHandle(handle, _KIND, 0)))
    finally:
        driver.cuMemRelease(handle)


def mapped(fd: int, size: int) -> Mapping:
    handle, size = checked(driver.cuMemImportFromShareableHandle(fd, _KIND)), _whole_pages(size)
    try:
        pointer = checked(driver.cuMemAddressReserve(size, _LARGEST_PAGE, 0, 0))
        checked(driver.cuMemMap(pointer, size, 0, handle, 0))
    finally:
        driver.cuMemRelease(handle)
    access = driver.CUmemAccessDesc()
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _place(access.location)
    checked(driver.cuMemSetAccess(pointer, size, [access], 1))
    return Mapping(pointer, size)
