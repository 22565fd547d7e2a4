"""One CUDA graph of a function, and how a call's tensors reach it: by their addresses, or else as copies."""

import contextlib
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.copies import Copier, Results
from ..dispatch.tree import addresses_of, distinct_elements, picker, strided_copy, tensors_in
from ..torch_compat import pools
from ..torch_compat.core import pytree
from .agreement import agreement
from .large_outputs import LargeOutput, large_outputs
from .relocation import NotRelocatable, Relocations
from .streams import stream_beside

_ALIGNMENT = 256  # bytes
_NAN_BYTE = 0xFF  # in every float format


def _holds_nan(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.is_floating_point() and tensor.itemsize > 1


def _is_running_counter(state: Tensor) -> bool:
    """Zero can poison it safely, since that is where it began. Any other integer could be an index out of bounds."""
    return state.is_cuda and state.dtype in (torch.int32, torch.int64) and state.numel() == 1 and bool(state)


def with_copies(inputs: tuple[Any, ...], kept: Container[int]) -> tuple[Any, ...]:
    """Returns the inputs with a copy for each tensor, except at the `kept` positions."""
    positions = itertools.count()

    def copy(tensor: Tensor) -> Tensor:
        return tensor if next(positions) in kept else strided_copy(tensor)

    copied: tuple[Any, ...] = pytree.tree_map_only(Tensor, copy, inputs)
    return copied


class _Memory(NamedTuple):
    """What a graph was captured on. Only what it still uses is kept after its relocation."""

    inputs: list[Tensor]
    weights: set[int]
    outputs: list[Any]
    large: dict[int, LargeOutput]


class _Transfer:
    """Copies between the graph's own tensors and the caller's at the same positions."""

    def __init__(self, own: dict[int, Tensor]) -> None:
        self._own = list(own.values())
        self._callers_in = picker(list(own))
        self._copier = Copier(self._own)

    def take_from(self, given: Sequence[Tensor]) -> None:
        self._copier.copy(self._own, self._callers_in(given))

    def give_to(self, given: Sequence[Tensor]) -> None:
        self._copier.copy(self._callers_in(given), self._own)


class Capture:
    """Inputs are known by their positions among all tensors, and large outputs by the positions after those.

    The graph reads the `weights` where they lie now.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: tuple[Any, ...],
        written: list[int],
        weights: set[int],
        pool: Any = None,
    ) -> None:
        """It keeps nothing in the `pool` between calls, so other captures may share that."""
        self.written = written
        self._written_in = picker(written)
        self.last_call = 0
        copies = with_copies(inputs, weights)
        own = tensors_in(copies)
        function(*copies)  # compilation and lazy set-up cannot be captured
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self.graph, pool, stream_beside(torch.cuda.current_stream()), "thread_local"):
            held, self.structure = pytree.tree_flatten(function(*copies))
        self.graph.instantiate()
        outputs = pools.borrowed_tensors(held, kept=own)
        large = [output for output in large_outputs(self.graph, outputs) if _holds_nan(output.tensor)]
        memory = _Memory(own, weights, outputs, dict(enumerate(large, len(own))))
        self._arrange(memory, [])
        self._relocate(tensors_in(inputs), memory)

    def _arrange(self, memory: _Memory, moved: Sequence[int]) -> None:
        """Prepares for calls that point the graph at the `moved` tensors, and copy all others in or out."""
        self.moved = [at for at in moved if at not in memory.large]
        self._moved_in = picker(self.moved)
        self._moved_addresses: tuple[int, ...] = ()  # at which the graph is pointed
        self.moved_outputs = {at: output for at, output in memory.large.items() if at in moved}
        spared = memory.weights.union(moved)
        self.copies = {at: copy for at, copy in enumerate(memory.inputs) if at not in spared}
        self._copied_in = _Transfer(self.copies)
        self._copied_back = _Transfer({at: self.copies[at] for at in self.written if at in self.copies})
        bases = [*memory.inputs, *(output.tensor for output in self.moved_outputs.values())]
        self._results = Results(memory.outputs, bases)

    def _relocate(self, given: Sequence[Tensor], memory: _Memory) -> None:
        """Moves each tensor for which the graph, pointed elsewhere, gives the same results with its copy poisoned."""
        poisons: dict[int, float] = {at: torch.nan for at, copy in self.copies.items() if _holds_nan(copy)}
        poisons |= {at: 0 for at in self.written if _is_running_counter(given[at])}
        movable = {at: self.copies[at] for at in poisons}
        movable |= {at: output.segment for at, output in memory.large.items()}
        poisons |= dict.fromkeys(memory.large, _NAN_BYTE)
        moved: list[int] = []

        def effects() -> list[Tensor]:
            spared = [strided_copy(tensor) if at in self.written else tensor for at, tensor in enumerate(given)]
            return tensors_in(pytree.tree_leaves(self(spared))) + [spared[at] for at in self.written]

        agrees = agreement(effects(), effects()) if movable else None
        if agrees is None:
            return

        def can_move(group: list[int]) -> bool:
            for at in group:
                distinct_elements(movable[at]).fill_(poisons[at])
            self._arrange(memory, moved + group)
            try:
                is_equal = agrees(effects())
            except NotRelocatable:
                return False
            # New memory may hold the right values already, from the run before.
            return is_equal and all(movable[at].min() == _NAN_BYTE for at in group if at in memory.large)

        def move(groups: list[list[int]]) -> None:
            for group in groups:
                if can_move(group):
                    moved.extend(group)
                    continue
                self._arrange(memory, moved)
                with contextlib.suppress(NotRelocatable):
                    self.relocations.point_at({at: movable[at].data_ptr() for at in group})
                if half := len(group) // 2:
                    groups += [group[:half], group[half:]]

        def is_worth_moving(at: int) -> bool:
            if at in self.relocations.pinned:
                return False
            return at not in memory.large or self.relocations.count_kernels(at) <= memory.large[at].most_kernels

        with contextlib.suppress(NotRelocatable):
            self.relocations = Relocations(self.graph, movable)
            if group := list(filter(is_worth_moving, movable)):
                move([group])

    def _point_at_inputs(self, given: Sequence[Tensor]) -> dict[int, Tensor]:
        """Returns the copies that stand in for misaligned ones, since kernels were chosen for a new tensor."""
        addresses = addresses_of(self._moved_in(given))
        if addresses == self._moved_addresses:
            return {}
        places = dict(zip(self.moved, addresses, strict=True))
        aligned = {at: strided_copy(given[at]) for at, address in places.items() if address % _ALIGNMENT}
        self._moved_addresses = ()
        self.relocations.point_at(places | {at: copy.data_ptr() for at, copy in aligned.items()})
        if not aligned:
            self._moved_addresses = addresses
        return aligned

    def __call__(self, given: Sequence[Tensor]) -> Any:
        # Kernels are pointed before any launch, or the device would wait in the midst of the call.
        aligned = self._point_at_inputs(given)
        made = {at: output.new() for at, output in self.moved_outputs.items()}
        if made:
            self.relocations.point_at({at: tensor.data_ptr() for at, tensor in made.items()})
        self._copied_in.take_from(given)
        self.graph.replay()
        for at, tensor in made.items():
            self.moved_outputs[at].clear_spare_room(tensor)
        if self.written:
            self._copied_back.give_to(given)
            for at in aligned.keys() & self.written:
                distinct_elements(given[at]).copy_(distinct_elements(aligned[at]))
            torch.autograd.graph.increment_version(self._written_in(given))
        results = self._results.for_the_caller([*given, *made.values()] if made else given)
        return results[0] if self.structure.is_leaf() else self.structure.unflatten(results)
