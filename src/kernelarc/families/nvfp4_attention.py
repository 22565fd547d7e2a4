"""A reference that quantises, and has the signature of attention, as the NVFP4 kernels."""

import itertools
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.ir import Kernel
from kernelarc.compiler.move import KnobValues
from kernelarc.compiler.patterns.binding import Family, Guess, Reading, bound_move
from kernelarc.compiler.patterns.probe import Probe
from kernelarc.compiler.program import Interface
from kernelarc.device.target import Target
from kernelarc.kernels.attention import nvfp4, nvfp4_hopper, plain
from kernelarc.ops import attention as operators
from kernelarc.ops.attention import check_nvfp4, empty_nvfp4_results
from kernelarc.problem.recipe import Knobs

_BLOCKS = {"block_q": [16, 64, 128], "block_k": [32, 64, 128], "stages": [2, 3, 4]}
_USUAL = [nvfp4.Config(*blocks) for blocks in ((64, 64, 2), (128, 64, 3), (64, 32, 3), (16, 32, 2))]
_HOPPER = _USUAL[0]._replace(hopper=True)
_NATIVE = nvfp4.Config(128, 128, 2, native=True)
_FP4_CAPABILITY = 100
_PROBED_LENGTH = 128
# Under 147 / 64, one normal number in twenty is a tie. With 151 / 64, BF16 cannot hold the factor of the scores.
_LARGEST = {"q": 147 / 64, "k": 151 / 64, "v": 147 / 64}
_NOISE = 0.02  # the share of outputs that last bits may change
# A GPU rounds a 0-d FP32 tensor to BF16 before it multiplies a BF16 tensor by it. A CPU does not.
_CONVENTIONS = {"per head": "per_head", "reciprocal": "by_reciprocal", "bf16 factor": "bf16_factor"}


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
    native = [_NATIVE] if target.capability == _FP4_CAPABILITY else []
    return [config._asdict() for config in [*([_HOPPER] if target.is_hopper else []), _USUAL[0], *native, *_USUAL[1:]]]


def _options(knobs: Knobs, given: dict[str, Any], target: Target) -> dict[str, Any] | None:
    block_q, block_k, stages = (int(str(knobs[name])) for name in _BLOCKS)
    config = nvfp4.Config(block_q, block_k, stages, bool(knobs["native"]), bool(knobs["hopper"]))
    if config.hopper and (config != _HOPPER or given["q"].shape[3] > nvfp4_hopper.LARGEST_SIZE):
        return None  # those kernels have one tiling
    if config.native and not (target.capability == _FP4_CAPABILITY and block_q == 128 and block_k >= 64):
        return None
    needed = config.shared_bytes(given["q"].shape[3], 2 if given["mask"] is None else given["mask"].itemsize)
    return {"config": config} if needed <= target.shared_memory else None


def _full_of_ties(like: dict[str, Any]) -> dict[str, Tensor]:
    """Every other head is halved, which changes its scale but not its ties."""
    generator = torch.Generator().manual_seed(0)
    made = {}
    for name, largest in _LARGEST.items():
        _, heads, _, size = like[name].shape
        drawn = torch.randn(1, heads, _PROBED_LENGTH, size, generator=generator).clamp(-largest, largest)
        made[name] = drawn * torch.where(torch.arange(heads) % 2 == 0, 1, 0.5)[:, None, None]
    if like["mask"] is not None:
        _, heads, *sides = like["mask"].shape
        made["mask"] = torch.zeros(1, heads, *(1 if side == 1 else _PROBED_LENGTH for side in sides))
    return made


def _sift(guesses: list[Guess], interfaces: list[Interface], target: Target) -> list[Guess]:
    """The closest first. A wrong way to round passes on many draws, so the guard might never find it out."""
    if not interfaces[0].quantises:  # under a loose tolerance plain attention would pass as FP4, which nobody asked for
        return []
    probe = Probe(interfaces[0], _full_of_ties, plain.nvfp4_attention, 0.0, target.device)
    shares = [probe.mismatch(guess) for guess in guesses]
    answered = [(guess, share) for guess, share in zip(guesses, shares, strict=True) if share is not None]
    answered.sort(key=lambda pair: pair[1])
    if not answered:
        return guesses
    if not target.is_present:  # the card may round otherwise than the CPU that stands in for it
        return [guess for guess, _ in answered]
    return [guess for guess, share in answered if share <= answered[0][1] + _NOISE]


def _readings() -> list[Reading]:
    readings = []
    for choices in itertools.product((False, True), repeat=len(_CONVENTIONS)):
        name = " ".join(itertools.compress(_CONVENTIONS, choices))
        readings.append(Reading(name, dict(zip(_CONVENTIONS.values(), choices, strict=True))))
    return readings


_FAMILY = Family(
    Kernel("kernels.attention.nvfp4", "attention", operators.NVFP4_ATTENTION),
    {"q": 4, "k": 4, "v": 4, "mask": 4, "scale": 0},
    ("out", "weights"),
    _shapes,
    readings=_readings(),
    knobs=_knobs,
    priors=_priors,
    options=_options,
    sift=_sift,
)
NVFP4_ATTENTION = bound_move("nvfp4_attention", "attention on NVFP4 operands, quantised inside its two passes", _FAMILY)
