"""Copies a call's inputs into a CUDA graph's memory and its results out of it, in few launches."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from ..torch_compat.core import foreach_copy
from .tree import distinct_elements, picker, reach

# One launch for many tensors gives each block 64k elements, which takes as long as several launches.
_SMALL = 4096  # elements
_FEWEST_SMALL = 2
_FEWEST_LARGE = 8


class Copier:
    """Copies tensors that are laid out like these. Dense ones of one dtype share a launch."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        alike = collections.defaultdict[Any, list[int]](list)
        self._repeating = [at for at, tensor in enumerate(tensors) if 0 in tensor.stride()]
        for at, tensor in enumerate(tensors):
            if tensor.is_cuda and at not in self._repeating and reach(tensor) == tensor.nbytes:
                alike[tensor.dtype, tensor.device].append(at)
        batches = []
        for places in alike.values():
            small = [at for at in places if tensors[at].numel() <= _SMALL]
            if len(places) - len(small) >= _FEWEST_LARGE:
                batches.append(places)
            elif len(small) >= _FEWEST_SMALL:
                batches.append(small)
        self._batches = list(map(picker, batches))
        self._singles = sorted(set(range(len(tensors))).difference(self._repeating, *batches))

    def copy(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        for batch_in in self._batches:
            foreach_copy(batch_in(targets), batch_in(sources))
        for at in self._singles:
            targets[at].copy_(sources[at])
        for at in self._repeating:
            distinct_elements(targets[at]).copy_(distinct_elements(sources[at]))

    def clone(self, sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self._repeating or not self._batches:
            return list(map(torch.clone, sources))
        targets = list(map(torch.empty_like, sources))
        self.copy(targets, sources)
        return targets


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Results:
    """A call's results, in memory that the next call overwrites. `inputs` are those that it was made on."""

    def __init__(self, results: Sequence[Any], inputs: Sequence[torch.Tensor]) -> None:
        self._results = list(results)
        self._alone: list[int] = []  # the places of those that share no memory
        wholes: list[torch.Tensor] = []  # the storages that several results share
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
                self._alone.append(places[0])
            else:
                is_one_tensor = all(results[place] is first for place in places)
                elements = first.untyped_storage().nbytes() // first.itemsize
                whole = first if is_one_tensor else first.as_strided([elements], [1], 0)
                self._note_views(places, len(inputs) + len(wholes), whole)
                wholes.append(whole)
        self._copied = [*wholes, *(results[place] for place in self._alone)]
        self._wholes = len(wholes)
        self._copier = Copier(self._copied)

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
        copies = self._copier.clone(self._copied)
        for place, copy in zip(self._alone, copies[self._wholes :], strict=True):
            results[place] = copy
        if self._views:
            bases = [*inputs, *copies]
            for place, at, layout in self._views:
                base = results[place] = bases[at]
                if layout:
                    shape, strides, offset = layout
                    results[place] = base.as_strided(shape, strides, base.storage_offset() + offset)
        return results
