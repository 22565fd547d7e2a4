import collections

import pytest
import torch
import torch.nn.functional as F

from kernelarc.agents.space import standalone
from kernelarc.compiler.frontend.expert_loops.tracing import trace_with_loops
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, operation
from kernelarc.compiler.patterns.grouped_products import LINEAR
from kernelarc.device.target import described_target, present_target
from kernelarc.families.moe_forward import GROUPED_EXPERTS
from tests.support import expert_layers
from tests.support.expert_layers import CHOICES, draw, route
from tests.support.helpers import load

KNOBS = {"kernel": "hopper", "top_k": True}


def rewritten(reference, inputs, loops=True, **knobs):
    target = present_target(inputs[0].device) if inputs[0].is_cuda else described_target(90)
    if loops:
        program = trace_with_loops(reference, inputs, target, updates=False)
    else:
        program = trace(reference, inputs, target, updates=False, varying=False)
    assert program.untraced_because == ""
    assert GROUPED_EXPERTS.apply(program, KNOBS | knobs)
    return program


def calls(program):
    names = (node.target.name if isinstance(node.target, Kernel) else operation(node) for node in program.nodes)
    return collections.Counter(names)


def products(program):
    return [node for node in program.nodes if node.target == LINEAR]


def assert_near(actual, expected):
    assert actual.dtype == expected.dtype
    assert (actual.double() - expected).norm() < 4 * torch.finfo(actual.dtype).eps * expected.double().norm()


@pytest.mark.parametrize(
    "name", ["one_hot_and_where", "only_the_experts_that_were_hit", "masks_of_tokens", "slices_by_counts", "a_capacity"]
)
def test_a_loop_becomes_two_products(name):
    reference = getattr(expert_layers, name)
    inputs = draw(dtype=torch.float32)
    program = rewritten(reference, inputs)
    first, _ = products(program)
    assert first.kwargs["activation"] == "silu"
    assert calls(program)["of_rows"] == 1
    assert not {"topk", "argsort", "sigmoid", "silu"} & set(calls(program))
    assert_near(run(program, *inputs), reference(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "knobs", "error"),
    [
        (torch.bfloat16, {"kernel": "library"}, 2e-2),
        (torch.bfloat16, {"kernel": "triton"}, 2e-2),
        (torch.float32, {"precision": "tf32"}, 2e-3),
    ],
)
def test_a_plan_runs_with_other_knobs(dtype, knobs, error, tmp_path):
    inputs = draw(tokens=70, hidden=128, inner=64, dtype=dtype, device="cuda")
    plan = standalone(rewritten(expert_layers.one_hot_and_where, inputs, top_k=False, **knobs))
    found = getattr(load(plan, tmp_path), plan.function)(*inputs)
    expected = expert_layers.one_hot_and_where(*inputs).float()
    assert (found - expected).norm() < error * expected.norm()


def test_operands_that_were_cast_up_are_read_as_they_are():
    def reference(*inputs):
        return expert_layers.slices_by_counts(*(tensor.float() for tensor in inputs))

    inputs = draw(dtype=torch.bfloat16)
    program = rewritten(reference, inputs)
    first, second = products(program)
    assert [node.op for node in (*first.args[:2], first.kwargs["up"], second.args[1])] == ["placeholder"] * 4
    assert_near(run(program, *inputs), reference(*inputs))


