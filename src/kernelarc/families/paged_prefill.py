"""A reference with the signature of paged attention as one call of that kernel."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.ir import Kernel
from kernelarc.compiler.patterns.binding import Family, Guess, Reading, bound_move
from kernelarc.compiler.patterns.probe import HOST, Probe
from kernelarc.compiler.program import Interface
from kernelarc.device.target import Target
from kernelarc.kernels.attention import paged, paged_hopper, plain
from kernelarc.ops import attention as operators
from kernelarc.ops.attention import check_paged, empty_paged_results
from kernelarc.ops.dispatch import HALVES
from kernelarc.problem.recipe import Knobs
from kernelarc.runtime.torch_compat.core import pytree

_BLOCKS = {"block_q": [16, 64, 128], "block_k": [32, 64, 128], "stages": [2, 3, 4]}
_HOPPER = paged.Config(64, 64, 2, hopper=True)
_USUAL = [paged.Config(*blocks) for blocks in ((64, 64, 2), (128, 128, 3), (64, 32, 2), (16, 64, 2))]
_CACHES = ("k_cache", "v_cache")
# Each request's queries and pages. A reference may refuse the second batch, in which some queries see no key.
_PROBES = (((2, 5), (3, 3), (1, 2)), ((4, 1), (0, 2), (2, 0)))
_PROBED_PAGES = 12
_MOST_PROBED_KEYS = 3 << 16
_LARGEST_MARK = 1 << 14  # which FP16 holds


def _shapes(scale: float | Tensor | None, **tensors: Any) -> tuple[Tensor, Tensor]:
    check_paged(**tensors)
    if tensors["q"].dtype not in HALVES or not paged.covers(tensors["q"], tensors["k_cache"], tensors["kv_indices"]):
        raise ValueError("the kernel does not cover these inputs")
    return empty_paged_results(tensors["q"])


def _options(knobs: Knobs, given: dict[str, Any], target: Target) -> dict[str, Any] | None:
    block_q, block_k, stages = (int(str(knobs[name])) for name in _BLOCKS)
    config = paged.Config(block_q, block_k, stages, bool(knobs["hopper"]))
    is_too_wide = given["qo_indptr"] is not None and given["q"].shape[2] > paged_hopper.LARGEST_SIZE
    if config.hopper and (config != _HOPPER or is_too_wide):
        return None  # those kernels have one tiling
    fits = config.shared_bytes(given["q"].shape[2]) <= target.shared_memory
    return {"config": config} if fits else None


def _ragged(requests: tuple[tuple[int, int], ...], like: dict[str, Any]) -> dict[str, Tensor]:
    """With the heads and the page size of `like`, on which a reference may insist."""
    generator = torch.Generator().manual_seed(0)
    page = like["k_cache"].shape[1]
    queries = [1 if like["qo_indptr"] is None else count for count, _ in requests]
    pages = [count for _, count in requests]
    rows = {"q": sum(queries)} | dict.fromkeys(_CACHES, _PROBED_PAGES)
    return {name: torch.randn(count, *like[name].shape[1:], generator=generator) for name, count in rows.items()} | {
        "qo_indptr": torch.tensor([0, *itertools.accumulate(queries)]),
        "kv_indptr": torch.tensor([0, *itertools.accumulate(pages)]),
        "kv_indices": torch.randperm(_PROBED_PAGES, generator=generator)[: sum(pages)],
        "last_page_len": 1 + 2 * torch.arange(len(requests)) % page,
        "scale": torch.tensor(0.125),
    }


def _one_long_request(queries: int, requests: int, listed: int, pages: int, like: dict[str, Any]) -> dict[str, Tensor]:
    """The first request has all the listed pages but one for each other. Queries weigh all keys alike.

    Pages 0, 1, 2, 4 and so on of the list have large values, which a sliding window would miss.
    """
    k_cache = torch.zeros(pages, *like["k_cache"].shape[1:], dtype=like["k_cache"].dtype)
    v_cache = torch.zeros_like(k_cache)
    v_cache[-1] = min(listed, _LARGEST_MARK)
    positions = torch.arange(listed)
    page_offsets = (listed - requests + torch.arange(requests + 1)).clamp(min=0)
    page_offsets[0] = 0
    return {
        "q": torch.ones(queries, *like["q"].shape[1:], dtype=like["q"].dtype),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "qo_indptr": torch.arange(requests + 1) * queries // requests,
        "kv_indptr": page_offsets,
        "kv_indices": torch.where(positions & (positions - 1) == 0, pages - 1, 0),
        "last_page_len": torch.full([requests], k_cache.shape[1]),
        "scale": torch.tensor(0.125),
    }


def _at_its_own_sizes(like: dict[str, Any]) -> dict[str, Tensor]:
    requests = max(len(like["kv_indptr"]) - 1, 1)
    return _one_long_request(len(like["q"]), requests, len(like["kv_indices"]), max(len(like["k_cache"]), 1), like)


def _longest(guess: Guess, interfaces: list[Interface]) -> tuple[Interface, dict[str, Any]]:
    """The shape that lists the most pages, and its arguments."""
    shapes = [(interface, guess.arguments(pytree.tree_leaves(interface.inputs))) for interface in interfaces]
    return max(shapes, key=lambda shape: len(shape[1]["kv_indices"]))


def _sees_every_key(guess: Guess, interfaces: list[Interface], device: torch.device) -> bool:
    """Whether the reference agrees on one query over all the pages that any shape lists, or cannot be asked."""
    interface, given = _longest(guess, interfaces)
    listed = min(len(given["kv_indices"]), _MOST_PROBED_KEYS // given["k_cache"].shape[1])
    draw = functools.partial(_one_long_request, 1, 1, max(listed, 1), 2)
    return not Probe(interface, draw, plain.paged_attention, 0.02, device).mismatch(guess)


def _sift(guesses: list[Guess], interfaces: list[Interface], target: Target) -> list[Guess]:
    """Those that agree on ragged batches, if any does; else those that the reference could not be asked about.

    The guard never varies offsets. Where a workload has as many keys as queries, it could not tell the two sets of
    offsets apart, or a mask aligned at the start from one aligned at the end. Other data of the same shapes would.
    """
    # A base needs a logarithm.
    guesses = [guess for guess in guesses if 1 in guess.results or not guess.reading.options]
    draws = [functools.partial(_ragged, requests) for requests in _PROBES]
    # A wrong guess may take offsets for pages. So only one that agrees on the CPU goes to the device.
    probes = [Probe(interfaces[0], draw, plain.paged_attention, 0.05, HOST) for draw in draws]
    found = [{probe.mismatch(guess) for probe in probes} - {None} for guess in guesses]
    if agreeing := [guess for guess, shares in zip(guesses, found, strict=True) if shares == {0}]:
        return [guess for guess in agreeing if _sees_every_key(guess, interfaces, target.device)]
    # An integer may be a size, and then the small batches were no valid input.
    has_sizes = any(type(leaf) is int for leaf in pytree.tree_leaves(interfaces[0].inputs))
    unasked = [guess for guess, shares in zip(guesses, found, strict=True) if has_sizes or not shares]
    if not unasked:
        return []
    probe = Probe(_longest(unasked[0], interfaces)[0], _at_its_own_sizes, plain.paged_attention, 0.02, HOST)
    return [guess for guess in unasked if not probe.mismatch(guess)]


_FAMILY = Family(
    Kernel("kernels.attention.paged", "attention", operators.PAGED_PREFILL),
    {
        "q": 3,
        "k_cache": 4,
        "v_cache": 4,
        "qo_indptr": 1,
        "kv_indptr": 1,
        "kv_indices": 1,
        "scale": 0,
        "last_page_len": 1,
    },
    ("out", "lse"),
    _shapes,
    readings=(
        Reading(),
        Reading("ln", {"natural_log": True}),
        Reading("heads first", swapped=_CACHES),
        Reading("heads first ln", {"natural_log": True}, _CACHES),
    ),
    knobs=lambda target: {**_BLOCKS, "hopper": [False, True] if target.is_hopper else [False]},
    priors=lambda target: [config._asdict() for config in ([_HOPPER] if target.is_hopper else []) + _USUAL],
    options=_options,
    sift=_sift,
)
PAGED_PREFILL = bound_move("paged_prefill", "causal attention over a paged cache as one launch", _FAMILY)
