"""The tensors in a call's inputs and results. Pytree would take as long as a small plan."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def tensors_in(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += tensors_in(value.values() if isinstance(value, dict) else value)
    return found


def outline_of(result: Any, places: Mapping[int, int]) -> Any:
    """With a slice for each tensor, which ends at the place that its id has."""
    if isinstance(result, torch.Tensor):
        return slice(places[id(result)])
    if isinstance(result, dict):
        return {key: outline_of(item, places) for key, item in result.items()}
    return type(result)([outline_of(item, places) for item in result]) if isinstance(result, list | tuple) else result


def maker(outline: Any) -> Callable[[list[Any]], Any]:
    """Of such a result, from the tensors at those places."""
    if isinstance(outline, slice):
        return operator.itemgetter(outline.stop)
    if isinstance(outline, dict):
        keyed = {key: maker(item) for key, item in outline.items()}
        return lambda tensors: {key: make(tensors) for key, make in keyed.items()}
    if isinstance(outline, list | tuple):
        kind = type(outline)
        makers = list(map(maker, outline))
        return lambda tensors: kind([make(tensors) for make in makers])
    return lambda _: outline


def picker(places: Sequence[Any]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Returns a quick function that gives the items at these places, always as a tuple."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda items: tuple([items[place] for place in places])


def addresses_of(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, tensors))


def reach(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.itemsize


def distinct_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of an expanded axis, so that it can be written to."""
    if 0 not in tensor.stride():
        return tensor
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(sizes, tensor.stride())


def strided_copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, on which it depends whether a call gives a view. A clone would close any gaps."""
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    distinct_elements(copy).copy_(distinct_elements(tensor))
    return copy


def share_memory(tensors: Sequence[torch.Tensor]) -> bool:
    """Or lie interleaved. Compiled code takes an update of one input to show in no other."""
    spans = sorted((tensor.data_ptr(), reach(tensor)) for tensor in tensors if tensor.numel())
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))
