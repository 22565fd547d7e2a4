"""Which FP32 products the move takes, however they are written, and what it fuses with them."""

import re

import pytest
import torch

from kernelarc.agents.pipeline import MOVES, apply_recipe
from kernelarc.api.backend import planning
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.ir import Kernel, operation, value
from kernelarc.compiler.sites import SITES, choice_text, find_sites
from kernelarc.compiler.sites.matmuls import MatmulSite
from kernelarc.device.target import described_target
from kernelarc.families.split_fp32 import SPLIT_BUILDS
from tests.support.helpers import load, problem, source, space_of
from tests.support.planning import plan

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
DEVICE = torch.device("cuda:0" if HAS_HOPPER else "cpu")
SHAPES = {"q": [2, 3, 5, 16], "k": [2, 3, 7, 16], "w": [8, 16], "v": [8, 16], "b": [8], "skip": [2, 3, 5, 8]}
DEFAULT, FORCED = MOVES["split_fp32"].options([], strict=True)[1][:2]
pytestmark = pytest.mark.skipif(torch.cuda.is_available() and not HAS_HOPPER, reason="needs a Hopper GPU, or none")


def traced(body, shapes=SHAPES, dtype=torch.float32, capability=90):
    names = {}
    exec(source(f"def run({', '.join(shapes)}):\n    {body}"), names)
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes.values()]
    return trace(names["run"], inputs, described_target(capability), updates=False, varying=False)


def launches(program):
    """Each as the bits of its operands, and the steps that it fuses."""
    found = []
    for call in program.nodes:
        if isinstance(call.target, Kernel):
            a, bs = call.args[:2]
            bits = [str(8 * value(one).itemsize) for one in (a, *(bs if isinstance(bs, list) else [bs]))]
            found.append(" ".join(["x".join(bits), *(name for name in call.kwargs if name != "tiling")]))
    return found


CASES = [
    ("float32", "return q @ k.mT / 4", ["32x32 factor"]),
    ("float32", "return torch.einsum('bhqd,bhkd->bhqk', q, k) * 0.25", ["32x32 factor"]),
    ("float32", "return torch.baddbmm(b[:7], q[0], k[0].mT)", ["32x32 bias"]),
    ("float32", "return torch.baddbmm(q[0, ..., :1], q[0], k[0].mT)", ["32x32 residual"]),
    ("float32", "return q.flatten(0, 2).T @ skip.flatten(0, 2)", ["32x32"]),
    ("float32", "return F.gelu(F.linear(q, w, b)) + skip", ["32x32 bias activation residual"]),
    (
        "float32",
        "y = q @ w.T + b; return skip + y * 0.5 * (1 + torch.erf(y / 2**0.5))",
        ["32x32 bias activation residual"],
    ),
    ("float32", "y = q @ w.T; return y * 0.5 * (1 + torch.erf(y / 1.4))", ["32x32"]),
    ("float32", "return F.silu(q @ w.T) * F.linear(q, v, b)", ["32x32 activation up up_bias"]),
    ("float32", "g, u = (q @ w.T).chunk(2, -1); return g.relu() * u", ["32x32 activation up"]),
    ("float32", "return torch.cat([F.linear(q, w, b), q @ v.T * 3], -1)", ["32x32x32"]),
    ("float32", "return (q @ w.T).bfloat16().float() + b", ["32x32 dtype"]),
    ("bfloat16", "return (q.float() @ k.mT.float() * 0.25).to(q.dtype)", ["16x16 factor dtype"]),
    ("bfloat16", "return torch.matmul(q.to(torch.float32), k.to(torch.float32).transpose(2, 3))", ["16x16"]),
    ("bfloat16", "return F.linear(q.float().sin(), w.float(), b.float())", ["32x16 bias"]),
    ("bfloat16", "return w.float()[torch.arange(3, device=w.device) * 2] @ (v.float() * 3).T", ["16x32"]),
    ("bfloat16", "return q.to(torch.float8_e4m3fn).float() @ w.T.float()", ["16x16"]),
    ("bfloat16", "return (q.float() / 3) @ (k.float() / 3).mT", ["32x32"]),  # these need all their bits
    ("float16", "return q.float() @ k.float().mT", ["16x16"]),
    ("float16", "return q.float() @ k.bfloat16().float().mT", ["32x16"]),  # no 16-bit type holds both
    ("bfloat16", "return q @ k.mT", []),
    ("float32", "return q.double() @ k.double().mT", []),
]


@pytest.mark.parametrize(("dtype", "body", "expected"), CASES)
def test_what_is_fused_and_read_in_16_bits(dtype, body, expected, tmp_path):
    program = traced(body, dtype=getattr(torch, dtype))
    MOVES["split_fp32"].apply(program, FORCED)
    assert launches(program) == expected
    if expected:
        posed = problem(f"def run({', '.join(SHAPES)}):\n    {body}", SHAPES, dtype=dtype)
        reference, space = space_of(posed, DEVICE, described_target(90) if DEVICE.type == "cpu" else None)
        inputs = reference.draw(posed.workloads[0])
        found = load(space.render({"split_fp32": FORCED}), tmp_path).run(*inputs)
        torch.testing.assert_close(found, reference.function(*inputs))


@pytest.mark.parametrize(("dtype", "body", "expected"), CASES[:1] + CASES[5:6] + CASES[12:15])
def test_a_site_has_all_that_its_kernel_fuses(dtype, body, expected):
    program = traced(body, dtype=getattr(torch, dtype))
    [site] = find_sites(program, MatmulSite)
    apply_recipe(program, {SITES: {site.key: choice_text({"split_fp32": FORCED})}})
    assert launches(program) == expected


