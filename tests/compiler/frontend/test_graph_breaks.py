"""The parts that trace, of references that do not."""

import ast
import importlib
import inspect
import random
import re

import pytest
import torch

from kernelarc.compiler.frontend.graph_breaks.liveness import needed_after
from kernelarc.device.target import described_target
from kernelarc.problem.locate import load_problem
from tests.compiler.test_moves import CPU, assert_equivalent, valid_openings
from tests.support.helpers import load, problem, space_of
from tests.support.planning import plan

ROUTED = """
@torch.no_grad()
def run(x, wq, wk, router, experts):
    def norm(h):
        return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)

    eps, (tokens, width), kind = 1e-5, x.shape, x.dtype
    h = norm(x)
    q, k = F.linear(h, wq), F.linear(h, wk)
    h = x + (q @ k.T / width).softmax(-1) @ k
    best = (norm(h) @ router).softmax(-1).topk(2)
    weights, chosen = best
    out = torch.zeros_like(h)
    for expert in range(len(experts)):
        rows, slot = torch.where(chosen == expert)
        if len(rows):
            out.index_add_(0, rows, (h[rows] @ experts[expert]).softmax(0) * weights[rows, slot, None])
    return (norm(out) @ wq + h).to(kind).view(tokens, -1)
"""
ROUTED_INPUTS = {"x": [24, 16], "wq": [16, 16], "wk": [16, 16], "router": [16, 4], "experts": [4, 16, 16]}
SQUARES = {"x": [8, 8], "w": [8, 8]}
EAGER_MOVES = ("merge_projections", "sdpa", "addmm", "layout", "in_place", "hoist_constants")


def parts_of(space):
    """Each as the variables that it takes and gives."""
    text = space.render({"inductor": space.priors["inductor"][0]}).files["solution.py"]
    found = re.findall(r":= plan_0_part_\d+\((.*?)\)\) is not None:\n +(?:pass|\(?(.*?),?\)? =)", text)
    return [(set(taken.split(", ")), set(given.split(", ")) - {""}) for taken, given in found]


def square_space(body):
    text = "def run(x, w):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    return space_of(problem(text, SQUARES), CPU)


def test_moves_apply_before_and_after_a_loop_over_data(device, tmp_path):
    reference, space = space_of(problem(ROUTED, ROUTED_INPUTS), device)
    first, last = parts_of(space)
    assert first == ({"x", "wq", "wk", "router"}, {"chosen", "eps", "h", "kind", "out", "tokens", "weights"})
    assert last == ({"out", "eps", "wq", "h", "kind", "tokens"}, {"returned"})
    assert {"merge_projections", "sdpa", "addmm"} <= set(space.knobs) and "aten.matmul" in space.operators
    for recipe in valid_openings(space, [move for move in (*EAGER_MOVES, "cuda_graph") if move in space.knobs]):
        assert_equivalent(reference, space, recipe, tmp_path)


def test_a_part_runs_its_plan_unless_its_gate_sees_other_values(tmp_path, monkeypatch):
    reference, space = space_of(problem(ROUTED, ROUTED_INPUTS), CPU)
    module = load(space.render({"merge_projections": {}}), tmp_path)
    calls = []
    [(key, planned)] = module.plan_0_part_0_plans.items()
    monkeypatch.setitem(module.plan_0_part_0_plans, key, lambda *given: calls.append(given) or planned(*given))
    x, *rest = reference.draw(reference.problem.workloads[0])
    for rows in (x, x[:5]):
        torch.testing.assert_close(module.plan_0(rows, *rest), reference.function(rows, *rest), atol=1e-3, rtol=1e-3)
        assert len(calls) == 1


def test_inductor_gets_the_parts_or_the_whole():
    space = space_of(problem(ROUTED, ROUTED_INPUTS), CPU, described_target(90))[1]

    def rendered(recipe):
        return space.render(recipe).files["solution.py"]

    assert rendered({"inductor": {"parts": True}}).count("@compiled(") == 2
    assert rendered({"inductor": {"parts": True}, "cuda_graph": {}}).count("@graphed") == 2
    for released in ({}, {"parts": False}):
        assert "plan_0 = compiled(" in rendered({"inductor": released})
    space.spare_inductor_the_whole()
    assert space.knobs["inductor"]["parts"] == [True] and all(prior["parts"] for prior in space.priors["inductor"])


def test_one_graph_holds_all_of_a_reference_that_is_only_long(monkeypatch):
    monkeypatch.setattr("kernelarc.compiler.frontend.trace.MAX_NODES", 20)
    text = "def run(x, w):\n    for step in range(50):\n        x = (x @ w + x).tanh()\n    return x"
    space = space_of(problem(text, SQUARES), CPU, described_target(90))[1]
    source = space.render({"addmm": {}, "cuda_graph": {}}).files["solution.py"]
    assert "torch.addmm" in source and "plan_0 = graphed(substitute(" in source and "@graphed" not in source


def test_the_step_of_a_loop_that_runs_until_it_converges(tmp_path):
    reference, space = square_space(
        "steps = 0\nwhile x.abs().max() > 0.01:\n"
        "    y = x @ w + x\n    x = y / y.norm() * x.norm() / 2\n    steps += 1\nreturn x * steps"
    )
    assert parts_of(space) == [({"x", "w"}, {"x"})]
    assert_equivalent(reference, space, {"addmm": {}}, tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        "count = int((x > -99).sum())\nreturn x @ w * count",  # the same in every draw, and yet data
        "y = x[x > -99]\nreturn y @ y",
        "run.scale = float(x.max())\nreturn x @ w * run.scale",
        "with torch.autocast('cpu'):\n    y = x @ w if x.sum() > -99 else w\nreturn y",
        "y = x[1:]\nassert x.sum() > -99\nreturn x.mul_(2)[1:] @ w + y",  # a trace would not know that `y` changes
        "if x.sum() > 99:\n    x = x @ w\nreturn x",  # never reached, so never checked
    ],
)
def test_no_part_rests_on_data_or_goes_unchecked(body):
    assert len(square_space(body)[1].programs) == 1


