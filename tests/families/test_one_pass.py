"""Attention's backward pass as the CUDA kernel that reads each saved weight and mask once."""

import inspect

import pytest
import torch

from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel
from kernelarc.device.target import described_target
from tests.support import backward_passes
from tests.support.backward_passes import assert_close, case, kernels, rewritten
from tests.support.helpers import load, problem, space_of

BF16 = torch.bfloat16
FP16 = torch.float16
SAVED = ("saved", "dropped_in_fp32", "as_autograd_writes_it", "in_place")
OTHERS = ("cast_up", "with_a_wide_gradient", "masked_with_dropout", "biased_with_the_output", "biased_einsum")
ODD = (1, 4, 2, 70, 139, 24)  # batch, heads, their group, queries, keys and the size of a head
LONG = (1, 2, 2, 40, 300, 16)  # which has three blocks


def in_one_pass(function, arguments, **knobs):
    program = rewritten(function, arguments, kernel="one_pass", **knobs)
    return program if program and set(kernels(program)) - {"split"} == {"run"} else None


def with_a_given_mean(do, q, k, v, p, keep):
    """It has a load for each row, one for each key, one in FP32, and a causal mask."""
    future = torch.ones(p.shape[-2:], dtype=torch.bool, device=p.device).triu(1)
    ds = p * (do @ v.mT - do[..., :1]) * (1 - p.tanh() ** 2)
    ds = ds.masked_fill(future, 0).masked_fill(keep[:, :1, :1], 0) / (2 + p.exp())
    ds = (ds * p.float().cos()).to(p.dtype)
    return ds @ k, ds.mT @ q, ds


def of_the_keys_alone(do, q, k, v, p, keep):
    return [(p * (do @ v.mT - do[..., :1])).mT @ q]


def turned(do, q, k, v, p, keep):
    """The kernel can address neither its weights nor its queries."""
    p = p.mT.contiguous().sin().mT
    dp = do @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True))
    return ds.mT @ q.mT.contiguous().sin().mT, p.mT @ do, ds @ k


def with_the_output(do, q, k, v, p, keep):
    out = p @ v
    return out, p * (do @ v.mT - (do * out).sum(-1, keepdim=True))


def from_a_logsumexp(do, q, k, v, p, keep):
    """Its scores have other queries than its keys' gradient."""
    weights = ((q / 4) @ k.mT - 3 - q[..., :1].abs()).exp() * keep
    ds = weights * (do @ v.mT - do[..., :1])
    return ds @ k, ds.mT @ q, weights.mT @ do


def in_fp32(do, q, k, v, p, keep):
    """All that blocks add up, or do not sum at all, may stay FP32."""
    do, q, k, v, p = (one.float() for one in (do, q, k, v, p))
    weights = (q @ k.mT / 4 + p).masked_fill(~keep[:, :1], -torch.inf).softmax(-1)
    dp = do @ v.mT
    ds = weights * (dp - (weights * dp).sum(-1, keepdim=True))
    return ds, ds @ k, weights @ v


@pytest.mark.parametrize("name", SAVED)
def test_each_saved_tensor_has_one_reader(name, device):
    function, arguments = case(name, FP16, ODD, device)
    program = in_one_pass(function, arguments)
    assert not any("matmul" in node.name for node in program.nodes)
    assert_close(run(program, *arguments), function(*arguments))


@pytest.mark.parametrize(
    "function", [with_a_given_mean, of_the_keys_alone, turned, with_the_output, from_a_logsumexp, in_fp32]
)
def test_other_steps_and_layouts_keep_their_results(function, device):
    _, arguments = case("in_place", BF16, ODD, device)
    assert_close(run(in_one_pass(function, arguments), *arguments), function(*arguments))


@pytest.mark.parametrize("name", OTHERS)
def test_fp32_tiles_and_a_recomputed_softmax_keep_their_results(name, device):
    function, arguments = case(name, BF16, ODD, device)
    assert_close(run(in_one_pass(function, arguments), *arguments), function(*arguments))


