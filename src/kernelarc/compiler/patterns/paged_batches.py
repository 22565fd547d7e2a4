"""Small paged batches, which tell whether a reference is the attention that its signature suggests."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.patterns.binding import Guess
from kernelarc.compiler.patterns.probe import HOST, Probe
from kernelarc.compiler.program import Interface
from kernelarc.device.target import Target
from kernelarc.runtime.torch_compat.core import pytree

# Each request's queries and pages. A reference may refuse the second batch, in which some queries see no key.
_PROBES = (((2, 5), (3, 3), (1, 2)), ((4, 1), (0, 2), (2, 0)))
_PROBED_PAGES = 12
_MOST_PROBED_KEYS = 3 << 16
_LARGEST_MARK = 1 << 14  # which FP16 holds


def _longest(guess: Guess, interfaces: list[Interface]) -> tuple[Interface, dict[str, Any]]:
    """The shape that lists the most pages, and its arguments."""
    shapes = [(interface, guess.arguments(pytree.tree_leaves(interface.inputs))) for interface in interfaces]
    return max(shapes, key=lambda shape: len(shape[1]["kv_indices"]))


@dataclass(frozen=True)
class PagedProbes:
    """For a definition that takes these tensors, and the offsets, pages and scale of `ops.paged_prefill`."""

    definition: Callable[..., Sequence[Tensor]]
    queries: tuple[str, ...]
    caches: tuple[str, ...]
    values: str  # one of the caches

    def sift(self, guesses: list[Guess], interfaces: list[Interface], target: Target) -> list[Guess]:
        """Those that agree on ragged batches, if any does; else those that the reference could not be asked about.

        Where a workload has as many keys as queries, it cannot tell the two sets of offsets apart, or a mask aligned
        at the start from one aligned at the end. Other data of the same shapes would.
        """
        # A base needs a logarithm.
        guesses = [guess for guess in guesses if 1 in guess.results or not guess.reading.options]
        draws = [functools.partial(self._ragged, requests) for requests in _PROBES]
        # A wrong guess may take offsets for pages. So only one that agrees on the CPU goes to the device.
        probes = [Probe(interfaces[0], draw, self.definition, 0.05, HOST) for draw in draws]
        found = [{probe.mismatch(guess) for probe in probes} - {None} for guess in guesses]
        if agreeing := [guess for guess, shares in zip(guesses, found, strict=True) if shares == {0}]:
            return [guess for guess in agreeing if self._sees_every_key(guess, interfaces, target.device)]
        # An integer may be a size, and then the small batches were no valid input.
        has_sizes = any(type(leaf) is int for leaf in pytree.tree_leaves(interfaces[0].inputs))
        unasked = [guess for guess, shares in zip(guesses, found, strict=True) if has_sizes or not shares]
        if not unasked:
            return []
        probe = Probe(_longest(unasked[0], interfaces)[0], self._at_its_own_sizes, self.definition, 0.02, HOST)
        return [guess for guess in unasked if not probe.mismatch(guess)]

    def _ragged(self, requests: tuple[tuple[int, int], ...], like: dict[str, Any]) -> dict[str, Tensor]:
        """With the heads and the page size of `like`, on which a reference may insist."""
        generator = torch.Generator().manual_seed(0)
        page = like[self.values].shape[1]
        queries = [1 if like["qo_indptr"] is None else count for count, _ in requests]
        pages = [count for _, count in requests]
        rows = dict.fromkeys(self.queries, sum(queries)) | dict.fromkeys(self.caches, _PROBED_PAGES)
        drawn = {name: torch.randn(count, *like[name].shape[1:], generator=generator) for name, count in rows.items()}
        size = sum(like[name].shape[2] for name in self.queries)
        return drawn | {
            "qo_indptr": torch.tensor([0, *itertools.accumulate(queries)]),
            "kv_indptr": torch.tensor([0, *itertools.accumulate(pages)]),
            "kv_indices": torch.randperm(_PROBED_PAGES, generator=generator)[: sum(pages)],
            "last_page_len": 1 + 2 * torch.arange(len(requests)) % page,
            "scale": torch.tensor(0.125 if size <= 256 else 0.0625),
        }

    def _one_long_request(
        self, queries: int, requests: int, listed: int, pages: int, like: dict[str, Any]
    ) -> dict[str, Tensor]:
        """The first request has all the listed pages but one for each other. Queries weigh all keys alike.

        Pages 0, 1, 2, 4 and so on of the list have large values, which a sliding window would miss.
        """
        rows = dict.fromkeys(self.queries, queries) | dict.fromkeys(self.caches, pages)
        drawn = {
            name: torch.zeros(count, *like[name].shape[1:], dtype=like[name].dtype) for name, count in rows.items()
        }
        drawn[self.values][-1] = min(listed, _LARGEST_MARK)
        positions = torch.arange(listed)
        page_offsets = (listed - requests + torch.arange(requests + 1)).clamp(min=0)
        page_offsets[0] = 0
        return drawn | {
            "qo_indptr": torch.arange(requests + 1) * queries // requests,
            "kv_indptr": page_offsets,
            "kv_indices": torch.where(positions & (positions - 1) == 0, pages - 1, 0),
            "last_page_len": torch.full([requests], like[self.values].shape[1]),
            "scale": torch.tensor(0.125),
        }

    def _at_its_own_sizes(self, like: dict[str, Any]) -> dict[str, Tensor]:
        requests = max(len(like["kv_indptr"]) - 1, 1)
        pages = max(len(like[self.values]), 1)
        return self._one_long_request(len(like[self.queries[0]]), requests, len(like["kv_indices"]), pages, like)

    def _sees_every_key(self, guess: Guess, interfaces: list[Interface], device: torch.device) -> bool:
        """Whether the reference agrees on one query over all the pages that any shape lists, or cannot be asked."""
        interface, given = _longest(guess, interfaces)
        listed = min(len(given["kv_indices"]), _MOST_PROBED_KEYS // given[self.values].shape[1])
        draw = functools.partial(self._one_long_request, 1, 1, max(listed, 1), 2)
        return not Probe(interface, draw, self.definition, 0.02, device).mismatch(guess)
