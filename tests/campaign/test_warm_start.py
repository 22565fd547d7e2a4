"""What one agent passes on to another, and one campaign to the next."""

import re
from pathlib import Path

import pytest
import torch

from kernelarc.agents.recall import WarmStart, applicable, fitted
from kernelarc.campaign.warm_start import read_warm_starts
from kernelarc.device.target import described_target
from kernelarc.problem.errors import InputError
from tests.support.helpers import json_of, problem, sleepy, space_of, write_problem
from tests.support.references import reference_problem

CPU = torch.device("cpu")
HOPPER = described_target(90)
OTHER_STYLE = """
def run(h, up, gate):
    flat = h.reshape(-1, h.shape[-1])
    return (torch.mm(flat, up.T) * F.silu(flat @ gate.transpose(0, 1))).view(*h.shape[:2], -1)
"""


def test_a_warm_start_goes_by_structure_and_is_fitted_to_the_new_problem():
    gated, causal = (space_of(reference_problem(name, "float16"), CPU, HOPPER)[1] for name in ("gated", "causal"))
    inputs = {"h": [3, 50, 64], "up": [96, 64], "gate": [96, 64]}
    new = space_of(problem(OTHER_STYLE, inputs, dtype="float16"), CPU, HOPPER)[1]
    tiles = gated.priors["triton_gemm"][1]
    warm_starts = [
        WarmStart("attention", causal.operators, {"inductor": {}}, 9),
        WarmStart("mlp", gated.operators, {"merge_projections": {}}, 1),
        WarmStart("mlp", gated.operators, {"triton_gemm": tiles, "sdpa": {}}, 2),
        WarmStart("same again", gated.operators, {"triton_gemm": tiles}, 1),
    ]
    assert [(warm_start.problem, warm_start.recipe) for warm_start in applicable(warm_starts, new)] == [
        ("mlp", {"triton_gemm": tiles}),
        ("mlp", {"merge_projections": new.priors["merge_projections"][0]}),
    ]
    unknown = {"triton_gemm": dict.fromkeys([*tiles, "withdrawn"], "no such value")}
    assert fitted(unknown, new) == {"triton_gemm": new.priors["triton_gemm"][0]}


def test_strict_precision_learns_no_lossy_knob():
    example = problem("def run(x):\n    return torch.geqrf(x)[0]", {"x": [3, 20, 20]})
    space = space_of(example, CPU, HOPPER, strict=True)[1]
    [knobs] = fitted({"householder_qr": {"spread": 2, "update_bits": 11}}, space).values()
    assert (knobs["spread"], knobs["update_bits"]) == (2, 22)


def optimize(folder, size, moves, *options):
    """A traced plan does not sleep, and so beats the reference however busy the machine is."""
    reference = sleepy(20, "((x @ x + x).tanh() * 2).relu()") + "run = torch.compiler.disable(run)"
    written = write_problem(folder / "problem", reference, {"x": [size, size]}, name=f"size {size}")
    for agent in ("library", "layout", "fusion"):
        (folder / f"{agent}.toml").write_text(f"moves = {moves.get(agent, [])}")
    (folder / "default.toml").write_text("together = []")
    return json_of("optimize", written, "--device", "cpu", "--out", folder / "out", "--strategies", folder, *options)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return optimize(tmp_path_factory.mktemp("first"), 8, {"library": ["addmm"], "layout": ["in_place"]})


def test_an_agent_on_a_plateau_drafts_from_anothers_conclusion(first):
    assert any(event["kind"] == "plateau" for event in first["log"])
    drafts = [event for event in first["log"] if event["kind"] == "draft"]
    assert drafts and all(re.search(r"conclusion of (\S+)'s", e["text"])[1] != e["agent"] for e in drafts)


def test_the_second_problem_begins_with_what_won_on_the_first(first, tmp_path):
    summary = optimize(tmp_path, 24, {}, "--candidates", 1, "--learn-from", Path(first["folder"]).parent)
    assert [agent["name"] for agent in summary["agents"] if agent["shapes_held"]] == ["recall"]
    assert summary["speedup"]["eager"] > 2
    with pytest.raises(InputError, match="is neither"):
        read_warm_starts([tmp_path / "problem"], tmp_path)
