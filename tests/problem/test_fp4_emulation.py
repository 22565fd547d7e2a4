import pytest
import torch

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import operation
from kernelarc.device.target import described_target
from kernelarc.problem import fp4
from kernelarc.problem.locate import is_same_problem
from kernelarc.problem.scaled_mm import _scaled_mm_with_fp4 as scaled_mm
from tests.support.helpers import assert_verdict, judge_for, problem
from tests.support.interpreter import E2M1

FP4 = torch.float4_e2m1fn_x2


def operand(rows, terms, dtype, device):
    """Packed codes and swizzled scales, and the numbers that they stand for. The padding holds NaN."""
    block = 16 if dtype == torch.float8_e4m3fn else 32
    codes = torch.randint(16, (rows, terms))
    scales = (torch.rand(rows, terms // block) * 3 + 1).to(dtype).float()
    row = torch.arange(rows)[:, None]
    column = torch.arange(terms // block)
    across = -(-terms // block // 4)
    swizzled = torch.full((-(-rows // 128) * across * 512,), torch.nan)
    swizzled[(row // 128 * across + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte().to(device).view(FP4)
    numbers = torch.from_numpy(E2M1)[codes].double() * scales.repeat_interleave(block, 1)
    return packed, swizzled.to(device, dtype), numbers.to(device)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu])
@pytest.mark.parametrize(("m", "n", "k"), [(128, 128, 128), (1, 16, 32), (130, 272, 160)])  # whole tiles, and padded
def test_products_are_exact_and_round_once(m, n, k, dtype, device):
    """These scales are so alike that FP32 holds every sum, in any order."""
    torch.manual_seed(0)
    a, scale_a, left = operand(m, k, dtype, device)
    b, scale_b, right = operand(n, k, dtype, device)
    assert torch.equal(scaled_mm(a, b.t(), scale_a, scale_b, out_dtype=torch.float32).double(), left @ right.T)
    bias = torch.randint(99, (n,), device=device).bfloat16()
    with torch.autocast(device.type, torch.float16):
        result = scaled_mm(a, b.t(), scale_a.view(-1, 16), scale_b, bias=bias, out_dtype=torch.bfloat16)
    assert torch.equal(result, (left @ right.T + bias).bfloat16())


def test_scales_that_are_not_padded_are_refused_and_fp8_is_left_to_torch():
    a, scales, _ = operand(16, 64, torch.float8_e4m3fn, "cpu")
    with pytest.raises(RuntimeError, match="scale_b needs 512 swizzled scales, and has 64"):
        scaled_mm(a, a.t(), scales, scales[:64], out_dtype=torch.bfloat16)
    x = torch.ones(16, 16).to(torch.float8_e4m3fn)
    two = torch.tensor(2.0)
    assert (scaled_mm(x, x.t(), two, two, out_dtype=torch.float32) == 64).all()


@pytest.mark.parametrize(
    ("head", "spelt"),
    [
        ("import torch", "torch._scaled_mm"),
        ('"""Café."""\nfrom __future__ import annotations\nimport torch as t', "t._scaled_mm"),
        ("from torch import _scaled_mm as product", "product"),
        ("import torch\nproduct = torch.ops.aten._scaled_mm.default", "product"),
        ("import torch\r\nclass Gemm:\r\n  def _scaled_mm(*a): return torch._scaled_mm(*a)", "Gemm._scaled_mm"),
    ],
)
def test_every_spelling_is_found_and_text_is_left_alone(head, spelt):
    source = f"{head}\ndef run(*operands):\n    return 'é torch._scaled_mm', {spelt}(*operands)\n"
    assert fp4.with_emulation(source) == source  # nothing says FP4
    exec(rewritten := fp4.with_emulation(source, "float4_e2m1fn_x2"), names := {})
    a, scales, numbers = operand(4, 32, torch.float8_e4m3fn, "cpu")
    text, result = names["run"](a, a.t(), scales, scales, None, None, torch.float32)
    assert text == "é torch._scaled_mm" and torch.equal(result.double(), numbers @ numbers.T)
    assert fp4.with_emulation(rewritten) == rewritten


@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 10, reason="FP4 is native")
def test_a_reference_for_blackwell_is_judged_and_the_run_is_labelled(device):
    reference = "def run(a, b, s):\n    return torch._scaled_mm(a, b.t(), s, s, out_dtype=torch.bfloat16)"
    inputs = {"a": ([32, 64], "float4_e2m1"), "b": ([48, 64], "float4_e2m1"), "s": ([512], "float8_e4m3fn")}
    posed = problem(reference, inputs)
    with judge_for(posed, device) as judge:
        assert fp4.EMULATED in assert_verdict(judge, posed.reference, "PASSED").notes
        assert_verdict(judge, posed.reference.replace(".transpose(1, 3)", ""), "INCORRECT_NUMERICAL")


LOOP = """
import torch

def run(a, b, scales, factors):
    out = torch.zeros(16, len(a), 16)
    sums = 0
    for member in range(len(a)):
        left = a[member].view(torch.float4_e2m1fn_x2)
        product = torch._scaled_mm(left, b.t(), scales[..., member], scales[:, 0], out_dtype=torch.float32)
        {}
    return {}
"""


def traced_loop(last, returned="out", members=3):
    scope = {}
    exec(fp4.with_emulation(LOOP.format(last, returned)), scope)
    a, b = (torch.randint(256, shape, dtype=torch.uint8) for shape in ((members, 16, 32), (16, 32)))
    inputs = [a, b.view(FP4), (torch.rand(512, members) + 1).to(torch.float8_e4m3fn), torch.rand(members, 16)]
    program = trace(scope["run"], inputs, described_target(90), updates=False, varying=False)
    torch.testing.assert_close(run(program, *inputs), scope["run"](*inputs))
    return sum(operation(node) == "matmul" for node in program.nodes)


def test_a_loop_over_a_batch_is_traced_in_one_turn():
    assert traced_loop("out[:, member] = (product * factors[member]).relu()", members=200) == 1


@pytest.mark.parametrize(
    ("last", "returned"),
    [
        ("out[:, member] = product * (member + 1)", "out"),
        ("out[:, member] = product + out[:, 0]", "out"),
        ("out[:, member] = product * [1, 2, 3][member]", "out"),
        ("out[:, member] = product.flip(0)", "out"),
        ("out[:, member] = product * factors[member, 0]", "out"),
        ("sums = sums + product", "sums"),
        ("out[:, member] = product", "out, product"),
    ],
)
def test_a_loop_whose_turns_differ_or_depend_on_each_other_is_unrolled(last, returned):
    assert traced_loop(last, returned) == 3


def test_a_campaign_resumes_under_another_release_s_emulation():
    given = problem(fp4.with_emulation(LOOP.format("out[:, member] = product", "out")), {"a": [1]})
    earlier = given.reference.replace("in _each_member(", "in range(").replace(
        "def _each_member", "def _scaled_mm_with_fp4"
    )
    assert earlier != given.reference
    assert is_same_problem(given.model_copy(update={"reference": earlier}), given)
    assert not is_same_problem(given.model_copy(update={"reference": earlier.replace("zeros(16", "ones(16")}), given)
