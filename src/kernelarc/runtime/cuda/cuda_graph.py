"""Replays a function's launches as one CUDA graph."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.copies import Copier, Results
from ..dispatch.tree import distinct_elements, picker, share_memory, strided_copy, tensors_in
from ..torch_compat import pools
from ..torch_compat.core import current_device, fp32_precision, is_dry_run, pytree
from ..torch_compat.streams import current_raw_stream
from .large_outputs import LargeOutput, large_outputs
from .relocation import NotRelocatable, Relocations
from .streams import stream_beside

_ALIGNMENT = 256  # bytes
_NAN_BYTE = 0xFF  # in every float format
_MOST_CAPTURES = 256  # of one function on one stream, each for one set of weights
_CAPTURED_AT_ONCE = 2  # later sets of weights wait for their second call, which may never come
_IDLE_CALLS = 1 << 13  # after which a capture gives way to a new one


def _can_move(tensor: Tensor) -> bool:
    """Only what can hold NaN, with which a relocation is tried."""
    return tensor.is_cuda and tensor.is_floating_point() and tensor.itemsize > 1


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


def _addresses(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, tensors))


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


class _Capture:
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
        copies = _with_copies(inputs, weights)
        own = tensors_in(copies)
        function(*copies)  # compilation and lazy set-up cannot be captured
        self.graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(self.graph, pool, stream_beside(torch.cuda.current_stream()), "thread_local"):
            held, self.structure = pytree.tree_flatten(function(*copies))
        self.graph.instantiate()
        outputs = pools.borrowed_tensors(held, kept=own)
        large = [output for output in large_outputs(self.graph, outputs) if _can_move(output.tensor)]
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
        """Moves each tensor for which the graph, pointed elsewhere, gives the same bits with NaN in its own memory."""
        movable = {at: copy for at, copy in self.copies.items() if _can_move(copy)}
        movable |= {at: output.segment for at, output in memory.large.items()}
        moved: list[int] = []

        def effects() -> list[Tensor]:
            spared = [strided_copy(tensor) if at in self.written else tensor for at, tensor in enumerate(given)]
            return tensors_in(pytree.tree_leaves(self(spared))) + [spared[at] for at in self.written]

        def can_move(group: list[int]) -> bool:
            for at in group:
                distinct_elements(movable[at]).fill_(_NAN_BYTE if at in memory.large else torch.nan)
            self._arrange(memory, moved + group)
            try:
                is_equal = all(map(torch.equal, effects(), expected))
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

        if movable and all(map(torch.equal, expected := effects(), effects())):
            with contextlib.suppress(NotRelocatable):
                self.relocations = Relocations(self.graph, movable)
                if group := list(filter(is_worth_moving, movable)):
                    move([group])

    def _point_at_inputs(self, given: Sequence[Tensor]) -> dict[int, Tensor]:
        """Returns the copies that stand in for misaligned ones, since kernels were chosen for a new tensor."""
        addresses = _addresses(self._moved_in(given))
        if addresses == self._moved_addresses:
            return {}
        aligned = {at: strided_copy(given[at]) for at in self.moved if given[at].data_ptr() % _ALIGNMENT}
        self._moved_addresses = ()
        self.relocations.point_at({at: aligned.get(at, given[at]).data_ptr() for at in self.moved})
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


class _Captures:
    """Those of one function on one stream. Several models, or the layers of one, each get their own for their weights.

    Pointing one graph at other weights would take longer than launching its kernels from Python.
    """

    def __init__(self, function: Callable[..., Any], written: list[int], weights: set[int]) -> None:
        self._function = function
        self._written = written
        self._weights = weights.difference(written)
        self._weights_in = picker(sorted(self._weights))
        self._by_weights: dict[tuple[int, ...], _Capture] = {}
        self._seen: set[int] = set()  # hashes of the weights' addresses, in calls that had no capture
        self._calls = 0
        self._lock = threading.Lock()  # for their one pool, from pointing a graph to copying its outputs out
        self._thread = threading.get_ident()  # of the last call

    def ready_for(self, given: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any] | None:
        capture = self._by_weights.get(_addresses(self._weights_in(given)))
        return functools.partial(self._replay, capture) if capture else None

    def _replay(self, capture: _Capture, given: Sequence[Tensor]) -> Any:
        with self._lock:
            if self._thread != threading.get_ident():
                self._thread = threading.get_ident()
                torch.cuda.current_stream().query()  # gives a new thread its context
            self._calls += 1
            capture.last_call = self._calls
            return capture(given)

    def first_call(self, inputs: tuple[Any, ...], given: Sequence[Tensor]) -> Any:
        """Makes a call whose weights have no capture yet."""
        addresses = _addresses(self._weights_in(given))
        with self._lock:
            self._calls += 1
            if addresses not in self._by_weights and self._is_worth_a_capture(addresses):
                self._capture(addresses, inputs)
            capture = self._by_weights.get(addresses)
        return self._replay(capture, given) if capture else self._function(*inputs)

    def _is_worth_a_capture(self, addresses: tuple[int, ...]) -> bool:
        if len(self._by_weights) >= _MOST_CAPTURES:
            oldest = min(self._by_weights, key=lambda key: self._by_weights[key].last_call)
            if self._calls - self._by_weights[oldest].last_call < _IDLE_CALLS:
                return False
            del self._by_weights[oldest]
        if len(self._by_weights) < _CAPTURED_AT_ONCE or hash(addresses) in self._seen:
            return True
        if len(self._seen) >= _IDLE_CALLS:
            self._seen.clear()
        self._seen.add(hash(addresses))
        return False

    def _capture(self, addresses: tuple[int, ...], inputs: tuple[Any, ...]) -> None:
        pool = next((capture.graph.pool() for capture in self._by_weights.values()), None)
        with torch.inference_mode(False), torch.no_grad():  # its copies serve calls in any mode
            self._by_weights[addresses] = _Capture(self._function, inputs, self._written, self._weights, pool)


def _owner() -> tuple[Any, ...]:
    """A graph serves one stream. Whether products may round to TF32 decides the kernels that it holds."""
    device = current_device()
    precisions = (fp32_precision("cuda", "matmul"), fp32_precision("cuda", "conv"))
    return device, current_raw_stream(device), precisions


def graphed(
    function: Callable[..., Any], updates: bool = False, state_in: Callable[..., list[Tensor]] | None = None
) -> Callable[..., Any]:
    """For a function called at one signature, that leaves its inputs alone unless it `updates` them.

    `state_in` picks the updated ones from its arguments. Otherwise a run on copies of them all finds out.
    Weights are read in place. The graph is pointed at each call's other inputs, or else they are copied in.
    Outputs belong to the caller, and share memory as the function's own do.
    """
    captures: dict[tuple[Any, ...], _Captures] = {}

    def written_in(inputs: tuple[Any, ...]) -> list[int]:
        if state_in is None:
            with torch.inference_mode(False), torch.no_grad():
                return _updated_by(function, inputs) if updates else []
        state = set(map(id, state_in(*inputs)))
        return [at for at, tensor in enumerate(tensors_in(inputs)) if id(tensor) in state]

    @functools.wraps(function)
    def replay(*inputs: Any) -> Any:
        given = tensors_in(inputs)
        if is_dry_run() or torch.cuda.is_current_stream_capturing() or (updates and share_memory(given)):
            return function(*inputs)
        if capture := ready_for(given):
            return capture(given)
        # A kernel gets a number from the host by value, and a graph would keep the first.
        if not all(tensor.is_cuda for tensor in given):
            return function(*inputs)
        owner = _owner()
        if owner not in captures:
            captures.setdefault(owner, _Captures(function, written_in(inputs), _weights_among(inputs)))
        return captures[owner].first_call(inputs, given)

    def ready_for(given: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any] | None:
        """For a caller that has the inputs' tensors in a row already, and knows that no updated one overlaps."""
        own = None if torch.cuda.is_current_stream_capturing() else captures.get(_owner())
        return own.ready_for(given) if own else None

    vars(replay)["shortcut"] = (replay, ready_for)  # with its owner, since a decorator would copy it
    return replay


graphed_with_updates = functools.partial(graphed, updates=True)


def graphed_with_state(state_in: Callable[..., list[Tensor]]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return functools.partial(graphed, updates=True, state_in=state_in)
