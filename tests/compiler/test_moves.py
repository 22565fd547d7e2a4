import random
import re
from pathlib import Path

import pytest
import torch

from kernelarc.agents.space import MOVES, describe
from kernelarc.device.target import described_target
from kernelarc.problem.reference import clone
from kernelarc.runtime.inductor.jit import compiled
from tests.support.helpers import candidate, load, problem, space_of
from tests.support.references import HEADS, MATRICES, REFERENCES, SHAPES, reference_problem

CPU = torch.device("cpu")
TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


def assert_equivalent(reference, space, recipe, folder, dtype="float32"):
    module = load(space.render(recipe), folder)
    assert module.PLANS
    for workload in reference.problem.workloads:
        for _ in range(2):  # what a plan keeps from its first call must not show in its second
            inputs = reference.draw(workload)
            assert module.signature(*inputs) in module.PLANS
            mine = clone(inputs)
            limits = {"atol": TOLERANCES[dtype], "rtol": TOLERANCES[dtype]}
            torch.testing.assert_close(
                (module.run(*mine), mine),
                reference.run(workload, inputs),
                **limits,
                msg=lambda text: f"{describe(recipe)}: {text}",
            )


def valid_openings(space, moves):
    for move in moves:
        recipes = [space.with_needs({move: prior}) for prior in space.priors[move][:4]]
        yield from [recipe for recipe in recipes if space.is_valid(recipe)][: 1 if "gemm" in move else 4]


@pytest.mark.parametrize("name", REFERENCES)
def test_each_move_and_random_joins_keep_the_result(name, device, tmp_path):
    dtype = "float32" if device.type == "cpu" else "bfloat16"
    reference, space = space_of(reference_problem(name, dtype), device)
    assert {move for move in REFERENCES[name][2] if MOVES[move].runs_on(space.programs[0].target)} <= set(space.knobs)
    openings = list(valid_openings(space, [move for move in space.knobs if move != "inductor"]))
    rng = random.Random(name)
    joins = [{k: v for part in rng.choices(openings, k=3) for k, v in part.items()} for _ in range(8)]
    for recipe in [*openings, *filter(space.is_valid, joins)]:
        assert_equivalent(reference, space, recipe, tmp_path, dtype)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, these kernels run on it in the test above")
@pytest.mark.parametrize("name", [name for name, (_, _, moves) in REFERENCES.items() if "triton_gemm" in moves])
def test_triton_moves_in_the_interpreter(name, tmp_path):
    reference, space = space_of(reference_problem(name, "float16"), CPU, described_target(90))
    for recipe in valid_openings(space, ["triton_gemm", "tma_gemm"]):
        assert_equivalent(reference, space, recipe, tmp_path, "float16")


def test_inductor_composes_with_a_rewrite(device, tmp_path):
    reference, space = space_of(reference_problem("gated").select([0]), device)
    recipe = {"merge_projections": {}, "inductor": space.priors["inductor"][0] | {"direct": False}}
    assert "@compiled(" in space.render(recipe).files["solution.py"]
    assert_equivalent(reference, space, recipe, tmp_path)


def test_the_move_in_the_manual(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    defined = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], defined)
    monkeypatch.setitem(MOVES, "silu", defined["SILU"])
    reference, space = space_of(
        problem("def run(x):\n    return x * x.sigmoid() + x.exp() * x.sigmoid()", {"x": [8]}), CPU
    )
    assert space.render({"silu": {}}).files["solution.py"].count("sigmoid(") == 1
    assert_equivalent(reference, space, {"silu": {}}, tmp_path)


def test_only_a_constant_mask_is_taken_for_causal():
    def rendered(name):
        return space_of(reference_problem(name), CPU)[1].render({"sdpa": {"backend": "default"}}).files["solution.py"]

    assert "is_causal=True" in rendered("causal")
    assert "is_causal" not in rendered("added_mask")
    assert "is_causal" not in rendered("window")


