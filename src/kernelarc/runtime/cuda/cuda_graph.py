"""Replays a function's launches as one CUDA graph."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.tree import Results, distinct_elements, share_memory, strided_copy, tensors_in
from ..torch_compat.core import current_device, foreach_copy, fp32_precision, pytree
from ..torch_compat.streams import current_raw_stream
from .relocation import NotRelocatable, Relocations
from .streams import stream_beside

_ALIGNMENT = 256  # bytes
_SMALL = 4096  # elements


def _can_move(tensor: Tensor) -> bool:
    """Only what can hold NaN, with which a relocation is tried."""
    return tensor.is_cuda and tensor.is_floating_point() and tensor.itemsize > 1


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Small tensors of one dtype share a launch. That kernel is slow on larger ones, with a block for 64k elements."""
    small: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for target, source in pairs:
        if not target.is_contiguous():
            distinct_elements(target).copy_(distinct_elements(source))
        elif len(pairs) > 2 and target.numel() <= _SMALL:
            small.setdefault(target.dtype, []).append((target, source))
        else:
            target.copy_(source)
    for alike in small.values():
        foreach_copy([target for target, _ in alike], [source for _, source in alike])


class _Capture:
    """Inputs are known by their positions among all tensors."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...], updates: bool) -> None:
        copies = pytree.tree_map_only(Tensor, strided_copy, inputs)
        given = tensors_in(inputs)
        own = tensors_in(copies)
        versions = [copy._version for copy in own]
        function(*copies)  # compilation and lazy set-up cannot be captured
        # A batch norm's update leaves the version as it is, and another may leave the values.
        self.written = [
            at for at, copy in enumerate(own * updates) if copy._version != versions[at] or not copy.equal(given[at])
        ]
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self.graph, None, stream_beside(torch.cuda.current_stream()), "thread_local"):
            outputs, self.structure = pytree.tree_flatten(function(*copies))
        self.graph.instantiate()
        self.results = Results(outputs, own)
        self.copies = dict(enumerate(own))  # of the inputs that are copied in
        self.moved: list[int] = []  # and those that the graph is pointed at
        self._relocate(given, own)

    def _relocate(self, given: Sequence[Tensor], own: Sequence[Tensor]) -> None:
        """Moves each input for which the graph, pointed at the caller's, gives the same bits with NaN in its own."""

        def effects() -> list[Tensor]:
            spared = [strided_copy(tensor) if at in self.written else tensor for at, tensor in enumerate(given)]
            return tensors_in(pytree.tree_leaves(self(spared))) + [spared[at] for at in self.written]

        def move(group: list[int]) -> None:
            self.moved += group
            for at in group:
                distinct_elements(self.copies.pop(at)).fill_(torch.nan)
            with contextlib.suppress(NotRelocatable):
                if all(map(torch.equal, effects(), expected)):
                    return
            del self.moved[-len(group) :]
            self.copies |= {at: own[at] for at in group}
            with contextlib.suppress(NotRelocatable):
                self.relocations.point_at({at: own[at].data_ptr() for at in group})
            if half := len(group) // 2:
                move(group[:half])
                move(group[half:])

        movable = {at: copy for at, copy in enumerate(own) if _can_move(copy)}
        if movable and all(map(torch.equal, expected := effects(), effects())):
            with contextlib.suppress(NotRelocatable):
                self.relocations = Relocations(self.graph, movable)
                if group := [at for at in movable if at not in self.relocations.pinned]:
                    move(group)

    def __call__(self, given: list[Tensor]) -> Any:
        used = self.copies  # in the place of the caller's
        if self.moved:  # before any launch, or the device would wait in the midst of the call
            addresses = {at: given[at].data_ptr() for at in self.moved}
            for at, address in addresses.items():
                if address % _ALIGNMENT:  # kernels were chosen for a new tensor's
                    used = used | {at: strided_copy(given[at])}
                    addresses[at] = used[at].data_ptr()
            self.relocations.point_at(addresses)
        _copy([(copy, given[at]) for at, copy in self.copies.items()])
        self.graph.replay()
        if self.written:
            _copy([(given[at], used[at]) for at in self.written if at in used])
            torch.autograd.graph.increment_version([given[at] for at in self.written])
        results = self.results.for_the_caller(given)
        return results[0] if self.structure.is_leaf() else self.structure.unflatten(results)


def _precisions() -> tuple[str, str]:
    """Whether products and convolutions may round to TF32, which decides the kernels that a graph holds."""
    return fp32_precision("cuda", "matmul"), fp32_precision("cuda", "conv")


def graphed(function: Callable[..., Any], updates: bool = False) -> Callable[..., Any]:
    """For a function called at one signature, that leaves its inputs alone unless it `updates` them.

    The graph is pointed at each call's inputs, or else they are copied in. Outputs are copied out for the caller,
    and share memory as the function's own do.
    """
    captures: dict[tuple[Any, ...], _Capture | None] = {}

    @functools.wraps(function)
    def replay(*inputs: Any) -> Any:
        given = tensors_in(inputs)
        device = current_device()
        if torch.cuda.is_current_stream_capturing() or (updates and share_memory(given)):
            return function(*inputs)
        owner = (threading.get_ident(), device, current_raw_stream(device), _precisions())
        if owner not in captures:
            # A kernel gets a number from the host by value, and a graph would keep the first.
            is_on_device = all(tensor.is_cuda for tensor in given)
            with torch.inference_mode(False), torch.no_grad():  # its copies serve calls in any mode
                captures[owner] = _Capture(function, inputs, updates) if is_on_device else None
        capture = captures[owner]
        return capture(given) if capture else function(*inputs)

    return replay


graphed_with_updates = functools.partial(graphed, updates=True)
