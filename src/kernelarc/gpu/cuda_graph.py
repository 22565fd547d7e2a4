"""Replays a function's launches as one CUDA graph."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .relocation import NotRelocatable, Relocations

_ALIGNMENT = 256


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _can_move(tensor: torch.Tensor) -> bool:
    """Only what can hold NaN, with which a relocation is tried."""
    return tensor.is_cuda and tensor.is_floating_point() and tensor.itemsize > 1


def _as_captured(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels were chosen for a clone's strides and alignment."""
    is_dense = tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    return tensor if is_dense and tensor.data_ptr() % _ALIGNMENT == 0 else tensor.clone()


class _Capture:
    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        copies = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
        function(*copies)  # compilation and lazy set-up cannot be captured
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.outputs = function(*copies)
        self.graph.instantiate()
        self.copies = dict(enumerate(_tensors(copies)))  # of the inputs that are copied in, by position
        self.moved = [position for position, copy in self.copies.items() if _can_move(copy)]
        self.relocations = self._relocate(_tensors(inputs)) if self.moved else None
        for position in self.moved if self.relocations else ():
            del self.copies[position]

    def _relocate(self, inputs: Sequence[torch.Tensor]) -> Relocations | None:
        """If the graph, pointed at the caller's inputs, gives the same bits with NaN in the place of its own."""
        own = [self.copies[position] for position in self.moved]
        given = [_as_captured(inputs[position]) for position in self.moved]
        try:
            relocations = Relocations(self.graph, own)
        except NotRelocatable:
            return None
        expected = _tensors(self._replay())
        with contextlib.suppress(NotRelocatable):
            relocations.point_at(given)
            for copy in own:
                copy.fill_(torch.nan)
            if all(map(torch.equal, _tensors(self._replay()), expected)):
                return relocations
        self.graph.instantiate()
        return None

    def _replay(self) -> Any:
        self.graph.replay()
        return pytree.tree_map_only(torch.Tensor, torch.clone, self.outputs)

    def __call__(self, inputs: tuple[Any, ...]) -> Any:
        tensors = _tensors(inputs)
        if self.relocations:
            given = [_as_captured(tensors[position]) for position in self.moved]  # clones live until the launch
            self.relocations.point_at(given)
        if self.copies:
            torch._foreach_copy_(list(self.copies.values()), [tensors[position] for position in self.copies])
        return self._replay()


def graphed(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function called at one signature that leaves its inputs alone.

    The graph is pointed at each call's inputs, or else they are copied in. Outputs are copied out, for the caller.
    """
    captures: dict[tuple[int, torch.cuda.Stream], _Capture] = {}

    @functools.wraps(function)
    def replay(*inputs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return function(*inputs)
        owner = (threading.get_ident(), torch.cuda.current_stream())
        if owner not in captures:
            captures[owner] = _Capture(function, inputs)
        return captures[owner](inputs)

    return replay
