"""Forward and backward passes as one problem, and as a kernel that autograd follows."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kernelarc
from kernelarc.capture.capture import Capture
from kernelarc.guard.correctness.compare import Results
from kernelarc.guard.correctness.oracle import Oracle
from kernelarc.guard.fault import Fault
from kernelarc.guard.survey import take_survey
from kernelarc.problem.model import Tolerance
from tests.support.planning import plan
from tests.support.steps import LoraLayer, accumulated

pytestmark = pytest.mark.filterwarnings("ignore:KernelArc runs the original")


@pytest.fixture(autouse=True)
def uncompiled():
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        yield


class Block(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.norm = nn.RMSNorm(8)
        self.gate = nn.Linear(8, 16)
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)
        self.mix = nn.Parameter(torch.randn(8, 8) / 3)
        self.unused = nn.Parameter(torch.ones(2))
        self.checkpoints = checkpoints

    def inner(self, h):
        return self.down(nn.functional.silu(self.gate(h)) * self.up(h))

    def forward(self, x):
        heads = self.norm(x).matmul(self.mix).view(len(x), -1, 2, 4).transpose(1, 2)
        h = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
        h = checkpoint(self.inner, h, use_reentrant=False) if self.checkpoints else self.inner(h)
        return {"y": (x + h).view(-1, 8), "largest": h.argmax(-1), "size": h.detach().norm()}


def gradients(call, module, x):
    module.zero_grad()
    x = x.detach().requires_grad_(x.requires_grad)
    returned = call(x)
    assert not returned["size"].requires_grad
    returned["y"].mul_(2).float().square().sum().backward()
    return returned, x.grad, {name: parameter.grad for name, parameter in module.named_parameters()}


def assert_trains_alike(kernel, x, around=lambda call: call, fallbacks=0, **tolerance):
    before = kernel.fallbacks
    module = kernel.original
    found, expected = (gradients(around(call), module, x) for call in (kernel, module))
    torch.testing.assert_close(found, expected, **tolerance)
    assert kernel.fallbacks - before == fallbacks and expected[2]["up.weight"].any()


def test_every_move_keeps_every_gradient(device):
    module = Block().to(device)
    x = torch.randn(2, 5, 8, device=device, requires_grad=True)
    planned = plan(module, x, trains=True)
    assert {"inductor", "merge_projections"} <= planned.space.knobs.keys()
    recipes = [
        planned.space.with_needs({name: prior}) for name, priors in planned.space.priors.items() for prior in priors[:3]
    ]
    for recipe in filter(planned.space.is_valid, recipes):
        assert_trains_alike(planned.kernel(recipe), x, atol=0.05, rtol=0.02)


def test_it_serves_inference_fewer_gradients_and_checkpoints_but_no_other_gradient():
    module = Block()
    x = torch.randn(2, 5, 8)
    kernel = plan(module, x, trains=True).kernel()
    with torch.no_grad():
        torch.testing.assert_close(kernel(x), module(x))
    assert_trains_alike(kernel, x, lambda call: lambda x: checkpoint(call, x, use_reentrant=False))
    module.gate.requires_grad_(False)
    assert_trains_alike(kernel, x)
    assert_trains_alike(kernel, x.clone().requires_grad_(), fallbacks=1)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(kernel(x)["y"].sum(), module.up.weight, create_graph=True)
    y = kernel(x)["y"]
    with torch.no_grad():
        module.down.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_retained_gradient_is_refused_only_where_it_would_be_partial():
    def function(x):
        hidden = x.tanh()
        return hidden, hidden.square().sum(), x.sin()

    x = torch.randn(4, requires_grad=True)
    kernel = plan(function, x, trains=True).kernel()
    hidden, _, side = kernel(x)
    hidden.retain_grad()
    (2 * hidden + side).sum().backward()
    assert hidden.grad.tolist() == [2.0] * 4
    hidden, loss, _ = kernel(x)
    with pytest.raises(RuntimeError, match=r"`autograd.grad` on this output of shape \[4\]"):
        torch.autograd.grad(loss + hidden.sum(), hidden)
    hidden.retain_grad()
    with pytest.raises(RuntimeError, match=r"`retain_grad` on this output of shape \[4\]"):
        loss.backward()
    assert not kernel.fallbacks


def test_autocast_is_part_of_the_problem(device):
    module = Block().to(device)
    x = torch.randn(2, 5, 8, device=device, requires_grad=True)

    def cast(call):
        return torch.autocast(device.type, torch.bfloat16)(lambda x: call(x))

    trained, inferred = (cast(lambda trains: plan(module, x, trains=trains))(trains) for trains in (True, False))
    assert_trains_alike(trained.kernel(), x, cast, atol=0.1, rtol=0.03)
    assert_trains_alike(trained.kernel(), x, fallbacks=1)
    with torch.no_grad():
        torch.testing.assert_close(cast(kernel := inferred.kernel())(x), cast(module)(x), atol=0.02, rtol=0.02)
    assert not kernel.fallbacks and "bfloat16" in inferred.result().source.files["solution.py"]


def test_an_output_that_is_not_contiguous_is_traced_too():
    x, weight = torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)

    def function(x, weight):
        return (x @ weight.T).transpose(0, 1).sin()

    kernel = plan(function, (x, weight), trains=True).kernel()
    torch.testing.assert_close(*(torch.autograd.grad(f(x, weight).sum(), (x, weight)) for f in (kernel, function)))
    assert not kernel.fallbacks


def test_a_checkpoint_inside_stays_and_has_a_plan_within_it():
    module = Block(checkpoints=True)
    x = torch.randn(2, 5, 8, requires_grad=True)
    planned = plan(module, x, trains=True)
    assert "merge_projections" in planned.space.knobs
    kernel = planned.kernel({"merge_projections": {}})
    assert_trains_alike(kernel, x)
    assert [route.calls for graph in kernelarc.explain(kernel).graphs for route in graph.routes].count(2) == 1


@pytest.mark.parametrize("dynamic", [None, {"batch": (2, 9)}])
def test_dropout_s_masks_are_inputs_and_are_eager_code_s(dynamic, device):
    module = nn.Sequential(LoraLayer(), LoraLayer()).to(device)
    planned = plan(module, torch.randn(6, 8, device=device), trains=True, dynamic=dynamic)
    kernel = planned.kernel()
    batches = [torch.randn(rows, 8, device=device) for rows in (6, 5 if dynamic else 6)]
    torch.testing.assert_close(*(accumulated(call, module, batches) for call in (kernel, module)))
    assert len(kernelarc.explain(kernel).graphs) == 1 and not kernel.fallbacks


def test_the_first_pass_of_a_reentrant_checkpoint_is_compiled_only_if_the_second_is():
    module = LoraLayer()
    kernel = plan(module, torch.randn(6, 8, requires_grad=True), trains=True).kernel()
    kernel.compiler = lambda *_: pytest.fail("its masks would not be eager code's")
    batches = [torch.randn(5, 8, requires_grad=True)]
    calls = (functools.partial(checkpoint, call, use_reentrant=True) for call in (kernel, module))
    torch.testing.assert_close(*(accumulated(call, module, batches) for call in calls))


@pytest.mark.parametrize("dynamic", [None, {"batch": (2, 9)}])
def test_statistics_are_updated_once_a_step(dynamic, device):
    module = nn.BatchNorm1d(4).to(device)
    x = torch.randn(6, 4, device=device)
    kernel = plan(module, x, trains=True, dynamic=dynamic).kernel()
    twin = copy.deepcopy(module)
    for call in (kernel, twin):
        call(x[:5] if dynamic else x).pow(3).sum().backward()
    torch.testing.assert_close((module.state_dict(), module.weight.grad), (twin.state_dict(), twin.weight.grad))
    assert not kernel.fallbacks


def test_a_step_with_state_over_a_range_gets_moves():
    class Counted(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(4, 4)
            self.up = nn.Linear(4, 4)
            self.register_buffer("scale", torch.ones(4))

        def forward(self, x):
            scaled = self.gate(x) * self.up(x) * self.scale.clone()  # the gradient needs the scale from before
            self.scale += 1
            return scaled.mean(0)

    module = Counted()
    planned = plan(module, torch.randn(6, 4), trains=True, dynamic={"batch": (2, 9)})
    assert "merge_projections" in planned.space.knobs
    kernel = planned.kernel({"merge_projections": {}, "in_place": {}})
    twin = copy.deepcopy(module)
    for rows in (2, 4, 9):
        x = torch.randn(rows, 4)
        for call in (kernel, twin):
            call(x).pow(2).sum().backward()
    found, expected = ([one.scale, *(weight.grad for weight in one.parameters())] for one in (module, twin))
    torch.testing.assert_close(found, expected)
    assert not kernel.fallbacks


def test_the_guard_sees_a_small_fault_in_any_one_gradient():
    reference = plan(Block(), torch.randn(64, 5, 8, requires_grad=True), trains=True).reference
    survey = take_survey(reference)
    oracle = Oracle(reference, survey.inputs, [survey.observations[0].traits])
    right = (question := oracle.question(0)).expected
    names = [name for name, value in right.outputs.items() if name.startswith("gradient") and value is not None]
    assert len(names) == 9
    oracle.check(question, right)
    for name in names:
        with pytest.raises(Fault, match="gradient of"):
            oracle.check(question, Results(right.outputs | {name: right.outputs[name] * 1.1}, right.inputs))


def test_what_needs_gradients_decides(tmp_path):
    x, weight = torch.randn(3, 4), torch.randn(4, requires_grad=True)

    def trains(function, example):
        return Capture(function, example, None).problem(tmp_path, Tolerance()).trains

    assert trains(nn.Linear(4, 2), x) and trains(lambda x: x * weight, x) and trains(torch.sin, weight)
    assert not trains(nn.Linear(4, 2).eval(), x) and not trains(torch.sin, x)
    with torch.no_grad():
        assert not trains(nn.Linear(4, 2), x)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.25)), {"training": False}, r"dropout is on in 1 \(p = 0.25\)"),
        (nn.TransformerEncoderLayer(4, 1, 4), {"training": False}, r"dropout is on in self_attn.dropout \(p = 0.1\)"),
        (torch.sin, {"training": True}, "no output depends on an input or weight that has requires_grad"),
        (nn.Linear(4, 4), {"training": True, "check": print}, "gradients unchecked"),
        (nn.Linear(4, 4), {"training": "yes"}, "training is True, False or None"),
        (lambda x, layer=nn.Linear(4, 4): layer(x).argmax(), {}, "no output depends"),  # noqa: B008
    ],
)
def test_what_cannot_be_trained_is_named(function, options, words):
    with pytest.raises(kernelarc.InputError, match=words):
        kernelarc.optimize(function, torch.randn(3, 4), **options)
