"""`scored_attention` on the ways in which people write biases, windows, caps and sinks."""

import pytest
import torch

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import operation
from kernelarc.compiler.passes import scored_calls
from kernelarc.device.target import described_target
from kernelarc.families.any_scores import SCORED_ATTENTION
from kernelarc.families.attention import SDPA
from tests.support.helpers import load, problem, space_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
HAS_GPU = torch.cuda.is_available()
SIDE = 18 if HAS_GPU else 4  # of an image of keys
LENGTH = SIDE * SIDE
SIZE = 64 if HAS_GPU else 8
PRELUDE = """
def run(q, k, v, mask, keep, by_head, table, rows, columns):
    B, H, S, D = q.shape
    at = torch.arange(S, device=q.device)
    lag = at[None, :] - at[:, None]
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    s = q @ k.mT / D**0.5
"""
WEIGHED = "; return s.softmax(-1) @ v"
BODIES = {
    "window": "s = s.masked_fill((lag > 0) | (lag < -5), -torch.inf)" + WEIGHED,
    "finite window": "s = s + torch.where(lag.abs() <= 3, 0.0, -1e4).to(s.dtype)" + WEIGHED,
    "ALiBi": "s = s - by_head.abs()[:, None, None] * lag.abs() + s.new_full((S, S), -torch.inf).triu(1)" + WEIGHED,
    "relative positions": "s = s + table[lag.clamp(-3, 3).expand(B, S, S)].permute(0, 3, 1, 2)" + WEIGHED,
    "positions by axis": (
        "s = s.flatten(0, 1).unflatten(2, (rows.shape[-1], -1)) + rows.flatten(0, 1)[..., None]\n"
        "    s = (s + columns.flatten(0, 1)[..., None, :]).flatten(2)\n"
        "    return s.softmax(-1) @ v.flatten(0, 1)"
    ),
    "capped, with a mask": "s = torch.tanh(s / 2) * 2 + mask" + WEIGHED,
    "clamped and padded": "s = torch.where(keep[:, None, None], s.clamp(-1, 2), torch.tensor(-1e4))" + WEIGHED,
    "sinks": (
        "s = torch.cat([s + mask, by_head.view(1, H, 1, 1).expand(B, -1, S, -1)], -1)\n"
        "    return (s - s.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v"
    ),
    "softmax by hand": (
        "s = s.float().masked_fill(~(keep[:, None, None] & (lag <= 0)), -1e9); e = (s - s.amax(-1, True)).exp()\n"
        "    return (e / e.sum(-1, keepdim=True)).to(v.dtype) @ v"
    ),
    "joined batch": (
        "s = torch.baddbmm(mask[0], q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.2)\n"
        "    s = (s.view(B, H, S, S) + mask).view(B * H, S, S)\n"
        "    return torch.bmm(s.softmax(-1), v.reshape(B * H, S, D))"
    ),
    "groups on an axis": (
        "s = q.unflatten(1, (2, 2)) @ k[:, ::2, None].mT * by_head.view(2, 2, 1, 1) / 8 + mask[:, None]\n"
        "    return s.softmax(-1) @ v[:, ::2, None, :, :-2]"
    ),
    "widened": "return (q.float() @ k.float().mT / 4).softmax(-1) @ v.float()",
    "widened and narrowed": (
        "s = (q.float() @ k.float().mT / 8 + mask.float()).softmax(-1) @ v.float()\n"
        "    return s.transpose(1, 2).contiguous().view(B, S, -1).to(q.dtype)"
    ),
    "a call": "return F.scaled_dot_product_attention(q, k, v, mask)",
    "a causal call": "return F.scaled_dot_product_attention(q, k[:, ::2], v[:, ::2], is_causal=True, enable_gqa=True)",
}
LOOK_ALIKES = {
    "the weights are read again": "s = s.softmax(-1); return s @ v + s[..., :1]",
    "along the queries": "return s.softmax(-2) @ v",
    "a key's weight is dropped": "return torch.cat([s, mask.expand(B, H, S, S)[..., :1]], -1).softmax(-1)[..., 1:] @ v",
    "another row's sum": "e = s.exp(); return (e / e.sum(-2, keepdim=True)) @ v",
    "a factor for each key": "s = s * mask" + WEIGHED,
    "rows are regrouped": "return s.reshape(B, H, 2 * S, -1).softmax(-1).view(B, H, S, S) @ v",
}
SPELLINGS = {
    "filled in place": "s.masked_fill_((~keep).view(B, 1, 1, S).expand_as(s), -1e4)" + WEIGHED,
    "filled from a tensor": "s = torch.where(lag <= 0, s + 0, torch.full_like(s, -torch.inf))" + WEIGHED,
    "centred, then widened": "return (s - s.amax(-1, True)).float().softmax(-1).to(v.device, v.dtype) @ v",
    "softmax by hand": BODIES["softmax by hand"].replace("-1e9", "-1e4"),
}
SHAPES = {"q": [2, 4, LENGTH, SIZE], "k": [2, 2, LENGTH, SIZE], "v": [2, 2, LENGTH, SIZE]}
SHAPES |= {"mask": [2, 1, LENGTH, LENGTH], "keep": ([2, LENGTH], "bool"), "by_head": [4], "table": [7, 4]}
SHAPES |= {"rows": [2, 4, LENGTH, SIDE], "columns": [2, 4, LENGTH, SIDE]}
EVERYTHING = SCORED_ATTENTION.options([], strict=True)[1][1]


