import pytest
import torch

from kernelarc.compiler.frontend.expert_loops.tracing import trace_with_loops
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import waits_for_others
from kernelarc.device.target import described_target
from tests.support import expert_layers
from tests.support.expert_layers import LOOK_ALIKES, SPELLINGS, draw


def joined(reference, inputs):
    return trace_with_loops(reference, inputs, described_target(90), updates=False)


@pytest.mark.parametrize("reference", SPELLINGS)
def test_each_spelling_becomes_one_pass_that_is_right_for_any_routing(reference):
    program = joined(reference, draw())
    assert program.untraced_because == ""
    assert not any(map(waits_for_others, program.nodes))
    for seed in range(3):
        inputs = draw(seed=seed)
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
