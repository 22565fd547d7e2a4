import random

import pytest
import torch

from kernelarc.device.target import described_target
from tests.compiler.test_moves import assert_equivalent
from tests.support.helpers import load, problem, space_of

MOVE = "triton_convolution"


def space_for(body, inputs, device, dtype="float32"):
    posed = problem(f"def run({', '.join(inputs)}):\n    {body}", inputs, dtype=dtype)
    return space_of(posed, device, None if device.type == "cuda" else described_target(90))


@pytest.fixture
def exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(seed, kernel_device, tmp_path, exact):
    rng = random.Random(seed)
    axes = 1 + seed % 3
    is_transposed = seed % 2
    window, stride = ([rng.randint(1, most) for _ in range(axes)] for most in (4, 3))
    padding = [rng.randint(0, 2) for _ in window]
    taken, given = rng.choice([(3, 5), (1, 40), (20, 18), (33, 2)])
    last = [rng.randrange(step) if is_transposed else rng.randint(1, 2) for step in stride]
    inputs = {"x": [2, taken, *(rng.randint(*((5, 6) if is_transposed else (7, 9))) for _ in window)]}
    inputs |= {"w": [taken, given, *window] if is_transposed else [given, taken, *window], "b": [given]}
    function = "conv_transpose" if is_transposed else "conv"
    call = f"F.{function}{axes}d(x, w, {rng.choice(['b', 'None'])}, {stride}, {padding}, {last})"
    reference, space = space_for(f"return {call} * b[:1]", inputs, kernel_device)
    knobs = space.priors[MOVE][0] | {"block_n": rng.choice([32, 128]), "block_k": rng.choice([16, 32])}
    assert_equivalent(reference, space, {MOVE: knobs}, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("rounding", ["none", "even"])
@pytest.mark.parametrize("tile", [(128, 128, 16, 4, 4), (256, 64, 16, 2, 4), (128, 32, 16, 2, 8), (128, 128, 32, 3, 8)])
def test_no_tile_is_refilled_too_early_when_the_card_is_full(tile, rounding, tmp_path):
    inputs = {"x": [32, 40, 128, 128], "w": [64, 40, 3, 3]}
    reference, space = space_for("return F.conv2d(x, w)", inputs, torch.device("cuda:0"))
    knobs = dict(zip(space.knobs[MOVE], (*tile, rounding, 128), strict=True))
    run = load(space.render({MOVE: knobs}), tmp_path).run
    x, w = reference.draw(reference.problem.workloads[0])
    first = run(x, w)
    exact = reference.function(x.double(), w.double())
    assert (first - exact).abs().max() < exact.std() * (1e-4 if rounding == "none" else 4e-3)
    assert all(torch.equal(run(x, w), first) for _ in range(50))


def test_phases_skip_the_taps_that_they_lack(kernel_device, tmp_path, exact):
    """The first axis has a phase with no tap at all, and the second one with fewer."""
    inputs = {"x": [1, 20, 2, 3, 4], "w": [20, 17, 2, 3, 3]}
    reference, space = space_for("return F.conv_transpose3d(x, w, None, (3, 2, 2), (0, 1, 1))", inputs, kernel_device)
    assert_equivalent(reference, space, {MOVE: space.priors[MOVE][0] | {"block_n": 32, "block_k": 16}}, tmp_path)


@pytest.mark.parametrize(
    ("tail", "dtype"),
    [
        ("F.gelu((F.leaky_relu(y, 0.2) + b[:, None, None]).clamp(-1, 1.5))", "float32"),
        ("F.hardswish(y.clone().detach() * r.mT) + F.mish(y) - F.hardtanh(y, -2, 3).clamp(min=0)", "float32"),
        ("torch.minimum(y, r[:, :1].mT).clamp_max(2) * F.hardsigmoid(y.maximum(r[0, 0, :, 0])).tanh()", "float32"),
        ("(y + r.mT).relu()", "float16"),
    ],
)
def test_the_whole_epilogue_is_in_the_kernel(tail, dtype, kernel_device, tmp_path, exact):
    inputs = {"x": [2, 7, 3, 6], "w": [4, 3, 3, 3], "b": [4], "r": [2, 4, 6, 7]}
    body = f"y = F.conv2d(x.transpose(1, 2), w, b, padding=1); return {tail}"
    reference, space = space_for(body, inputs, kernel_device, dtype)
    assert_equivalent(reference, space, recipe := {MOVE: space.priors[MOVE][0]}, tmp_path, dtype)
    assert "return convolve\n" in (plan := space.render(recipe)).files[plan.entry]


@pytest.mark.parametrize(
    ("allowed", "rounding", "quarters"),
    [(True, "even", [4, 0, 0, 8]), (True, "away", [4, 0, 4, 8]), (True, "none", None), (False, "even", None)],
)
def test_operands_are_rounded_to_tf32_only_where_torch_allows_it(
    allowed, rounding, quarters, kernel_device, tmp_path, monkeypatch
):
    def numbers(quarters):
        """So many quarters of a last place above one, with both signs; and the NaN that a GPU makes."""
        above = 1 + torch.tensor(quarters) / 4096
        return torch.cat([above, -8 * above, torch.tensor([2**31 - 1]).int().view(torch.float32)]).to(kernel_device)

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    _, space = space_for("return F.conv1d(x, w)", {"x": [1, 1, 9], "w": [1, 1, 1]}, kernel_device)
    x = numbers([3, 1, 2, 6])
    module = load(space.render({MOVE: space.priors[MOVE][0] | {"rounding": rounding}}), tmp_path)
    found = module.run(x.view(1, 1, 9), x.new_ones(1, 1, 1)).flatten()
    torch.testing.assert_close(found, numbers(quarters) if quarters else x, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("call", "weight"),
    [
        ("F.conv2d(x, w, groups=2)", [4, 3, 2, 2]),
        ("F.conv_transpose2d(x, w, dilation=2)", [6, 4, 3, 3]),
        ("F.conv2d(x, w, padding=9)", [4, 6, 15, 15]),  # more taps than bits
    ],
)
def test_what_it_does_not_cover_is_left_alone(call, weight):
    assert MOVE not in space_for(f"return {call}", {"x": [2, 6, 9, 11], "w": weight}, torch.device("cpu"))[1].knobs
