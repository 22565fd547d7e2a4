import dataclasses

import pytest
import torch
import torch.nn.functional as F

from kernelarc.compiler.effects import waits_for_others
from kernelarc.compiler.frontend.expert_loops.tracing import trace_with_loops
from kernelarc.compiler.frontend.scalars import Varying
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import operation, value
from kernelarc.compiler.patterns.grouped_products import LINEAR
from kernelarc.device.target import described_target
from tests.compiler.frontend.test_graph_breaks import CPU, ROUTED, ROUTED_INPUTS
from tests.support import expert_layers
from tests.support.expert_layers import CHOICES, LOOK_ALIKES, SPELLINGS, draw
from tests.support.helpers import problem, space_of
from tests.support.looping_references import looping_problem


def joined(reference, inputs):
    target = dataclasses.replace(described_target(90), device=inputs[0].device)
    return trace_with_loops(reference, inputs, target, updates=False)


@pytest.mark.parametrize("reference", SPELLINGS)
def test_each_spelling_becomes_one_pass_that_is_right_for_any_routing(reference, device):
    program = joined(reference, draw(device=device))
    assert program.untraced_because == ""
    assert not any(map(waits_for_others, program.nodes))
    rows = {len(value(node)) for node in program.nodes if node.target == LINEAR}
    assert max(rows, default=0) <= 11 * CHOICES or reference is expert_layers.a_threshold_for_routing
    for seed in range(3):
        inputs = draw(seed=seed, device=device)
        if seed == 2:
            inputs[0][:] = inputs[0][0]  # two experts get every token
        torch.testing.assert_close(run(program, *inputs), reference(*inputs))


def test_one_token_leaves_most_experts_empty():
    inputs = draw(tokens=1)
    program = joined(expert_layers.one_hot_and_where, inputs)
    torch.testing.assert_close(run(program, *inputs), expert_layers.one_hot_and_where(*inputs))


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name):
    inputs = draw()
    LOOK_ALIKES[name](*inputs)
    program = joined(LOOK_ALIKES[name], inputs)
    assert program.graph is None
    assert program.untraced_because.startswith(("it", "an iteration"))


def test_a_float_that_changes_from_call_to_call_stays_an_input():
    def reference(x, scale, *weights):
        return expert_layers.one_hot_and_where(x * scale, *weights)

    x, *weights = draw()
    program = joined(reference, [x, Varying(), *weights])
    assert program.untraced_because == ""
    result = run(program, x, 0.3, *weights)
    torch.testing.assert_close(result, reference(x, 0.3, *weights))


def test_each_expert_may_be_a_module_of_its_own():
    def reference(x, router, *weights):
        return expert_layers.one_hot_and_where(x, router, *(weights[at::3] for at in range(3)))

    x, router, *stacks = draw()
    inputs = [x, router, *(matrix.clone() for expert in zip(*stacks, strict=True) for matrix in expert)]
    torch.testing.assert_close(run(joined(reference, inputs), *inputs), reference(*inputs))


def test_a_search_joins_a_loop_only_for_a_gpu_and_if_no_family_takes_the_whole():
    posed = problem(ROUTED.replace(".softmax(0)", ".relu()"), ROUTED_INPUTS)
    assert {"grouped_experts", "sdpa"} <= space_of(posed, CPU, described_target(80))[1].knobs.keys()
    assert space_of(posed, CPU)[1].programs[0].graph is None
    space = space_of(looping_problem("moe_backward", 8), CPU, described_target(90))[1]
    assert "moe_backward" in space.knobs and "grouped_experts" not in space.knobs


def test_a_loop_is_found_behind_attention_and_a_long_chain_of_calls():
    def reference(x, *weights):
        heads = F.rms_norm(x, x.shape[1:]).view(1, len(x), 4, -1).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).reshape(x.shape)
        for _ in range(250):
            x = x.neg()
        x[0] *= torch.tensor(0.5, device=x.device)
        return x + expert_layers.repeated_tokens(x + expert_layers.one_hot_and_where(x, *weights), *weights)

    inputs = draw()
    program = joined(reference, inputs)
    assert program.untraced_because == ""
    assert "scaled_dot_product_attention" in map(operation, program.nodes)
    torch.testing.assert_close(run(program, *inputs), reference(*inputs))
