"""Finds out quickly whether a long reference is worth tracing."""

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, has_free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from kernelarc.compiler.ir import Untraceable
from kernelarc.runtime.torch_compat.core import detect_fake_mode
from kernelarc.runtime.torch_compat.tracing import DataDependentOutputException, DynamicOutputShapeException

MAX_LOOP_NODES = 2000
MAX_VECTORIZED_NODES = 10_000  # of a loop that is traced only so that its turns can be joined
MAX_RECURRENCE_NODES = 3000  # of a loop over time, if one turn can be traced instead
_FEWEST_SLICES = 16  # of one tensor, in a loop over slices
_FEWEST_CALLS_ABREAST = 8  # in such a loop. The layers of a model have about two
_FEWEST_TURNS = 16  # of a loop over time
_ADDITIONS = ("add", "radd", "iadd", "sub", "isub")


class TooLong(Untraceable):
    def __init__(self, limit: int, where: str = "") -> None:
        super().__init__(f"it makes more than {limit} calls{where}")


class LongLoop(TooLong):
    def __init__(self, limit: int) -> None:
        super().__init__(limit, " in a loop over slices")


class LongRecurrence(Exception):
    """It seems to loop over time, and may be traced for one turn. See time_loops."""


class SizedByData(Exception):
    pass


DEPENDS_ON_DATA = (SizedByData, GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)


class Impatient(TorchFunctionMode):
    """Stops a function that makes too many calls, or that would hand a fake tensor's address to a kernel.

    For a trace, it also stops at the first size that depends on data: no graph comes of that, and such calls are slow.
    """

    def __init__(self, limit: int, *, is_a_trace: bool = True) -> None:
        super().__init__()
        self._is_a_trace = is_a_trace
        self._limit = limit
        self._calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr:
            raise Untraceable("it takes a tensor's address, as a kernel does that is not a `torch.library` operator")
        result = self._call(func, args, kwargs or {})
        if isinstance(result, torch.Tensor) or func is torch.Tensor.__setitem__:
            self._calls += 1
        if self._calls > self._limit:
            raise TooLong(self._limit)
        return result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        first = result[0] if isinstance(result, list | tuple) and result else result
        # `torch.cond` and its like have Dynamo trace this method, and it cannot follow the check.
        is_checked = self._is_a_trace and not torch.compiler.is_dynamo_compiling()
        if is_checked and isinstance(first, torch.Tensor) and has_free_unbacked_symbols(first.shape):
            raise SizedByData
        return result


@dataclass
class _Slices:
    """Those of one tensor."""

    seen: set[Hashable] = field(default_factory=set)
    since: int = 0  # the calls before the newest
    longest: int = 0  # the longest chain since the first
    turns: int = 0  # how often that has grown from one to the next


class _Census(Impatient):
    """Follows shapes alone. A call that looks like an earlier one gets that one's result, which is far quicker."""

    def __init__(self, limit: int, loop_limit: int, stops_at_recurrences: bool) -> None:
        super().__init__(limit)
        self._loop_limit = loop_limit
        self._stops_at_recurrences = stops_at_recurrences
        self._results: dict[Hashable, torch.Tensor] = {}
        self._depths: dict[int, int] = {}  # the longest chain of calls to each tensor, by its id
        self._deepest = 0
        self._chains: dict[int, int] = {}  # the same without additions, so that a running sum is no recurrence
        self._all_chains: list[int] = []  # of each call
        self._slices: dict[int, _Slices] = collections.defaultdict(_Slices)
        self._most_slices = 0
        self._most_unbound = 0
        self._is_recurrent = False

    @property
    def loops_over_slices(self) -> bool:
        """Whether it takes one tensor apart, and works on many pieces that do not depend on each other."""
        is_wide = self._most_slices >= _FEWEST_SLICES and self._calls >= _FEWEST_CALLS_ABREAST * self._deepest
        return is_wide and not self._is_recurrent

    @property
    def _loops_over_time(self) -> bool:
        return self._is_recurrent or min(self._most_unbound, self._deepest) >= _FEWEST_TURNS

    def _note_slice(self, whole: torch.Tensor, key: Hashable) -> None:
        slices = self._slices[id(whole)]
        if key in slices.seen:
            return
        longest = max(self._all_chains[slices.since :]) if slices.seen else 0
        slices.turns += longest > slices.longest
        slices.longest = max(slices.longest, longest)
        slices.since = len(self._all_chains) - 1
        slices.seen.add(key)
        self._most_slices = max(self._most_slices, len(slices.seen))
        self._is_recurrent |= slices.turns >= _FEWEST_TURNS

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        tensors: list[torch.Tensor] = []
        key = (function, _outline(args, tensors), _outline(list(kwargs.items()), tensors))
        result = self._results.get(key)
        if result is None:
            result = super()._call(function, args, kwargs)
        chain = max((self._chains.get(id(tensor), 0) for tensor in tensors), default=0)
        if function is torch.Tensor.__setitem__:
            self._chains[id(args[0])] = chain
        if function in (torch.Tensor.unbind, torch.unbind):
            self._most_unbound = max(self._most_unbound, len(result))
        if not isinstance(result, torch.Tensor):
            return result
        # A fake tensor may know its value, and a loop may end on that.
        if all(getattr(tensor, "constant", None) is None for tensor in tensors):
            self._results[key] = result
        depth = 1 + max((self._depths.get(id(tensor), 0) for tensor in tensors), default=0)
        self._depths[id(result)] = depth
        self._deepest = max(self._deepest, depth)
        self._chains[id(result)] = chain + (function.__name__.strip("_") not in _ADDITIONS)
        self._all_chains.append(self._chains[id(result)])
        if function is torch.Tensor.__getitem__:
            self._note_slice(args[0], key)
        if self._calls > self._loop_limit and self.loops_over_slices:
            raise LongLoop(self._loop_limit)
        if self._stops_at_recurrences and self._calls > MAX_RECURRENCE_NODES and self._loops_over_time:
            raise LongRecurrence
        return result


def _outline(item: Any, tensors: list[torch.Tensor]) -> Hashable:
    """Describes an argument, and adds the tensors in it to `tensors`."""
    if isinstance(item, torch.Tensor):
        tensors.append(item)
        return _outline(item.shape, tensors), _outline(item.stride(), tensors), item.dtype
    if isinstance(item, list | tuple):
        return tuple([_outline(part, tensors) for part in item])
    return item.node.expr if isinstance(item, torch.SymInt) else repr(item)


def take_census(
    function: Callable[..., Any],
    fakes: Sequence[torch.Tensor],
    limit: int,
    loop_limit: int,
    stops_at_recurrences: bool = False,
) -> bool:
    """Raises if it clearly makes more calls than it may, or depends on data. Says whether it loops over slices.

    A loop over heads or batches has a lower limit: a family's kernel, or a plan for its body, serves it better
    than an unrolled graph would.
    """
    census = _Census(limit, loop_limit, stops_at_recurrences)
    mode: Any = detect_fake_mode(fakes)
    try:
        with mode, census:
            function(*fakes)
    except (TooLong, LongRecurrence, *DEPENDS_ON_DATA):
        raise
    except Exception:  # the trace will say what is wrong, if anything is
        return False
    return census.loops_over_slices
