"""Runs a reference without data, and records its calls."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelarc.compiler.frontend.trace import fakes_like, like
from kernelarc.runtime.torch_compat.core import detect_fake_mode, pytree
from kernelarc.runtime.torch_compat.tracing import set_grad_enabled

MOST_CALLS = 1_000_000
INDEXING = ("__getitem__", "__setitem__", "select")
# Other calls that give no tensor read data or have effects, which a replay would lack.
_QUERIES = {"__get__", "size", "dim", "ndimension", "numel", "__len__", "is_floating_point"}


class NotRolled(Exception):
    pass


@dataclass(eq=False, slots=True)
class Value:
    fake: Tensor  # shared by all values that look alike
    maker: int  # the place of its call on the tape; -1 for an input
    place: int  # among that call's results
    base: "Value | None" = None  # whose memory it shares

    @property
    def memory(self) -> "Value":
        return self.base or self


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # with a `Value` for each tensor
    operands: list[Value]
    results: list[Value]
    kind: int  # the same for calls that differ only in their tensors' values, and in where they index
    places: tuple[int, ...]  # where they do
    written: list[Value]

    @property
    def name(self) -> str:
        return self.function.__name__


class Tape(NamedTuple):
    inputs: list[Value]
    calls: list[Call]
    returned: Any


class _Outcome(NamedTuple):
    """Of all calls of one kind."""

    kind: int
    returned: Any  # with fakes
    bases: list[int | None]  # for each tensor of that, the operand whose memory it shares
    written: list[int]


def mapped(item: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Far quicker than a pytree."""
    if isinstance(item, kind):
        return function(item)
    if type(item) in (tuple, list):
        return type(item)([mapped(part, kind, function) for part in item])
    return {name: mapped(part, kind, function) for name, part in item.items()} if type(item) is dict else item


def _outline(item: Any, places: list[int] | None) -> Hashable:
    """With `places`, the numbers of an index go there. A slice leaves its width."""
    if type(item) is Value:
        return Value, id(item.fake)
    if type(item) in (tuple, list):
        return type(item), *[_outline(part, places if type(item) is tuple else None) for part in item]
    if places is not None and type(item) is int:
        places.append(item)
        return int
    if places is not None and type(item) is slice and type(item.start) is type(item.stop) is int and not item.step:
        places.append(item.start)
        return slice, item.stop - item.start
    return repr(item)


