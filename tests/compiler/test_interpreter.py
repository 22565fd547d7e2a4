"""A graph runs after every move, and gives the reference's results, updates and gradients."""

import dataclasses
import functools
import random
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from kernelarc.agents.pipeline import MOVES, apply_recipe
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel
from kernelarc.compiler.patterns.binding import WHOLE
from kernelarc.compiler.patterns.grouped_products import OUTER
from kernelarc.compiler.program import Role
from kernelarc.device.target import described_target, present_target
from kernelarc.families import decoding_attention
from kernelarc.families.quantised_products import FP4_WEIGHTS
from kernelarc.families.top_k import TOP_K
from kernelarc.ops.operators import Operator
from tests.families.test_binding import SMALL, small_folder
from tests.support.helpers import load_problem, source, space_of

CPU = torch.device("cpu")
MATRICES = {"x": [2, 9, 32], "w": [32, 32], "v": [32, 32], "u": [32, 32], "b": [32]}
HEADS = {"q": [2, 2, 9, 16], "k": [2, 2, 9, 16], "v": [2, 2, 9, 16], "mask": [2, 1, 9, 9]}
IMAGES = {"x": [2, 4, 6, 6], "w": [4, 4, 3, 3], "b": [4]}
HALF = torch.float16
# Each needs a long reference, whose graph is run in tests/families.
RUN_BY_THEIR_FAMILIES = (
    "kernels.scan",
    "kernels.convolution.fp32",
    "kernels.ragged",
    "kernels.attention.scored",
    "kernels.attention.sweeping",
    "kernels.attention.one_pass",
    "kernels.attention.joint_sweep",
    "kernels.attention.cudnn_backward",
    "kernels.attention.rotation",
    "kernels.gemm.backward",
)
CASES = {
    "gated": (MATRICES, HALF, "return F.silu(F.linear(x, w, b)) * (x @ v.T) + x, F.gelu(x.sin() @ u + b)"),
    "projections": (MATRICES, HALF, "return F.linear(x, w, b), x @ v.T, x @ u.T"),
    "thin": (MATRICES, HALF, "return F.layer_norm(x[0], (32,), b) @ w.T @ v.T + x[1]"),
    "kept": (MATRICES, HALF, "g = x @ w.T; h = x @ v.T; return F.silu(g) * h, g, h"),
    "wide": (MATRICES, torch.float32, "y = (x @ w + b).sin(); y[:, 0] = 1; return y @ v + torch.arange(32).to(x)"),
    "masked": (HEADS, HALF, "return (q @ k.mT / 4 + mask).softmax(-1) @ v"),
    "filled": (HEADS, HALF, "return (q @ k.mT / 4).masked_fill(mask > 0.1, -1e4).softmax(-1) @ v"),
    "capped": (HEADS, HALF, "return ((q @ k.mT / 8).tanh() * 4).softmax(-1) @ v"),
    "one query": (HEADS, HALF, "return (q[:, :, :1] @ k.mT / 4 + mask[:, :, :1]).softmax(-1) @ v"),
    "cached": (
        HEADS,
        HALF,
        "k = k + 1; v = v + 1; before = k + v; at = torch.tensor([4], device=q.device); "
        "k.index_copy_(2, at, q[:, :, 1:2]); v.index_copy_(2, at, q[:, :, 2:3]); "
        "return F.scaled_dot_product_attention(q[:, :, :1], k, v), before",
    ),
    "few keys": (HEADS, HALF, "return F.scaled_dot_product_attention(q, k, v, mask)"),
    "convolution": (IMAGES, torch.float32, "return F.conv2d(x, w, b, padding=1).tanh() + x"),
    "transposed": (IMAGES, torch.float32, "return F.conv_transpose2d(x, w, b, 2, 1, 1).tanh()"),
    "network": (
        {"x": [2, 16, 6, 6], "w": [16, 16, 3, 3], "d": [16, 1, 3, 3], "b": [16]},
        HALF,
        "y = F.silu(F.conv2d(x, w, b, 1, 1)); return F.conv2d(F.conv2d(y, d, b, 1, 1, 1, 16), w, None, 1, 1) + x",
    ),
    "wide projections": (MATRICES, torch.float32, "return F.linear(x, w, b), x @ v.T"),
    "experts": (
        {"x": [9, 32], "r": [4, 32], "w": [4, 32, 32]},
        torch.float32,
        "share, chosen = (x @ r.T).topk(2); rows = x.repeat_interleave(2, 0)[..., None]; "
        "return ((w[chosen.flatten()] @ rows).squeeze(2).view(9, 2, 32) * share[..., None]).sum(1)",
    ),
    "quantised": (
        {"x": [9, 32], "w": [32, 32]},
        torch.float32,
        "s = x.abs().max() / 448; t = w.abs().amax(1, True) / 448; "
        "return ((x / s).to(torch.float8_e4m3fn).float() * s) @ ((w / t).to(torch.float8_e4m3fn).float() * t).T",
    ),
    "qr": ({"a": [2, 6, 4]}, torch.float32, "return tuple(factor.abs() for factor in torch.linalg.qr(a))"),
}


def case(name, device):
    shapes, dtype, body = CASES[name]
    names = {}
    exec(source(f"def run({', '.join(shapes)}):\n    {body}"), names)
    generator = torch.Generator().manual_seed(0)
    return names["run"], [torch.randn(shape, generator=generator).div(3).to(device, dtype) for shape in shapes.values()]


def with_gradients(function, inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    results = pytree.tree_leaves(function(*inputs))
    loss = sum(result.float().sin().sum() for result in results)
    return results, torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)


