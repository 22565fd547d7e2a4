"""Training under the backend with a budget, where a search ends at once with the traced passes."""

import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kernelarc.api.backend import planning
from kernelarc.api.backend.training import step_plans
from tests.support.planning import planned_for

BUDGET = {"budget": "1m"}


def without_searching(patch):
    """Returns the problems that would have been searched. Every plan beats Inductor."""
    problems = []

    def run_search(capture, problem, settings, folder):
        problems.append(problem)
        shape = types.SimpleNamespace(choice="inductor", sites=(), times={})
        agent = types.SimpleNamespace(name="default", candidates=1)
        return planned_for(capture, problem).result().source, types.SimpleNamespace(shapes=[shape], agents=[agent])

    patch.setattr(planning, "run_search", run_search)
    patch.setattr(step_plans, "confirmed_loss", lambda _: None)
    return problems


class LoraLayer(nn.Module):
    def __init__(self, width=8, checkpoints=False):
        super().__init__()
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.down = nn.Linear(width, 2, bias=False)
        self.up = nn.Linear(2, width, bias=False)
        self.dropout = nn.Dropout(0.25)
        self.checkpoints = checkpoints

    def inner(self, x):
        return (self.frozen(x) + self.up(self.down(self.dropout(x)))).tanh()

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if self.checkpoints else self.inner(x)


def accumulated(call, model, batches):
    """Returns the outputs of these batches, the sums of their gradients, and the buffers."""
    model.zero_grad()
    torch.manual_seed(1)
    outputs = []
    for batch in batches:
        outputs.append(call(batch))
        outputs[-1].float().square().sum().backward()
    return outputs, [weight.grad for weight in model.parameters()], list(model.buffers())


def saved_bytes(call, *inputs):
    """Returns the memory that a call saves for its backward pass."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        call(*inputs)
    return sum(sizes.values())