@pytest.fixture(autouse=True)
def spans_at_any_size(monkeypatch):
    monkeypatch.setattr(scored_calls, "_FEW_KEYS", 1)


def draw(dtype, device):
    torch.manual_seed(0)
    inputs = {name: torch.randn(shape[0] if name == "keep" else shape) for name, shape in SHAPES.items()}
    inputs = {name: given.to(dtype) for name, given in inputs.items()}
    inputs["keep"] = torch.arange(LENGTH) >= torch.tensor([[0], [LENGTH // 2]])  # some queries then see no key
    inputs["mask"] = torch.full_like(inputs["mask"], -1e4).triu(1)
    inputs["mask"][1, :, :, 1] = 0.5
    return [given.to(device) for given in inputs.values()]


def reference_of(body):
    names = {"torch": torch, "F": torch.nn.functional}
    exec(f"{PRELUDE}    {body}", names)
    return names["run"]


def rewritten(body, inputs, move=SCORED_ATTENTION, knobs=EVERYTHING):
    program = trace(reference_of(body), inputs, described_target(90), updates=False, varying=False)
    return program if move.apply(program, knobs) else None


def assert_plan_is_right(name, dtype, device, folder, **knobs):
    target = None if HAS_GPU else described_target(80)
    reference, space = space_of(problem(f"{PRELUDE}    {BODIES[name]}", SHAPES, dtype=dtype), device, target)
    candidate = space.render({"scored_attention": EVERYTHING | knobs})
    plan = load(candidate, folder).plan_0
    inputs = draw(getattr(torch, dtype), device)
    expected = reference.function(*inputs)
    tolerance = 2e-5 if expected.dtype == torch.float32 else 6e-2
    torch.testing.assert_close(plan(*inputs), expected, atol=tolerance, rtol=tolerance)
    return candidate.files[candidate.entry]


@pytest.mark.parametrize("name", BODIES)
def test_in_fp32(name, kernel_device, tmp_path):
    assert_plan_is_right(name, "float32", kernel_device, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BODIES)
def test_in_bf16(name, kernel_device, tmp_path):
    assert_plan_is_right(name, "bfloat16", kernel_device, tmp_path)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("ALiBi", torch.float32),
        ("positions by axis", torch.float32),
        ("sinks", torch.float16),
        ("window", torch.float16),
        ("widened and narrowed", torch.float16),
    ],
)
def test_the_graph_gives_the_result(name, dtype):
    inputs = draw(dtype, "cpu")
    program = rewritten(BODIES[name], inputs)
    assert not {"softmax", "matmul"} & set(map(operation, program.nodes))
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    torch.testing.assert_close(run(program, *inputs), reference_of(BODIES[name])(*inputs), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(("move", "knobs"), [(SCORED_ATTENTION, EVERYTHING), (SDPA, {"backend": "default"})])
def test_all_moves_read_a_spelling(name, move, knobs):
    inputs = draw(torch.float16, "cpu")
    program = rewritten(SPELLINGS[name], inputs, move, knobs)
    assert not {"softmax", "exp", "matmul"} & set(map(operation, program.nodes))
    torch.testing.assert_close(run(program, *inputs), reference_of(SPELLINGS[name])(*inputs), atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["window", "ALiBi", "relative positions", "capped, with a mask", "softmax by hand"])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_through_flex_attention(name, kernel_device, tmp_path, monkeypatch):
    if not HAS_GPU:  # Inductor takes ten seconds to build it there
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
        monkeypatch.setattr(scored_calls, "_SMALLEST_FLEX_SIZE", SIZE)
    source = assert_plan_is_right(name, "bfloat16" if HAS_GPU else "float32", kernel_device, tmp_path, kernel="flex")
    assert "scored_flex.attention" in source


@pytest.mark.parametrize("name", ["ALiBi", "relative positions", "positions by axis", "window"])
def test_a_formula_of_positions_is_never_written_out(name):
    program = rewritten(BODIES[name], draw(torch.float32, "cpu"))
    shapes = [node.meta["val"].shape for node in program.nodes if operation(node)]
    assert not any(shape[-2:] == (LENGTH, LENGTH) for shape in shapes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_that_are_returned_too(dtype, kernel_device, tmp_path):
    body = "w = (3 * s + mask).float().softmax(-1); flat = w.flatten(0, 1); return w.to(v.dtype) @ v, flat"
    given = problem(f"{PRELUDE}    {body}", SHAPES, outputs=("out", "weights"), dtype=dtype)
    reference, space = space_of(given, kernel_device, None if HAS_GPU else described_target(90))
    candidate = space.render({"scored_attention": space.priors["scored_attention"][0]})
    assert "softmax" not in candidate.files[candidate.entry]
    inputs = draw(getattr(torch, dtype), kernel_device)
    inputs[:2] = (given.round() for given in inputs[:2])  # so that no sum's order changes its rounding
    out, weights = load(candidate, tmp_path).plan_0(*inputs)
    expected = reference.function(*inputs)
    tolerance = 2e-5 if dtype == "float32" else 2e-2
    torch.testing.assert_close(out, expected[0], atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(weights, expected[1], atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(name):
    assert rewritten(LOOK_ALIKES[name], draw(torch.float32, "cpu")) is None
