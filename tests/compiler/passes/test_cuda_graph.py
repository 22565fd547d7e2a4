import pytest
import torch

from kernelarc.compiler.passes.host_overhead import CUDA_GRAPH
from kernelarc.device.target import described_target
from tests.support.planning import plan


@pytest.mark.parametrize(("rows", "is_captured"), [(2, True), (256, False)])
def test_large_weights_do_not_rule_out_a_graph_but_large_activations_do(rows, is_captured):
    planned = plan(torch.nn.Linear(256, 256).eval(), [(torch.randn(rows, 256),)], target=described_target(90))
    [program] = planned.space.programs
    program.fills_the_device = True
    assert CUDA_GRAPH.apply(program, {}) == is_captured
