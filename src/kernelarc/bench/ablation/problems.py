"""The ablation's problems. Each has one shape, and few enough knob values that every recipe can be timed."""

from typing import NamedTuple

from kernelarc.problem.model import Input, Problem, Tolerance, Workload
from kernelarc.problem.recipe import Knob

_PROJECTION = """
def run(x, weight, residual):
    return x @ weight.T + residual
"""
_ATTENTION = """
def run(x, q_weight, k_weight, v_weight, out_weight):
    batch, seq, width = x.shape
    normed = F.layer_norm(x, (width,))
    q, k, v = (F.linear(normed, w).view(batch, seq, -1, 64).transpose(1, 2) for w in (q_weight, k_weight, v_weight))
    mask = torch.tril(torch.ones(seq, seq, device=x.device))
    scores = (q @ k.transpose(-2, -1) / 8).masked_fill(mask == 0, float("-inf"))
    attended = (F.softmax(scores, dim=-1) @ v).transpose(1, 2).contiguous().view(batch, seq, width)
    return x + F.linear(attended, out_weight)
"""
_CHANNEL_MIX = """
def run(x, key_weight, gate_weight, value_weight):
    wide = x.float()
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    key = F.relu(F.linear(normed, key_weight))
    return x + torch.sigmoid(F.linear(normed, gate_weight)) * F.linear(key * key, value_weight)
"""


class Subject(NamedTuple):
    """A problem, and the part of its search space that is recorded."""

    problem: Problem
    narrowed: dict[str, dict[str, list[Knob]]]  # the moves in its space; a knob that is not named keeps all its values
    is_held_out: bool = False  # its times had no part in tuning the search


def _problem(name: str, body: str, **shapes: tuple[int, ...]) -> Problem:
    inputs = tuple(Input(name=key, kind="random", shape=shape, dtype="bfloat16") for key, shape in shapes.items())
    label = " x ".join(map(str, shapes["x"]))
    workload = Workload(id="0", label=label, axes={}, inputs=inputs, tolerance=Tolerance(atol=0.05, rtol=0.05))
    reference = f"import torch\nimport torch.nn.functional as F\n\n{body}"
    return Problem(name=name, reference=reference, outputs={"output": "bfloat16"}, workloads=(workload,))


def _products(algorithms: int, schedules: list[Knob], **tiles: list[Knob]) -> dict[str, dict[str, list[Knob]]]:
    tiles |= {"block_m": [64, 128], "warps": [4, 8], "group_m": [8]}
    library: dict[str, list[Knob]] = {"algorithm": list(range(algorithms))}
    return {"addmm": {}, "cublaslt": library, "triton_gemm": tiles | {"schedule": schedules}, "tma_gemm": tiles}


_OFF: list[Knob] = [False]
_PLAIN_INDUCTOR = dict.fromkeys(("coordinate_descent_tuning", "max_autotune_pointwise", "max_autotune_gemm"), _OFF)
_PLAIN_INDUCTOR |= dict.fromkeys(("emulate_precision_casts", "direct", "ahead"), _OFF)
_FUSIONS = {"merge_projections": {}, "in_place": {}, "inductor": _PLAIN_INDUCTOR}


def _attention(name: str, batch: int, seq: int, width: int) -> Subject:
    weights = {f"{part}_weight": (width, width) for part in ("q", "k", "v", "out")}
    narrowed = _products(8, ["tiled"], block_n=[128, 256], block_k=[64], stages=[3, 4]) | _FUSIONS
    narrowed |= {"sdpa": {"backend": ["default", "cudnn", "efficient"]}, "hoist_constants": {}}
    return Subject(_problem(name, _ATTENTION, x=(batch, seq, width), **weights), narrowed)


SUBJECTS = (
    Subject(
        _problem("projection", _PROJECTION, x=(2, 293, 2560), weight=(2560, 2560), residual=(2, 293, 2560)),
        _products(64, ["tiled", "persistent"], block_n=[64, 128, 256], block_k=[64, 128], stages=[3, 4, 5])
        | {"layout": {"transpose_weight": _OFF}, "cuda_graph": {}},
    ),
    _attention("attention", 16, 1024, 1024),
    _attention("attention-small", 4, 512, 512),
    Subject(
        _problem(
            "channel-mix",
            _CHANNEL_MIX,
            x=(2, 384, 1024),
            key_weight=(3072, 1024),
            gate_weight=(1024, 1024),
            value_weight=(1024, 3072),
        ),
        _products(16, ["tiled"], block_n=[64, 128, 256], block_k=[64], stages=[3, 4]) | _FUSIONS | {"cuda_graph": {}},
        is_held_out=True,
    ),
)
