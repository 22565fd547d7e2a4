"""Writes turn no move off, and a plan makes them in place, with the reference's results and aliasing."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelarc.agents.space import MOVES
from kernelarc.compiler.codegen.plan import write_plan
from kernelarc.compiler.frontend.trace import trace
from kernelarc.device.target import described_target, present_target
from kernelarc.runtime.dispatch import overlap
from tests.compiler.test_exact_moves import assert_exact
from tests.support.helpers import load, problem, space_of

CPU = torch.device("cpu")
LAYOUT = {"transpose_weight": False, "swap_operands": True, "pack_batches": False}
RECIPES = (
    {"merge_projections": {}, "addmm": {}, "hoist_constants": {}, "in_place": {}},
    {"batch_products": {}, "layout": LAYOUT, "no_host_sync": {}},
    {"merge_projections": {}, "addmm": {}, "exact_fusion": {}},
)

DECODE = """
def run(x, wq, wk, wv, wo, keys, values, scale):
    q, k, v = ((x @ w.T).view(2, 1, 2, 16).transpose(1, 2) for w in (wq, wk, wv))
    q = q * scale.mean().item() * torch.arange(16, device=x.device).to(x.dtype).cos()
    {write}
    attended = (q @ keys.mT / 4).softmax(-1) @ values
    return (attended.transpose(1, 2).reshape(2, 32) @ wo.T + x).tanh() * 2
"""
DECODE_INPUTS = {"x": [2, 32]} | {name: [32, 32] for name in ("wq", "wk", "wv", "wo")}
DECODE_INPUTS |= {"keys": [2, 2, 40, 16], "values": [2, 2, 40, 16], "scale": [4]}
IN_PLACE = "keys[:, :, 7:8] = k; values.index_copy_(2, torch.full((1,), 7, device=x.device), v)"


def planned(function, inputs, recipe):
    """The plan as a function, whose compiled runs stay eager."""
    program = trace(function, inputs, present_target(CPU), updates=False, varying=False)
    assert program.graph is not None, program.untraced_because
    for name, move in MOVES.items():
        if name in recipe:
            move.apply(program, recipe[name])
    source = write_plan("plan", program, [f"input_{index}" for index in range(len(inputs))]).source
    lines = [line for line in source.splitlines() if not line.startswith("@")]
    namespace = {"torch": torch, "aten": torch.ops.aten, "F": torch.nn.functional, "overlap": overlap}
    exec("\n".join(lines), namespace)
    return namespace["plan"], source


class Allocations(TorchDispatchMode):
    """Notes the size of each tensor that is made."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not any(one.alias_info for one in func._schema.returns):
            self.sizes.append(result.numel())
        return result


def test_a_cache_that_is_updated_in_place_turns_no_move_off():
    def moves(write):
        posed = problem(DECODE.format(write=write), DECODE_INPUTS, dtype="bfloat16")
        return set(space_of(posed, CPU, described_target(90))[1].knobs)

    pure = moves("keys = torch.cat([keys, k], 2); values = torch.cat([values, v], 2)")
    assert {"merge_projections", "hoist_constants", "no_host_sync", "sdpa", "hopper_gemm"} <= pure
    assert pure <= moves(IN_PLACE)


def test_a_cache_is_never_copied(tmp_path):
    posed = problem(DECODE.format(write=IN_PLACE), DECODE_INPUTS)
    reference, space = space_of(posed, CPU)
    recipe = RECIPES[0] | {"sdpa": {"backend": "default"}, "no_host_sync": {}}
    assert space.is_valid(recipe)
    run = load(space.render(recipe), tmp_path).run
    inputs = reference.draw(posed.workloads[0])
    assert_exact(run, reference.function, inputs, 1e-3, "apart")
    assert_exact(run, reference.function, [*inputs[:6], inputs[5], inputs[7]], 1e-3, "one cache twice")
    with Allocations() as made:
        run(*inputs)
    assert 2 * 2 * 40 * 16 not in made.sizes


def test_a_write_waits_for_a_read_that_a_move_has_put_off():
    def function(x, cache, values):
        scores = x @ cache.mT
        cache[0] = 1
        return scores.softmax(-1) @ values

    inputs = [torch.randn(4, 8), torch.randn(6, 8), torch.randn(6, 8)]
    run, source = planned(function, inputs, {"sdpa": {"backend": "default"}})
    assert "scaled_dot_product" in source and "clone" not in source
    assert_exact(run, function, inputs, 1e-5, source)


def test_a_norm_that_trains_updates_its_statistics_once_and_before_they_are_read():
    def function(x, mean, variance):
        before = mean * 1
        torch.nn.functional.batch_norm(x, mean, variance, training=True)
        return before, mean * 1, variance

    inputs = [torch.randn(4, 3), torch.randn(3), torch.rand(3)]
    run, source = planned(function, inputs, RECIPES[0])
    assert_exact(run, function, inputs, 1e-6, source)


VIEWS = ("{}.mT", "{}.contiguous()", "{}.mT.contiguous()", "{}.reshape(16).view(4, 4)", "{}.detach()", "{}.float()")
VALUES = (
    "{} @ {}",
    "{} @ w.T + {}",
    "x @ w.T",
    "x @ v.T",
    "({} * {}).tanh()",
    "{} * {}[0, 0].item()",
    "torch.ones(4, 4).tril()",
    "{}.clone().t_()",
    "({} + 1).as_strided((4, 4), (1, 4))",
)
WRITES = (
    "{}.add_({} * 1)",
    "{}.tanh_()",
    "{}[1] = {}[2] * 1",
    "{}.copy_({} * 1)",
    "{}.flatten()[::3] = 0.5",
    "for piece in {}.chunk(2, 1): piece.neg_()",
    "for row in {}: row.mul_(0.5)",
    "torch.add({} * 1, 1, out={})",
    "torch._foreach_mul_([{}[0], {}[1]], 0.5)",
)


def random_function(rng):
    names = ["x", "y", "w", "v"]
    lines = []
    for step in range(14):
        kind = rng.choice([VIEWS, VALUES, VALUES, WRITES])
        text = rng.choice(kind).format(*rng.choices(names[-5:] + names[:2], k=2))
        if kind is not WRITES:
            names.append(f"t{step}")
            text = f"t{step} = {text}"
        lines.append(text)
    lines.append(f"return {', '.join(rng.sample(names, 4))}, {' + '.join(names)}")
    text = "\n    ".join(["def run(x, y, w, v):", *lines])
    namespace = {"torch": torch}
    exec(text, namespace)
    return namespace["run"], text


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_of_views_and_writes_keep_their_results(seed):
    function, text = random_function(random.Random(seed))
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(4, 4, generator=generator) / 2 for _ in range(4)]
    for recipe in RECIPES:
        run, source = planned(function, inputs, recipe)
        assert_exact(run, function, inputs, 1e-4, f"{text}\n{source}")


def test_only_an_overlap_with_an_updated_input_counts():
    whole = torch.zeros(12)
    other = torch.zeros(3)
    first = whole[:4]
    assert not overlap.touches_another([other], [whole, {"tied": whole}, other])
    assert not overlap.touches_another([first], [first, whole[4:]])
    assert overlap.touches_another([first], [first, [whole[3:]]])
    assert overlap.touches_another([first], [first, first])
    last = whole[8:]
    assert overlap.touches_another([last], [whole, whole[1:2], last])
