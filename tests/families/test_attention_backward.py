import inspect
import math
import os
import subprocess
import sys

import pytest
import torch

from kernelarc.compiler.codegen import sweep_tilings
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, is_tensor, value
from kernelarc.device.target import described_target
from tests.support import backward_passes
from tests.support.backward_passes import CASES, LIMITS, assert_close, case, kernels, launched, rewritten
from tests.support.helpers import load, problem, space_of

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ODD = (1, 2, 2, 70, 139, 24)  # batch, heads, their group, queries, keys and the size of a head
ALIGNED = (1, 2, 2, 72, 80, 48)  # which the copy engine reads
SMALL = (1, 2, 2, 24, 40, 16)


def sweeps(program):
    return [node for node in program.nodes if isinstance(node.target, Kernel) and node.target.name == "sweep"]


def written_scores(program, sizes):
    """Returns the [queries, keys] tensors that its kernels write."""
    return [result for call in sweeps(program) for result in value(call) if result.shape[-2:] == sizes[3:5]]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "sizes"), [(BF16, ALIGNED), (FP16, ODD), (FP32, SMALL)])
def test_each_form_keeps_its_results(name, dtype, sizes, kernel_device):
    function, arguments = case(name, dtype, sizes, kernel_device)
    program = rewritten(function, arguments)
    assert not any("matmul" in node.name for node in program.nodes)
    assert_close(launched(program, arguments), function(*arguments))
    assert_close(run(program, *arguments), function(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "sizes"), [(BF16, (8, 16, 4, 515, 515, 160)), (FP32, (2, 8, 4, 640, 1024, 64))])
def test_many_tiles_give_the_same_bits_twice(name, dtype, sizes):
    function, arguments = case(name, dtype, sizes, "cuda")
    program = rewritten(function, arguments)
    found = launched(program, arguments)
    assert_close(found, function(*arguments))
    assert all(map(torch.equal, found, launched(program, arguments)))


@pytest.mark.parametrize(("name", "results"), [("saved", 0), ("capped_and_causal", 0), ("dropped_in_fp32", 1)])
def test_only_a_result_is_written(name, results):
    program = rewritten(*case(name, BF16, SMALL))
    assert len(written_scores(program, SMALL)) == results
    made = [node for node in program.nodes if node.op == "call_function" and is_tensor(node)]
    assert {node.target.__name__ for node in made if value(node).shape[-2:] == SMALL[3:5]} <= {
        "getitem",
        "reshape.default",
    }


def test_fp32_products_may_be_computed_again(kernel_device):
    function, arguments = case("capped_and_causal", FP32, SMALL, kernel_device)
    program = rewritten(function, arguments, keeps_products=False)
    assert not written_scores(program, SMALL)
    assert_close(launched(program, arguments), function(*arguments))


def test_a_block_may_keep_more_rows(kernel_device):
    function, arguments = case("masked_with_dropout", BF16, (1, 1, 1, 136, 144, 64), kernel_device)
    program = rewritten(function, arguments, block=128)
    assert {call.args[-1].value.kept for call in sweeps(program)} == {128}
    assert_close(launched(program, arguments), function(*arguments))


def test_two_parts_keep_sixteen_bits(kernel_device):
    function, arguments = case("saved", FP32, SMALL, kernel_device)
    found = launched(rewritten(function, arguments, parts=2), arguments)
    errors = [(mine - wanted).norm() / wanted.norm() for mine, wanted in zip(found, function(*arguments), strict=True)]
    assert LIMITS[FP32] < max(errors) < 2e-5


def test_fp32_channels_of_any_size_keep_their_accuracy(kernel_device):
    function, (do, q, k, v, p) = case("saved", FP32, SMALL, kernel_device)
    sizes = 10.0 ** torch.linspace(-15, 15, SMALL[-1], device=kernel_device)
    arguments = [do * sizes, q * sizes, k / sizes, v / sizes, p]
    found = launched(rewritten(function, arguments), arguments)
    factors = (sizes, 1 / sizes, 1 / sizes)
    assert_close(map(torch.mul, found, factors), map(torch.mul, function(*arguments), factors))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_block_sums_over_the_heads_of_a_group(dtype, kernel_device, monkeypatch):
    monkeypatch.setattr(sweep_tilings, "_MULTIPROCESSORS", 1)
    function, arguments = case("saved", dtype, (1, 4, 4, 24, 40, 16), kernel_device)
    program = rewritten(function, arguments)
    assert min(len(value(call)[0]) for call in sweeps(program)) == 2
    assert_close(launched(program, arguments), function(*arguments))


def test_blocks_share_the_queries_of_few_keys(kernel_device):
    function, arguments = case("saved", FP16, (1, 2, 2, 520, 21, 16), kernel_device)
    program = rewritten(function, arguments)
    assert len(value(sweeps(program)[-1])[0]) == 4
    assert_close(launched(program, arguments), function(*arguments))
    assert_close(run(program, *arguments), function(*arguments))


@pytest.mark.parametrize(("name", "is_taken"), [("saved", False), ("capped_and_causal", True)])
def test_fp32_operands_are_left_to_the_gemm_unless_tiles_are_skipped(name, is_taken):
    assert bool(rewritten(*case(name, FP32, (1, 2, 2, 40, 40, 16)), kernel="auto")) == is_taken


