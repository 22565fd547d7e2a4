"""Attention's backward pass as the one Triton sweep whose blocks exchange each row's statistics."""

import math

import pytest
import torch

from kernelarc.compiler.interpreter import run
from tests.support.backward_passes import CASES, assert_close, case, kernels, launched, rewritten

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32
ODD = (1, 1, 1, 20, 139, 16)  # batch, heads, their group, queries, keys and the size of a head


def jointly(function, arguments, **knobs):
    program = rewritten(function, arguments, kernel="joint", **knobs)
    assert set(kernels(program)) - {"split"} == {"sweep_jointly"}
    return program


@pytest.mark.parametrize(
    ("name", "dtype", "sizes"),
    [
        ("saved", FP32, (1, 2, 2, 70, 48, 24)),
        ("dropped_in_fp32", FP16, ODD),
        ("cast_up", BF16, ODD),
        ("capped_and_causal", FP32, ODD),
        ("biased_einsum", FP32, ODD),
        ("masked_with_dropout", FP16, (1, 1, 1, 70, 80, 16)),
    ],
)
def test_blocks_exchange_their_parts(name, dtype, sizes, kernel_device):
    function, arguments = case(name, dtype, sizes, kernel_device)
    program = jointly(function, arguments, block=64)
    assert_close(launched(program, arguments), function(*arguments))
    assert_close(run(program, *arguments), function(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "sizes"), [(BF16, (8, 16, 4, 515, 515, 128)), (FP32, (2, 8, 4, 640, 1024, 64))])
def test_more_blocks_than_the_device_holds(name, dtype, sizes):
    function, arguments = case(name, dtype, sizes, "cuda")
    assert_close(run(jointly(function, arguments), *arguments), function(*arguments))


def test_a_sum_may_need_the_finished_softmax(kernel_device):
    def function(do, q, k, v, bias):
        p = (q @ k.mT / 4 + bias).softmax(-1)
        dp = do @ v.mT
        return [(p * (dp - (p.tanh() * dp).sum(-1, keepdim=True))) @ k]

    _, arguments = case("biased_einsum", FP32, ODD, kernel_device)
    assert_close(launched(jointly(function, arguments), arguments), function(*arguments))


def test_rows_and_blocks_that_see_no_key_are_as_the_reference_has_them(kernel_device):
    function, arguments = case("masked_with_dropout", FP32, ODD, kernel_device)
    bias = arguments[-2]
    bias[:, :5, :128] = -math.inf
    bias[:, 7] = torch.finfo(FP32).min
    assert_close(launched(jointly(function, arguments), arguments), function(*arguments))


def test_atomic_additions_can_be_ruled_out():
    assert "sweep" in kernels(rewritten(*case("saved", FP32, ODD), kernel="joint", block=64, atomics=False))
