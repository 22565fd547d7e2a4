"""The knob for what a forward pass saves."""

import torch
from torch.testing import assert_close

from kernelarc.capture.capture import Capture
from kernelarc.problem.model import Tolerance
from tests.support.planning import planned_for
from tests.support.steps import saved_bytes


def chain(x, weight):
    for _ in range(4):
        x = (x @ weight).tanh()
    return x


def test_under_a_limit_a_plan_may_save_less_for_the_same_gradients(tmp_path):
    torch.manual_seed(0)
    inputs = (torch.randn(64, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True))
    capture = Capture(chain, [inputs], True)
    problem = capture.problem(tmp_path, Tolerance())
    assert "recompute" not in planned_for(capture, problem).space.knobs
    planned = planned_for(capture, problem, limits_memory=True)
    expected = torch.autograd.grad(chain(*inputs).sum(), inputs)
    sizes = []
    for prior in planned.space.priors["recompute"]:
        kernel = planned.kernel({"recompute": prior})
        assert_close(torch.autograd.grad(kernel(*inputs).sum(), inputs), expected)
        assert not kernel.fallbacks
        sizes.append(saved_bytes(kernel, *inputs))
    assert saved_bytes(chain, *inputs) > sizes[0] > sizes[-1] == sum(tensor.nbytes for tensor in inputs)