STATEMENTS = (
    "{0} = {1} @ w / 8 + {2}",
    "{0} = ({1} * {2}).tanh() + torch.eye(8)",
    "{0} = {1}",
    "{0} = {1}.T",
    "{0} = ({1} @ w / 8).T",
    "{0} = {1}[:1].expand(8, 8) + 0",
    "{0}, {1} = torch.cat([{1}, {2} @ w / 8], 1).chunk(2, 1)",
    "{0} += {1}.sin() @ w / 8",
    "{0}[1:3].mul_(0.5)",
    "kept.append({1})",
    "kept = [{1}.cos(), {2}]",
    "{0} = kept[-1]",
    "{0}[w > 0] = {0}[w > 0] / 2",
    "if w[0, 0] > -9:\n    {0} = {1} @ w / 8 + {2}\n    {1}.clamp_(-1, 1)",
    "for _ in range(int(w.abs().sum()) % 2 + 1):\n    {0} = {0} @ w / 8 + {1}\n"
    "    if w[0, 1] > 0:\n        continue\n    {1} = {2} - 1",
)


def test_random_programs_keep_their_aliases_strides_and_updates(tmp_path):
    rng = random.Random(0)
    tried = 0
    for _ in range(8):
        lines = [line.format(*rng.sample("abc", 3)) for line in rng.choices(STATEMENTS, k=8)]
        start = ["a, b, c, kept = x + 1, x * 2, x, [x - 1]", "assert w.max() < 99"]
        reference, space = square_space("\n".join([*start, *lines, "return torch.stack([a, b, c, *kept])"]))
        recipe = {move: space.priors[move][0] for move in EAGER_MOVES if move in space.knobs}
        if recipe:
            tried += 1
            assert_equivalent(reference, space, recipe, tmp_path)
    assert tried > 5


def test_what_is_needed_after_a_statement():
    text = (
        "a = x\nwhile a:\n    b = a\n    c = b + d\n    if c: continue\n    d = c\n    a = 0\nf = lambda: e\nreturn f"
    )
    statements = ast.parse(text).body
    needed = needed_after(statements)
    assert [needed[one] - {"e"} for one in statements[1].body[:2]] == [{"a", "b", "d"}, {"a", "c", "d"}]
    assert needed[statements[-2]] == {"e", "f"}


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.rare = (torch.nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, *, scale=2.0):
        h = self.first(x).relu() * self.second(x) * scale
        chosen = h.sum(-1) > 0
        h[chosen] = self.rare(h[chosen])
        return h


def test_a_module_s_parts_follow_its_weights_and_ship(tmp_path, monkeypatch):
    model = Routed().eval().requires_grad_(False)
    x = torch.randn(6, 8)
    result = plan(model, [(x,)]).result({"merge_projections": {}})
    model.first.weight.neg_()
    torch.testing.assert_close(result.kernel(x), expected := model(x))
    monkeypatch.syspath_prepend(result.export(tmp_path / "routed_parts").parent)
    package = importlib.import_module("routed_parts")
    torch.testing.assert_close(package.apply(model)(x), expected)
    assert not (result.kernel.fallbacks or package.fallbacks())


def test_a_kernelbench_model_has_parts(tmp_path):
    text = inspect.getsource(Routed).replace("Routed", "Model").replace("*, ", "")
    text += "\ndef get_inputs():\n    return [torch.randn(6, 8)]\n\ndef get_init_inputs():\n    return []\n"
    (path := tmp_path / "routed.py").write_text(f"import torch\n\n{text}")
    reference, space = space_of(load_problem(str(path)), CPU)
    assert_equivalent(reference, space, {"merge_projections": {}}, tmp_path)


WITH_A_HELPER = """
import enum

class Kind(enum.Enum):
    HALF = 2

class Scaler:
    def __init__(self, top):
        self.top, self.kind, self.calls = top, Kind.HALF, 0

    def scaled(self, x):
        self.calls += {}
        return (x / self.top + self.calls) * self.kind.value

TOP = 4.0

def run(x, w):
    scaler = Scaler(TOP)
    h = F.linear(scaler.scaled(x), w) + torch.arange(8.0)
    h = h * len((x[0] > 0).nonzero())
    return F.linear(scaler.scaled(h), w) + torch.arange(8.0)
"""


def test_a_part_may_use_an_object_that_holds_settings_and_its_gate_sees_them(tmp_path):
    reference, space = space_of(problem(WITH_A_HELPER.format(0), SQUARES), CPU)
    assert [taken for taken, _ in parts_of(space)] == [{"scaler", "x", "w"}, {"scaler", "h", "w"}]
    module = load(space.render({"hoist_constants": {}}), tmp_path)
    inputs = reference.draw(reference.problem.workloads[0])
    for top in (4.0, 3.0):
        module.reference.TOP = reference.module.TOP = top
        assert (module.plan_0_part_0(module.reference.Scaler(top), *inputs) is None) == (top == 3)
        torch.testing.assert_close(module.run(*inputs), reference.function(*inputs))


def test_no_part_changes_such_an_object():
    _, space = space_of(problem(WITH_A_HELPER.format(1), SQUARES), CPU)
    assert not space.programs[0].has_parts
