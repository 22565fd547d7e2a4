"""Points a CUDA graph at other inputs and outputs, as a linker would, so that they need no copy.

A word of a kernel's parameters that lies within an input is taken for an address in it. A kernel could also hold an
address in some other form, so the caller must try the result.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from ..dispatch.tree import reach

_NodeType = driver.CUgraphNodeType
_BUFFER = 1  # CU_LAUNCH_PARAM_BUFFER_POINTER
_BUFFER_SIZE = 2  # CU_LAUNCH_PARAM_BUFFER_SIZE


class NotRelocatable(Exception):
    pass


class _Site(NamedTuple):
    word: ctypes.c_uint64
    input: int
    offset: int


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise NotRelocatable(f"CUDA answered {reply[0].name}")
    return reply[1]


def _words(address: int, size: int) -> Any:
    ctypes.memmove(words := (ctypes.c_uint64 * -(-size // 8))(), address, size)
    return words


class _KernelNode:
    """With its own copy of the parameters, since the graph's are read-only."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.launch = _checked(driver.cuGraphKernelNodeGetParams(node))
        is_packed = bool(self.launch.extra)  # libraries pass all parameters as one buffer
        given = ctypes.cast(int(self.launch.extra or self.launch.kernelParams), ctypes.POINTER(ctypes.c_size_t))
        self._parameters: list[Any] = []
        if is_packed:
            options = {given[0]: given[1], given[2]: given[3]}
            if set(options) != {_BUFFER, _BUFFER_SIZE} or given[4]:
                raise NotRelocatable("a launch has unknown options")
            self._size = ctypes.c_size_t(ctypes.c_size_t.from_address(options[_BUFFER_SIZE]).value)
            self._parameters.append(_words(options[_BUFFER], self._size.value))
            listed = [_BUFFER, ctypes.addressof(self._parameters[0]), _BUFFER_SIZE, ctypes.addressof(self._size), 0]
        else:
            while not (found := driver.cuFuncGetParamInfo(self.launch.func, len(self._parameters)))[0]:
                self._parameters.append(_words(given[len(self._parameters)], found[2]))
            listed = list(map(ctypes.addressof, self._parameters))
        self._listed = (ctypes.c_size_t * len(listed))(*listed)
        setattr(self.launch, "extra" if is_packed else "kernelParams", ctypes.addressof(self._listed))

    def sites(self, spans: Mapping[int, range]) -> Iterator[_Site]:
        lowest = min(span.start for span in spans.values())
        highest = max(span.stop for span in spans.values())
        for words in self._parameters:
            for position, word in enumerate(words):
                for index, span in spans.items() if lowest <= word < highest else ():
                    if word in span:
                        yield _Site(ctypes.c_uint64.from_buffer(words, 8 * position), index, word - span.start)


def _copied(node: Any, kind: Any) -> list[int]:
    if kind == _NodeType.CU_GRAPH_NODE_TYPE_MEMCPY:
        copy = _checked(driver.cuGraphMemcpyNodeGetParams(node))
        return [int(copy.srcDevice), int(copy.dstDevice)]
    is_filling = kind == _NodeType.CU_GRAPH_NODE_TYPE_MEMSET
    return [int(_checked(driver.cuGraphMemsetNodeGetParams(node)).dst)] if is_filling else []


class Relocations:
    """Of an instantiated graph that was captured on `inputs`, which do not overlap."""

    def __init__(self, graph: torch.cuda.CUDAGraph, inputs: Mapping[int, torch.Tensor]) -> None:
        handle = driver.CUgraph(graph.raw_cuda_graph())
        self._executable = driver.CUgraphExec(graph.raw_cuda_graph_exec())
        spans = {at: range(tensor.data_ptr(), tensor.data_ptr() + reach(tensor)) for at, tensor in inputs.items()}
        self._addresses = {at: span.start for at, span in spans.items()}
        self._sites: dict[int, list[tuple[_KernelNode, _Site]]] = {at: [] for at in spans}
        self.pinned: set[int] = set()  # the inputs that the copy engine reads or writes
        for node in _checked(driver.cuGraphGetNodes(handle, driver.cuGraphGetNodes(handle)[2])):
            kind = _checked(driver.cuGraphNodeGetType(node))
            if kind == _NodeType.CU_GRAPH_NODE_TYPE_KERNEL:
                with contextlib.suppress(NotRelocatable):  # a trial shows which inputs it takes
                    for site in (kernel := _KernelNode(node)).sites(spans):
                        self._sites[site.input].append((kernel, site))
            for address in _copied(node, kind):
                self.pinned.update(at for at, span in spans.items() if address in span)

    def count_kernels(self, at: int) -> int:
        """Returns how many kernels hold an address within this input."""
        return len({kernel for kernel, _ in self._sites[at]})

    def point_at(self, addresses: Mapping[int, int]) -> None:
        """Launches that are already queued keep their addresses. Weights that stay put cost no call."""
        changed = set()
        for at, address in addresses.items():
            if address != self._addresses[at]:
                self._addresses[at] = address
                for kernel, site in self._sites[at]:
                    site.word.value = address + site.offset
                    changed.add(kernel)
        # All are told before a refusal is raised, so that pointing them back leaves none behind.
        for reply in [driver.cuGraphExecKernelNodeSetParams(self._executable, one.node, one.launch) for one in changed]:
            _checked((*reply, None))
