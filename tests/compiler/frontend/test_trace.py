"""References that change an input's shape in place, or cut a slice that only some sizes fill."""

import pytest
import torch

from kernelarc.compiler.interpreter import run
from tests.support.helpers import load, problem, space_of
from tests.support.planning import plan

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "body",
    [
        "x.unsqueeze_(0); return x @ w + b",
        "y = x @ w + b; w.t_(); return y @ w, w",
        "x.mul_(2).t_(); x.unsqueeze_(1); x.transpose_(0, 2); return x @ w + b, x.mT",
    ],
)
def test_an_input_is_reshaped_in_place(body, device, tmp_path):
    posed = problem(f"def run(x, w, b):\n    {body}", {"x": [4, 8], "w": [8, 8], "b": [8]})
    reference, space = space_of(posed, device)
    recipe = {name: {} for name in ("addmm", "cuda_graph") if name in space.knobs}
    assert "addmm" in recipe
    module = load(space.render(recipe), tmp_path)
    for function in (module.plan_0, module.plan_0, lambda *inputs: run(space.programs[0], *inputs)):
        ours = reference.draw(posed.workloads[0])
        theirs = [tensor.clone() for tensor in ours]
        torch.testing.assert_close(function(*ours), reference.function(*theirs))
        torch.testing.assert_close(ours, theirs, check_stride=True)


def test_a_tensor_that_is_given_twice_is_reshaped_for_both(tmp_path):
    _, space = space_of(problem("def run(x, w):\n    x.t_()\n    return x @ w + w", {"x": [4, 4], "w": [4, 4]}), CPU)
    x = torch.randn(4, 4)
    expected = x.T @ x.T + x.T
    torch.testing.assert_close(load(space.render({"addmm": {}}), tmp_path).plan_0(x, x), expected)


def written(x):
    y = x.exp()
    y[..., :30, :] = 1
    return y.sin() + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[:30].exp() + 1).reshape(-1),
        lambda x: x[None, -25:, :3].exp() + torch.arange(25.0)[: x.shape[0], None],
        lambda x: torch.cat([x[:10].exp() + 1, x[10:]]),
        written,
    ],
)
def test_a_slice_that_only_some_sizes_fill_is_traced(function):
    space = plan(function, torch.randn(20, 4), dynamic={"rows": (2, 40)}).space
    for rows in (2, 9, 10, 11, 25, 26, 30, 31, 40):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(run(space.programs[0], x), function(x))
