"""A reference with the signature of a mixture of experts' backward pass as the grouped kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.ir import Kernel
from kernelarc.compiler.patterns.binding import Family, Reading, bound_move
from kernelarc.device.target import Target
from kernelarc.kernels.moe import backward
from kernelarc.kernels.moe.expert_blocks import PRECISIONS
from kernelarc.ops import experts
from kernelarc.ops.experts import check_moe, empty_moe_results
from kernelarc.problem.recipe import Knobs

_BLOCKS = {
    "block_f": [64, 128],
    "tile": [32, 64, 128],
    "block_bytes": [128, 256],
    "stages": [3, 4, 5],
    "block_h": [64, 128],
    "block_i": [64, 128],
}
_USUAL = (backward.Config(64, 128, 128, 3, 64, 128), backward.Config(128, 128, 128, 4, 64, 128), backward.Config())
_WEIGHTS = ("gate", "up", "down")


def _shapes(**tensors: Any) -> Sequence[Tensor]:
    check_moe(**tensors)
    if not backward.covers(tensors["expert_indices"], tensors["gate"]):
        raise ValueError("the kernels do not cover these inputs")
    return empty_moe_results(**tensors)


def _options(knobs: Knobs, given: dict[str, Any], target: Target) -> dict[str, Any] | None:
    config = backward.Config(*(int(str(knobs[name])) for name in _BLOCKS))
    has_effect = knobs["precision"] == PRECISIONS[0] or given["gate"].dtype == torch.float32
    if not has_effect or config.shared_bytes() > target.shared_memory:
        return None
    return {"precision": knobs["precision"], "config": config}


_FAMILY = Family(
    Kernel("kernels.moe.backward", "gradients", experts.MOE_BACKWARD),
    {"grad_output": 2, "hidden_states": 2, "expert_indices": 2, "routing_weights": 2} | dict.fromkeys(_WEIGHTS, 3),
    ("hidden_states", "routing_weights", *_WEIGHTS),
    _shapes,
    readings=(Reading(), Reading("transposed", swapped=_WEIGHTS)),
    knobs=lambda _: {**_BLOCKS, "precision": PRECISIONS},
    # Full precision first: a binding that missed the tolerance only in TF32 would be taken for wrong.
    priors=lambda _: [config._asdict() | {"precision": name} for config in _USUAL for name in PRECISIONS],
    options=_options,
)
MOE_BACKWARD = bound_move(
    "moe_backward", "a mixture of experts' gradients as grouped products over a sorted routing", _FAMILY, ("precision",)
)
