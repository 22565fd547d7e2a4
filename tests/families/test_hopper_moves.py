"""Without a Hopper GPU, the Triton kernels run in the interpreter, and the CUDA kernel's calls go to PyTorch."""

import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from kernelarc.agents.builtin import joined_at_first_priors
from kernelarc.agents.space import MOVES
from kernelarc.agents.strategy import built_in_strategies
from kernelarc.compiler.frontend.trace import trace
from kernelarc.device.target import described_target
from kernelarc.problem.locate import BUNDLED, load_problem
from tests.compiler.test_moves import assert_equivalent
from tests.support.helpers import load, problem, resized, space_of
from tests.support.planning import plan as planned
from tests.support.references import GROUPED, HEADS, MATRICES, SHAPES

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
DEVICE = torch.device("cuda:0" if HAS_HOPPER else "cpu")
WHERE = DEVICE, None if HAS_HOPPER else described_target(90)
pytestmark = pytest.mark.skipif(torch.cuda.is_available() and not HAS_HOPPER, reason="needs a Hopper GPU, or none")


def rewritten(move, inputs, body, folder, dtype="float16", beside=None):
    """The first shape's plan, once it has given the reference's results."""
    source = f"def run({', '.join(inputs)}):\n    {body}"
    reference, space = space_of(problem(source, inputs, SHAPES[:1], dtype=dtype), *WHERE)
    if move not in space.knobs:
        return ""
    prior = 1 if move == "hopper_gemm" else 0  # its first leaves small matmuls to the library
    assert_equivalent(reference, space, recipe := {move: space.priors[move][prior], **(beside or {})}, folder, dtype)
    return space.render(recipe).files["solution.py"].partition("def plan_0")[2].partition("PLANS")[0]


W = "x @ w_weight.T"
V = "F.linear(x, v_weight)"


@pytest.mark.parametrize(
    ("body", "launches", "fused"),
    [
        (f"return skip + {W} + bias", 1, "bias residual"),
        ("return F.gelu(F.linear(x, w_weight, bias), approximate='tanh') + skip", 1, "bias activation residual"),
        (f"return ({V} + bias) * F.silu(({W}).float()).half()", 1, "activation up up_bias"),
        (f"y = {W}; return y * y.sigmoid() * {V}", 1, "activation up"),
        ("g, u = F.linear(x, w_weight, bias).chunk(2, -1); return F.gelu(u) * g", 1, "bias activation up up_bias"),
        (f"y = {W}; return y[..., :20].relu() * y[..., 20:]", 1, "activation up"),
        ("return (x.view(-1, 48) @ w_weight.T).view(skip.shape).float().add(skip.float()).half()", 1, "residual"),
        ("return torch.addmm(skip.flatten(0, 1), x.flatten(0, 1), w_weight.T)", 1, "residual"),
        (f"return torch.cat([{W}, x, {V} + bias, x @ w_weight[:8].T], -1)", 2, ""),  # the first two share a launch
        (f"return {W} + {V}", 2, "residual"),
        (f"return ({W} + skip).relu()", 1, "activation residual residual_first"),
        (f"return F.relu6({W} * bias + v_weight[:, 0]) + skip", 1, "scale shift activation residual"),
        (f"return (({V} * bias).permute(0, 2, 1) + skip.mT).mT", 1, "scale residual"),
        ("y = F.linear(x, w_weight, bias) / 3; return y * torch.sigmoid(1.702 * y)", 1, "bias factor activation"),
        (f"return torch.cat([{W} * 0.125, {V}], -1)", 1, "factors"),
        (f"y = {W}; return y.relu() + y.exp()", 1, ""),  # the product itself is needed
        (f"y = {W}; return y * y", 1, ""),
        (f"y = {W}; return y + y", 1, ""),
        (f"return F.silu({W}) * F.linear(x + 1, v_weight)", 2, "activation"),  # no pair: the inputs differ
        (f"return {V} * ({W}).sigmoid()", 1, ""),  # nor is this SiLU
        (f"return torch.add({W}, skip, alpha=2) + bias[:, None].T", 1, ""),
        (f"y = {W}; return y[..., ::2].relu() * y[..., 1::2]", 1, ""),
        (f"y = {W}; x.mul_(2); return y + skip", 1, "residual"),
    ],
)
def test_what_the_gemm_takes_in(body, launches, fused, tmp_path):
    plan = rewritten("hopper_gemm", MATRICES, body, tmp_path)
    assert plan.count("hopper.matmul(") + plan.count("hopper.projections(") == launches
    assert set(re.findall(r"\b(bias|activation|up|up_bias|residual\w*|factors?|scale|shift)=", plan)) == set(
        fused.split()
    )


