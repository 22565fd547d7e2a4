"""A loop over slices runs as one batch, with the loop's own values, and any other loop is left alone."""

import random

import pytest
import torch

from kernelarc.agents.default_plan import untuned_recipe
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.compiler.frontend import length
from kernelarc.device.target import described_target
from tests.support.helpers import load, problem, space_of

CPU = torch.device("cpu")
INPUTS = {"x": [4, 8, 6], "y": [4, 8, 6], "w": [6, 6]}
MOVE = "vectorize_loops"
FILLED = "out = torch.zeros_like(x)\n    "

LOOPS = {
    "stack": "return torch.stack([(x[:, h] @ w).softmax(-1) * y[:, h] for h in range(8)], -1)",
    "cat of wide slices": "return torch.cat([x[:, h : h + 2].cumsum(1).tanh() for h in range(0, 8, 2)], 2)",
    "every other slice": "return torch.stack([x[:, h].exp() - y[0][h - 1] for h in range(1, 8, 2)])",
    "pieces": "return torch.stack([a.mT @ b.squeeze(1) for a, b in zip(x.unbind(1), y.split(1, 1))])",
    "grouped heads": "return torch.stack([(w @ y[:, h // 4].T).T @ x[0, h] for h in range(8)])",
    "numbers": "return torch.stack([(x[b].max() + y[b].sum()) * w.mean() for b in range(4)])",
    "shared in each turn": "return torch.stack([torch.cat([x[b], torch.ones(2, 6) * 3]).sin() for b in range(4)])",
    "a buffer": FILLED + "for h in range(1, 7):\n        out[1:, h] = F.layer_norm(y[0, h], (6,))\n    return out",
    "two buffers": FILLED
    + "sums = x.new_ones(8)\n    for h in range(8):\n        t = x[:, h].sin()\n        out[:, h] = t\n"
    + "        sums[h] = t.sum()\n    return out, sums",
    "nested": FILLED
    + "for b in range(4):\n        for h in range(8):\n"
    + "            out[b, h] = x[b, h] @ w + y[b, h // 2]\n    return out",
    "nested stacks": "return torch.stack([torch.stack([x[b, h].exp() for h in range(8)]) for b in range(4)], 1)",
    "an input": "for h in range(0, 8, 2):\n        y[:, h : h + 2] = x[:, h : h + 2] * 2\n    return y.sum(0)",
    "a read in between": FILLED
    + "for h in range(8):\n        out[:, h] = x[:, h].sin()\n        if h == 3:\n            half = out + 1\n"
    + "    return out, half",
    "windows": "return torch.stack([F.pad(x[:, g], (1, 1)).unfold(1, 3, 1).sum((0, 1)) for g in range(8)])",
    "other bits": "return torch.stack([(x[..., c] * 2).view(torch.int16) for c in range(6)])",
}
OTHERS = {
    "a recurrence": FILLED + "for h in range(1, 8):\n        out[:, h] = out[:, h - 1] + x[:, h]\n    return out",
    "an update": "for h in range(8):\n        y[:, h] = y[:, 7 - h] * 2\n    return y.sum(0)",
    "the turn as a number": "return torch.stack([x[:, h].sin() * h for h in range(8)])",
    "uneven slices": "return torch.stack([x[:, h].sin() for h in (0, 1, 3, 7)])",
    "overlapping writes": FILLED
    + "for h in range(6):\n        out[:, h : h + 2] = x[:, h : h + 2].sin()\n    return out",
    "one place": FILLED + "for h in range(8):\n        out[:, h // 2] = x[:, h].sin()\n    return out",
    "a wider number": "return torch.stack([x[b].half() * y[b].sum() for b in range(4)])",
    "a value that escapes": "ts = [x[b].sin() for b in range(4)]\n    return torch.stack([t * 2 for t in ts]), ts[1]",
    "a reflection": "return torch.stack([F.pad(x[b], (1, 1), 'reflect') * 2 for b in range(4)])",
    "only slices": "return torch.stack([x[:, h] for h in range(8)])",
}


