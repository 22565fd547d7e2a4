"""Replays a function's launches as one CUDA graph."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.tree import addresses_of, picker, share_memory, tensors_in
from ..torch_compat.core import current_device, fp32_precision, is_dry_run
from ..torch_compat.streams import current_raw_stream
from .capture import Capture, with_copies

_MOST_CAPTURES = 256  # of one function on one stream, each for one set of weights
_CAPTURED_AT_ONCE = 2  # later sets of weights wait for their second call, which may never come
_IDLE_CALLS = 1 << 13  # after which a capture gives way to a new one


def _weights_among(inputs: Sequence[Any]) -> set[int]:
    """Returns the positions of the tensors that come in a dict, which is how a plan takes its weights."""
    is_weight = [isinstance(one, dict) for one in inputs for _ in tensors_in([one])]
    return set(itertools.compress(itertools.count(), is_weight))


def _updated_by(function: Callable[..., Any], inputs: tuple[Any, ...]) -> list[int]:
    """Runs it on copies, and returns the positions of those that it wrote to."""
    copies = with_copies(inputs, ())
    own = tensors_in(copies)
    versions = [copy._version for copy in own]
    function(*copies)
    given = tensors_in(inputs)
    # A batch norm's update leaves the version as it is, and another may leave the values.
    return [at for at, copy in enumerate(own) if copy._version != versions[at] or not copy.equal(given[at])]


class _Captures:
    """Those of one function on one stream. Several models, or the layers of one, each get their own for their weights.

    Pointing one graph at other weights would take longer than launching its kernels from Python.
    """

    def __init__(self, function: Callable[..., Any], written: list[int], weights: set[int]) -> None:
        self._function = function
        self._written = written
        self._weights = weights.difference(written)
        self._weights_in = picker(sorted(self._weights))
        self._by_weights: dict[tuple[int, ...], Capture] = {}
        self._seen: set[int] = set()  # hashes of the weights' addresses, in calls that had no capture
        self._calls = 0
        self._lock = threading.Lock()  # for their one pool, from pointing a graph to copying its outputs out
        self._thread = threading.get_ident()  # of the last call

    def ready_for(self, given: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Any] | None:
        capture = self._by_weights.get(addresses_of(self._weights_in(given)))
        return functools.partial(self._replay, capture) if capture else None

    def _replay(self, capture: Capture, given: Sequence[Tensor]) -> Any:
        with self._lock:
            if self._thread != threading.get_ident():
                self._thread = threading.get_ident()
                torch.cuda.current_stream().query()  # gives a new thread its context
            self._calls += 1
            capture.last_call = self._calls
            return capture(given)

    def first_call(self, inputs: tuple[Any, ...], given: Sequence[Tensor]) -> Any:
        """Makes a call whose weights have no capture yet."""
        addresses = addresses_of(self._weights_in(given))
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
            self._by_weights[addresses] = Capture(self._function, inputs, self._written, self._weights, pool)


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