@pytest.mark.parametrize(
    "body",
    [
        "return (q @ k.mT).softmax(-2) @ v",
        "p = (q @ k.mT).softmax(-1); return p @ v + p[..., :16]",
        "return (q @ k.mT).tanh().softmax(-1) @ v",
        "return (q @ k.mT).masked_fill(mask > 0, -3.0).softmax(-1) @ v",
    ],
)
def test_look_alikes_of_attention_are_left_alone(body):
    _, space = space_of(problem(f"def run(q, k, v, mask):\n    {body}", HEADS, SHAPES), CPU)
    assert "sdpa" not in space.knobs


def test_a_reference_that_does_not_trace_still_gets_the_compiler():
    body = "return skip[skip[..., 0] > bias[0]].sum(0) if bias[1] > 0 else skip.sum((0, 1))"
    _, space = space_of(problem(f"def run({', '.join(MATRICES)}):\n    {body}", MATRICES, SHAPES), CPU)
    assert space.programs[0].untraced_because
    assert set(space.knobs) == {"inductor"}


def test_what_is_joined_to_an_empty_cache_is_a_contiguous_copy(tmp_path):
    text = "def run(x):\n    return torch.cat([torch.tensor([]), (x + 1).transpose(0, 1)], 1)"
    reference, space = space_of(problem(text, {"x": [3, 2, 4]}), CPU)
    assert ".clone(memory_format=torch.contiguous_format)" in space.render({"inductor": {}}).files["solution.py"]
    with torch.compiler.set_stance("force_eager"):
        assert_equivalent(reference, space, {"inductor": {}}, tmp_path)


@pytest.mark.parametrize("decorator", ["", "@torch.no_grad()", "@torch.autocast('cpu')\n@torch.inference_mode()"])
def test_more_shapes_are_compiled_than_dynamo_keeps_for_one_function(decorator, tmp_path):
    module = load(candidate(f"{decorator}\ndef run(x):\n    return x * 2"), tmp_path)
    graphs = []

    def backend(graph, _, options):
        graphs.append(graph)
        return graph

    for size in range(2, 6):
        with torch._dynamo.config.patch(recompile_limit=2):
            assert compiled(dynamic=False, backend=backend)(module)(torch.ones(size)).sum() == 2 * size
    assert len(graphs) == 4


def test_a_loop_over_data_is_compiled_once(tmp_path):
    text = "def run(x, ends):\n    return torch.stack([x[:end].sum() for end in [1, *ends.tolist()] if end > 0])"
    module = load(candidate(text), tmp_path)
    graphs = []
    run = compiled(once=True, dynamic=False, backend=lambda graph, _, options: graphs.append(graph) or graph)(module)
    x = torch.arange(9.0)
    counts = set()
    for ends in ([2, 5], [3, 0, 7], [0, 4]):
        assert torch.equal(run(x, torch.tensor(ends)), module.run(x, torch.tensor(ends)))
        counts.add(len(graphs))
    assert len(counts) == 1 and graphs
    _, space = space_of(problem(text, {"x": [9], "ends": ([2], "int64")}), CPU)
    assert "once=True" in space.render({"inductor": space.priors["inductor"][0]}).files["solution.py"]


def test_a_gate_sees_scalars_strides_and_gradients(tmp_path):
    scaled = problem("def run(x, scale):\n    return (x * scale).exp() + 1", {"x": [8, 8], "scale": 0.5})
    reference, space = space_of(scaled, CPU)
    module = load(space.render({"in_place": {}}), tmp_path)
    x = torch.randn(8, 8)
    assert module.signature(x, 0.5) in module.PLANS
    for inputs in [(x, 2.0), (x.T, 0.5), (x[:3], 0.5), (x.double(), 0.5), (x.clone().requires_grad_(), 0.5)]:
        assert module.signature(*inputs) not in module.PLANS
        torch.testing.assert_close(module.run(*inputs), reference.function(*inputs))
