"""A reference with the signature of paged attention as one call of that kernel."""

from typing import Any

from torch import Tensor

from kernelarc.compiler.ir import Kernel
from kernelarc.compiler.patterns.binding import Family, Reading, bound_move
from kernelarc.device.target import Target
from kernelarc.kernels.attention import paged, paged_hopper
from kernelarc.ops import attention as operators
from kernelarc.ops.attention import check_paged, empty_paged_results
from kernelarc.ops.dispatch import HALVES
from kernelarc.problem.recipe import Knobs

_BLOCKS = {"block_q": [16, 64, 128], "block_k": [32, 64, 128], "stages": [2, 3, 4]}
_HOPPER = paged.Config(64, 64, 2, hopper=True)
_USUAL = [paged.Config(*blocks) for blocks in ((64, 64, 2), (128, 128, 3), (64, 32, 2), (16, 64, 2))]
_CACHES = ("k_cache", "v_cache")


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
        Reading("ln", {"natural_log": True}, shows_in="lse"),
        Reading("heads first", swapped=_CACHES),
        Reading("heads first ln", {"natural_log": True}, _CACHES, "lse"),
    ),
    knobs=lambda target: {**_BLOCKS, "hopper": [False, True] if target.is_hopper else [False]},
    priors=lambda target: [config._asdict() for config in ([_HOPPER] if target.is_hopper else []) + _USUAL],
    options=_options,
    offsets=("qo_indptr", "kv_indptr"),
)
PAGED_PREFILL = bound_move("paged_prefill", "causal attention over a paged cache as one call", _FAMILY)
