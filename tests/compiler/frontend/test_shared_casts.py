"""Under autocast, products of one input still run as one launch."""

import pytest
import torch
import torch.nn.functional as F

from kernelarc.agents.pipeline import apply_recipe
from kernelarc.compiler import interpreter
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.ir import Kernel
from kernelarc.compiler.sites import choice_text, find_sites
from kernelarc.compiler.sites.matmuls import MatmulSite
from kernelarc.device.target import described_target

RECIPE = {"hopper_gemm": {"tile": 1}}


def projections(x, w, v, b):
    return F.linear(x, w, b), F.linear(x, v).cos(), F.linear(x, w, b)


def gate(x, w, v, b):
    return F.silu(F.linear(x, w, b)) * F.linear(x, v)


def with_a_later_weight(x, w, v, b):
    first = F.linear(x, w)
    return first, F.linear(x, v * first.float().mean())


def with_an_update_between(x, w, v, b):
    x = x + 1
    first = F.linear(x, w)
    x.mul_(2)
    return first, F.linear(x, v)


@pytest.mark.parametrize("by_site", [False, True])
@pytest.mark.parametrize(
    ("function", "launches"), [(projections, 1), (gate, 1), (with_a_later_weight, 2), (with_an_update_between, 2)]
)
def test_products_share_a_cast_of_one_value(function, launches, by_site):
    def run(*inputs):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return function(*inputs)

    torch.manual_seed(0)
    inputs = [torch.randn(2, 8, 16), torch.randn(32, 16) / 4, torch.randn(32, 16) / 4, torch.randn(32)]
    program = trace(run, inputs, described_target(90), updates=False, varying=False)
    choices = {site.key: choice_text(RECIPE) for site in find_sites(program, MatmulSite)}
    apply_recipe(program, {"sites": choices} if by_site else RECIPE)
    program.graph.lint()
    assert sum(isinstance(node.target, Kernel) for node in program.nodes) == launches
    torch.testing.assert_close(interpreter.run(program, *inputs), run(*inputs), atol=2**-5, rtol=2**-6)
