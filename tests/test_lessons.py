"""What one campaign passes on to the next."""

import torch
from helpers import json_of, kernelarc, problem, sleepy, space_of, write_problem
from references import reference_problem

from kernelarc.agents.recall import Lesson, applicable, fitted
from kernelarc.gpu.target import described_target

CPU, HOPPER = torch.device("cpu"), described_target(90)
OTHER_STYLE = """
def run(h, up, gate):
    flat = h.reshape(-1, h.shape[-1])
    return (torch.mm(flat, up.T) * F.silu(flat @ gate.transpose(0, 1))).view(*h.shape[:2], -1)
"""


def test_a_lesson_goes_by_structure_and_is_fitted_to_the_new_problem():
    gated, causal = (space_of(reference_problem(name, "float16"), CPU, HOPPER)[1] for name in ("gated", "causal"))
    inputs = {"h": [3, 50, 64], "up": [96, 64], "gate": [96, 64]}
    new = space_of(problem(OTHER_STYLE, inputs, dtype="float16"), CPU, HOPPER)[1]
    tiles = gated.priors["triton_gemm"][1]
    lessons = [
        Lesson("attention", causal.operators, {"inductor": {}}, 9),
        Lesson("mlp", gated.operators, {"merge_projections": {}}, 1),
        Lesson("mlp", gated.operators, {"triton_gemm": tiles, "sdpa": {}}, 2),
        Lesson("same again", gated.operators, {"triton_gemm": tiles}, 1),
    ]
    assert [(lesson.problem, lesson.recipe) for lesson in applicable(lessons, new)] == [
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


def test_the_second_problem_begins_with_what_won_on_the_first(tmp_path):
    reference = sleepy(20, "(x * 2).relu()") + "run = torch.compiler.disable(run)"  # a traced plan does not sleep
    first, second = (write_problem(tmp_path / f"p{n}", reference, {"x": [n]}, name=f"size {n}") for n in (8, 24))
    strategies = tmp_path / "strategies"
    strategies.mkdir()
    (strategies / "fusion.toml").write_text("moves = []")
    options = ["--device", "cpu", "--strategies", strategies, "--candidates", 1]
    assert json_of("optimize", first, "--out", tmp_path / "all" / "first", *options)["speedup"]["eager"] > 2
    (strategies / "layout.toml").write_text("moves = []")  # so that nobody else could find it
    summary = json_of("optimize", second, "--out", tmp_path / "second", "--learn-from", tmp_path / "all", *options)
    assert [agent["name"] for agent in summary["agents"] if agent["shapes_held"]] == ["recall"]
    assert summary["speedup"]["eager"] > 2
    refused = kernelarc("optimize", second, "--out", tmp_path / "third", "--learn-from", first)
    assert refused.returncode == 2 and "is neither" in refused.stderr and not (tmp_path / "third").exists()
