"""On any input, each move gives the reference's values wherever those are finite, and its aliasing and layout."""

import contextlib
import random
from typing import NamedTuple

import pytest
import torch
from torch.utils import _pytree as pytree

from kernelarc.agents.space import MOVES, describe
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.ir import memory_order
from kernelarc.compiler.patterns.binding import WHOLE
from kernelarc.device.target import described_target, present_target
from kernelarc.runtime.cuda.cuda_graph import graphed
from kernelarc.runtime.dispatch.copies import Results
from kernelarc.runtime.dispatch.tree import distinct_elements, strided_copy
from tests.support.helpers import load, problem, space_of
from tests.support.planning import plan

# These and the bound families have tests of their own.
ATTENTION = {
    "sdpa",
    "short_attention",
    "scored_attention",
    "rotate_heads",
    "attention_backward",
    "ragged_attention",
    "plain_attention",
    "blocked_attention",
    "masked_attention",
    "decoding_attention",
}
SCANS = {"chunked_scan", "recurrences", "forward_substitution", "contractions"}
INTERPRETED = {
    "top_k",
    "quantised_gemm",
    "grouped_experts",
    "triton_gemm",
    "tma_gemm",
    "triton_convolution",
    "split_fp32",
    "thin_matmul",
    "merge_counters",
    "merge_casts",
    "cudnn_search",
    "exact_fusion",
    "unfolded_product",
}
COMPILING = {"inductor", "exact_fusion"}
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}  # two last places of the 16-bit types


class Case(NamedTuple):
    moves: str
    inputs: dict
    body: str
    dtype: str = "float32"


MATRICES = {"x": [16, 32], "y": [16, 32], "w": [32, 32], "v": [32, 32], "b": [32]}
ROW = MATRICES | {"x": [1, 32], "y": [1, 32]}
EMPTY = MATRICES | {"y": [0, 32]}
IMAGES = {"x": [2, 3, 4, 4], "w": [3, 3, 3, 3], "b": [3]}
PRODUCTS = "addmm layout cublaslt cublaslt_expert triton_gemm tma_gemm"
RUNNERS = "inductor cuda_graph"
TELLING = "nan_to_num(7, 8, 9)"  # finite everywhere, and different for each kind of number that it hides

QUANTISERS = """def fp8(t):
        scale = t.abs().amax(1, True).clamp(min=1e-6) / 448
        return (t / scale).to(torch.float8_e4m3fn).float() * scale
    def fp4(t):
        blocks = t.unflatten(1, (2, 16))
        scale = (blocks.abs().amax(2, True) / t.abs().max() * 64).to(torch.float8_e4m3fn).float()
        y = (blocks / scale).clamp(-6, 6)
        unit = torch.where(y.abs() < 2, 0.5, torch.where(y.abs() < 4, 1.0, 2.0))
        return (torch.where(y.isnan(), 0.0, (y / unit).round() * unit) * scale).flatten(1) / 16
    """

