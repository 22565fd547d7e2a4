import pytest
import torch

from kernelarc.agents.pipeline import MOVES, apply_recipe
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, operation
from kernelarc.compiler.patterns.labels import is_contraction
from kernelarc.compiler.symbolic import SymbolicSizes
from kernelarc.device.target import described_target, present_target
from kernelarc.families import scan_products
from kernelarc.ops import operators
from kernelarc.runtime.torch_compat.core import pytree
from tests.support.scan_references import CHUNKED, LOOPS, normal

REFERENCES = CHUNKED | LOOPS
_ALL_MOVES = ("forward_substitution", "recurrences", "chunked_scan", "contractions")


@pytest.fixture(autouse=True)
def short_loops(monkeypatch):
    monkeypatch.setattr("kernelarc.compiler.passes.recurrences._FEWEST_POINTWISE_TURNS", 16)


def _first_priors(program, *moves):
    return {name: MOVES[name].options([program], strict=True)[1][0] for name in moves}


def rewritten(function, inputs, *moves):
    device = inputs[0].device
    target = present_target(device) if device.type == "cuda" else described_target(90)
    program = trace(function, inputs, target, updates=False, varying=False)
    assert program.graph, program.untraced_because
    apply_recipe(program, _first_priors(program, *moves))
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


@pytest.mark.parametrize("name", ["einsum", "mamba2"])
def test_many_states_are_carried_from_chunk_to_chunk(name, device, monkeypatch):
    monkeypatch.setattr(scan_products, "_FEWEST_STATE_ENTRIES", 1)
    function, inputs, program = case(name, device)
    assert kernels_in(program) == ["chunk", "decayed", "scaled"]
    assert_same(run(program, *inputs), function(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_summed_broadcast_is_a_matmul(dtype):
    def weighted(left, weights, right):
        return (left[:, :, None] * weights * right.repeat(2, 1, 1)[:, None]).sum(-1, keepdim=True)

    torch.manual_seed(0)
    inputs = [torch.rand(4, 17, 600).to(dtype), torch.rand(600).to(dtype), torch.rand(2, 18, 600).to(dtype)]
    program = rewritten(weighted, inputs, "chunked_scan", "contractions")
    assert [operation(node) for node in program.nodes if is_contraction(node)] == ["matmul"]
    assert_same(run(program, *inputs), weighted(*inputs))


def test_attention_is_left_to_its_own_moves():
    def attention(q, k, v):
        return (q @ k.repeat_interleave(2, 0).mT).exp().tril() @ v

    program = rewritten(attention, [normal(4, 20, 16), normal(2, 20, 16), normal(4, 20, 16)], "chunked_scan")
    assert not kernels_in(program)


@pytest.mark.parametrize("name", ["einsum in FP32", "selective", "not a triangle"])
def test_the_graph_keeps_its_gradients(name):
    function, inputs, program = case(name, "cpu")
    inputs = [one.requires_grad_() for one in inputs]
    results = [pytree.tree_leaves(result)[0] for result in (run(program, *inputs), function(*inputs))]
    assert_same(*(torch.autograd.grad(result.sin().sum(), inputs) for result in results))


@pytest.fixture
def interpreted(kernel_device, monkeypatch):
    """Triton's kernels run, even on a CPU."""
    through = operators.Operator.through

    def launched(self, function, args, kwargs, needs_gpu, overwrites):
        return through(self, function, args, kwargs, needs_gpu=self.name == "substitute", overwrites=overwrites)

    monkeypatch.setattr(operators.Operator, "through", launched)
    return kernel_device


@pytest.mark.parametrize(
    "name",
    ["broadcasts", "delta without its state", "resets", "last state only", "short last axis", "dense", "two states"],
)
def test_the_kernels_give_the_same(name, interpreted):
    function, inputs, program = case(name, interpreted)
    assert_same(run(program, *inputs), function(*inputs))


@pytest.mark.parametrize("name", ["broadcasts", "chunk states", "segment sums", "selective", "rows in place"])
def test_a_batch_that_varies_is_left_alone(name):
    function, inputs = REFERENCES[name][0]()
    sizes = SymbolicSizes({"batch": (2, 40)}, [(2,), (40,)])
    with sizes.in_use(), sizes.fake_mode:
        batch = sizes.size(sizes.symbols[0])
        shapes = [(batch if len(one) == 2 else len(one), *one.shape[1:]) for one in inputs]
        fakes = [torch.empty(shape, dtype=one.dtype, device="meta") for shape, one in zip(shapes, inputs, strict=True)]
    with sizes.in_use():
        program = trace(function, fakes, described_target(90), updates=False, varying=False, sizes=sizes)
        assert program.graph, program.untraced_because
        assert not apply_recipe(program, _first_priors(program, *_ALL_MOVES))
