"""Declared ranges of sizes: which axes they are, and where within them to tune and to check."""

import itertools
import keyword
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelarc.problem.errors import InputError
from kernelarc.runtime.dispatch.buckets import tiled
from kernelarc.runtime.gradients import tensors_in, with_tensors

MAX_RANGES = 3
MAX_SIZE = 1 << 30
_RATIO = 8  # between the ends of a bucket, for a lone range
Ranges = Mapping[str, tuple[int, int]]
Axes = Mapping[str, Mapping[int, str]]  # by the path of a tensor, as the user writes them
Inputs = dict[str, Any]
Sizes = dict[str, int]


class Axis(NamedTuple):
    path: str
    number: int
    name: str  # of its range
    surplus: int = 0  # over that range's size, as a mask has over a cache


class Sample(NamedTuple):
    """One workload."""

    example: int
    sizes: Sizes = {}
    bucket: dict[str, tuple[int, int]] = {}
    timed: bool = True
    axes: Sequence[Axis] = ()

    def _shape(self, path: str, tensor: torch.Tensor) -> list[int] | None:
        changed = {axis.number: self.sizes[axis.name] + axis.surplus for axis in self.axes if axis.path == path}
        return [changed.get(number, size) for number, size in enumerate(tensor.shape)] if changed else None

    def input_bytes(self, example: Inputs) -> int:
        """Of the tensors that it resizes."""
        found = tensors_in(example).items()
        return sum(math.prod(self._shape(path, tensor) or [0]) * tensor.itemsize for path, tensor in found)

    def inputs(self, example: Inputs) -> Inputs:
        def resized(path: str, tensor: torch.Tensor) -> torch.Tensor:
            return (
                tiled(tensor, shape, _strides_like(tensor, shape)) if (shape := self._shape(path, tensor)) else tensor
            )

        return {name: with_tensors(resized, value, name) for name, value in example.items()}