@pytest.mark.parametrize(
    ("capability", "dtype", "shapes", "is_taken"),
    [
        (90, torch.float32, {"a": [8, 8], "b": [8, 8]}, False),
        (90, torch.float32, {"a": [64, 512, 64], "b": [64, 64, 512]}, True),
        (90, torch.float32, {"a": [32, 4, 4096], "b": [32, 4096, 16]}, True),
        (80, torch.float32, {"a": [1024, 1024], "b": [1024, 1024]}, False),
        (80, torch.bfloat16, {"a": [1024, 1024], "b": [1024, 1024]}, True),
    ],
)
def test_the_default_takes_what_gains(capability, dtype, shapes, is_taken):
    program = traced("return a.float() @ b.float()", shapes, dtype, capability)
    assert MOVES["split_fp32"].apply(program, DEFAULT) == is_taken


@pytest.mark.parametrize(("body", "is_taken"), [("a @ b", False), ("a @ b + skip", True)])
def test_a_residual_makes_a_small_product_worth_taking(body, is_taken):
    program = traced(f"return {body}", {"a": [16, 256], "b": [256, 256], "skip": [16, 256]}, torch.float32, 90)
    assert MOVES["split_fp32"].apply(program, DEFAULT) == is_taken


def test_the_default_leaves_the_library_a_product_that_may_be_rounded_to_tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert not MOVES["split_fp32"].apply(traced("return a @ a", {"a": [2048, 2048]}), DEFAULT)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize(("queries", "is_fused"), [(4, False), (64, True)])
def test_attention_with_a_few_queries_and_many_keys_stays_two_matmuls(queries, is_fused):
    program = traced("return (q @ k.mT).softmax(-1) @ k", {"q": [4, 8, queries, 16], "k": [4, 8, 4096, 16]})
    assert MOVES["sdpa"].apply(program, {"backend": "default"}) == is_fused


def test_a_recipe_that_names_only_the_sides_gets_that_tile():
    program = traced("return a @ a", {"a": [512, 512]})
    MOVES["split_fp32"].apply(program, {"block_m": 64, "block_n": 80, "stages": 3})
    [call] = [node for node in program.nodes if SPLIT_BUILDS in node.meta]
    assert call.kwargs["tiling"].value[:3] == (64, 80, 3)


def test_an_input_is_cast_up_where_it_is_used():
    program = traced("late = skip.float(); return (q.float() @ w.T.float()).sin() * late", dtype=torch.bfloat16)
    MOVES["split_fp32"].apply(program, FORCED)
    assert [operation(node) for node in program.nodes[-4:-1]] == ["sin", "to", "mul"]


def test_an_operand_is_read_as_it_was_when_it_was_cast_up(tmp_path):
    body = "wide = w.float(); w.mul_(2); return q.float() @ wide.T, wide.sum()"
    posed = problem(f"def run({', '.join(SHAPES)}):\n    {body}", SHAPES, dtype="bfloat16")
    reference, space = space_of(posed, DEVICE, described_target(90) if DEVICE.type == "cpu" else None)
    ours = reference.draw(posed.workloads[0])
    theirs = [tensor.clone() for tensor in ours]
    found = load(space.render({"split_fp32": FORCED}), tmp_path).run(*ours)
    torch.testing.assert_close([*found, *ours], [*reference.function(*theirs), *theirs])


def test_another_card_gets_the_triton_kernel(kernel_device, tmp_path):
    posed = problem(f"def run({', '.join(SHAPES)}):\n    return F.gelu(q @ k.mT * 0.25)", SHAPES)
    reference, space = space_of(posed, kernel_device, described_target(80))
    candidate = space.render({"split_fp32": FORCED})
    assert re.search(r"factor=0.25,\s+tiling=split.Portable", candidate.files["solution.py"])
    inputs = reference.draw(posed.workloads[0])
    torch.testing.assert_close(load(candidate, tmp_path).run(*inputs), reference.function(*inputs))


def test_sizes_that_vary_in_both_passes():
    def function(x, w):
        y = torch.nn.functional.linear(x, w).relu()
        return y @ y.mT

    def draw(rows):
        x = torch.randn(2, rows, 64, device=DEVICE, requires_grad=True)
        return x, (torch.randn(96, 64, device=DEVICE) / 64).requires_grad_()

    target = None if HAS_HOPPER else described_target(90)
    result = plan(function, draw(40), trains=True, dynamic={"seq": (33, 60)}, target=target).result(
        {"split_fp32": FORCED}
    )
    text = result.source.files["solution.py"]
    assert text.count("split.matmul(") >= 6 and " @ " not in text
    for rows in (33, 40, 57):
        inputs = draw(rows)
        ours, theirs = (run(*inputs) for run in (result.kernel, function))
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y.mean(), inputs) for y in (ours, theirs)))


def test_the_backend_s_plan_for_any_size_has_the_kernels():
    calls = []

    def planning_backend(module, inputs):
        graph = DynamoGraph(module, inputs)
        return lambda *given: calls.append(GraphCall(graph, given, is_open=True)) or [x]

    x = torch.zeros(8, 200, 256)
    torch._dynamo.mark_dynamic(x, [0, 1])
    layer = torch.nn.Linear(256, 1024)
    with torch.no_grad():
        torch.compile(lambda x: layer(x).relu().mT @ x, backend=planning_backend)(x)
    source = planning.default_plan(calls[0], described_target(90)).source
    assert source.files[source.entry].count("split.matmul(") == 2
    holds = calls[0].signature.open.guard_test()
    assert all(holds([batch, length]) for batch in (2, 3, 128) for length in (2, 8, 64, 70, 5000))
