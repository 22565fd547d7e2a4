"""Replays a function's launches as one CUDA graph."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Container, Sequence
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
_CAPTURES_ON_WEIGHTS = 2  # then the weights move too often, and are treated as any other input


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


def _weights_among(inputs: Sequence[Any]) -> set[int]:
    """Returns the positions of the tensors that come in a dict, which is how a plan takes its weights."""
    is_weight = [isinstance(one, dict) for one in inputs for _ in tensors_in([one])]
    return set(itertools.compress(itertools.count(), is_weight))


def _with_copies(inputs: tuple[Any, ...], kept: Container[int]) -> tuple[Any, ...]:
    """Returns the inputs with a copy for each tensor, except at the `kept` positions."""
    positions = itertools.count()

    def copy(tensor: Tensor) -> Tensor:
        return tensor if next(positions) in kept else strided_copy(tensor)

    copied: tuple[Any, ...] = pytree.tree_map_only(Tensor, copy, inputs)
    return copied


def _updated_by(function: Callable[..., Any], inputs: tuple[Any, ...]) -> list[int]:
    """Runs it on copies, and returns the positions of those that it wrote to."""
    copies = _with_copies(inputs, ())
    own = tensors_in(copies)
    versions = [copy._version for copy in own]
    function(*copies)
    given = tensors_in(inputs)
    # A batch norm's update leaves the version as it is, and another may leave the values.
    return [at for at, copy in enumerate(own) if copy._version != versions[at] or not copy.equal(given[at])]


class _Capture:
    """Inputs are known by their positions among all tensors. The graph reads the `weights` where they lie now."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...], updates: bool, weights: set[int]) -> None:
        given = tensors_in(inputs)
        self.written = _updated_by(function, inputs) if updates else []
        weights = weights.difference(self.written)
        self._is_weight = [at in weights for at in range(len(given))]
        self._weight_addresses = self._addresses_of_weights(given)
        copies = _with_copies(inputs, weights)
        own = tensors_in(copies)
        function(*copies)  # compilation and lazy set-up cannot be captured
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self.graph, None, stream_beside(torch.cuda.current_stream()), "thread_local"):
            outputs, self.structure = pytree.tree_flatten(function(*copies))
        self.graph.instantiate()
        self.results = Results(outputs, own)
        self.copies = {at: copy for at, copy in enumerate(own) if at not in weights}  # of the inputs that are copied in
        self.moved: list[int] = []  # and those that the graph is pointed at
        self._relocate(given, own)

    def _addresses_of_weights(self, given: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, itertools.compress(given, self._is_weight)))

    def finds_its_weights(self, given: Sequence[Tensor]) -> bool:
        return self._addresses_of_weights(given) == self._weight_addresses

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

        movable = {at: copy for at, copy in self.copies.items() if _can_move(copy)}
        if movable and all(map(torch.equal, expected := effects(), effects())):
            with contextlib.suppress(NotRelocatable):
                self.relocations = Relocations(self.graph, movable)
                if group := [at for at in movable if at not in self.relocations.pinned]:
                    move(group)

    def __call__(self, given: Sequence[Tensor]) -> Any:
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


def _owner() -> tuple[Any, ...]:
    """A graph serves one thread and stream. Whether products may round to TF32 decides the kernels that it holds."""
    device = current_device()
    precisions = (fp32_precision("cuda", "matmul"), fp32_precision("cuda", "conv"))
    return threading.get_ident(), device, current_raw_stream(device), precisions


def graphed(function: Callable[..., Any], updates: bool = False) -> Callable[..., Any]:
    """For a function called at one signature, that leaves its inputs alone unless it `updates` them.

    Weights are read in place. The graph is pointed at each call's other inputs, or else they are copied in.
    Outputs are copied out for the caller, and share memory as the function's own do.
    """
    captures: dict[tuple[Any, ...], _Capture] = {}
    counts = collections.Counter[tuple[Any, ...]]()

    @functools.wraps(function)
    def replay(*inputs: Any) -> Any:
        given = tensors_in(inputs)
        if torch.cuda.is_current_stream_capturing() or (updates and share_memory(given)):
            return function(*inputs)
        owner = _owner()
        if owner in captures and not captures[owner].finds_its_weights(given):
            del captures[owner]
        if owner not in captures:
            # A kernel gets a number from the host by value, and a graph would keep the first.
            if not all(tensor.is_cuda for tensor in given):
                return function(*inputs)
            weights = _weights_among(inputs) if counts[owner] < _CAPTURES_ON_WEIGHTS else set()
            with torch.inference_mode(False), torch.no_grad():  # its copies serve calls in any mode
                captures[owner] = _Capture(function, inputs, updates, weights)
            counts[owner] += 1
        return captures[owner](given)

    def ready_for(given: Sequence[Tensor]) -> _Capture | None:
        """For a caller that has the inputs' tensors in a row already, and knows that no updated one overlaps."""
        capture = None if torch.cuda.is_current_stream_capturing() else captures.get(_owner())
        return capture if capture and capture.finds_its_weights(given) else None

    vars(replay)["shortcut"] = (replay, ready_for)  # with its owner, since a decorator would copy it
    return replay


graphed_with_updates = functools.partial(graphed, updates=True)