class _Recorder(TorchFunctionMode):
    """The reference gets empty tensors as handles. A call that looks like an earlier one has that one's outcome."""

    def __init__(self, mode: Any, device: torch.device) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._mode = mode
        self._device = device
        self._values: dict[int, tuple[Tensor, Value]] = {}
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._fakes: dict[Hashable, Tensor] = {}

    def handle(self, value: Value) -> Tensor:
        handle = torch.empty(0, device="meta")
        self._values[id(handle)] = (handle, value)
        return handle

    def value(self, handle: Tensor) -> Value:
        if id(handle) not in self._values:
            raise NotRolled("it holds a tensor of its own")
        return self._values[id(handle)][1]

    def _shared(self, fake: Tensor) -> Tensor:
        """A new one knows no constant's value, which other calls of its kind would not have."""
        key = (tuple(map(int, fake.shape)), fake.stride(), fake.dtype, fake.device)
        if key not in self._fakes:
            with self._mode:
                self._fakes[key] = like(fake, fake.device)
        return self._fakes[key]

    def _first_outcome(self, function: Any, arguments: Any, operands: list[Value]) -> _Outcome:
        with self._mode:
            given = {operand: like(operand.fake, operand.fake.device) for operand in operands}
            fakes = [given[operand] for operand in operands]
            args, kwargs = mapped(arguments, Value, given.__getitem__)
            returned = function(*args, **kwargs)
        results = [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, Tensor)]
        written = [at for at, fake in enumerate(fakes) if fake._version]
        is_reshaped = any(
            (one.shape, one.stride()) != (old.fake.shape, old.fake.stride()) for old, one in given.items()
        )
        is_plain = isinstance(returned, Tensor) or type(returned) in (tuple, list)
        if is_reshaped or not (is_plain if results else written or function.__name__ in _QUERIES):
            raise NotRolled(f"it calls {function.__name__}")
        memories = [fake.untyped_storage() for fake in fakes]
        bases = [next((at for at, one in enumerate(memories) if one is new.untyped_storage()), None) for new in results]
        return _Outcome(len(self._outcomes), mapped(returned, Tensor, self._shared), bases, written)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.calls) > MOST_CALLS or torch.is_autocast_enabled(self._device.type):
            raise NotRolled("it is too long, or uses autocast")
        if function is set_grad_enabled:
            return function(*args)
        operands: list[Value] = []

        def operand(handle: Tensor) -> Value:
            operands.append(self.value(handle))
            return operands[-1]

        arguments = mapped((tuple(args), kwargs or {}), Tensor, operand)
        places: list[int] = []
        name = function.__name__
        indexed = 2 if name == "select" else 1 if name in INDEXING else None
        given = [_outline(item, places if at == indexed else None) for at, item in enumerate(arguments[0])]
        key = (function, *given, _outline(list(arguments[1].items()), None), _clipped(name, arguments[0]))
        if (outcome := self._outcomes.get(key)) is None:
            outcome = self._outcomes[key] = self._first_outcome(function, arguments, operands)
        results: list[Value] = []

        def result(fake: Tensor) -> Tensor:
            base = outcome.bases[len(results)]
            results.append(Value(fake, len(self.calls), len(results), None if base is None else operands[base].memory))
            return self.handle(results[-1])

        returned = mapped(outcome.returned, Tensor, result)
        if results or outcome.written:
            written = [operands[at] for at in outcome.written]
            self.calls.append(Call(function, arguments, operands, results, outcome.kind, tuple(places), written))
        return returned


def index_axes(index: tuple[Any, ...], rank: int) -> list[int]:
    """Returns the axis that each part of a basic index stands at."""
    taken = sum(part is not None and part is not Ellipsis for part in index)
    axes = [0]
    for part in index:
        axes.append(axes[-1] + (rank - taken if part is Ellipsis else part is not None))
    return axes[:-1]


def index_of(name: str, args: Sequence[Any]) -> tuple[Any, ...]:
    if name == "select":
        return (*[slice(None)] * (args[1] % args[0].fake.ndim), args[2])
    return args[1] if type(args[1]) is tuple else (args[1],)


def _clipped(name: str, args: Sequence[Any]) -> Hashable:
    """The widths that the slices of an index really have."""
    index = index_of(name, args) if name in INDEXING[:2] else ()
    if not any(type(part) is slice and part.stop is not None for part in index):
        return None
    if not all(type(part) in (int, slice) or part is None or part is Ellipsis for part in index):
        return repr([part for part in index if type(part) is slice])
    shape = args[0].fake.shape
    pairs = zip(index, index_axes(index, len(shape)), strict=True)
    return tuple(len(range(shape[axis])[part]) for part, axis in pairs if type(part) is slice)


def record(function: Callable[..., Any], inputs: list[Any], device: torch.device) -> Tape:
    leaves, structure = pytree.tree_flatten(inputs)
    fakes = fakes_like([leaf for leaf in leaves if isinstance(leaf, Tensor)], device, None)
    values = [Value(fake, -1, at) for at, fake in enumerate(fakes)]
    recorder = _Recorder(detect_fake_mode(fakes), device)
    handles = map(recorder.handle, values)
    given = pytree.tree_unflatten([next(handles) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)
    with torch.no_grad(), recorder:
        returned = function(*given)
    return Tape(values, recorder.calls, pytree.tree_map_only(Tensor, recorder.value, returned))
