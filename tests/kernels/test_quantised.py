import os
import subprocess
import sys

import pytest
import torch

from kernelarc import ops
from kernelarc.kernels.gemm.launch import kernel
from kernelarc.kernels.gemm.tilings import Form
from kernelarc.kernels.quantised import quantiser, scaled_gemm, scaled_hopper, standard_formats
from tests.support.helpers import source
from tests.support.quantised_references import SIZES, with_ties

E4M3 = torch.float8_e4m3fn
BF16 = torch.bfloat16


def same_bits(actual, expected):
    return actual.shape == expected.shape and torch.equal(*(x.flatten().view(torch.uint8) for x in (actual, expected)))


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def dequantised(numbers, scales, rows, terms):
    return numbers.double() * scaled_gemm.in_blocks(scales.double(), (rows, terms), numbers.shape[-2:], (1, 1))


@pytest.mark.parametrize("block", [(1, 128), (128, 128), (1, 0), (32, 0), (0, 0), (64, 32)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_fp8_quantiser_gives_the_bits_of_its_definition(block, is_transposed, kernel_device):
    x = with_ties(2 if block[0] else 1, 37, 200).to(kernel_device)
    x[:, 5] = 0
    x = x.mT.contiguous().mT if is_transposed else x
    assert all(map(same_bits, standard_formats.to_fp8(x, *block), standard_formats.plain_fp8(x, *block)))


@pytest.mark.parametrize("scale_dtype", list(standard_formats.FP4_BLOCKS))
def test_the_fp4_quantisers_give_the_bits_of_their_definitions(scale_dtype, kernel_device):
    x = with_ties(2, 11, 96).to(kernel_device)
    x[0, 3] = 0
    x[1, 2] *= 2.0**-20
    found = standard_formats.to_fp4(x, scale_dtype)
    assert all(map(same_bits, found, standard_formats.plain_fp4(x, scale_dtype)))
    decoded = standard_formats.from_fp4(*found[:2])
    assert same_bits(decoded, standard_formats.plain_from_fp4(*found[:2]))
    assert error(decoded * found[2], x.double()) < 0.2


def test_the_largest_magnitude_passes_nan_on(kernel_device):
    x = torch.randn(70, 301, device=kernel_device)[:, ::2]
    assert quantiser.largest(x) == x.abs().max()
    x[69, 3] = torch.nan
    assert quantiser.largest(x).isnan()


def test_mxfp4_rounds_ties_to_even():
    x = torch.zeros(1, 32)
    x[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.5])
    codes, scales, factor = ops.quantise_fp4(x, "mxfp4")
    assert (scales.float().item(), factor.item()) == (1, 1)
    assert [SIZES[byte >> shift & 15] for byte in codes[0, :4].tolist() for shift in (0, 4)] == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize("blocks", [((1, 128), (128, 128)), ((1, None), (1, None)), ((None, None), (64, 64))])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_an_fp8_product_is_that_of_the_dequantised_operands(blocks, dtype, device):
    x, w, bias = (
        torch.randn(2, 35, 400, device=device),
        torch.randn(144, 400, device=device),
        torch.randn(144, device=device),
    )
    a, b = ops.quantise_fp8(x, blocks[0]), ops.quantise_fp8(w, blocks[1])
    left, right = (
        dequantised(*side, block[0] or 999, block[1] or 400) for side, block in zip((a, b), blocks, strict=True)
    )
    assert error(left, x.double()) < 0.04
    result = ops.fp8_matmul(a, b, bias=bias.to(dtype), dtype=dtype)
    assert error(result, left @ right.T + bias.to(dtype)) < (2**-8 if dtype == BF16 else 1e-6)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_an_fp4_product_is_that_of_the_dequantised_operands_and_compiles(format, device):
    def product(x, w):
        return ops.fp4_matmul(ops.quantise_fp4(x, format), ops.quantise_fp4(w, format), dtype=torch.float32)

    x, w = torch.randn(2, 35, 160, device=device), torch.randn(72, 160, device=device)
    sides = [ops.quantise_fp4(matrix.view(1, -1, 160), format) for matrix in (x, w)]
    left, right = (standard_formats.plain_from_fp4(*side[:2])[0].double() * side.factor for side in sides)
    assert error(product(x, w).flatten(0, 1), left @ right.T) < 1e-6
    assert torch.equal(torch.compile(product, backend="aot_eager", fullgraph=True)(x, w), product(x, w))


def test_bad_operands_get_one_clear_message():
    x = torch.randn(4, 256)
    a = ops.quantise_fp8(x)
    for call, message in [
        (lambda: ops.quantise_fp8(x[0]), r"takes x as \[..., rows, terms\]"),
        (lambda: ops.quantise_fp8(x, (1, 100)), "takes a block whose sides"),
        (lambda: ops.quantise_fp4(x[:, :24]), "blocks of 16 terms, and a row has 24"),
        (lambda: ops.quantise_fp4(x, "int4"), "format is one of"),
        (lambda: ops.fp8_matmul(x, a), r"takes a as \(numbers, scales\)"),
        (lambda: ops.fp8_matmul(a, ops.quantise_fp8(x[:, :128])), "cannot multiply"),
        (lambda: ops.fp8_matmul(a, (a.numbers, torch.ones(4, 3))), "its scales are"),
        (lambda: ops.fp8_matmul(a, a, bias=torch.ones(5)), r"takes bias as \[N=4\]"),
        (lambda: ops.fp4_matmul(ops.quantise_fp4(x), ops.quantise_fp4(x)._replace(scales=a.numbers)), "one scale for"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize(("block", "batch"), [((128, 128), ()), ((1, 64), (2,)), ((70, 200), ())])
def test_the_triton_product_at_awkward_sizes(block, batch, kernel_device):
    a, b = (torch.randn(*batch, rows, 200, device=kernel_device).to(E4M3) for rows in (19, 70))
    across = -(-200 // block[1])
    a_scales, b_scales = (torch.rand(*batch, rows, across, device=kernel_device) for rows in (19, -(-70 // block[0])))
    bias = torch.randn(70, device=kernel_device)
    result = scaled_gemm.matmul(a, b, a_scales, b_scales, block, torch.float32, bias, precise=True, kernel="triton")
    assert error(result, dequantised(a, a_scales, 1, block[1]) @ dequantised(b, b_scales, *block).mT + bias) < 1e-6


@pytest.mark.parametrize(
    "form",
    [Form(BF16, scaled=1, parts=2, gated=True, activation="silu"), Form(BF16, scaled=2, one_block=True, bias=True)],
)
def test_the_hopper_kernel_compiles_without_spills(form):
    assert " 0 bytes spill stores" in kernel(form, scaled_hopper.ranked(form, 4096, 4096, 4096)[0]).resources


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 16), (300, 520, 1160), (777, 131, 333), (2500, 2304, 640)])
@pytest.mark.parametrize(("precise", "is_one_block"), [(False, False), (True, False), (True, True)])
def test_the_hopper_product_with_its_epilogue(m, n, k, precise, is_one_block):
    terms = k if is_one_block else 128
    a, b, up = (torch.randn(rows, k, device="cuda").to(E4M3) for rows in (m, n, n))
    a_scales, b_scales, up_scales = (
        torch.rand(rows, -(-k // terms), device="cuda") for rows in (m, *[-(-n // 128)] * 2)
    )
    bias, residual = torch.randn(n, device="cuda", dtype=BF16), torch.randn(m, n, device="cuda", dtype=BF16)
    operands = (a, b, a_scales, b_scales, (128, terms), BF16)
    for epilogue in ({"bias": bias}, {"activation": "silu", "up": up, "up_scales": up_scales, "residual": residual}):
        expected = scaled_gemm.unfused(*operands, **epilogue).double()
        assert error(scaled_gemm.matmul(*operands, **epilogue, precise=precise), expected) < (3e-4 if precise else 3e-3)


def test_the_kernels_compile_and_round_to_fp8_once():
    """On Hopper that is one instruction. On Ada, two additions round before Triton's cast can round twice."""
    script = """
        from kernelarc.device.offline_triton import compile_only
        from kernelarc.kernels.quantised import scaled_gemm, standard_formats
        x = torch.empty(1, 128, 128)
        for capability in (90, 89):
            with compile_only(capability) as kernels:
                a, scales = standard_formats.to_fp8(x, 1, 128)
            print([text in kernels[0].asm["ptx"] for text in ("cvt.rn.satfinite.e4m3x2.f32", "sub.rn.f32")])
        with compile_only(89) as kernels:
            standard_formats.from_fp4(*standard_formats.to_fp4(x, torch.float8_e8m0fnu)[:2])
            scaled_gemm.matmul(a, a, scales, scales, (1, 128), torch.bfloat16)
        print(len(kernels))
    """
    compiling = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    finished = subprocess.run([sys.executable, "-c", source(script)], env=compiling, capture_output=True, text=True)
    assert finished.stdout == "[True, False]\n[False, True]\n3\n", finished.stderr
