"""Without a Hopper GPU, the kernel's calls go to PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F

from kernelarc.agents.pipeline import apply_recipe
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import operation
from kernelarc.compiler.sites import SITES, choice_text, find_sites
from kernelarc.compiler.sites.matmuls import MatmulSite
from kernelarc.device.target import described_target
from kernelarc.families.thin_matmul import LINEARS, THIN_MATMUL

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THIN = {"thin_matmul": THIN_MATMUL.priors([])[0]}
EARLY = THIN | {"dependent_launch": {"ahead": 0}}
NAMES = "x, y, u, v, w, g, b"


def unit(x):
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)


def llama(x, g):
    return g * unit(x).to(x.dtype)


def gemma(x, g):
    return (unit(x) * (1 + g.float())).to(x.dtype)


def operands(leading=(3, 1), k=64):
    torch.manual_seed(0)
    rows = [torch.randn(*leading, k) for _ in range(2)]
    weights = [torch.randn(k, k) / k**0.5 for _ in range(3)]
    vectors = [torch.randn(k) / 2 for _ in range(2)]
    return [tensor.to(DEVICE, torch.float16) for tensor in (*rows, *weights, *vectors)]


def traced(body, **sizes):
    names = {"F": F, "torch": torch, "llama": llama, "gemma": gemma, "unit": unit}
    exec(f"def run({NAMES}):\n    {body}", names)
    return names["run"], trace(names["run"], operands(**sizes), described_target(90), updates=True, varying=False)


def launches(body, recipe=THIN, **sizes):
    """Returns the options of each launch, once the rewritten graph has given the reference's results."""
    function, program = traced(body, **sizes)
    apply_recipe(program, recipe)
    program.graph.lint()
    mine = operands(**sizes)
    theirs = operands(**sizes)
    torch.testing.assert_close((run(program, *mine), mine), (function(*theirs), theirs), atol=3e-2, rtol=2e-2)
    return [" ".join(node.kwargs) for node in program.nodes if node.target is LINEARS]


NORM = "norm norm_vectors"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("n = llama(x, g); return F.linear(n, u, b), n @ v.T * 0.5, F.linear(n, w)", [f"biases factors {NORM}"]),
        ("n = F.layer_norm(x, (64,), g, b); return F.silu(n @ u.T) * (n @ v.T)", [f"activation gated {NORM}"]),
        ("s = y + x @ u.T; return s + llama(s, g) @ v.T", ["residual", f"residual {NORM}"]),
        ("s = y + gemma(x, b); return gemma(s, g) @ u.T, s", [f"{NORM} skip inner_norm inner_vectors"]),
        ("return llama(x + y, g)[:, -1:] @ u.T", [f"{NORM} skip"]),
        ("return llama(x, g)[:, 0] @ u.T + y.view(3, 64)", [f"residual {NORM}"]),
        ("n = llama(x, g); return (n @ u.T).sin(), n.cos()", [f"{NORM} keeps_normed"]),
        ("n = llama(x, g); x.zero_(); return n @ u.T", [NORM]),
        # The kernel would give these too late, or not at all.
        ("s = x + y; return s + llama(s, g) @ u.T", [f"residual {NORM}"]),
        ("n = llama(x, g); return n + n @ u.T", ["residual"]),
        ("n = llama(x, g); return n.cos(), n @ u.T", [""]),
        ("n = unit(x); return n.half() @ u.T, n", [""]),
        ("return llama(x, g)[:2] @ u.T", [""]),
        ("return llama(x + b, g) @ u.T", [NORM]),
    ],
)
def test_what_is_fused(body, expected):
    assert launches(body) == expected


def test_a_single_rows_residual_is_not_taken_for_a_bias():
    assert launches("return y.sin() + x @ u.T, y @ v.T + b", leading=(1, 1)) == ["residual", "biases"]


@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        ("return x @ u", {}),
        ("return x @ (u + v).T", {}),
        ("return x.float() @ u.float().T", {}),
        ("return x @ u.T + y", {"leading": (17,)}),
        ("return x @ u.T", {"leading": (9,)}),
        ("return x @ u.T", {"k": 72}),
    ],
)
def test_what_is_left_to_other_families(body, sizes):
    assert not launches(body, **sizes)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_keep_their_results(seed):
    choices = random.Random(seed)
    steps = ["llama({0}, g)", "gemma({0}, b)", "{0} + {1}", "{0} @ u.T", "F.linear({0}, v, b)", "{0}.relu() * {1} / 4"]
    names = ["x", "y"]
    body = ""
    for step in choices.choices(steps, k=12):
        body += f"t{len(names)} = {step.format(choices.choice(names[-2:]), choices.choice(names[-4:]))}; "
        names.append(f"t{len(names)}")
    launches(f"{body}return {names[-1]}, {choices.choice(names[2:])}", EARLY)


def test_a_site_has_its_norm_and_takes_its_choice():
    body = "s = y + gemma(x, b); n = gemma(s, g); t = s + (F.silu(n @ u.T) * (n @ v.T)) @ w.T; return t"
    gate, down = find_sites(traced(body)[1], MatmulSite)
    assert [operation(call) for call in gate.calls].count("rsqrt") == 2
    assert (gate.label, len(gate.results)) == ("3x(64+64)x64 float16, normed, silu, mul", 2)
    choices = {gate.key: choice_text({"thin_matmul": {"depth": 256, "kilobytes": 80}}), down.key: choice_text({})}
    [options] = launches(body, THIN | {SITES: choices})
    assert "skip" in options and "knobs" in options


def test_a_call_starts_early_only_behind_an_ordinary_launch_and_on_weights_that_nothing_writes():
    assert launches("return (x @ u.T).sin() @ v.T, y @ w.T", EARLY) == ["", "early", ""]
    assert launches("t = (x @ u.T).sin() @ v.T; v.mul_(2); return t @ w.T", EARLY) == ["", "", "early"]