CASES = {
    # Halved, or a result would be FP32's largest number, which its last place can round to infinity.
    "quantised": Case("quantised_gemm", MATRICES, f"{QUANTISERS}return fp8(x) @ fp8(w / 2).T + b, fp4(y) @ fp4(v).T"),
    "product": Case(f"{PRODUCTS} split_fp32", MATRICES, f"return (x @ w.T + b).relu().{TELLING}, (y @ v + x).tanh()"),
    "products in FP32": Case(
        "split_fp32",
        MATRICES,
        # Not a huge `x` by itself: where terms of both signs overflow, the order of the sum decides the reference.
        "z = x.float().view(2, 8, 32) @ y.float().view(2, 8, 32).mT; "
        f"return (z / 4).to(x.dtype).{TELLING}, F.silu(y.float().mul(3) @ w.float()).to(x.dtype).{TELLING}",
        "bfloat16",
    ),
    "epilogues": Case(
        "triton_gemm",
        MATRICES,
        "h = F.linear(x, w, b); g = y @ v; "
        "return F.gelu(h).clamp(-3, 3) + F.mish(h).sigmoid(), F.silu(g).maximum(x) * F.hardswish(g).tanh()",
    ),
    "gated": Case(
        "hopper_gemm gemm_pipeline triton_gemm cublaslt",
        MATRICES,
        f"return (F.silu(F.linear(x, w, b)) * (x @ v.T) + y).{TELLING}, F.gelu(y @ w, approximate='tanh').tanh()",
        "bfloat16",
    ),
    "thin": Case(
        "thin_matmul dependent_launch",
        {"x": [3, 32], "y": [3, 32], "w": [32, 32], "v": [32, 32], "b": [32]},
        "s = x @ w.T + y; n = b * (s * (s.float().pow(2).mean(-1, True) + 1e-5).rsqrt()).to(s.dtype); "
        f"return (n @ v.T).relu().{TELLING}, n, s, F.layer_norm(x, (32,), b) @ v.T",
        "bfloat16",
    ),
    "rows": Case(
        "row_kernels",
        MATRICES,
        f"h = (x * b + y).relu(); return h.softmax(-1).{TELLING}, h.amax(1).{TELLING}, (x.tanh() * (y > 0)).sum(0)",
        "bfloat16",
    ),
    "largest": Case("top_k", {"x": [4, 9]}, "return x.topk(3).values"),
    "outer product": Case("inductor", {"x": [2, 5, 1], "y": [1, 7]}, "return x @ y, (y.T @ x.mT).sin().view(2, 35)"),
    "counters": Case("merge_counters", {"x": [8], "a": [], "b": []}, "y = x + a; a.add_(1); b.add_(1); return y * 2"),
    "casts": Case("merge_casts", MATRICES, "return F.linear(x.half(), w.half().T, b.half()), v.half(), y.half() + 1"),
    "wide steps": Case(
        "hopper_gemm",
        MATRICES,
        "gated = (x @ w.T).float().relu() * (x @ v.T).float(); return (gated + y).half()",
        "float16",
    ),
    "kept halves": Case("hopper_training", MATRICES, "g = x @ w.T; u = x @ v.T; return F.silu(g) * u, g, u", "float16"),
    "summed products": Case(
        "hopper_backward",
        MATRICES | {"x": [128, 32], "y": [128, 32]},
        "return x @ w + y @ v, torch.ops.aten.silu_backward(y @ w, x)",
        "bfloat16",
    ),
    "projections": Case("merge_projections hopper_gemm", ROW, "return x @ w.T, x @ v.T", "bfloat16"),
    "loop": Case("batch_products", MATRICES, "return F.linear(x, w, b), F.linear(y, v, b).mT"),
    "loop over rows": Case(
        "vectorize_loops",
        {"x": [4, 8], "y": [4, 8]},
        "return torch.stack([x[i].relu() * y[i].sum() + (x[i] @ y.T).max() for i in range(4)], 1)",
    ),
    "shared results": Case(
        f"layout addmm hopper_gemm merge_projections {RUNNERS}",
        MATRICES,
        "h = x @ w.T + b; g = x @ v.T; return h, h.mT, h, *g.chunk(2, -1), h.mT.contiguous()",
        "bfloat16",
    ),
    "views of inputs": Case(
        f"in_place exact_fusion {RUNNERS} branches",
        MATRICES,
        "return x, y[2:, 1::2].mT, x.detach(), w.view(-1), (x * y + 1).relu().sum(0), (w * 2 + v).abs().amax(1)",
    ),
    "updates": Case(
        f"addmm in_place {RUNNERS}",
        MATRICES,
        "h = (x @ w + b).tanh() * 2; y.copy_(h); z = v.slice_scatter(x[:1], 0, 0, 1); v.copy_(z); "
        "return h, z, y[1], x + 1, w.add_(1)",
    ),
    "hidden views": Case(
        "in_place",
        MATRICES,
        "return F.dropout2d(x[None, None], training=False).relu(), y.conj_physical().neg(), (x + y).abs().neg()",
    ),
    "writes through a view": Case(
        "channels_last",
        IMAGES,
        "h = F.conv2d(x[:, :, :, :].mT, w); h.flatten(1)[:, ::2] = 0; return h, F.conv2d(x, w).as_strided([5], [2])",
    ),
    "constants": Case(
        f"hoist_constants {RUNNERS}",
        EMPTY,
        "table = torch.arange(32.0, device=x.device); mask = torch.ones(4, 4, device=x.device).tril(); "
        "return x * table, table, table[4:], mask.mT, y @ w + table, torch.cat([y, x]), y[:, 1:]",
    ),
    "scalars": Case(
        "no_host_sync",
        MATRICES,
        "scale = b.float().abs().amax().item(); tiny = (b[0].float() * 1e-9).item(); "
        "return x / scale, y * (b[1].float() * 1e5).item(), w * 4096 * tiny",
        "float16",
    ),
    "transposed": Case(
        "direct_convolution triton_convolution channels_last cudnn_search",
        IMAGES,
        "return F.conv_transpose2d(x, w, b, 2, 1, 1).relu().tanh()",
    ),
    "convolution": Case(
        "triton_convolution channels_last cudnn_search", IMAGES, "return F.conv2d(x, w, b).clamp(-9, 9)"
    ),
    "network": Case(
        "hopper_convolution",
        {"x": [2, 8, 4, 4], "w": [8, 8, 3, 3], "d": [8, 1, 3, 3], "b": [8]},
        "h = F.batch_norm(F.conv2d(x, w, padding=1), b, torch.ones_like(b), b, b, eps=3); "
        f"return F.relu6(h + x).{TELLING}, F.conv2d(x, d, groups=8).relu().{TELLING}, F.conv2d(x[:, :3], w[:, :3])",
        "float16",
    ),
    "FP32 network": Case(
        "fp32_convolution",
        {"x": [2, 8, 4, 4], "w": [8, 8, 2, 2], "d": [8, 1, 3]},
        "return F.conv2d(x, w).clamp(-9, 9), F.conv1d(x.flatten(2), d, groups=8).clamp(-9, 9)",
    ),
    "patches": Case(
        "patch_product", IMAGES, "return F.conv2d(x, w, b, 3).tanh(), F.conv2d(x, w[..., :2, :2], None, 2)"
    ),
    "experts": Case(
        "grouped_experts",
        MATRICES | {"w": [3, 32, 32], "v": [3, 32, 32]},
        """chosen = (y[:, :2] * 4).nan_to_num().clamp(-4, 4).long().abs() // 2; out = torch.zeros_like(x)
    for e in range(3):
        rows = (chosen == e).any(1)
        out[rows] += ((x[rows] @ w[e].T).relu() * (x[rows] @ v[e]) + b).tanh() @ v[e].T / 32
    return out""",
        "bfloat16",
    ),
    "long windows": Case(
        "unfolded_product",
        {"x": [1, 32, 5], "w": [32, 16, 32], "b": [32]},
        # Where an infinite tap meets padding, one of cuDNN's kernels gives NaN and another the finite sum.
        "return F.conv1d(x, w, b, padding=16, groups=2)",
        "float16",
    ),
    "factors": Case("householder_qr", {"x": [8, 32, 8]}, "r = torch.linalg.qr(x, mode='r').R; return r[:, 0, 0].abs()"),
}