def test_cudnn_takes_a_plain_backward_pass(device):
    function, arguments = case("causal", BF16, (2, 4, 2, 136, 136, 64), device)
    program = rewritten(function, arguments, kernel="cudnn")
    assert kernels(program) == ["gradients"]
    assert_close(run(program, *arguments), function(*arguments))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (".triu(1)", ".triu(2)"),
        ("-math.inf", "-30.0"),
        ("weighted - p *", "weighted - 0.5 * p *"),
        ("p * weighted.sum", "p * p * weighted.sum"),
        ("ds @ k / 8", "ds @ v / 8"),
        ("(do @ v.mT)", "(p @ v @ v.mT)"),
    ],
)
def test_cudnn_takes_no_other(old, new):
    names = dict(vars(backward_passes))
    exec(inspect.getsource(backward_passes.causal).replace(old, new), names)
    program = rewritten(names["causal"], case("causal", BF16, (1, 2, 2, 24, 24, 16))[1], kernel="cudnn")
    assert set(kernels(program)) == {"sweep"}


def filled(fill):
    def function(do, q, k, v, hidden):
        p = (
            (q @ k.mT)
            .masked_fill(hidden, fill)
            .softmax(-1)
            .masked_fill(hidden.all(-1, keepdim=True) & (fill == -math.inf), 0)
        )
        dp = do @ v.mT
        return p @ v, (p * (dp - (p * dp).sum(-1, keepdim=True))).mT @ q

    return function


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(FP32).min])
def test_a_row_that_sees_no_key_is_as_the_reference_has_it(fill, kernel_device):
    _, (do, q, k, v, _, hidden) = case("in_place", FP32, SMALL, kernel_device)
    hidden[:, :, 3] = True
    arguments = [do, q, k, v, hidden]
    assert_close(launched(rewritten(filled(fill), arguments), arguments), filled(fill)(*arguments))


def test_tiles_that_a_causal_mask_empties_are_not_read(kernel_device):
    function, (do, q, k, v) = case("capped_and_causal", BF16, (1, 1, 1, 32, 288, 16), kernel_device)
    expected = function(do, q, k, v)
    v[:, :, 256:] = math.nan
    assert_close(launched(rewritten(function, [do, q, k, v]), [do, q, k, v])[:2], expected[:2])


def test_a_gradient_may_come_from_the_output(kernel_device):
    def function(target, q, k, v):
        p = (q @ k.mT).softmax(-1)
        do = (p @ v - target).tanh()
        dv = (p.mT @ do).relu()
        dp = do @ v.mT
        return dv, (p * (dp - (p * dp).sum(-1, keepdim=True))).mT @ (q * dv.mean())

    _, arguments = case("windowed_in_fp32", FP32, SMALL, kernel_device)
    program = rewritten(function, arguments)
    program.graph.lint()
    assert_close(launched(program, arguments), function(*arguments))


def softmax_written_out(do, q, k, v, p, keep):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def along_the_queries(do, q, k, v, p, keep):
    dp = do @ v.mT
    return p * (dp - (p * dp).sum(-2, keepdim=True)) @ k


def with_random_numbers(do, q, k, v, p, keep):
    dp = do @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True))
    return ds @ k + torch.rand_like(q), ds.mT @ q


def without_a_softmax(do, q, k, v, p, keep):
    return (do @ v.mT * p) @ k


@pytest.mark.parametrize("function", [softmax_written_out, along_the_queries, with_random_numbers, without_a_softmax])
def test_look_alikes_are_left_alone(function):
    assert rewritten(function, case("in_place", FP32, SMALL)[1]) is None


@pytest.mark.parametrize(("kernel", "call"), [("sweeps", "sweeping.sweep("), ("auto", "joint_sweep.sweep_jointly(")])
def test_a_plan_carries_its_kernels(kernel, call, kernel_device, tmp_path):
    functions = (backward_passes._heads, backward_passes._summed, backward_passes.saved)
    text = "\n\n".join(map(inspect.getsource, functions)).replace("def saved", "def run")
    shapes = {"do": [1, 2, 24, 16], "q": [1, 2, 24, 16], "k": [1, 1, 40, 16], "v": [1, 1, 40, 16], "p": [1, 2, 24, 40]}
    target = None if kernel_device.type == "cuda" else described_target(90)
    reference, space = space_of(problem(text, shapes, dtype="float16"), kernel_device, target)
    candidate = space.render({"attention_backward": space.priors["attention_backward"][0] | {"kernel": kernel}})
    assert call in candidate.files[candidate.entry]
    inputs = reference.draw(reference.problem.workloads[0])
    assert_close(load(candidate, tmp_path).run(*inputs), reference.function(*inputs))


def test_the_kernels_compile_for_hopper():
    script = """if True:
        import torch
        from kernelarc.device.offline_triton import compile_only, refills_a_tile_in_use
        from tests.support.backward_passes import case, launched, rewritten
        function, arguments = case("saved", torch.bfloat16, (1, 1, 1, 256, 256, 128))
        with compile_only(90) as kernels:
            launched(rewritten(function, arguments), arguments)
        print([
            "wgmma" in kernel.asm["ptx"] and kernel.metadata.shared <= 227 << 10 and not refills_a_tile_in_use(kernel)
            for kernel in kernels
        ])
    """
    compiling = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    finished = subprocess.run([sys.executable, "-c", script], env=compiling, capture_output=True, text=True)
    assert finished.stdout == "[True, True]\n", finished.stderr
