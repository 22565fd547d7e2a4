"""The product with FP4 weights. Without a GPU, its own source runs in the emulator."""

import struct

import pytest
import torch

from kernelarc.kernels.quantised import fp4_weights
from kernelarc.kernels.quantised.fp4_weights import Tiling
from tests.support.emulation import in_fp32_emulator
from tests.support.helpers import spilled_bytes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = torch.bfloat16
NVFP4 = 16
MXFP4 = 32
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU, or none"
)


def emulated_map(address, sizes, strides, box):
    return struct.pack("Q5i100x", address, *sizes, *strides, *box)


@pytest.fixture
def kernel(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        monkeypatch.setattr(fp4_weights, "has_hopper", lambda _: True)
        monkeypatch.setattr(fp4_weights, "multiprocessors", lambda _: 2)
        monkeypatch.setattr(fp4_weights, "tensor_map", emulated_map)
        monkeypatch.setattr(fp4_weights, "Kernel", in_fp32_emulator)
        monkeypatch.setattr(fp4_weights, "kernel", fp4_weights.kernel.__wrapped__)


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize("block", [NVFP4, MXFP4])
def test_each_code_with_each_scale_is_decoded_exactly(block, kernel):
    codes = torch.arange(0x10, 0x100, 0x22, dtype=torch.uint8, device=DEVICE).repeat(256, 8)
    scales = torch.arange(256, dtype=torch.uint8, device=DEVICE)[:, None].repeat(1, 128 // block)
    operands = (torch.eye(16, 128, dtype=BF16, device=DEVICE), codes, scales, None, None, BF16)
    found = fp4_weights.matmul(*operands, tiling=Tiling(16))
    torch.testing.assert_close(found, fp4_weights.unfused(*operands), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("m", "n", "k", "block", "tiling", "dtype"),
    [
        (19, 67, 2048, NVFP4, Tiling(16), BF16),
        (3, 72, 384, MXFP4, Tiling(16, 2), BF16),
        (70, 8, 640, NVFP4, Tiling(128, 4), torch.float16),
        (40, 130, 2048, NVFP4, Tiling(64), BF16),  # with a block that only fetches for its sharer
        *(
            pytest.param(m, n, k, block, None, BF16, marks=pytest.mark.gpu)
            for m, n, k in [(1, 4096, 14336), (17, 1001, 2048), (64, 7168, 2048), (300, 520, 1152), (513, 256, 128)]
            for block in (NVFP4, MXFP4)
        ),
    ],
)
def test_the_product_at_awkward_sizes(m, n, k, block, tiling, dtype, kernel):
    x = torch.randn(m, 2 * k, dtype=BF16, device=DEVICE)[:, ::2]
    scales = random_bytes(*((48, 64) if block == NVFP4 else (125, 129)), n, k // block)
    factors = torch.rand(2, device=DEVICE) + 0.5
    bias = 50 * torch.randn(n, device=DEVICE).to(dtype)
    operands = (x, random_bytes(0, 256, n, k // 2), scales, *factors)
    found = fp4_weights.matmul(*operands, dtype, bias, tiling=tiling)
    expected = fp4_weights.unfused(*operands, torch.float32, bias)
    torch.testing.assert_close(found.float(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5 * expected.std().item())


@pytest.mark.parametrize("rows", [16, 32, 64, 128])
def test_the_kernel_compiles_without_spills(rows):
    assert spilled_bytes(fp4_weights.kernel(Tiling(rows), torch.float8_e4m3fn, BF16, BF16)) == 0