def _strides_like(tensor: torch.Tensor, shape: Sequence[int]) -> list[int] | None:
    """In the same order, with the same gaps and broadcasts."""
    if tensor.is_contiguous():
        return None
    strides = [0] * tensor.ndim
    old = 1
    new = 1
    for axis in sorted(range(tensor.ndim), key=lambda axis: (tensor.stride(axis), tensor.shape[axis])):
        if tensor.stride(axis):
            strides[axis] = -(-tensor.stride(axis) * new // old)
            old = tensor.stride(axis) * tensor.shape[axis]
            new = strides[axis] * shape[axis]
    return strides


def read_ranges(dynamic: Any) -> dict[str, tuple[int, int]]:
    usage = 'dynamic is a dict such as {"seq": (1, 8192)}'
    if not isinstance(dynamic, Mapping):
        raise InputError(f"{usage}, not {dynamic!r:.60}")
    if len(dynamic) > MAX_RANGES:
        raise InputError(f"dynamic has {len(dynamic)} ranges, and may have {MAX_RANGES}")
    for name, ends in dynamic.items():
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name == "example":
            raise InputError(f"{usage}, and {name!r:.60} cannot name a range")
        is_pair = isinstance(ends, tuple | list) and len(ends) == 2 and all(type(end) is int for end in ends)
        if not (is_pair and 1 <= ends[0] <= ends[1] <= MAX_SIZE):
            raise InputError(f"the range {name} is two whole numbers, from 1 to 2**30 and in order, not {ends!r:.60}")
    return {name: (ends[0], ends[1]) for name, ends in dynamic.items()}


def kind_of(inputs: Inputs) -> str:
    """The same for examples that differ only in their sizes and values."""
    return repr([with_tensors(lambda _, tensor: (tensor.dtype, tensor.ndim), value, "") for value in inputs.values()])


def varying_axes(examples: Sequence[Inputs]) -> list[list[Axis]]:
    """Grouped by how they change from one example to the next, and as yet unnamed."""
    groups: dict[tuple[int, ...], list[tuple[str, int, int]]] = {}
    found = list(map(tensors_in, examples))
    for path, tensor in found[0].items():
        for number, size in enumerate(tensor.shape):
            if any(steps := tuple(tensors[path].shape[number] - size for tensors in found)):
                groups.setdefault(steps, []).append((path, number, size))
    return [
        [Axis(path, number, "", size - min(size for *_, size in group)) for path, number, size in group]
        for group in groups.values()
    ]


def _usual_axes(example: Inputs, name: str) -> list[Axis]:
    """Every axis as long as the one of the first tensor that the name usually means."""
    tensors = tensors_in(example)
    if (first := next((tensor for tensor in tensors.values() if tensor.ndim), None)) is None:
        return []
    has_features = first.is_floating_point() and first.ndim > 1
    size = first.shape[0 if "batch" in name.lower() else -1 - has_features]
    found = [(path, number) for path, tensor in tensors.items() for number, n in enumerate(tensor.shape) if n == size]
    return [Axis(path, number, name) for path, number in found] if size > 1 else []


def _given_axes(example: Inputs, axes: Axes) -> list[Axis]:
    found = []
    for path, tensor in tensors_in(example).items():
        for number, name in axes.get(path, {}).items():
            if not (type(number) is int and -tensor.ndim <= number < tensor.ndim):
                raise InputError(f"{path} has {tensor.ndim} axes, and no axis {number!r}")
            found.append((path, number % tensor.ndim, name, tensor.shape[number]))
    least = {name: min(size for *_, other, size in found if other == name) for _, _, name, _ in found}
    return [Axis(path, number, name, size - least[name]) for path, number, name, size in found]


def _axes_of(examples: Sequence[Inputs], ranges: Ranges, axes: Axes | None) -> list[Axis]:
    if axes is not None:
        return _given_axes(examples[0], axes)
    if not (groups := varying_axes(examples)):
        found = [axis for name in ranges for axis in _usual_axes(examples[0], name)]
        if len({axis[:2] for axis in found}) < len(found):
            raise InputError(f"the example does not tell {' from '.join(ranges)}: name their axes with `axes`")
        return found
    if len(groups) != len(ranges):
        raise InputError(
            f"the examples' sizes change in {len(groups)} ways, and dynamic has {len(ranges)} ranges: "
            "name their axes with `axes`"
        )
    return [axis._replace(name=name) for name, group in zip(ranges, groups, strict=True) for axis in group]


def _check_axes(axes: Any, examples: Sequence[Inputs], ranges: Ranges) -> None:
    if not (isinstance(axes, Mapping) and all(isinstance(named, Mapping) for named in axes.values())):
        raise InputError(f'axes is a dict such as {{"x": {{1: "seq"}}}}, not {axes!r:.60}')
    paths = dict.fromkeys(path for example in examples for path in tensors_in(example))
    for path, named in axes.items():
        if path not in paths:
            raise InputError(f"axes names {path!r}, and the examples' tensors are {', '.join(paths)}")
        if unknown := [name for name in named.values() if not (isinstance(name, str) and name in ranges)]:
            raise InputError(f"axes names the range {unknown[0]!r}, which dynamic lacks")


def _buckets(low: int, high: int, ratio: int) -> list[tuple[int, int]]:
    """Compilers treat a size of 1 apart."""
    buckets = [(1, 1)] if low == 1 else []
    least = max(low, 2)
    while high >= least:
        start = high // ratio + 1 if high // ratio >= max(2 * least, 32) else least
        buckets.append((start, high))
        high = start - 1
    return sorted(buckets)


def _middle(low: int, high: int) -> int:
    size = 1 << round(math.log2(low * high) / 2)
    return size if low <= size <= high else (low + high) // 2


def _sizes_in(example: Inputs, axes: Sequence[Axis]) -> Sizes:
    tensors = tensors_in(example)
    return {axis.name: tensors[axis.path].shape[axis.number] - axis.surplus for axis in axes}


def _samples_of(number: int, given: Sequence[Sizes], ranges: Ranges, axes: Sequence[Axis]) -> list[Sample]:
    """Each bucket is tuned at one point. It is checked at both ends, and at odd sizes that tiles do not fit."""
    samples = []
    chance = random.Random(0)
    for ends in itertools.product(*(_buckets(*limits, _RATIO ** len(ranges)) for limits in ranges.values())):
        bucket = dict(zip(ranges, ends, strict=True))
        within = [sizes for sizes in given if all(low <= sizes[name] <= high for name, (low, high) in bucket.items())]
        points = [tuple(within[0][name] for name in bucket) if within else tuple(itertools.starmap(_middle, ends))]
        points += zip(*ends, strict=True)
        points += [tuple(min(chance.randint(low, high) | 1, high) for low, high in ends) for _ in ranges]
        for point in dict.fromkeys(points):
            samples.append(Sample(number, dict(zip(bucket, point, strict=True)), bucket, point == points[0], axes))
    return samples


def plan_samples(examples: Sequence[Inputs], ranges: Ranges, axes: Axes | None, is_generated: bool) -> list[Sample]:
    """The timed ones come first."""
    if axes is not None:
        _check_axes(axes, examples, ranges)
    if not ranges:
        return [Sample(number) for number in range(len(examples))]
    if is_generated and len(examples) > 1:
        raise InputError("with dynamic and make_inputs, give one example")
    samples = []
    for kind in _kinds(examples):
        samples += _samples_of(0, [], ranges, ()) if is_generated else _samples_of_kind(kind, ranges, axes)
    if lacking := [name for name in ranges if not any(name in sample.bucket for sample in samples)]:
        raise InputError(f"the examples do not show which axes are {lacking[0]}: give two sizes of it, or `axes`")
    return sorted(samples, key=lambda sample: not sample.timed)


def samples_as_seen(examples: Sequence[Inputs]) -> list[Sample]:
    """With no declared range, a size that changes goes from the least to the most that the examples have."""
    samples: list[Sample] = []
    for kind in _kinds(examples):
        ranges = {}
        for number, group in enumerate(groups := varying_axes(list(kind.values()))):
            seen = [_sizes_in(example, group)[""] for example in kind.values()]
            ranges[f"size_{number}"] = (max(min(seen), 1), max(seen))
        samples += _samples_of_kind(kind, ranges, None) if 0 < len(groups) <= MAX_RANGES else map(Sample, kind)
    return sorted(samples, key=lambda sample: not sample.timed)


def _kinds(examples: Sequence[Inputs]) -> list[dict[int, Inputs]]:
    kinds: dict[str, dict[int, Inputs]] = {}
    for number, example in enumerate(examples):
        kinds.setdefault(kind_of(example), {})[number] = example
    return list(kinds.values())


def _samples_of_kind(kind: Mapping[int, Inputs], ranges: Ranges, axes: Axes | None) -> list[Sample]:
    if not (found := _axes_of(list(kind.values()), ranges, axes)):
        return list(map(Sample, kind))
    given = {number: _sizes_in(example, found) for number, example in kind.items()}
    _require_within(ranges, given)
    largest = max(given, key=lambda number: math.prod(given[number].values()))
    own = {name: ends for name, ends in ranges.items() if name in given[largest]}
    return _samples_of(largest, list(given.values()), own, found)


def _require_within(ranges: Ranges, given: Mapping[int, Sizes]) -> None:
    for number, sizes in given.items():
        for name, size in sizes.items():
            if not ranges[name][0] <= size <= ranges[name][1]:
                raise InputError(f"example {number} has {name} = {size}, outside its range {ranges[name]}")
