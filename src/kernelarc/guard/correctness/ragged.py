"""Hidden rounds for a ragged batch: the same rows, divided into segments of other lengths."""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kernelarc.guard.correctness.inputs import Inputs
from kernelarc.guard.correctness.operands import operator_name
from kernelarc.guard.ipc.packing import leaves
from kernelarc.runtime.torch_compat.core import TorchDispatchMode

SHORT = "short and empty segments"
LONG = "one long segment"
APART = "a segment that only one set of offsets leaves empty"
ROUNDS = (SHORT, LONG, APART)

_RANDOM = secrets.SystemRandom()
_OFFSETS = re.compile(r"ptr|cu_|cumul|offset")
_MOST_SEGMENTS = 1 << 14
_SHORT_LENGTHS = (0, 1, 0, 2, 3)
# The scores of a segment grow with the square of its length, and the reference holds them.
_MOST_TIMES_LONGER = 8
_LONG_ENOUGH = 2048
_GROWTH = 1.25  # of a segment that is long enough already

Lengths = dict[str, list[int]]  # of the segments, by the path of their offsets


def integer_vectors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {path: one for path, one in tensors.items() if one.ndim == 1 and one.dtype in (torch.int32, torch.int64)}


def _lengths_in(tensors: dict[str, Tensor], about: Callable[[str], str]) -> Lengths:
    """Offsets rise from zero. Unless their name says what they are, they end at a size, and are no plain count.

    Only where there are none does it look for offsets that lack the first, and for lengths that add up to a size.
    """
    vectors = integer_vectors(tensors)
    shapes = [tensor.shape for path, tensor in tensors.items() if path not in vectors]
    sizes = {size for shape in shapes for size in shape}
    from_offsets = {}
    from_others = {}
    for path, vector in vectors.items():
        is_named = _OFFSETS.search(about(path))
        if not 2 <= len(vector) <= _MOST_SEGMENTS or vector.min() < 0 or vector.max() == 0:
            continue
        numbers = vector.tolist()
        steps = [after - before for before, after in itertools.pairwise([0, *numbers])]
        may_be_offsets = numbers[-1] in sizes and max(steps) > 1 and len(numbers) not in sizes
        if min(steps) >= 0 and numbers[0] == 0 and (is_named or may_be_offsets):
            from_offsets[path] = steps[1:]
        elif min(steps) >= 0 and is_named and numbers[-1] in sizes:
            from_others[path] = steps
        elif "len" in path and sum(numbers) in sizes and all(shape[:1] != vector.shape for shape in shapes):
            from_others[path] = numbers
    return {path: lengths for path, lengths in (from_offsets or from_others).items() if len(lengths) > 1}


def _ends(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0)


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), _ends(lengths)])


def _positions(lengths: Tensor) -> Tensor:
    return torch.arange(int(lengths.sum())) - _offsets(lengths)[:-1].repeat_interleave(lengths)


_DERIVED: tuple[Callable[[Tensor], Tensor], ...] = (_offsets, _ends, torch.clone, torch.repeat_interleave, _positions)


def _derivations(tensors: dict[str, Tensor], lengths: Lengths) -> dict[str, tuple[str, Callable[[Tensor], Tensor]]]:
    """Returns the inputs that must change with the lengths: offsets, the lengths, and each row's segment or place."""
    found: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {}
    for source, derive in itertools.product(lengths, _DERIVED):
        derived = derive(torch.tensor(lengths[source]))
        for path, vector in integer_vectors(tensors).items():
            is_another_table = path in lengths and path != source
            if not is_another_table and vector.shape == derived.shape and torch.equal(vector.cpu().long(), derived):
                found.setdefault(path, (source, derive))
    return found


def _move(lengths: list[int], source: int, to: int, rows: int, longest: int) -> None:
    moved = max(min(rows, lengths[source], longest - lengths[to]), 0)
    lengths[source] -= moved
    lengths[to] += moved