def spaced(body, inputs=INPUTS, target=None, **options):
    posed = problem(f"def run({', '.join(inputs)}):\n    {body}", inputs, **options)
    reference, space = space_of(posed, CPU, target)
    return reference.function, reference.draw(posed.workloads[0]), space


def assert_same(function, given, space, recipe, folder):
    module = load(space.render(recipe), folder)
    own = [one.clone() for one in given]
    assert module.signature(*own) in module.PLANS
    torch.testing.assert_close([module.run(*own), own], [function(*given), given])


def calls(space, recipe):
    return sum(node.op == "call_function" for node in space.rewritten(recipe)[0].nodes)


@pytest.mark.parametrize("name", LOOPS)
def test_all_turns_run_at_once(name, tmp_path):
    function, given, space = spaced(LOOPS[name])
    assert calls(space, {MOVE: {}}) < calls(space, {}) / 1.5
    assert_same(function, given, space, {MOVE: {}}, tmp_path)


@pytest.mark.parametrize("name", OTHERS)
def test_another_loop_is_left_alone(name):
    assert MOVE not in spaced(OTHERS[name])[2].priors


STEPS = [
    "t.sin()",
    "t * y[{index}].sum()",
    "t + w.mean()",
    "t.unsqueeze({axis})",
    "t.sum({axis}, keepdim=True)",
    "t.var({axis}, correction=0)[None]",
    "t.softmax({axis})",
    "t[None].transpose(0, -1)",
    "t.flatten()",
    "t[..., :3]",
    "torch.stack([t, t * t], {axis})",
    "(t @ t.flatten()[: t.shape[-1]])[None]",
    "torch.where(t > 0, t, t.float().abs().double())",
]


@pytest.mark.parametrize("seed", range(12))
def test_random_loops(seed, tmp_path):
    rng = random.Random(seed)
    index = rng.choice(["i", ":, i", "..., i + 1", ":, 2 * i : 2 * i + 2", ":, 2 * i", "1, i // 2"])
    steps = [step.format(index=index, axis=rng.choice([0, -1])) for step in ["t.cos()", *rng.choices(STEPS, k=5)]]
    join = rng.choice(["torch.stack(ts)", "torch.stack(ts, -1)", "torch.cat(ts)", "torch.cat(ts, -1)"])
    turn = "".join(f"        t = {step}\n" for step in [f"x[{index}]", *steps])
    body = f"ts = []\n    for i in range(4):\n{turn}        ts.append(t)\n    return {join}"
    function, given, space = spaced(body, dtype="float64")
    assert MOVE in space.priors
    assert_same(function, given, space, {MOVE: {}}, tmp_path)


def test_a_loop_too_long_to_unroll_gets_a_graph_only_if_its_turns_can_be_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(length, "MAX_LOOP_NODES", 100)
    body = "return torch.stack([(x[h] @ x[h].mT).softmax(-1) * {} for h in range(128)])"
    function, given, space = spaced(body.format(2), {"x": [128, 3, 2]})
    assert calls(space, {}) < 10
    assert_same(function, given, space, {"layout": space.priors["layout"][0]}, tmp_path)
    [program] = spaced(body.format("h"), {"x": [128, 3, 2]})[2].programs
    assert "in a loop over slices" in program.untraced_because


def test_the_default_plan_finds_attention_in_a_loop_over_heads():
    body = "return torch.stack([(q[:, h] @ k[:, h].mT / 8).softmax(-1) @ v[:, h] for h in range(4)], 1)"
    *_, space = spaced(body, {name: [2, 4, 256, 64] for name in "qkv"}, described_target(90), dtype="float16")
    [default] = [strategy for strategy in built_in_strategies() if strategy.name == "default"]
    recipe = untuned_recipe(default, space)
    assert MOVE in recipe and any("attention" in move or move == "sdpa" for move in recipe)


@pytest.mark.parametrize(("written", "is_checked"), [("x.sin()", False), ("x.contiguous()", True)])
def test_a_buffer_of_its_own_keeps_no_plan_from_inputs_that_overlap(written, is_checked):
    *_, space = spaced(f"out = {written}\n    out[0] = y[1]\n    return out.cos()")
    source = space.render({"inductor": {"direct": True}})
    assert ("mutates=True" in source.files[source.entry]) == is_checked