@pytest.mark.parametrize("sizes", [(8, 40, 10, 16, 80, 16), (1, 2, 2, 520, 80, 16)])
def test_blocks_sum_heads_or_share_queries(sizes, device):
    function, arguments = case("saved", FP16, sizes, device)
    program = in_one_pass(function, arguments)
    [call] = [node for node in program.nodes if isinstance(node.target, Kernel)]
    assert len(call.meta["val"][0]) != sizes[0] * sizes[1]
    assert_close(run(program, *arguments), function(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize(
    "sizes", [(8, 16, 4, 515, 515, 160), (3, 16, 4, 640, 1024, 128), (1, 4, 1, 100, 2500, 64), (40, 8, 4, 17, 128, 96)]
)
def test_more_blocks_than_the_device_holds(name, sizes):
    function, arguments = case(name, BF16, sizes, "cuda")
    assert_close(run(in_one_pass(function, arguments), *arguments), function(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("sizes", [(8, 16, 1, 515, 515, 128), (1, 4, 1, 100, 5000, 64), (40, 8, 1, 17, 128, 96)])
def test_their_blocks_outnumber_the_device_too(name, sizes):
    function, arguments = case(name, BF16, sizes, "cuda")
    assert_close(run(in_one_pass(function, arguments), *arguments), function(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(BF16).min])
def test_rows_and_blocks_that_see_no_key_are_as_the_reference_has_them(fill):
    function, arguments = case("masked_with_dropout", BF16, LONG, "cuda")
    bias = arguments[-2]
    bias[:, :20, :200] = fill
    bias[0, 30] = fill
    found = run(in_one_pass(function, arguments), *arguments)
    torch.testing.assert_close(list(found), list(function(*arguments)), rtol=0.05, atol=0.05, equal_nan=True)


@pytest.mark.gpu
def test_rows_whose_sums_are_zero_or_nan_end_the_wait():
    function, arguments = case("saved", BF16, LONG, "cuda")
    weights = arguments[-1]
    weights[:, :, :20] = 0
    weights[:, 0, 30, 200] = torch.nan
    found = run(in_one_pass(function, arguments), *arguments)
    torch.testing.assert_close(list(found), list(function(*arguments)), rtol=0.05, atol=0.05, equal_nan=True)


@pytest.mark.parametrize(
    "mean",
    [
        lambda do, out: (do * out.tanh()).sum(-1, keepdim=True),
        lambda do, out: (do.tanh() * out).sum(-1, keepdim=True),
        lambda do, out: (do * out)[..., :8].sum(-1, keepdim=True),
        lambda do, out: (do + out).sum(-1, keepdim=True),
    ],
)
def test_other_sums_of_the_output_wait_for_it(mean):
    def function(do, q, k, v, p, keep):
        return [p * (do @ v.mT - mean(do, p @ v))]

    _, arguments = case("in_place", BF16, ODD)
    program = rewritten(function, arguments, kernel="one_pass")
    assert kernels(program) == ["sweep", "sweep"]
    assert_close(run(program, *arguments), function(*arguments))


def test_atomic_additions_can_be_ruled_out():
    assert in_one_pass(*case("saved", BF16, LONG))
    assert not in_one_pass(*case("saved", BF16, LONG), atomics=False)
    assert in_one_pass(*case("saved", BF16, ODD), atomics=False)
    assert in_one_pass(*case("dropped_in_fp32", BF16, LONG), atomics=False)


def left_in_fp32(do, q, k, v, p, keep):
    dp = do @ v.mT
    return p * (dp - (p * dp).sum(-1, keepdim=True)), p.float().mT @ do.float()


def with_two_sums(do, q, k, v, p, keep):
    dp = do @ v.mT
    return p * (dp - (p * dp).sum(-1, keepdim=True) / p.exp().sum(-1, keepdim=True))


@pytest.mark.parametrize(("function", "kernel"), [(left_in_fp32, "sweep_jointly"), (with_two_sums, "sweep")])
def test_look_alikes_are_left_to_the_sweeps(function, kernel):
    assert set(kernels(rewritten(function, case("in_place", BF16, ODD)[1], kernel="one_pass"))) == {kernel}


def test_a_plan_carries_a_kernel_that_compiles(device, tmp_path, monkeypatch):
    functions = (backward_passes._heads, backward_passes._summed, backward_passes.saved)
    text = "\n\n".join(map(inspect.getsource, functions)).replace("def saved", "def run")
    shapes = {"do": [1, 2, 24, 64], "q": [1, 2, 24, 64], "k": [1, 1, 99, 64], "v": [1, 1, 99, 64], "p": [1, 2, 24, 99]}
    target = None if device.type == "cuda" else described_target(90)
    reference, space = space_of(problem(text, shapes, dtype="float16"), device, target)
    plan = load(space.render({"attention_backward": space.priors["attention_backward"][0]}), tmp_path)
    inputs = reference.draw(reference.problem.workloads[0])
    if device.type == "cuda":
        assert_close(plan.run(*inputs), reference.function(*inputs))
        return
    builds = []

    def build(work, tensors, views, results):
        builds.append(plan.one_pass.built(work, plan.one_pass.readable(work, tensors, views), results))
        return [torch.zeros(shape, dtype=dtype) for shape, dtype in results]

    monkeypatch.setattr(plan.one_pass, "run", build)
    plan.run(*inputs)
    assert "0 bytes spill stores" in builds[0].resources