STEPS = [W, V, "F.linear(x, v_weight, bias)", "torch.cat([{a}, {b}], -1)[..., 16:64] @ w_weight.T", "{a}.relu()"]
STEPS += ["{a} + {b}", "{a} * {b}", "{a} + bias", "skip + {a}", "F.silu({a})", "{a} * {a}.sigmoid()", "{a}.add_(1)"]
STEPS += ["({a}.float() + {b}).half()", "{a}.view(-1, 40).view(skip.shape)", "{a}.flip(0)", "{a}[..., :1] + {b}"]
STEPS += ["{a} * bias / 2", "F.hardswish({a})", "({a}.mT * {b}.mT).mT", "({a}.transpose(0, 1) + bias).transpose(0, 1)"]


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_keep_their_results(seed, tmp_path):
    rng = random.Random(seed)
    lines = [f"y0 = {W} / 4; y1 = {V}; x = x / 4"]
    for count in range(2, 10):
        a, b = (f"y{max(0, count - rng.choice([1, 1, 1, 2, 3]))}" for _ in range(2))
        lines.append(f"y{count} = {rng.choice(STEPS).format(a=a, b=b)}")
    body = "; ".join([*lines, "return y9 + y0 + y5"])
    with torch.compiler.set_stance("force_eager"):
        assert "hopper." in rewritten(
            "hopper_gemm", MATRICES, body, tmp_path, beside={"inductor": {}} if seed % 2 else {}
        )


@pytest.mark.parametrize(
    ("body", "runs"),
    [
        (f"y = {W}; a = y.cos() * 2; p = a @ w_weight; return p, (y.sin() + 1) @ v_weight", ["cos, add"]),
        (f"a = ({W}).cos() * 2; b = skip @ v_weight @ v_weight.T; return a * b", ["mul"]),
        (
            f"a = {W}; b = ((a.cos() + 1) @ v_weight).mT; return a[:, 1:], b, (b * 2 + 1).transpose(0, 1)",
            ["add", "add"],
        ),
    ],
)
def test_inductor_gets_few_runs_between_kernels_and_returns_no_view(body, runs, tmp_path):
    with torch.compiler.set_stance("force_eager"):
        plan = rewritten("hopper_gemm", MATRICES, body, tmp_path, beside={"inductor": {}})
    assert re.findall(r"    return (.*)", plan)[:-1] == runs