def assert_close(found, expected, label):
    for one, other in zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True):
        share = 4e-3 if one.itemsize == 2 or one.is_cuda else 1e-5  # a GPU's convolutions round to TF32
        limit = share * other.abs().max().item()
        torch.testing.assert_close(one, other, atol=limit, rtol=0, msg=lambda text: f"{label}: {text}")


def applied(move, program, rng):
    """Returns the usual knobs at which it changed the program, or None."""
    if move.slot == WHOLE or not move.runs_on(program.target):
        return None
    priors = move.options([program], strict=True)[1]
    if move.name == "sdpa" and program.target.is_present:  # some backends refuse a mask, or so few keys
        priors = [prior for prior in priors if prior["backend"] in ("default", "efficient")]
    return next((knobs for knobs in rng.sample(priors, min(len(priors), 4)) if move.apply(program, knobs)), None)


def kernels_in(program):
    return {node.target for node in program.nodes if isinstance(node.target, Kernel)}


def check_each_move(name, target, rng):
    """Each move comes first once, and some of the later ones follow it. Returns the kernels that ran."""
    function, inputs = case(name, target.device)
    expected = with_gradients(function, inputs)
    traced = trace(function, inputs, target, updates=False, varying=False)
    moves = [move for move in MOVES.values() if move.name != "sites"]
    ran = set()
    for place, first in enumerate(moves):
        program = traced.copy()
        if (knobs := applied(first, program, rng)) is None:
            continue
        recipe = {first.name: knobs}
        if kernels_in(program):
            assert_close(with_gradients(functools.partial(run, program), inputs), expected, (name, recipe))
        for move in moves[place + 1 :]:
            if rng.random() < 0.3 and (knobs := applied(move, program, rng)) is not None:
                recipe[move.name] = knobs
                assert_close(run(program, *inputs), expected[0], (name, recipe))
        whole = traced.copy()  # with the steps between moves
        apply_recipe(whole, recipe)
        assert_close(run(whole, *inputs), expected[0], (name, recipe))
        ran |= kernels_in(program) | kernels_in(whole)
    return ran


def test_a_graph_runs_after_every_move(device, monkeypatch):
    monkeypatch.setattr(decoding_attention, "_SMALL_CACHE_BYTES", 0)
    rng = random.Random(0)
    targets = [present_target(device)] if device.type == "cuda" else [described_target(90), present_target(CPU)]
    ran = {kernel for name in CASES for target in targets for kernel in check_each_move(name, target, rng)}
    ran |= {OUTER, TOP_K}  # no case here makes these; see test_expert_loops.py and test_top_k.py
    ran.add(FP4_WEIGHTS)  # its inputs are bytes, which have no gradient; test_quantised_gemm.py runs it
    modules = [module for name, module in sys.modules.items() if name.startswith(("kernelarc.fam", "kernelarc.comp"))]
    declared = {item for module in modules for item in vars(module).values() if type(item) is Kernel}
    ran |= {kernel for kernel in declared if kernel.module.startswith(RUN_BY_THEIR_FAMILIES)}
    assert {kernel for kernel in declared - ran if kernel.needs_gpu} == set() or device.type == "cuda"


@pytest.mark.parametrize("name", SMALL)
def test_a_graph_runs_with_a_family_that_is_bound_by_signature(name, device, tmp_path):
    torch.manual_seed(0)
    posed = load_problem(str(small_folder(name, tmp_path)))
    reference, space = space_of(posed, device, None if device.type == "cuda" else described_target(90))
    move = name.replace("-", "_")
    program = space.programs[0].copy()
    assert MOVES[move].apply(program, space.priors[move][0])
    inputs = reference.draw(posed.workloads[0])
    torch.testing.assert_close(run(program, *inputs), reference.function(*inputs), atol=5e-2, rtol=5e-2)


def rewritten(name, move, device=CPU):
    function, inputs = case(name, device)
    program = trace(function, inputs, described_target(90), updates=False, varying=False)
    assert applied(MOVES[move], program, random.Random(0)) is not None
    return program, function, inputs


def test_a_kernel_is_one_operator_to_a_tracer():
    program, function, inputs = rewritten("gated", "hopper_gemm")
    module = make_fx(lambda *given: run(program, *given), tracing_mode="symbolic")(*inputs)
    called = [str(node.target) for node in module.graph.nodes]
    assert sum(name.startswith("kernelarc.") for name in called) == 2 and "aten.mm.default" not in called
    assert_close(module(*inputs), function(*inputs), "traced")


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the first test runs every kernel")
def test_an_operator_runs_its_kernel_with_a_generated_epilogue(monkeypatch):
    program, function, inputs = rewritten("gated", "triton_gemm")
    for node in program.nodes:
        if isinstance(node.target, Kernel):
            node.target = dataclasses.replace(node.target, needs_gpu=False)  # Triton's interpreter
            monkeypatch.setattr(node.target.operator, "definition", None)
    assert_close(run(program, *inputs), function(*inputs), "interpreted")


def test_a_name_is_registered_once():
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def negated(x: torch.Tensor) -> torch.Tensor:
        return -x

    first = Operator("registered_once", same)
    with pytest.raises(ValueError, match="named 'registered_once' already"):
        Operator("registered_once", negated)
    assert first(torch.ones(1)) == 1


def test_each_input_has_a_role():
    def step(x, weights):
        weights["seen"] += 1
        return x @ weights["matrix"]

    inputs = [torch.ones(2, 2), {"matrix": torch.ones(2, 2), "seen": torch.zeros(1)}]
    program = trace(step, inputs, present_target(CPU), updates=True, varying=False)
    program.weight_parameters = (1,)
    assert [program.role(node) for node in program.nodes[:3]] == [Role.ACTIVATION, Role.WEIGHT, Role.STATE]
    assert run(program, *inputs).sum() == 8 and inputs[1]["seen"] == 1
