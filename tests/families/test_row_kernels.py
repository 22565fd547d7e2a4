"""Generated row kernels against the calls that they replace. Without a GPU, their own source runs in the emulator."""

import contextlib
import functools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims
from torch.utils._pytree import tree_leaves

from kernelarc.agents.space import standalone
from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, operation, value
from kernelarc.compiler.passes.exact_fusion import EXACT_FUSION
from kernelarc.compiler.rows.rewriting import has_row_kernels
from kernelarc.compiler.schedule.segments import body
from kernelarc.device.target import described_target, present_target
from kernelarc.families.row_kernels import NORM_KERNELS, ROW_KERNELS
from kernelarc.kernels.rows import row_pass
from kernelarc.runtime.cuda import nvrtc
from tests.support import row_references as references
from tests.support.helpers import load

BF16 = torch.bfloat16
FP32 = torch.float32
CPU = torch.device("cpu")


def drawn(dtype, *shapes, device=CPU):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def rewritten(function, inputs, move=ROW_KERNELS, **knobs):
    device = inputs[0].device
    target = present_target(device) if device.type == "cuda" else described_target(90)
    program = trace(function, inputs, target, updates=False, varying=False)
    move.apply(program, knobs)
    return program


def launches(program):
    calls = [node for node in body(program) if node.target is not operator.getitem and not may_alias(node)]
    return ["pass" if isinstance(node.target, Kernel) else operation(node) for node in calls]


@pytest.fixture
def kernels(device, tmp_path):
    """Has the graphs of a test run their kernels, and not their definitions."""
    if device.type == "cuda" and not has_row_kernels(present_target(device)):
        pytest.skip("needs Hopper or newer")
    with references.emulated(tmp_path / "rows") if device.type == "cpu" else contextlib.nullcontext():
        yield


