import pytest
import torch
from torch._inductor.utils import run_and_get_code

from kernelarc.device.target import described_target
from kernelarc.runtime.inductor.jit import compiled
from tests.compiler.test_moves import assert_equivalent
from tests.support.helpers import load, problem, space_of

NORM = "def run(x, w):\n    y = (x + w).float()\n    return (y * y.square().mean(-1, keepdim=True).rsqrt()).softmax(-1)"


def space_for(width, device, rows=37):
    posed = problem(NORM, {"x": [rows, width], "w": [width]}, dtype="bfloat16")
    return space_of(posed, device, None if device.type == "cuda" else described_target(90))


@pytest.mark.parametrize(("width", "is_offered"), [(9, False), (1025, True), (16385, False)])
def test_it_is_offered_for_rows_that_inductor_would_loop_over(width, is_offered):
    _, space = space_for(width, torch.device("cpu"))
    assert ("whole_rows" in space.knobs["inductor"]) == is_offered
    space.ignore_the_host()
    assert bool(space.priors["inductor"][0].get("whole_rows")) == is_offered
    if is_offered:
        plan = space.render({"inductor": {"whole_rows": 16}, "cuda_graph": {}}).files["solution.py"]
        assert "@compiled(direct=True, options={'whole_rows': 16})" in plan


@pytest.mark.gpu
def test_each_setting_gets_its_own_launch_and_leaves_the_next_compile_alone(tmp_path):
    reference, space = space_for(5000, torch.device("cuda:0"))
    inputs = reference.draw(reference.problem.workloads[0])
    for elements, warps in [(16, 16), (64, 4), (False, None)]:
        recipe = {"inductor": {"direct": True, "whole_rows": elements}}
        _, [code] = run_and_get_code(load(space.render(recipe), tmp_path).run, *inputs)
        assert f"'XBLOCK': 1, 'num_warps': {warps}," in code if warps else "fixed_config" not in code
        assert ("for r0_offset" in code) == (not warps)
        assert_equivalent(reference, space, recipe, tmp_path, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [96, 768, 5000])
def test_many_rows_are_held_whole_by_the_first_prior(width, tmp_path):
    reference, space = space_for(width, torch.device("cuda:0"), rows=12001)
    recipe = {"inductor": space.priors["inductor"][0]}
    inputs = reference.draw(reference.problem.workloads[0])
    _, [code] = run_and_get_code(load(space.render(recipe), tmp_path).run, *inputs)
    assert "for r0_offset" not in code
    assert_equivalent(reference, space, recipe, tmp_path, "bfloat16")


@pytest.mark.gpu
def test_rows_that_are_looked_up_are_held_whole():
    def normed(table, indices):
        rows = table[indices]
        return rows, rows * rows.square().mean(-1, keepdim=True).rsqrt()

    inputs = torch.randn(100, 2048, device="cuda"), torch.randint(100, (1, 301), device="cuda")
    found, [code] = run_and_get_code(compiled(direct=True, options={"whole_rows": 16})(normed), *inputs)
    assert "fixed_config" in code
    torch.testing.assert_close(found, normed(*inputs))
