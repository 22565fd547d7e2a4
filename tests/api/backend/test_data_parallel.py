"""DistributedDataParallel cuts a graph into a bucket for each group of gradients that it sends."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernelarc
from kernelarc.api.backend.routes import DEFAULT, INDUCTOR
from tests.support.backend import compiled, taken

pytestmark = [pytest.mark.filterwarnings("error:KernelArc runs"), pytest.mark.usefixtures("one_process")]
WIDTH = 512  # a layer then fills a bucket


class Normed(nn.Module):
    """Each bucket updates a norm's statistics, and the last has an output that the loss does not use."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh())
        self.second = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
        self.unused = nn.Linear(WIDTH, 4)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden).sin(), self.unused(hidden).detach()


def in_parallel(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, find_unused_parameters=True)


def state_after_training(model, batches):
    with torch.enable_grad():
        for batch in batches:
            model(batch)[0].square().mean().backward()
    return [weight.grad for weight in model.parameters()], list(model.buffers())


def test_a_model_with_batch_norms_trains_and_only_real_calls_are_counted():
    model = Normed()
    fast = compiled(in_parallel(copy.deepcopy(model)))
    batches = torch.randn(2, 8, WIDTH)
    assert_close(state_after_training(fast, batches), state_after_training(in_parallel(model), batches))
    assert len(taken(fast)) > 1
    assert set(taken(fast)) == {(INDUCTOR, 2)}
    assert "DistributedDataParallel cut it out of a larger graph" in str(kernelarc.explain(fast))


def test_the_wrapped_model_gets_a_plan_in_evaluation(inductor):
    parallel = in_parallel(Normed())
    x = torch.randn(8, WIDTH)
    state_after_training(compiled(parallel), [x])
    model = parallel.module.eval()
    fast = compiled(model)
    assert_close(fast(x), model(x))
    assert taken(fast) == [(DEFAULT, 1)]