def assert_as_accurate(program, function, inputs):
    """As the reference, when both are compared with float64."""
    exact = function(*(one.double() if one.is_floating_point() else one for one in inputs))
    trio = map(tree_leaves, (run(program, *inputs), function(*inputs), exact))
    for found, expected, true in zip(*trio, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        rounding = max(torch.finfo(found.dtype).eps, 2e-6) * true.abs().max()
        assert (found - true).abs().max() <= 2 * (expected - true).abs().max() + rounding


def masked_softmax_gradient(gradient, weights, mask):
    return references.softmax_gradient(gradient, weights, mask > 0)


# Each is one pass.
CASES = {
    "RMS norm, a row to two warps": (references.rms_norm, BF16, (2, 5, 520), (2, 5, 520), (520,)),
    "layer norm's gradients": (references.layer_norm_gradients, BF16, (3, 17, 1024), (3, 17, 1024), (1024,)),
    "softmax in a cluster": (references.softmax, torch.float16, (1, 20008)),
    "odd rows": (masked_softmax_gradient, FP32, (2, 3, 37, 37), (2, 3, 37, 37), (2, 1, 37, 37)),
    "sums for each sample": (references.modulation_gradients, BF16, (3, 33, 40), (3, 33, 40), (3, 40)),
    "norm and rotation": (references.normed_rotation, BF16, (2, 9, 256), (64,), (9, 64), (9, 64)),
    "pairs": (references.paired_rotation, BF16, (3, 5, 48), (5, 8), (5, 8)),
}
MORE_CASES = {
    "layer norm": (references.layer_norm, BF16, (7, 100), (100,), (100,)),
    "ATen's gradients": (references.native_gradients, FP32, (900, 64), (900, 64), (900, 1), (900, 1), (64,)),
    "long gradients": (references.layer_norm_gradients, BF16, (1, 70, 20000), (1, 70, 20000), (20000,)),
    "too long for a cluster": (references.softmax, FP32, (17, 700001)),
    "written-out softmax": (references.written_out_softmax, FP32, (50, 50)),
    "gate": (references.gate, BF16, (9, 256)),
    "bias gradient": (references.bias_gradient, BF16, (4, 3000, 40), (4, 3000, 40)),
    "group norm": (references.group_norm, FP32, (2, 8, 7, 7), (8,), (8,)),
    "channels": (references.channel_statistics, FP32, (4, 6, 16, 16)),
    "experts": (references.weighted_experts, BF16, (9, 4, 64), (9, 4), (9, 64)),
    "as many rows as columns": (lambda x, y: ((x * y).sum(0), (x * y).sum(1), x + y), FP32, (96, 96), (96, 96)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_chain_is_one_pass(case, device, kernels):
    function, dtype, *shapes = CASES[case]
    inputs = drawn(dtype, *shapes, device=device)
    program = rewritten(function, inputs)
    assert launches(program) == ["pass"]
    assert_as_accurate(program, function, inputs)


@pytest.mark.parametrize("case", MORE_CASES)
def test_other_spellings_are_one_pass(case):
    function, dtype, *shapes = MORE_CASES[case]
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    assert launches(rewritten(function, inputs)) == ["pass"]


@pytest.mark.gpu
@pytest.mark.parametrize("knobs", [{}, {"elements": 8, "threads": 256}, {"elements": 32}])
@pytest.mark.parametrize("case", MORE_CASES)
def test_other_spellings_are_right_and_repeatable(case, knobs):
    function, dtype, *shapes = MORE_CASES[case]
    inputs = drawn(dtype, *shapes, device="cuda")
    program = rewritten(function, inputs, **knobs)
    assert_as_accurate(program, function, inputs)
    torch.testing.assert_close(run(program, *inputs), run(program, *inputs), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_chains(seed):
    function, shape = references.random_chain(seed)
    inputs = drawn(FP32, shape, shape, device="cuda")
    torch.testing.assert_close(
        run(rewritten(function, inputs, everywhere=True), *inputs), function(*inputs), rtol=1e-4, atol=1e-4
    )


def test_each_rounding_of_the_reference_is_kept(device, kernels):
    def chain(x, y):
        return torch.where(x > 0.1, (x * y + x) * 0.3 - y, x * x * y).clamp(max=2.5), x.float() * y + y

    inputs = drawn(BF16, (9, 333), (9, 333), device=device)
    inputs[0][0, :3] = torch.tensor([0.1, torch.nan, -torch.inf])
    program = rewritten(chain, inputs)
    assert launches(program) == ["pass"]
    torch.testing.assert_close(run(program, *inputs), chain(*inputs), rtol=0, atol=0, equal_nan=True)


def test_inputs_may_have_other_strides_than_in_the_trace(device, kernels):
    inputs = drawn(BF16, (6, 40), (6, 40), (40,), device=device)
    program = rewritten(references.rms_norm, inputs)
    turned, wide, spaced = drawn(BF16, (40, 6), (6, 48), (80,), device=device)
    assert_as_accurate(program, references.rms_norm, [turned.T, wide[:, 3:43], spaced[::2]])


@pytest.mark.gpu
def test_scalars_may_be_on_the_host():
    def scaled(x, factor):
        return (x * factor).tanh() + 1, (x * torch.tensor(2.5).half()).cos() + 1

    [x] = drawn(FP32, (9, 80), device="cuda")
    factor = torch.tensor(0.5)
    program = rewritten(scaled, [x, factor], everywhere=True)
    torch.testing.assert_close(run(program, x, factor), scaled(x, factor))


def test_sums_over_images_share_the_pass_over_their_planes():
    inputs = drawn(FP32, (3, 10, 48, 48), (3, 10, 48, 48), (10,))
    program = rewritten(references.instance_norm_gradients, inputs)
    assert launches(program) == ["pass", "pass"]
    large = [node for node in program.nodes if node.op == "placeholder"][:2]
    assert len({user for node in large for user in node.users}) == 1
    assert_as_accurate(program, references.instance_norm_gradients, inputs)


def test_a_tensor_that_is_read_often_is_first_put_in_the_order_of_the_pass(device):
    def filter_gradient(padded, gradient):
        windows = padded.unfold(2, 7, 1).unfold(3, 7, 1)
        return (windows * gradient.permute(0, 3, 1, 2)[..., None, None]).sum((0, 2, 3))

    inputs = drawn(FP32, (3, 40, 34, 34), (3, 28, 28, 40), device=device)
    program = rewritten(filter_gradient, inputs)
    [copy] = [node for node in program.nodes if operation(node) == "contiguous"]
    assert value(copy).shape == (40, 3, 28, 28)
    assert_as_accurate(program, filter_gradient, inputs)


def test_a_norm_s_gradients_are_one_pass_even_on_a_large_transposed_input():
    gradient, x, weight = (torch.empty(shape, device="meta") for shape in [(8, 784, 128), (8, 128, 784), (128,)])

    def gradients(gradient, x, weight):
        normalised = x.mT * x.mT.square().mean(-1, keepdim=True).rsqrt()
        inner = gradient * weight
        return inner - normalised * (inner * normalised).mean(-1, keepdim=True), (gradient * normalised).sum((0, 1))

    assert launches(rewritten(gradients, [gradient, x, weight])) == ["pass"]


def test_no_pass_spans_a_product_that_it_both_feeds_and_reads():
    def block(x, weight):
        hidden = F.silu(x) * x
        side = (hidden @ weight).relu() * 2
        return hidden + side, hidden.sum(0)

    inputs = drawn(FP32, (24, 16), (16, 16))
    program = rewritten(block, inputs)
    assert launches(program) == ["pass", "matmul", "pass"]
    torch.testing.assert_close(run(program, *inputs), block(*inputs))


def test_a_pass_reads_a_tensor_as_it_was_before_a_write():
    def step(x, state):
        before = (state * x).tanh()
        state.add_(1)
        return (before + state).softmax(-1)

    inputs = drawn(FP32, (8, 24), (8, 24))
    copies = [one.clone() for one in inputs]
    program = rewritten(step, inputs, everywhere=True)
    assert "pass" in launches(program)
    torch.testing.assert_close((run(program, *inputs), inputs), (step(*copies), copies))


def test_a_write_through_a_view_reaches_its_base():
    def step(x, state):
        wide = state.double()
        state.movedim(0, 1).mul_(2)
        result = x.tanh() + 1
        result.diagonal().add_(3)
        return (wide * x).cos(), result

    inputs = drawn(FP32, (256, 256), (256, 256))
    copies = [one.clone() for one in inputs]
    program = rewritten(step, inputs, everywhere=True)
    assert "pass" in launches(program)
    torch.testing.assert_close((run(program, *inputs), inputs), (step(*copies), copies))


LEFT_ALONE = {
    "a large transpose": lambda x: (x.T * 2 + x).contiguous(),
    "random numbers": lambda x: F.dropout(x, 0.5, training=True),
    "a place in memory": lambda x: x.as_strided((8, 8), (3, 1)).sin(),
    "indices": lambda x: x.max(-1).indices,
    "a gather that Inductor would fuse": lambda x: x[x[0].argsort()].softmax(-1),
    "a copy that attention's layout may spare": lambda x: (
        F.scaled_dot_product_attention(*[x.view(4, 4, 1024, 64)] * 3).transpose(1, 2).contiguous()
    ),
    "a sum of doubles": lambda x: x.sum(-1, dtype=torch.float64),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_it_leaves_alone(case):
    assert "pass" not in launches(rewritten(LEFT_ALONE[case], [torch.empty(1024, 1024, device="meta")]))


def test_exact_fusion_needs_no_inductor_where_passes_take_all():
    inputs = drawn(BF16, (4, 64), (4, 64), (64,))
    program = rewritten(references.rms_norm, inputs, EXACT_FUSION)
    assert launches(program) == ["pass", "mean", "pass"]
    assert program.compile_options is None
    torch.testing.assert_close(run(program, *inputs), references.rms_norm(*inputs), rtol=0, atol=0)


def test_the_graph_has_the_gradient():
    inputs = [one.requires_grad_() for one in drawn(FP32, (5, 24), (24,), (24,))]
    program = rewritten(references.layer_norm, inputs)
    ways = (functools.partial(run, program), references.layer_norm)
    torch.testing.assert_close(*(torch.autograd.grad(way(*inputs).square().sum(), inputs) for way in ways))


def test_a_plan_carries_its_kernel(device, tmp_path, monkeypatch):
    inputs = drawn(BF16, (2, 300, 4096), (2, 300, 4096), (4096,), device=device)
    candidate = standalone(rewritten(references.layer_norm_gradients, inputs))
    plan = load(candidate, tmp_path)
    [work] = [module.PASS for name, module in vars(plan).items() if name.startswith("rows_")]
    assert "thread.hand_over(sum0, sum1);" in work.source
    if device.type == "cuda":
        expected = references.layer_norm_gradients(*inputs)
        torch.testing.assert_close(plan.plan_0(*inputs), expected, rtol=2e-2, atol=2e-2)
        return
    monkeypatch.setattr(row_pass, "multiprocessors", lambda _: 132)
    monkeypatch.setattr(nvrtc.Kernel, "resident_clusters", lambda *_: 132)
    results = [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in work.results]
    kernel = row_pass.Launch(work, [inputs[1], inputs[0], inputs[2], *results], row_pass.Knobs()).kernel
    assert all("0 bytes spill stores" in kernel.build(target).resources for target in ("sm_90a", "sm_100a"))


def test_beside_inductor_only_large_passes_that_reduce_are_taken():
    def function(x, other, weight, small, seed):
        kept = inductor_prims.random(list(x.shape), seed, "rand") > 0.1
        return F.rms_norm(x, weight.shape, weight), (weight * 2).exp(), small.softmax(-1), (other * kept).softmax(-1)

    inputs = [torch.empty(shape, device="meta") for shape in [(2048, 2048), (2048, 2048), (2048,), (64, 2048)]]
    inputs.append(torch.empty((), dtype=torch.int64, device="meta"))
    calls = launches(rewritten(function, inputs, NORM_KERNELS))
    assert (calls.count("pass"), calls.count("softmax"), calls.count("rms_norm")) == (1, 2, 0)