def by_grouped_mm(x, router, gate, up, down):
    weights, chosen = route(x, router)
    experts, order = chosen.reshape(-1).sort()
    offsets = torch.histc(experts.float(), len(gate), 0, len(gate) - 1).cumsum(0, dtype=torch.int32)
    is_dropped = (experts == 0).unsqueeze(-1)
    rows = x[order // CHOICES].masked_fill_(is_dropped, 0)
    g, u = F.grouped_mm(rows, torch.cat([gate, up], 1).mT, offs=offsets).masked_fill(is_dropped, 0).chunk(2, -1)
    y = F.grouped_mm((F.gelu(g.float()) * u.float()).to(x.dtype), down.mT, offs=offsets)
    return torch.zeros_like(x).index_add_(0, order // CHOICES, y * weights.reshape(-1)[order, None])


def by_gathered_weights(x, router, gate, up, down):
    weights, chosen = route(x, router)
    experts = chosen.reshape(-1) - len(gate)  # which wrap around
    rows = x.repeat_interleave(CHOICES, 0)
    g = torch.bmm(gate[experts], rows.unsqueeze(-1)).squeeze(-1)
    u = torch.bmm(rows.unsqueeze(1), up[experts].mT).squeeze(1)
    y = (F.silu(g) * u)[:, None] @ down.mT[experts]
    return (y.view(len(x), CHOICES, -1) * weights[..., None]).sum(1)


@pytest.mark.parametrize("reference", [by_grouped_mm, by_gathered_weights])
def test_the_library_s_forms_become_two_products_and_one_sort(reference, device):
    inputs = draw(inner=40, dtype=torch.bfloat16, device=device)
    program = rewritten(reference, inputs, loops=False)
    found = calls(program)
    assert (found["linear"], found["sort"], found["top_k"], found["histc"], found["_grouped_mm"]) == (2, 1, 1, 0, 0)
    assert_near(run(program, *inputs), reference(*inputs))


@pytest.mark.parametrize(
    "gated",
    [
        lambda g, u: F.silu(g) * u + g,  # the gate is needed again
        lambda g, u: g.tanh() * u,
        lambda g, u: F.silu(g + 1) * u,
        lambda g, u: F.silu(g[:, :1]) * u,
    ],
)
def test_what_is_no_gate_is_not_fused(gated, monkeypatch):
    monkeypatch.setattr(expert_layers, "expert", lambda x, gate, up, down: gated(x @ gate.T, x @ up.T) @ down.T)
    inputs = draw(dtype=torch.float32)
    program = rewritten(expert_layers.one_hot_and_where, inputs)
    assert len(products(program)) == 3
    assert_near(run(program, *inputs), expert_layers.one_hot_and_where(*inputs))


@pytest.mark.parametrize(("inner", "columns"), [(40, 2), (3, 1)])
def test_gathered_matrices_that_are_small_or_meet_no_vector_are_left_alone(inner, columns):
    def reference(x, router, gate, *_):
        return gate[route(x, router)[1][:, 0]] @ x[:, :, None].expand(-1, -1, columns)

    inputs = draw(inner=inner, dtype=torch.bfloat16)
    program = trace(reference, inputs, described_target(90), updates=False, varying=False)
    assert not GROUPED_EXPERTS.apply(program, KNOBS)


def test_choices_that_are_returned_stay_pytorch_s():
    def reference(*inputs):
        return expert_layers.one_hot_and_where(*inputs), route(*inputs[:2])[1]

    assert not calls(rewritten(reference, draw(dtype=torch.float32)))["top_k"]


SPREADS = {
    "interleaved": lambda q, s: q * s.repeat_interleave(8, 1).repeat_interleave(16, 2),
    "in blocks": lambda q, s: (s[:, :, None, :, None] * q.view(6, -1, 8, s.shape[2], 16)).reshape(q.shape),
    "repeated": lambda q, s: q * s[:, :, None, :, None].repeat(1, 1, 8, 1, 16).view(q.shape),
    "for each row": lambda q, s: q * s.repeat_interleave(8, 1).sum(2, keepdim=True),
    "for all": lambda q, s: q * s.mean(),
    "tiled, and so in no blocks": lambda q, s: q * s.repeat(1, 8, 16),
}


@pytest.mark.parametrize("name", SPREADS)
def test_fp8_weights_are_read_as_they_are_stored(name, device):
    def reference(x, router, both, down, both_scales, down_scales):
        both = SPREADS[name](both.float(), both_scales)
        gate, up = both[:, :16], both[:, 16:]
        return expert_layers.masks_of_tokens(x.float(), router, gate, up, SPREADS[name](down.float(), down_scales))

    x, router, gate, up, down = draw(dtype=torch.bfloat16, device=device)
    stored = [weights.to(torch.float8_e4m3fn) for weights in (torch.cat([gate, up], 1), down)]
    inputs = [x, router, *stored, torch.rand(6, 4, 2, device=device), torch.rand(6, 4, 1, device=device)]
    program = rewritten(reference, inputs)
    assert ["scales" in node.kwargs for node in products(program)] == ["tiled" not in name] * 2
    assert_near(run(program, *inputs), reference(*inputs))
