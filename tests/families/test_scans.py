import pytest
import torch

from kernelarc.agents.pipeline import MOVES, apply_recipe
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel
from kernelarc.device.target import described_target, present_target
from kernelarc.ops import operators
from kernelarc.runtime.torch_compat.core import pytree
from tests.support.scan_references import CHUNKED, LOOPS

REFERENCES = CHUNKED | LOOPS


def rewritten(function, inputs, *moves):
    device = inputs[0].device
    target = present_target(device) if device.type == "cuda" else described_target(90)
    program = trace(function, inputs, target, updates=False, varying=False)
    assert program.graph, program.untraced_because
    apply_recipe(program, {name: MOVES[name].options([program], strict=True)[1][0] for name in moves})
    program.graph.lint()
    return program


def kernels_in(program):
    return sorted(node.target.name.split("_")[0] for node in program.nodes if isinstance(node.target, Kernel))


def assert_same(found, wanted):
    for one, other in zip(pytree.tree_leaves(found), pytree.tree_leaves(wanted), strict=True):
        tolerance = max(2 * torch.finfo(other.dtype).eps, 1e-5)
        scale = other.nan_to_num(0, 0, 0).abs().mean().item()
        torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance * scale)


def case(name, device):
    torch.manual_seed(0)
    function, inputs = REFERENCES[name][0]()
    inputs = [one.to(device) for one in inputs]
    moves = ["chunked_scan"] if name in CHUNKED else ["forward_substitution", "recurrences"]
    return function, inputs, rewritten(function, inputs, *moves)


@pytest.mark.parametrize("name", REFERENCES)
def test_each_spelling_gets_its_kernels_and_keeps_its_values(name, device):
    function, inputs, program = case(name, device)
    assert kernels_in(program) == REFERENCES[name][1].split()
    assert_same(run(program, *inputs), function(*inputs))


@pytest.fixture
def interpreted(kernel_device, monkeypatch):
    """Triton's kernels run, even on a CPU."""
    through = operators.Operator.through

    def launched(self, function, args, kwargs, needs_gpu, overwrites):
        return through(self, function, args, kwargs, needs_gpu=self.name == "substitute", overwrites=overwrites)

    monkeypatch.setattr(operators.Operator, "through", launched)
    return kernel_device


@pytest.mark.parametrize("name", [k for k in REFERENCES if REFERENCES[k][1]])
def test_the_kernels_give_the_same(name, interpreted):
    function, inputs, program = case(name, interpreted)
    assert_same(run(program, *inputs), function(*inputs))
