"""What a plan compiles between kernels, and how long it keeps its temporaries."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from kernelarc.compiler.codegen.plan import write_plan
from kernelarc.compiler.frontend import trace
from kernelarc.device.target import described_target

ALIVE = []  # how many results of `opaque` exist at each of its calls
_results = []


@torch.library.custom_op("test_helpers::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    ALIVE.append(sum(result() is not None for result in _results))
    made = x + 1
    _results.append(weakref.ref(made))
    return made


opaque.register_fake(torch.empty_like)


def planned(function, x, options):
    """Returns the plan, and the functions that it compiles."""
    program = trace.trace(function, [x], described_target(90), updates=False, varying=False)
    program.compile_options = options
    program.is_direct = True
    helpers = []
    scope = {"torch": torch, "F": F, "aten": torch.ops.aten}
    scope["compiled"] = lambda **_: lambda helper: helpers.append(helper) or helper
    exec(write_plan("plan", program, ["x"]).source, scope)
    return scope["plan"], helpers


@pytest.mark.parametrize(
    ("between", "count"),
    [
        ([lambda x: x.sin() * 2] * 3, 1),
        ([lambda x: x.sin() * 2, lambda x: x.sin() * 3, lambda x: x.sin() * 2], 2),
        ([lambda x: x.sin() - x, lambda x: x - x.sin()], 2),
        ([lambda x: x.sin()[1:] * 2] * 2, 2),
        ([lambda x: F.layer_norm(x, [4])] * 2, 1),
        ([lambda x: x.softmax(-1)], 1),
        ([lambda x: x @ x], 0),
        ([lambda x: F.max_pool2d(x, 1)], 1),
        ([lambda x: F.scaled_dot_product_attention(x.sin() * 2, x, x).cos() * 2], 2),
        ([lambda x: F.scaled_dot_product_attention(x, x, x).transpose(1, 2).contiguous()], 0),
    ],
)
def test_equal_runs_are_compiled_once_and_only_if_that_gains(between, count):
    def function(x):
        for step in between:
            x = step(opaque(x))
        return opaque(x)

    x = torch.randn(3, 2, 4, 4)
    plan, helpers = planned(function, x, {})
    assert len(helpers) == count
    torch.testing.assert_close(plan(x), function(x))


def test_runs_that_differ_only_in_size_are_written_once():
    _, helpers = planned(lambda x: opaque(opaque(opaque(x).sin()[1:] * 2).sin()[1:] * 2), torch.ones(4), {})
    assert len(helpers) == 2
    assert helpers[0] is helpers[1]


def test_a_large_temporary_dies_at_its_last_use():
    def function(x):
        for step in range(5):
            x = opaque(x.reshape(2**step, -1))
        return x

    x = torch.zeros(1 << 18)
    plan, _ = planned(function, x, None)
    _results.clear()
    ALIVE.clear()
    assert plan(x).eq(5).all()
    assert ALIVE == [0, 1, 1, 1, 1]
