"""Connected parts, their structures at other sizes, and authors' kernels in their places."""

import pytest
import torch
import torch.nn.functional as F

from kernelarc.agents.pipeline import MOVES, apply_recipe
from kernelarc.agents.space import standalone
from kernelarc.compiler.codegen.site_reference import site_reference
from kernelarc.compiler.frontend.source_lines import noting_lines
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.ir import operation
from kernelarc.compiler.sites.authored import AuthoredKernels
from kernelarc.compiler.sites.connected import connected_parts
from kernelarc.compiler.sites.places import PlaceFinder, place_of
from kernelarc.device.target import described_target, present_target
from kernelarc.kernels import authored
from kernelarc.problem.candidate import Candidate
from tests.support.helpers import load

NAMES = ["x", "qkv", "out", "log_bias"]


def layers(heads, eps=1e-6, axis=-1, leaks=False):
    def run(x, qkv, out, log_bias):
        seen = []
        for _ in range(2):
            normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
            q, k, v = (normed @ qkv).reshape(len(x), 3, heads, -1).permute(1, 2, 0, 3).unbind()
            scores = q @ k.mT * q.shape[-1] ** -0.5 + log_bias.exp()
            seen += [scores] if leaks else []
            x = x + (scores.softmax(axis) @ v).transpose(0, 1).reshape(x.shape) @ out
        return x, *seen

    return run


def inputs(rows, width, dtype=torch.float32):
    torch.manual_seed(0)
    return [
        torch.randn(shape, dtype=dtype) for shape in [(rows, width), (width, 3 * width), (width, width), (rows, rows)]
    ]


def traced(function, given, target=None):
    meta = [tensor.to("meta") for tensor in given]
    return trace(function, meta, target or present_target(torch.device("cpu")), updates=False, varying=False)


def parts_of(program):
    return [place_of(calls, results) for calls, results in connected_parts(program)]


@pytest.fixture(scope="module")
def program():
    return traced(noting_lines(layers(2)), inputs(5, 16))


def test_parts_lie_between_projections_and_take_in_their_views_and_what_only_they_need(program):
    norm, attention, residual, again, last = parts_of(program)
    assert attention.key == again.key and [operation(node) for node in last.calls] == ["add"]
    assert {"unbind", "exp", "softmax"} <= set(map(operation, attention.calls))
    assert [len(place.results) for place in (norm, attention, residual)] == [1, 1, 2]
    reference = site_reference(attention, program, NAMES)
    assert reference.parameters[1:] == ["log_bias", "shape", "scale", "shape_1"]
    assert "# scores = q @ k.mT * q.shape[-1] ** -0.5 + log_bias.exp()" in reference.source


def test_a_structure_is_found_at_other_sizes(program):
    attention = parts_of(program)[1]
    found = PlaceFinder(traced(layers(3), inputs(7, 36))).find(attention.structure)
    assert [place.sizes for place in found] == [[(7, 3, 3, -1), 12**-0.5, (7, 36)]] * 2
    assert found[0].key == found[1].key != attention.key


@pytest.mark.parametrize(
    ("part", "function", "dtype"),
    [
        (0, layers(2, eps=1e-5), torch.float32),
        (0, layers(2), torch.bfloat16),
        (1, layers(2, axis=-2), torch.float32),
        (1, layers(2, leaks=True), torch.float32),
    ],
    ids=["epsilon", "dtype", "axis", "a value is needed outside"],
)
def test_a_look_alike_is_left_alone(program, part, function, dtype):
    assert not PlaceFinder(traced(function, inputs(5, 16, dtype))).find(parts_of(program)[part].structure)


def test_a_verdict_on_one_tensor_given_twice_does_not_hold_for_two():
    def function(x, y):
        return (x * y).sin(), (x * x).sin()

    program = traced(function, [torch.empty(3), torch.empty(3)])
    two, one = PlaceFinder(program).find(parts_of(program)[0].structure)
    assert two.key != one.key


def with_own_references(program, other, names, recipe=()):
    """Gives `other` the references of the parts of `program` as kernels, every second one in two files."""
    kernels = {}
    choices = {}
    for number, place in enumerate(parts_of(program)):
        source = site_reference(place, program, names).source
        files = {"solution.py": "from helper import run\n", "helper.py": source}
        kernels[str(number)] = Candidate(files=files if number % 2 else {"solution.py": source})
        choices |= {found.key: str(number) for found in PlaceFinder(other).find(place.structure)}
    AuthoredKernels([place.structure for place in parts_of(program)], kernels.__getitem__).offer_to([other])
    assert "sites" in apply_recipe(other, {"sites": choices, **dict(recipe)})
    return standalone(other)


def test_a_plan_of_kernels_at_other_sizes_gives_the_references_values(program, tmp_path):
    given = inputs(7, 36)
    other = traced(layers(3), given)
    plan = with_own_references(program, other, NAMES, {"in_place": {}, "hoist_constants": {}})
    assert {operation(node) for node in other.nodes} == {"", "matmul"}
    torch.testing.assert_close(load(plan, tmp_path).plan_0(*given), layers(3)(*given), rtol=1e-3, atol=1e-3)


def test_the_moves_of_a_gpu_apply_around_a_kernel():
    given = inputs(256, 64, torch.bfloat16)
    first, other = (traced(layers(2), given, described_target(90)) for _ in range(2))
    tiling = MOVES["hopper_gemm"].options([other], strict=False)[1][0] | {"tile": 1}  # the first leaves plain products
    recipe = {"hopper_gemm": tiling, "row_kernels": {}, "inductor": {}, "cuda_graph": {}, "branches": {}}
    source = with_own_references(first, other, NAMES, recipe).files["solution.py"]
    assert "hopper.matmul(" in source and "softmax" not in source and "row_pass" not in source and "@graphed" in source


def test_a_kernel_sees_state_as_it_was_between_two_writes(tmp_path):
    def step(x, cache):
        cache[0] = x
        total = F.silu(cache).sum(0)
        cache[1] = x * 2
        return (total[1:] + cache[1, 1:],)

    given = [torch.randn(5), torch.randn(3, 5)]
    plan = with_own_references(traced(step, given), traced(step, given), ["x", "cache"])
    copies = [tensor.clone() for tensor in given]
    torch.testing.assert_close((load(plan, tmp_path).plan_0(*given), given), (step(*copies), copies))


def test_a_kernel_gets_contiguous_inputs_and_its_results_share_no_memory():
    x = torch.randn(3, 4)
    first, second = authored.site(lambda x, y: (x, y.view(-1)), [x, x.T])
    assert torch.equal(first, x) and first.data_ptr() != x.data_ptr() and torch.equal(second, x.T.flatten())