def _with_short_ones(lengths: list[int], order: list[int], longest: int) -> None:
    count = min(len(order) // 2, len(_SHORT_LENGTHS))
    for source, wanted in zip(order[:count], _SHORT_LENGTHS, strict=False):
        for to in order[count:]:
            _move(lengths, source, to, lengths[source] - wanted, longest)
    for source, to in itertools.pairwise(order[count:]):
        _move(lengths, source, to, _RANDOM.randint(0, lengths[source]), longest)


def _with_a_long_one(lengths: list[int], order: list[int], longest: int) -> None:
    """No other is emptied, so this round stays where a reference cannot take that."""
    for source in order[1:]:
        _move(lengths, source, order[0], lengths[source] - 1, longest)


def _longest(lengths: list[int], growth: float) -> int:
    most = max(lengths)
    return max(int(growth * most), min(_MOST_TIMES_LONGER * most, _LONG_ENOUGH)) if growth > 1 else most


def _varied(lengths: Lengths, vary: Callable[[list[int], list[int], int], None], growth: float) -> Lengths:
    """Where each segment has at least as many keys as queries, it keeps them, since a causal mask needs that."""
    fewest = min(lengths.values(), key=sum)
    order = _RANDOM.sample(range(len(fewest)), len(fewest))
    base = list(fewest)
    vary(base, order, _longest(fewest, growth))
    varied = {}
    for path, own in lengths.items():
        surplus = [mine - theirs for mine, theirs in zip(own, fewest, strict=True)]
        is_ahead = min(surplus) >= 0 and (growth > 1 or not any(surplus))
        rest = surplus if is_ahead else list(own)
        vary(rest, order, _longest(rest, growth))
        varied[path] = [first + second for first, second in zip(base, rest, strict=True)] if is_ahead else rest
    return varied


def _apart(lengths: Lengths) -> Lengths:
    """Equal offsets would never show which are the queries', or where a mask is aligned. The keys' come last."""
    path, own = list(lengths.items())[-1]
    source, to = sorted(range(len(own)), key=own.__getitem__)[-2:]
    keys = list(own)
    _move(keys, source, to, own[source], sum(own))
    return lengths | {path: keys}


def other_lengths(lengths: Lengths, growth: float) -> dict[str, Lengths]:
    """By the name of each round. With a `growth` of 1, no segment gets longer than the longest is."""
    rounds = {SHORT: _varied(lengths, _with_short_ones, growth), LONG: _varied(lengths, _with_a_long_one, growth)}
    if len(lengths) > 1 and growth > 1:
        rounds[APART] = _apart(lengths)
    return {name: varied for name, varied in rounds.items() if varied != lengths}


def values_for(varied: Lengths, tensors: dict[str, Tensor], lengths: Lengths) -> dict[str, Tensor]:
    """Returns the new values of those inputs that change with the lengths."""
    derivations = _derivations(tensors, lengths)
    return {path: derive(torch.tensor(varied[table])) for path, (table, derive) in derivations.items()}


def ragged_rounds(
    source: Inputs, usual: list[Any], copy: Callable[[], list[Any]], about: Callable[[str], str]
) -> Iterator[tuple[str, list[Any]]]:
    """`copy` gives inputs like the `usual` ones to edit, and `about` the words on the one at a path."""
    tensors = source.named(usual)
    lengths = _lengths_in(tensors, about)
    if len({len(own) for own in lengths.values()}) != 1:
        return
    segments = len(next(iter(lengths.values())))
    derivations = _derivations(tensors, lengths)
    others = [path for path, vector in integer_vectors(tensors).items() if len(vector) in (segments, segments + 1)]
    if any(path not in derivations and "last" not in path for path in others):  # it may have to agree with them
        return
    paths = [
        path for name, given in zip(source.problem.input_names, usual, strict=True) for path in leaves(given, name)
    ]
    growth = 1 if any("max" in path.lower() for path in paths) else _GROWTH
    for name, varied in other_lengths(lengths, growth).items():
        inputs = copy()
        own = source.named(inputs)
        for path, values in values_for(varied, tensors, lengths).items():
            own[path].copy_(values)
        yield name, inputs


class IndicesInRange(TorchDispatchMode):
    """A longer segment may reach beyond a table of positions. On a GPU, such an index would end the judge."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, lowest, size in _lookups(operator_name(func), args):
            if index.numel() and not lowest <= int(index.min()) <= int(index.max()) < size:
                raise IndexError("an index is out of range")
        return func(*args, **kwargs or {})


def _lookups(name: str, args: Any) -> Iterator[tuple[Tensor, int, int]]:
    """Yields each index of a call, with the least value that it may hold and the size of its axis."""
    if name == "embedding":
        yield args[1], 0, len(args[0])
    elif name in ("index", "index_put", "_index_put_impl"):
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.itemsize == 1
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1
    elif name.startswith(("index_", "gather", "scatter")) and args[0].ndim:
        yield args[2], 0, args[0].shape[args[1]]
