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


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Results:
    """A call's results, in memory that the next call overwrites. `inputs` are those that it was made on."""

    def __init__(self, results: Sequence[Any], inputs: Sequence[torch.Tensor]) -> None:
        self._results = list(results)
        self._alone: list[tuple[int, torch.Tensor]] = []
        self._wholes: list[torch.Tensor] = []  # the storages that several results share
        self._views: list[tuple[int, int, Any]] = []  # a place, the base's among inputs and wholes, and a layout
        groups: dict[int, list[int]] = {}
        for place, result in enumerate(results):
            if isinstance(result, torch.Tensor):
                groups.setdefault(_storage(result), []).append(place)
        given = {_storage(tensor): at for at, tensor in enumerate(inputs)}
        for storage, places in groups.items():
            first = results[places[0]]
            if storage in given:
                self._note_views(places, given[storage], inputs[given[storage]])
            elif len(places) == 1:
                self._alone.append((places[0], first))
            else:
                is_one_tensor = all(results[place] is first for place in places)
                elements = first.untyped_storage().nbytes() // first.itemsize
                whole = first if is_one_tensor else first.as_strided([elements], [1], 0)
                self._note_views(places, len(inputs) + len(self._wholes), whole)
                self._wholes.append(whole)

    def _note_views(self, places: Sequence[int], at: int, base: torch.Tensor) -> None:
        for place in places:
            view = self._results[place]
            if (view.dtype, view.is_conj(), view.is_neg()) != (base.dtype, base.is_conj(), base.is_neg()):
                raise RuntimeError("a graph cannot return a view that reads its memory as other numbers")
            offset = view.storage_offset() - base.storage_offset()
            self._views.append((place, at, None if view is base else (view.shape, view.stride(), offset)))
            self._results[place] = None

    def for_the_caller(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        """Copies that share memory, with each other and with these `inputs`, as the results do."""
        results = list(self._results)
        for place, result in self._alone:
            results[place] = result.clone()
        if self._views:
            bases = [*inputs, *map(torch.clone, self._wholes)]
            for place, at, layout in self._views:
                base = results[place] = bases[at]
                if layout:
                    shape, strides, offset = layout
                    results[place] = base.as_strided(shape, strides, base.storage_offset() + offset)
        return results