LAYERS = {
    "SwiGLU": (lambda x, w, v, bias: F.silu(F.linear(x, w)) * F.linear(x, v, bias), 1),
    "GeGLU": (lambda x, w, v, bias: F.linear(x, v) * F.gelu(F.linear(x, w, bias), approximate="tanh"), 1),
    "GELU": (lambda x, w, v, bias: F.gelu(F.linear(x, w + v, bias)), 1),
    "ReLU, which keeps only its result": (lambda x, w, v, bias: F.linear(x, w + v, bias).relu(), 0),
    "another activation": (lambda x, w, v, bias: F.elu(F.linear(x, w)) * F.linear(x, v, bias), 0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_training_step_has_its_activation_in_the_product(name):
    torch.manual_seed(0)
    layer, launches = LAYERS[name]
    shapes = [(2, 67, 48), (40, 48), (40, 48), (40,), (24, 40)]
    inputs = [(torch.randn(shape, device=DEVICE) / 4).half().requires_grad_() for shape in shapes]

    def function(x, w, v, bias, down):
        return F.linear(layer(x, w, v, bias), down)

    found = planned(function, tuple(inputs), trains=True, target=WHERE[1])
    wanted = ("hopper_backward", "hopper_training", "hopper_gemm", "inductor")
    moves = [move for move in wanted if move in found.space.priors]
    result = found.result({move: found.space.priors[move][0] for move in moves})
    source = result.source.files["solution.py"]
    assert source.count("hopper.keeping(") == source.count(".derivative(") == launches
    cotangent = torch.randn(2, 67, 24, device=DEVICE).half() / 4
    with torch.compiler.set_stance("force_eager"):
        outputs = [call(*inputs) for call in (result.kernel, function)]
        mine, theirs = ((y, torch.autograd.grad(y, inputs, cotangent)) for y in outputs)
    torch.testing.assert_close(mine, theirs, atol=0.01, rtol=0.01)
    assert not result.kernel.fallbacks


ATTEND = "; return (q @ k.mT / 4 + mask).softmax(-1) @ v"


@pytest.mark.parametrize(
    ("body", "repeats"),
    [
        ("k, v = (x.repeat_interleave(3, 1) for x in (k, v))" + ATTEND, False),
        ("k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(q.shape) for x in (k, v))" + ATTEND, False),
        ("k, v = (x.transpose(1, 2).repeat_interleave(3, 2).transpose(1, 2) for x in (k, v))" + ATTEND, False),
        ("k, v = (x[:, :1] for x in (k, v))" + ATTEND, False),
        ("k, v = (x.repeat(1, 3, 1, 1) for x in (k, v))" + ATTEND, True),  # heads in another order
        ("k, v = (x[:, None].expand(-1, 3, -1, -1, -1).reshape(q.shape) for x in (k, v))" + ATTEND, True),
        ("k, v = k.repeat_interleave(3, 1), v.repeat(1, 3, 1, 1)" + ATTEND, True),
        ("q, k, v, mask = q.unflatten(1, (2, 3)), k[:, :, None], v[:, :, None], mask[:, None]" + ATTEND, False),
        (
            "s = torch.einsum('bkgsd,bktd->bkgst', q.unflatten(1, (2, 3)).float(), k.float()) / 4; "
            "p = s.masked_fill(mask[:, None] > 1, -1e9).softmax(-1).half(); "
            "return torch.einsum('bkgst,bktd->bskgd', p, v)",
            False,
        ),
        ("return F.scaled_dot_product_attention(q, k, v, mask > -1, enable_gqa=True)", False),
    ],
)
def test_masked_attention_repeats_keys_only_if_it_must(body, repeats, tmp_path):
    plan = rewritten("masked_attention", GROUPED, body, tmp_path)
    assert "masked.attention(" in plan and "softmax" not in plan
    assert bool(re.search("repeat|expand", plan)) == repeats


@pytest.mark.parametrize(
    "body",
    [
        "return (k @ k.mT).softmax(-1) @ v",
        "return (k @ k.mT + (mask > 0)).softmax(-1) @ v",
        "return (k @ k.mT + mask).softmax(-1) @ v[..., :8]",
        "return F.scaled_dot_product_attention(k, k, v, is_causal=True)",
    ],
)
def test_masked_attention_leaves_other_attention_alone(body, tmp_path):
    assert not rewritten("masked_attention", GROUPED, body, tmp_path)


@pytest.mark.parametrize(
    ("scores", "is_taken"),
    [
        ("(s / 4 / 2).tanh() * 2 + mask", True),
        ("mask + 3 * torch.tanh(s.float() * 0.1)", True),
        ("(s / 8).tanh()", True),
        ("((s / 8).tanh() * 2).masked_fill(torch.ones_like(s[0, 0], dtype=torch.bool).triu(1), -torch.inf)", True),
        ("(s / 8 + mask).tanh() * 2", False),  # the mask is capped too, and so hides nothing
        ("(s / 8).tanh().tanh() + mask", False),
    ],
)
def test_only_masked_attention_takes_a_soft_cap(scores, is_taken, tmp_path):
    body = f"s = q @ k.mT; return ({scores}).softmax(-1).to(v.dtype) @ v"
    assert ("under_tanh=" in (rewritten("masked_attention", HEADS, body, tmp_path) or "")) == is_taken
    assert not rewritten("sdpa", HEADS, body, tmp_path)


@pytest.mark.parametrize(
    ("move", "sizes", "activation", "is_taken"),
    [
        ("hopper_gemm", (32, 768, 768), torch.tanh, False),
        ("hopper_gemm", (32, 768, 768), torch.relu, True),
        ("hopper_gemm", (4096, 768, 768), torch.tanh, True),
        ("hopper_gemm", (1, 32000, 4100), torch.relu, False),
        ("hopper_gemm", (4096, 1001, 64), torch.relu, False),
        ("hopper_gemm", (4096, 1001, 1001), torch.tanh, True),
        ("hopper_gemm", (586, 4096, 14336), torch.tanh, False),
        ("hopper_gemm", (586, 4096, 14336), torch.relu, True),
        ("hopper_gemm", (1024, 4096, 5120), torch.tanh, True),
        ("split_fp32", (32, 768, 768), torch.relu, False),
        ("split_fp32", (4096, 768, 768), torch.relu, True),
    ],
)
def test_the_default_leaves_the_library_what_it_does_sooner(move, sizes, activation, is_taken):
    m, n, k = sizes
    dtype = torch.float32 if move == "split_fp32" else torch.float16
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, k), (n, k), (n,))]
    program = trace(
        lambda *given: activation(F.linear(*given)), inputs, described_target(90), updates=False, varying=False
    )
    assert MOVES[move].apply(program, MOVES[move].options([program], strict=True)[1][0]) == is_taken