def hostile_inputs(names, like, rng):
    """Small multiples of a half, whose sums are exact in any order, and then one kind of trouble at a time."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    limits = torch.finfo(like[0].dtype)
    huge = 2.0 ** (6 if limits.max < 1e5 else 100)

    def tame():
        return [(torch.randint(-2, 3, one.shape, generator=generator) / 2).to(one) for one in like]

    filled = [at for at, one in enumerate(like) if one.numel()]
    yield "tame", tame()
    for number in (torch.nan, torch.inf, -torch.inf, limits.max, limits.min):
        for at in filled[:1] + rng.sample(filled, 1):
            inputs = tame()
            inputs[at].view(-1)[rng.randrange(inputs[at].numel())] = number
            yield f"{number} in input {at}", inputs
    inputs = tame()
    inputs[0][0] = -torch.inf
    yield "a masked row", inputs
    for scales in ({"x": huge}, {"x": huge, "w": 1 / huge}, {"x": 1 / huge, "w": huge}):
        yield f"scales {scales}", [one * scales.get(name, 1) for name, one in zip(names, tame(), strict=True)]
    if len(like) > 1 and like[0].shape == like[1].shape:
        inputs = tame()
        yield "one tensor twice", [inputs[0], inputs[0], *inputs[2:]]
        both = torch.cat(inputs[:2])
        rows = len(inputs[0])
        yield "tensors that overlap", [both[:rows], both[rows // 2 : rows // 2 + rows], *inputs[2:]]


def copies_of(inputs):
    """They share memory with each other as the inputs do."""
    storages = {one.untyped_storage()._cdata: one.untyped_storage().clone() for one in inputs}
    layouts = [
        (storages[one.untyped_storage()._cdata], one.storage_offset(), one.shape, one.stride()) for one in inputs
    ]
    return [one.new_empty(0).set_(*layout) for one, layout in zip(inputs, layouts, strict=True)]


def sharing(tensors):
    """For each: the first that shares its storage, how far from that one it starts, and its memory order."""
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    firsts = [storages.index(storage) for storage in storages]
    offsets = [
        tensor.storage_offset() - tensors[at].storage_offset() for tensor, at in zip(tensors, firsts, strict=True)
    ]
    return list(zip(firsts, offsets, map(memory_order, tensors), strict=True))


def assert_exact(run, function, inputs, tolerance, label):
    own = copies_of(inputs)
    theirs = copies_of(inputs)
    found = [*own, *pytree.tree_leaves(run(*own))]
    expected = [*theirs, *pytree.tree_leaves(function(*theirs))]
    assert sharing(found) == sharing(expected), label
    for at, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
        finite = wanted.isfinite()
        torch.testing.assert_close(
            actual[finite],
            wanted[finite],
            atol=tolerance,
            rtol=tolerance,
            msg=lambda text, at=at: f"{label}, tensor {at}: {text}",
        )
    for result in found[len(own) :]:
        distinct_elements(result).fill_(3)  # the caller owns it, so no later call may show this


def recipes_of(move, space):
    """Its first priors that apply. A kernel gets one for each way of rounding, since each takes long to build."""
    priors = space.priors[move]
    if move == "inductor" and space.programs[0].target.is_gpu:
        priors = [priors[0] | {"direct": False, "ahead": False}, *priors[:2]]
    recipes = [recipe for prior in priors if space.is_valid(recipe := space.with_needs({move: prior}))]
    if move in ("layout", "inductor", "direct_convolution", "channels_last"):
        return recipes[:3]
    by_rounding = {recipe[move].get("precision") or recipe[move].get("rounding"): recipe for recipe in recipes[::-1]}
    return [recipe for way, recipe in by_rounding.items() if way not in ("even", "away", "fast")]


def pairs():
    for name, case in CASES.items():
        for move in case.moves.split():
            yield pytest.param(name, move, "cuda:0", marks=pytest.mark.gpu)
            if move in INTERPRETED or MOVES[move].runs_on(present_target(torch.device("cpu"))):
                yield pytest.param(name, move, "cpu")


@pytest.mark.parametrize(("name", "move", "place"), list(pairs()))
def test_a_move_is_exact(name, move, place, kernel_device, tmp_path, monkeypatch):
    case = CASES[name]
    device = torch.device(place)
    is_described = place == "cpu" and move in INTERPRETED
    if is_described and kernel_device != device:
        pytest.skip("with a GPU, these kernels run on it")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    posed = problem(f"def run({', '.join(case.inputs)}):\n    {case.body}", case.inputs, dtype=case.dtype)
    capability = 80 if move == "exact_fusion" else 90  # on Hopper it has CUDA kernels
    reference, space = space_of(posed, device, described_target(capability) if is_described else None)
    like = reference.draw(posed.workloads[0])
    recipes = recipes_of(move, space)
    assert recipes
    # What Inductor itself does on a CPU is in test_options.py, since each graph takes seconds to build.
    with torch.compiler.set_stance("force_eager") if place == "cpu" and move in COMPILING else contextlib.nullcontext():
        for recipe in recipes:
            module = load(space.render(recipe), tmp_path)
            for trouble, inputs in hostile_inputs(case.inputs, like, random.Random(name)):
                assert module.signature(*inputs) in module.PLANS
                label = f"{describe(recipe)} with {trouble}"
                assert_exact(module.run, reference.function, inputs, TOLERANCES[case.dtype], label)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_for_a_gpu", [False, True])
def test_no_infinity_spreads_from_a_transposed_convolution(seed, is_for_a_gpu, kernel_device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    rng = random.Random(seed)
    axes = range(1 + seed % 3)
    stride = [rng.randint(1, 3) for _ in axes]
    form = stride, [rng.randint(0, 2) for _ in axes], [rng.randrange(step) for step in stride]
    inputs = {"x": [2, 2, *(5 for _ in axes)], "w": [2, 2, *(rng.randint(2, 3) for _ in axes)]}
    posed = problem(f"def run(x, w):\n    return F.conv_transpose{len(axes)}d(x, w, None, *{form})", inputs)
    device = kernel_device if is_for_a_gpu else torch.device("cpu")
    reference, space = space_of(posed, device, described_target(90) if is_for_a_gpu and device.type == "cpu" else None)
    run = load(space.render({"direct_convolution": {"phases_first": seed % 2 == 1}}), tmp_path).run
    for spoilt in range(2):
        given = reference.draw(posed.workloads[0])
        given[spoilt].view(-1)[rng.randrange(given[spoilt].numel())] = torch.inf
        assert_exact(run, reference.function, given, 1e-5, f"infinity in input {spoilt}")


def test_a_graph_s_results_are_copied_out_as_they_share_memory():
    def function(x, y):
        made = x * 2
        return [x, made[1:], y[1:, ::2].mT, made.mT, None, alone := y + 1, alone]

    def draw():
        return [torch.randn(3, 4), torch.randn(5, 9)[1:, 2:6]]

    own = list(map(strided_copy, draw()))
    results = Results(function(*own), own)
    inputs = draw()
    found = [*inputs, *filter(torch.is_tensor, results.for_the_caller(inputs))]
    assert sharing(found) == sharing([*inputs, *filter(torch.is_tensor, function(*inputs))])
    assert found[2] is inputs[0] and found[-1] is found[-2]
    assert torch.equal(found[4], inputs[1][1:, ::2].mT) and torch.equal(found[5], own[0].mT * 2)


@pytest.mark.gpu
def test_a_graph_takes_inputs_with_gaps_and_repeats_and_numbers_from_the_host():
    def function(x, y, scale):
        x.contiguous().zero_()  # of a copy, since x has gaps
        return x[1], x.add_(y * scale) + 1

    for place in ("cuda", "cpu"):
        replay = graphed(function, updates=True)
        for _ in range(3):
            x = torch.randn(8, 64, device="cuda")[:, :32]
            y = torch.randn(32, device="cuda").expand(8, 32)
            assert_exact(replay, function, [x, y, torch.randn((), device=place)], 0, place)


@pytest.mark.parametrize("body", ["STATE.add_(x)\n    return x * 2", "return x * 2, STATE[1:]"])
def test_a_tensor_that_the_reference_holds_is_not_traced_as_a_copy(body):
    namespace = {"STATE": torch.zeros(4)}
    exec(f"def run(x):\n    {body}", namespace)
    target = present_target(torch.device("cpu"))
    program = trace(namespace["run"], [torch.zeros(4)], target, updates=False, varying=False)
    assert program.untraced_because == "it updates or returns a tensor that is no input"


def test_a_gate_sees_the_state_of_torch_that_a_trace_takes_for_granted(tmp_path):
    posed = problem("def run(x):\n    return x * torch.arange(8).div(7)", {"x": [8]})
    reference, space = space_of(posed, torch.device("cpu"))
    module = load(space.render({"hoist_constants": {}}), tmp_path)
    x = torch.randn(8)
    assert module.signature(x) in module.PLANS and module.run(x).dtype == torch.float32
    assert module.signature(torch._neg_view(x)) not in module.PLANS
    for mode in (torch.autocast("cpu"), torch.autograd.forward_ad.dual_level()):
        with mode:
            assert module.signature(x) not in module.PLANS
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(module.run(x), reference.function(x), atol=0, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("steps", "option"),
    [("g.float().relu() * u.float() + y", "residual="), ("F.silu(g.float() + b) * u.float()", "activation=")],
)
def test_no_step_that_the_reference_keeps_in_fp32_can_overflow_fp16(steps, option):
    def source(dtype):
        text = f"def run(x, y, w, v, b):\n    g = x @ w; u = x @ v; return ({steps}).to(x.dtype)"
        _, space = space_of(problem(text, MATRICES, dtype=dtype), torch.device("cpu"), described_target(90))
        return space.render({"hopper_gemm": space.priors["hopper_gemm"][0]}).files["solution.py"]

    assert option in source("bfloat16") and option not in source("float16")


def test_results_share_memory_alike_at_every_size_of_a_range():
    def function(x, w, v):
        made = x @ w.T
        return made[:, :4], made.mT, x[:, 1], x @ v.T

    weights = torch.randn(2, 8, 8).unbind()
    planned = plan(function, (torch.randn(16, 8), *map(torch.clone, weights)), dynamic={"rows": (2, 64)})
    kernel = planned.kernel({"merge_projections": {}})
    for rows in (2, 23):
        assert_exact(kernel, function, [torch.randn(rows, 8), *map(torch.clone, weights)], 1e-5, f"{rows} rows")
    assert not kernel.fallbacks


def test_every_move_has_a_case():
    covered = {move for case in CASES.values() for move in case.moves.split()}
    covered.add("sites")  # it puts the other moves' kernels in; see test_sites.py
    covered |= {"compact_scatters", "norm_kernels"}  # they take large tensors only, and have tests of their own
    covered.add("recompute")  # it needs a backward pass; see passes/test_recompute.py
    assert covered == {name for name, move in MOVES.items() if move.slot != WHOLE} - ATTENTION - SCANS
