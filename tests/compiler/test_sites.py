"""Finding sites, and giving each its own kernel. Without a Hopper GPU, the CUDA kernel's calls go to PyTorch."""

import random

import pytest
import torch

from kernelarc.agents.site_search import PLAIN, SiteSearch
from kernelarc.compiler.sites import choice_text
from tests.compiler.test_moves import assert_equivalent
from tests.families.test_hopper_moves import STEPS, WHERE, V, W, pytestmark  # noqa: F401
from tests.support.helpers import load, problem, space_of
from tests.support.references import MATRICES

HOPPER = choice_text({"hopper_gemm": {"tile": 1, "cluster": "auto", "split_k": "auto"}})
ADDMM = choice_text({"addmm": {}})


def space_for(body, dtype="float16", inputs=MATRICES, rows=5):
    source = f"def run({', '.join(inputs)}):\n    {body}"
    return space_of(problem(source, inputs, [{"b": 2, "s": rows}], dtype=dtype), *WHERE)


def sites_of(body, **options):
    return [site for site, _ in space_for(body, **options)[1].sites({}, 0)]


def test_a_site_is_known_by_its_calls_and_layouts_and_by_no_name():
    [site] = sites_of(f"return ({W} + bias).relu()")
    renamed = {"other": [40], "w": [40, 48], "y": ["b", "s", 48]}
    [same] = sites_of("return (y.cos() @ w.T + other).relu().flip(0)", inputs=renamed)
    assert same.key == site.key
    assert site.label == "10x40x48 float16, add, relu"
    assert (site.flop, site.moved_bytes) == (2 * 10 * 40 * 48, 2 * (10 * 48 + 40 * 48 + 40 + 10 * 40))
    others = [
        *sites_of(f"return F.silu({W} + bias)"),
        *sites_of(f"return ({W} + bias).relu()", dtype="bfloat16"),
        *sites_of(f"return ({W} + bias).relu()", rows=6),
        *sites_of("return (x @ w_weight.T.contiguous() + bias).relu()"),
    ]
    assert len({site.key, *(other.key for other in others)}) == 5


@pytest.mark.parametrize(
    "body",
    [
        f"return {W}, {V}, x @ v_weight.T",
        f"return (F.silu(({W}).float()) * {V}).half()",
        f"return (({W}).float() + skip.float()).half()",
        "g, u = F.linear(x, w_weight, bias).chunk(2, -1); return F.gelu(u) * g",
    ],
)
def test_what_one_kernel_takes_in_a_graph_is_one_site_that_it_takes_alone(body, tmp_path):
    _, space = space_for(body)
    [(site, program)] = space.sites({}, 0)
    search = SiteSearch(site, program)
    source = search.render(HOPPER).files["solution.py"].partition("def plan_0")[2].partition("PLANS")[0]
    assert source.count("tiling=") == 1
    assert not any(leftover in source for leftover in (" + ", " * ", " @ ", "F."))
    inputs = [torch.randn(one.shape, device=WHERE[0]).half() * one.deviation for one in site.operands]
    found, expected = (load(search.render(choice), tmp_path).plan_0(*inputs) for choice in (HOPPER, PLAIN))
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


def test_each_site_gets_its_own_kernel_and_the_rest_go_to_later_moves(tmp_path):
    body = f"y = ({W} + skip) @ v_weight; return (y @ w_weight.T + bias) @ w_weight + x"
    reference, space = space_for(body)
    first, second, third, _ = (site.key for site, _ in space.sites({}, 0))
    recipe = {"sites": {first: ADDMM, second: PLAIN, third: HOPPER}, "hopper_gemm": space.priors["hopper_gemm"][1]}
    source = space.render(recipe).files["solution.py"].partition("def plan_0")[2]
    assert [source.count(call) for call in ("torch.addmm(", " @ ", "hopper.matmul(")] == [1, 1, 2]
    assert_equivalent(reference, space, recipe, tmp_path, "float16")


def test_a_choice_that_this_device_lacks_leaves_the_library_call():
    posed = problem("def run(a, b):\n    return a @ b", {"a": [4, 8], "b": [8, 8]})
    _, space = space_of(posed, torch.device("cpu"))
    [(site, _)] = space.sites({}, 0)
    source = space.render({"sites": {site.key: choice_text({"cublaslt": {"algorithm": 0}})}}).files["solution.py"]
    assert "a @ b" in source and "cublaslt.matmul" not in source


@pytest.mark.parametrize("seed", range(12))
def test_random_choices_on_random_programs_keep_their_results(seed, tmp_path):
    rng = random.Random(seed)
    dtype = rng.choice(["float16", "float32"])
    steps = [step for step in STEPS if dtype == "float16" or "half" not in step]
    lines = [f"y0 = {W} / 4; y1 = {V}; x = x / 4"]
    for count in range(2, 10):
        a, b = (f"y{max(0, count - rng.choice([1, 1, 1, 2, 3]))}" for _ in range(2))
        lines.append(f"y{count} = {rng.choice(steps).format(a=a, b=b)}")
    reference, space = space_for("; ".join([*lines, "return y9 + y0 + y5"]), dtype)
    choices = {site.key: rng.choice([HOPPER, ADDMM, ADDMM, PLAIN]) for site, _ in space.sites({}, 0)}
    assert_equivalent(reference, space, {"sites": choices}, tmp_path, dtype)
