"""Replays a function's launches as one CUDA graph."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .nests import share_memory, tensors_in
from .relocation import NotRelocatable, Relocations
from .streams import stream_beside

_ALIGNMENT, _SMALL = 256, 4096  # bytes; elements


def _can_move(tensor: Tensor) -> bool:
    """Only what can hold NaN, with which a relocation is tried."""
    return tensor.is_cuda and tensor.is_floating_point() and tensor.itemsize > 1


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Small tensors of one dtype share a launch. That kernel is slow on larger ones, with a block for 64k elements."""
    small: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for target, source in pairs:
        if len(pairs) > 2 and target.numel() <= _SMALL:
            small.setdefault(target.dtype, []).append((target, source))
        else:
            target.copy_(source)
    for alike in small.values():
        torch._foreach_copy_([target for target, _ in alike], [source for _, source in alike])


class _Capture:
    """Inputs are known by their positions among all tensors."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...], updates: bool) -> None:
        given, own = tensors_in(inputs), tensors_in(copies := pytree.tree_map_only(Tensor, torch.clone, inputs))
        versions = [copy._version for copy in own]
        function(*copies)  # compilation and lazy set-up cannot be captured
        # A batch norm's update leaves the version as it is, and another may leave the values.
        self.written = [
            at for at, copy in enumerate(own * updates) if copy._version != versions[at] or not copy.equal(given[at])
        ]
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self.graph, None, stream_beside(torch.cuda.current_stream()), "thread_local"):
            self.outputs, self.structure = pytree.tree_flatten(function(*copies))
        self.graph.instantiate()
        self.handed_back = self._find_updated_inputs(own)
        # Kernels were chosen for a clone's strides and alignment.
        self.relaid = {at for at, copy in enumerate(own) if copy.stride() != given[at].stride()}
        self.copies = dict(enumerate(own))  # of the inputs that are copied in
        self.moved: list[int] = []  # and those that the graph is pointed at
        self._relocate(given, own)

    def _find_updated_inputs(self, own: Sequence[Tensor]) -> dict[int, int]:
        """Among the outputs."""
        views, found = {_view(own[at]): at for at in self.written}, {}
        storages = {own[at].untyped_storage().data_ptr() for at in self.written}
        for place, output in enumerate(self.outputs):
            if isinstance(output, Tensor) and output.numel() and output.untyped_storage().data_ptr() in storages:
                if _view(output) not in views:
                    raise RuntimeError("a graph cannot return a view of an input that it updates")
                found[place] = views[_view(output)]
        return found

    def _relocate(self, given: Sequence[Tensor], own: Sequence[Tensor]) -> None:
        """Moves each input for which the graph, pointed at the caller's, gives the same bits with NaN in its own."""

        def effects() -> list[Tensor]:
            spared = [tensor.clone() if at in self.written else tensor for at, tensor in enumerate(given)]
            return tensors_in(pytree.tree_leaves(self(spared))) + [spared[at] for at in self.written]

        def move(group: list[int]) -> None:
            self.moved += group
            for at in group:
                self.copies.pop(at).fill_(torch.nan)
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
                if address % _ALIGNMENT or at in self.relaid:
                    used = used | {at: given[at].clone()}
                    addresses[at] = used[at].data_ptr()
            self.relocations.point_at(addresses)
        _copy([(copy, given[at]) for at, copy in self.copies.items()])
        self.graph.replay()
        if self.written:
            _copy([(given[at], used[at]) for at in self.written if at in used])
            torch.autograd.graph.increment_version([given[at] for at in self.written])
        results = [
            given[self.handed_back[place]] if place in self.handed_back
            else output.clone() if isinstance(output, Tensor) else output
            for place, output in enumerate(self.outputs)
        ]  # fmt: skip
        return results[0] if self.structure.is_leaf() else self.structure.unflatten(results)


def graphed(function: Callable[..., Any], updates: bool = False) -> Callable[..., Any]:
    """For a function called at one signature, that leaves its inputs alone unless it `updates` them.

    The graph is pointed at each call's inputs, or else they are copied in. Outputs are copied out, for the caller.
    """
    captures: dict[tuple[int, int, int], _Capture] = {}

    @functools.wraps(function)
    def replay(*inputs: Any) -> Any:
        given, device = tensors_in(inputs), torch._C._cuda_getDevice()
        if torch.cuda.is_current_stream_capturing() or (updates and share_memory(given)):
            return function(*inputs)
        owner = (threading.get_ident(), device, torch._C._cuda_getCurrentRawStream(device))
        if owner not in captures:
            with torch.inference_mode(False), torch.no_grad():  # its copies serve calls in any mode
                captures[owner] = _Capture(function, inputs, updates)
        return captures[owner](given)

    return replay


graphed_with_updates = functools.partial(graphed, updates=True)