@pytest.mark.parametrize(("k", "is_taken"), [(1024, False), (2048, True)])
def test_the_default_takes_a_small_result_with_long_sums(k, is_taken):
    inputs = [torch.empty(rows, k, dtype=torch.float16, device="meta") for rows in (48, 96)]
    program = trace(F.linear, inputs, described_target(90), updates=False, varying=False)
    move = MOVES["hopper_gemm"]
    assert move.apply(program, move.options([program], strict=True)[1][0]) == is_taken


@pytest.mark.parametrize(
    ("folder", "narrower"),
    [
        (BUNDLED / "decoder-layer", {"hidden": 1024, "kv_width": 256, "mlp": 1024}),
        (Path(__file__).parents[2] / "examples/decoder_block", {"inner": 512}),
    ],
    ids=["bundled", "example"],
)
def test_a_decoder_layer_becomes_four_products_and_one_attention(folder, narrower, tmp_path):
    posed = load_problem(str(folder if HAS_HOPPER else resized(folder, tmp_path / "problem", narrower)))
    reference, space = space_of(posed.select([0]), *WHERE)
    [strategy] = [strategy for strategy in built_in_strategies() if strategy.name == "default"]
    recipe = joined_at_first_priors(strategy.together, space)
    source = space.render(recipe).files["solution.py"]
    calls = ("tiling=", "scored_hopper.attention(", "softmax", "@graphed")
    assert [source.count(call) for call in calls] == [4, 1, 0, 1]
    if HAS_HOPPER:
        inputs = reference.draw(reference.problem.workloads[0])
        result = load(space.render(recipe), tmp_path).run(*inputs)
        assert torch.isclose(result, reference.function(*inputs), atol=0.02, rtol=0.05).float().mean() > 0.99
