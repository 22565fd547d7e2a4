"""An operator from outside ATen is called as it is, and the graph around it gets every move."""

import os
import subprocess
import sys

import pytest
import torch

from kernelarc.compiler.frontend.trace import trace
from kernelarc.device.target import described_target, present_target
from tests.compiler.test_exact_moves import assert_exact
from tests.compiler.test_moves import valid_openings
from tests.support.helpers import load, problem, space_of

CPU = torch.device("cpu")
# Like many kernels, these take their operands for contiguous. One has the name of an ATen operator.
OPERATORS = """
@torch.library.custom_op("passing::relu", mutates_args=())
def flat_double(x: torch.Tensor, factor: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x.as_strided(x.shape, (x.shape[1], 1)) * factor, x.sum(0)

@flat_double.register_fake
def _(x, factor):
    return torch.empty_like(x), x.new_empty(x.shape[1])

@torch.library.custom_op("passing::store", mutates_args=["cache"])
def store(cache: torch.Tensor, row: torch.Tensor) -> None:
    cache.as_strided((row.numel(),), (1,)).copy_(row.as_strided((row.numel(),), (1,)))

def run(x, w, v, cache):
    old = cache[:16] @ w
    doubled, sums = {first}
    {second}
    return (doubled @ v + old).tanh() * torch.arange(32.0).to(x.dtype) + sums, cache[1:]
"""
INPUTS = {"x": [16, 32], "w": [32, 32], "v": [32, 32], "cache": [24, 32]}
UNKNOWN = OPERATORS.format(first="flat_double(x @ w.T, 2.0)", second="store(cache[4:], x @ v.T)")


def test_the_graph_around_an_unknown_operator_gets_every_move():
    def moves(text):
        return set(space_of(problem(text, INPUTS, dtype="bfloat16"), CPU, described_target(90))[1].knobs)

    known = OPERATORS.format(first="(x @ w.T).flip(0), x.sum(0)", second="cache[4:20] = x @ v.T")
    assert {"merge_projections", "hopper_gemm", "inductor", "cuda_graph"} <= moves(known) <= moves(UNKNOWN)


def test_an_unknown_operator_gets_its_operands_as_the_reference_lays_them_out(tmp_path):
    posed = problem(UNKNOWN, INPUTS)
    reference, space = space_of(posed, CPU)
    assert "aten.relu" not in space.operators
    inputs = reference.draw(posed.workloads[0])
    with torch.compiler.set_stance("force_eager"):
        for recipe in valid_openings(space, space.knobs):
            candidate = space.render(recipe)
            assert "torch.ops.passing.store.default(" in candidate.files["solution.py"]
            assert_exact(load(candidate, tmp_path).run, reference.function, inputs, 1e-3, recipe)


def test_a_reference_still_runs_once_a_plan_s_copy_of_it_has_registered_its_operators_again():
    script = f"""
import torch
from kernelarc.problem.reference import import_source

first = import_source("import torch" + {UNKNOWN!r})
import_source("import torch  # a copy" + {UNKNOWN!r})
first.store(cache := torch.zeros(4), torch.ones(2))
assert cache.tolist() == [1, 1, 0, 0]
"""
    overwrites_freed_memory = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | overwrites_freed_memory, check=True)


@torch.library.custom_op("passing::silent", mutates_args=())
def silent(x: torch.Tensor) -> torch.Tensor:
    return x.add_(1).clone()


silent.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "cause"),
    [(silent, "none of its operators says so"), (lambda x: x + x.data_ptr(), "it takes a tensor's address")],
)
def test_a_call_whose_effects_no_schema_shows_is_not_traced(function, cause):
    program = trace(function, [torch.zeros(4)], present_target(CPU), updates=True, varying=False)
    assert program.graph is None and cause in program.untraced_because
