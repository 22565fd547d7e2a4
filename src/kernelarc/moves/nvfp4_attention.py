"""A reference that quantises, and has the signature of attention, as the NVFP4 kernels."""

from typing import Any

import torch
from torch import Tensor

from kernelarc.gpu.target import Target
from kernelarc.kernels.attention import nvfp4, nvfp4_hopper, plain
from kernelarc.moves.binding import Family, Guess, Reading, bound_move
from kernelarc.moves.move import KnobValues
from kernelarc.moves.probe import mismatch
from kernelarc.moves.program import Code, Interface, Kernel
from kernelarc.ops.attention import check_nvfp4, empty_nvfp4_results
from kernelarc.store.records import Knobs

_BLOCKS = {"block_q": [16, 64, 128], "block_k": [32, 64, 128], "stages": [2, 3, 4]}
_USUAL = [nvfp4.Config(*blocks) for blocks in ((64, 64, 2), (128, 64, 3), (64, 32, 3), (16, 32, 2))]
_HOPPER, _NATIVE = _USUAL[0]._replace(hopper=True), nvfp4.Config(128, 128, 2, native=True)
_FP4_CAPABILITY = 100
_PROBED_LENGTH, _MOST_TIES = 128, 147 / 64  # under this largest value, one normal number in twenty is a tie


def _shapes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> tuple[Tensor, Tensor]:
    check_nvfp4(q, k, v, mask)
    if isinstance(scale, Tensor) or not q.numel() or q.shape[3] > nvfp4.LARGEST_SIZE:
        raise ValueError("the kernels do not cover these inputs")
    return empty_nvfp4_results(q, k)


def _knobs(target: Target) -> KnobValues:
    offered = {"native": target.capability == _FP4_CAPABILITY, "hopper": target.is_hopper}
    return {**_BLOCKS, **{name: [False, True] if is_offered else [False] for name, is_offered in offered.items()}}


def _priors(target: Target) -> list[Knobs]:
    """The native path has never been run, so it is not the one on which a binding stands or falls."""
    native = [_NATIVE] * (target.capability == _FP4_CAPABILITY)
    return [config._asdict() for config in [*[_HOPPER] * target.is_hopper, _USUAL[0], *native, *_USUAL[1:]]]


def _options(knobs: Knobs, given: dict[str, Any], target: Target) -> dict[str, Any] | None:
    block_q, block_k, stages = (int(str(knobs[name])) for name in _BLOCKS)
    config = nvfp4.Config(block_q, block_k, stages, bool(knobs["native"]), bool(knobs["hopper"]))
    if config.hopper and (config != _HOPPER or given["q"].shape[3] > nvfp4_hopper.LARGEST_SIZE):
        return None  # those kernels have one tiling
    if config.native and not (target.capability == _FP4_CAPABILITY and block_q == 128 and block_k >= 64):
        return None
    needed = config.shared_bytes(given["q"].shape[3], 2 if given["mask"] is None else given["mask"].itemsize)
    return {"config": Code(f"nvfp4.{config!r}")} if needed <= target.shared_memory else None


def _full_of_ties(like: dict[str, Any]) -> dict[str, Tensor]:
    """Every other head is halved, which changes its scale but not its ties."""
    generator, made = torch.Generator().manual_seed(0), {}
    for name in ("q", "k", "v"):
        _, heads, _, size = like[name].shape
        drawn = torch.randn(1, heads, _PROBED_LENGTH, size, generator=generator).clamp(-_MOST_TIES, _MOST_TIES)
        made[name] = drawn * torch.where(torch.arange(heads) % 2 == 0, 1, 0.5)[:, None, None]
    if like["mask"] is not None:
        _, heads, *sides = like["mask"].shape
        made["mask"] = torch.zeros(1, heads, *(1 if side == 1 else _PROBED_LENGTH for side in sides))
    return made


def _sift(guesses: list[Guess], interface: Interface) -> list[Guess]:
    """The closest first: a wrong way to divide passes on most draws, so the guard might find it out only late."""
    if not interface.quantises:  # under a loose tolerance plain attention would pass as FP4, which nobody asked for
        return []
    shares = [mismatch(guess, interface, _full_of_ties, plain.nvfp4_attention, 0.0) for guess in guesses]
    return [guess for guess, _ in sorted(zip(guesses, shares, strict=True), key=lambda pair: pair[1] or 0.0)]


_FAMILY = Family(
    Kernel("kernels.attention.nvfp4", "attention"),
    {"q": 4, "k": 4, "v": 4, "mask": 4, "scale": 0},
    ("out", "weights"),
    _shapes,
    readings=[
        Reading(f"{scope} {division}".strip(), {"per_head": bool(scope), "by_reciprocal": bool(division)})
        for scope in ("", "per head")
        for division in ("", "reciprocal")
    ],
    knobs=_knobs,
    priors=_priors,
    options=_options,
    sift=_sift,
)
NVFP4_ATTENTION = bound_move("nvfp4_attention", "attention on NVFP4 operands, quantised inside its two passes", _FAMILY)
