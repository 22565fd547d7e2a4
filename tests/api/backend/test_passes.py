"""Moves on both passes of a training step. Without a GPU, the kernels of a described one run as their definitions."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor.exc import MissingOperatorWithoutDecomp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernelarc
from kernelarc.agents.pipeline import MOVES
from kernelarc.api.backend.training import kernel_calls, passes
from kernelarc.compiler.ir import aten, value
from kernelarc.compiler.move import Move
from kernelarc.device.target import described_target
from kernelarc.families import hopper_backward, hopper_training
from kernelarc.kernels.gemm import backward, hopper
from kernelarc.problem.errors import InputError
from tests.support.backend import compiled, taken
from tests.support.steps import saved_bytes

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


@pytest.fixture
def on_hopper(monkeypatch, request):
    device = request.getfixturevalue("device") if "device" in request.fixturenames else torch.device("cpu")
    if device.type == "cpu":
        monkeypatch.setattr(passes, "present_target", lambda _: described_target(90))


@pytest.fixture
def uncompiled(on_hopper, monkeypatch):
    """Each pass runs as the graph that Inductor would get. It gives their code."""
    sources = []

    def compile_fx_inner(graph, *_, **__):
        sources.append(graph.code)
        return make_boxed_func(graph.forward)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", compile_fx_inner)
    return sources


class Gated(nn.Module):
    def __init__(self, width, norm=nn.Identity):
        super().__init__()
        self.norm = norm(width)
        self.gate = nn.Linear(width, 2 * width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        hidden = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(hidden)) * self.up(hidden))


def step(call, model, x):
    model.zero_grad()
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        output = call(x)
        output.float().square().sum().backward()
    return [output, x.grad, *(weight.grad for weight in model.parameters() if weight.requires_grad), *model.buffers()]


def assert_near(results, references):
    for found, expected in zip(results, references, strict=True):
        assert (found.shape, found.dtype, found.stride()) == (expected.shape, expected.dtype, expected.stride())
        assert (found - expected).float().norm() <= 0.02 * expected.float().norm()


def assert_trains_alike(model, batches, around=lambda call: call, **settings):
    """Returns the reports on the passes."""
    twin = copy.deepcopy(model)
    fast = compiled(model, **settings)
    for x in batches:
        assert_near(step(around(fast), model, x), step(around(twin), twin, x))
    return [one for graph in kernelarc.explain(fast).graphs for one in graph.passes]


def rows(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def test_both_passes_get_kernels_and_equal_layers_share_them(device, on_hopper):
    model = nn.Sequential(Gated(64, nn.BatchNorm1d), Gated(64, nn.BatchNorm1d)).to(device, torch.bfloat16)
    first, second = assert_trains_alike(model, rows(2, 200, 64, device=device))
    assert first.kernels["keeping(200x64, 64x128, 64x128)"] == 2
    assert "merge_counters" in first.recipe
    assert second.kernels
    assert taken(model) == [("default plan", 2)]
    assert "forward pass: hopper_training" in str(kernelarc.explain(model))


def test_one_compilation_serves_all_lengths(device, on_hopper, request):
    if device.type == "cpu":
        request.getfixturevalue("uncompiled")
    model = Gated(64).to(device, torch.bfloat16)
    batches = [rows(3, length, 64, device=device) for length in (50, 7, 333)]
    first, second = assert_trains_alike(model, batches, dynamic=True)
    assert any(label.startswith("keeping") for label in first.kernels)
    assert second.kernels


def test_autocast_checkpoints_and_frozen_weights(uncompiled):
    class Checkpointed(Gated):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model = Checkpointed(32, nn.LayerNorm)
    model.up.requires_grad_(False)
    first, second = assert_trains_alike(model, [torch.randn(2, 9, 32)], torch.autocast("cpu"))
    assert "merge_casts" in first.recipe
    assert any(label.startswith("keeping") for label in second.kernels)


def test_dropout_is_the_same_in_both_passes(uncompiled):
    weight = torch.eye(40, dtype=torch.bfloat16)
    fast = compiled(lambda x: nn.functional.dropout((x @ weight).relu() + x, 0.25))
    x = torch.ones(100, 40, dtype=torch.bfloat16, requires_grad=True)
    with torch.enable_grad():
        first, second = fast(x), fast(x)
        assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert not torch.equal(first, second)
    assert taken(fast) == [("default plan", 2)]


def use_move(monkeypatch, apply):
    monkeypatch.setitem(MOVES, "made_up", Move("made_up", "", apply))
    monkeypatch.setattr(passes, "PASS_MOVES", ("made_up",))


def test_results_keep_their_strides_and_their_own_memory(uncompiled, monkeypatch):
    def simplify(program, _):
        for node in program.nodes:
            with program.before(node):
                if node.target is aten.matmul.default:
                    swapped = program.call(aten.linear.default, program.transposed(node.args[1]), node.args[0])
                    program.replace(node, program.transposed(swapped))
                elif node.target is aten.abs.default and value(node.args[0]).ndim == 1:
                    program.replace(node, node.args[0])
        return True

    use_move(monkeypatch, simplify)
    inputs = [torch.rand(shape, requires_grad=True) for shape in ((3, 4), (4, 5), (6,))]
    with torch.enable_grad():
        product, size = compiled(lambda a, b, c: (a @ b, c.abs()))(*inputs)
    assert_close((product, size), (inputs[0] @ inputs[1], inputs[2]), check_stride=True)
    assert size.data_ptr() != inputs[2].data_ptr()


def test_a_move_that_fails_leaves_the_pass_to_inductor(uncompiled, monkeypatch):
    use_move(monkeypatch, lambda program, _: program.erase(program.nodes[0]))
    with pytest.warns(UserWarning, match="with Inductor in part: in its .* pass, the moves failed"):
        reports = assert_trains_alike(Gated(8), [torch.randn(4, 8)])
    assert all("the moves failed" in one.why for one in reports)


@pytest.mark.parametrize(
    ("width", "spoil", "cause"),
    [
        (24, lambda results: [results[0] * 1.05, *results[1:]], "it is wrong"),
        (40, lambda results: 1 / 0, "it failed"),
        (56, lambda results: [result.mT.contiguous().mT for result in results], ""),
    ],
)
def test_each_distinct_call_is_checked_once(width, spoil, cause, uncompiled, monkeypatch, recwarn):
    calls = []
    right = hopper.keeping

    def keeping(a, bs, biases, activation, tiling=None):
        calls.append(a)
        return spoil(right(a, bs, biases, activation))

    monkeypatch.setattr(hopper, "keeping", keeping)
    monkeypatch.setattr(hopper_training, "_KEEPING", dataclasses.replace(hopper_training._KEEPING, needs_gpu=False))
    monkeypatch.setattr(kernel_calls, "compiled", lambda **_: lambda function: function)
    model = nn.Sequential(Gated(width), Gated(width)).bfloat16()
    first, _ = assert_trains_alike(model, rows(2, 20, width))
    assert len(calls) == (1 if cause else 5)
    assert any(label.startswith("keeping") and cause in label for label in first.kernels)
    assert sum("is not used" in str(warning.message) for warning in recwarn) == bool(cause)


def test_a_memory_budget_saves_less_for_the_same_gradients(uncompiled):
    model = nn.Sequential(Gated(16), Gated(16)).bfloat16()
    x = rows(300, 16).requires_grad_()
    sizes = []
    for share in (None, 0.3):
        torch.compiler.reset()
        options = {"activation_memory_budget": share}
        assert_trains_alike(model, [x], options=options)
        sizes.append(saved_bytes(compiled(model, options=options), x))
    assert sizes[1] < sizes[0] / 2
    with pytest.raises(InputError, match="activation_memory_budget is a number from 0 to 1, not 2"):
        compiled(model, options={"activation_memory_budget": 2})(x)


def test_each_gradient_bucket_gets_kernels(uncompiled, one_process):
    class Stack(nn.ModuleList):
        def forward(self, x):
            return self[1](self[0](x))

    model = Stack([Gated(320), Gated(320)]).bfloat16()
    twin = copy.deepcopy(model)
    fast = compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
    x = rows(20, 320)
    assert_near(step(fast, model, x), step(twin, twin, x))
    graphs = kernelarc.explain(fast).graphs
    assert len(graphs) > 1
    assert all(one.kernels for graph in graphs for one in graph.passes)


def test_our_operators_are_called_without_their_wrappers(uncompiled):
    def loss_of(hidden, weight, labels):
        return nn.functional.cross_entropy(nn.functional.linear(hidden, weight), labels)

    inputs = [torch.randn(6, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True), torch.arange(6)]
    with torch.enable_grad():
        calls = (compiled(loss_of, options={"fused_loss": True}), loss_of)
        assert_close(*(torch.autograd.grad(call(*inputs), inputs[:2]) for call in calls))
    assert "torch.ops.kernelarc_passes.linear_cross_entropy" in uncompiled[0]


@pytest.mark.parametrize(("steps", "is_right"), [(1, True), (40, False)])
def test_a_widened_result_is_judged_by_its_own_last_place(steps, is_right, uncompiled, monkeypatch, recwarn):
    def fp32_sums(a, b, tiling=None):
        result = (a @ b).flatten()
        result.view(torch.int16)[result.abs().argmax()] += steps
        return result.view(len(a), -1).float()

    monkeypatch.setattr(backward, "fp32_sums", fp32_sums)
    monkeypatch.setattr(hopper_backward, "_FP32_SUMS", dataclasses.replace(hopper_backward._FP32_SUMS, needs_gpu=False))
    monkeypatch.setattr(kernel_calls, "compiled", lambda **_: lambda function: function)
    model = nn.Linear(256, 256 + 8 * steps)
    _, report = assert_trains_alike(model, [torch.randn(1024, 256)], torch.autocast("cpu"))
    assert [("wrong" not in label) for label in report.kernels if label.startswith("fp32_sums")] == [is_right]


@pytest.mark.gpu
def test_on_a_gpu_inductor_s_own_cuda_graphs_take_the_kernels():
    model = nn.Sequential(Gated(128), Gated(128)).to("cuda", torch.bfloat16)
    first, _ = assert_trains_alike(model, rows(4, 256, 128, device="cuda"), mode="reduce-overhead")
    assert first.kernels


def test_inductor_does_not_print_all_that_led_to_a_kernel_s_operands(on_hopper, monkeypatch):
    """Torch 2.11 does so for each new operator, which never ends for a deep model."""
    printed = []

    def compile_fx_inner(graph, *_, **__):
        printed.append(MissingOperatorWithoutDecomp.operator_str("kernel", ["all earlier layers"], {}))
        return make_boxed_func(graph.forward)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", compile_fx_inner)
    with torch.enable_grad():
        torch.compile(nn.Linear(4, 4), backend="kernelarc")(torch.randn(2, 4)).sum().backward()
    assert printed == ["kernel", "kernel"]
