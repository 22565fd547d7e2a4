"""Attention that trains: the mask's summary, dropout's bits, the Triton kernels, and `ops.flash_attention`."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kernelarc import ops
from kernelarc.kernels.flash import backward, dropout, forward, forward_hopper, masks, members, plain
from kernelarc.kernels.flash.operands import empty_heads
from tests.support import warpgroup_emulation
from tests.support.helpers import spilled_bytes
from tests.support.interpreter import mended

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MASKS = {
    "none": lambda query, key, sample: (query >= 0) & (key >= 0),
    "causal": lambda query, key, sample: key <= query,
    "window": lambda query, key, sample: (key <= query) & (key > query - 40),
    "padded": lambda query, key, sample: (key <= query) & (key >= 135 * sample),  # some queries see nothing
    "packed": lambda query, key, sample: (key <= query) & ((key + 37 * sample) // 210 == (query + 37 * sample) // 210),
    "holes": lambda query, key, sample: (key // 128 + query // 64 + sample) % 2 * (key * query % 7) > 1,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with mended():
        yield


def mask_of(name, batch, queries, keys):
    query, key, sample = (torch.arange(size, device=DEVICE) for size in (queries, keys, batch))
    return MASKS[name](query[None, :, None], key[None, None, :], sample[:, None, None])


def operands_of(batch, heads, key_heads, queries, keys, size, dtype):
    """Returns the output's gradient, queries that lie by heads, and keys and values that share a projection."""
    gradient, query = torch.randn(2, batch, heads, queries, size, device=DEVICE).to(dtype)
    merged = torch.randn(batch, keys, 2 * key_heads, size, device=DEVICE).to(dtype)
    return gradient, query, *merged.transpose(1, 2).chunk(2, 1)


def by_autograd(operands, seen, factors, dtype):
    """Returns the output and the three gradients."""
    gradient, *leaves = (operand.detach().to(dtype).requires_grad_() for operand in operands)
    query, key, value = (leaf.repeat_interleave(gradient.shape[1] // leaf.shape[1], 1) for leaf in leaves)
    is_blind = ~seen.any(-1, keepdim=True)
    scores = (query @ key.mT * 0.2).masked_fill(~seen & ~is_blind, -math.inf)
    out = (scores.softmax(-1) * factors * ~is_blind).to(dtype) @ value
    return out, *torch.autograd.grad(out, leaves, gradient)


def check(attention, gradients, sizes, name, rate, dtype):
    """Each result errs less than eager code's does."""
    gradient, *operands = given = operands_of(*sizes, dtype)
    batch, _, _, queries, keys, _ = sizes
    seen = mask_of(name, batch, queries, keys)
    mask = None if name in ("none", "causal") else masks.summarise(seen)
    seed = torch.tensor(1 << 40, device=DEVICE)
    keep = dropout.draw_keep(seed, rate, *operands[:2], name == "causal", mask) if rate else None
    settings = (0.2, name == "causal", mask, keep, 1 / (1 - rate))
    out, log_sums = attention(*operands, *settings)
    found = [out, *map(empty_heads, operands)]
    gradients(gradient, *operands, out, log_sums, *settings, found[1:])
    factors = plain.unpacked(keep, queries, keys) / (1 - rate) if rate else 1
    exact, eager = (by_autograd(given, seen[:, None], factors, one) for one in (torch.float64, dtype))
    for mine, right, theirs in zip(found, exact, eager, strict=True):
        assert (mine - right).norm() <= 1.1 * (theirs - right).norm() + 1e-4
    assert_close(log_sums, plain.attention(*operands, *settings)[1], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("sizes", "name", "rate", "dtype"),
    [
        ((1, 2, 1, 70, 45, 24), "none", 0.0, torch.float16),
        ((1, 1, 1, 140, 150, 16), "causal", 0.3, torch.bfloat16),
        ((2, 1, 1, 200, 141, 8), "padded", 0.0, torch.bfloat16),
        ((1, 2, 1, 66, 270, 16), "holes", 0.1, torch.float16),
    ],
)
def test_both_passes_in_triton(sizes, name, rate, dtype):
    check(forward.attention, backward.gradients, sizes, name, rate, dtype)


@pytest.mark.skipif(DEVICE == "cuda", reason="the kernel itself runs here")
def test_the_forward_pass_for_hopper_in_the_emulator(monkeypatch):
    monkeypatch.setattr(forward_hopper, "Kernel", warpgroup_emulation.WarpgroupKernel)
    monkeypatch.setattr(forward_hopper, "kernel", forward_hopper.kernel.__wrapped__)
    monkeypatch.setattr("kernelarc.kernels.flash.operands.tensor_map", warpgroup_emulation.tensor_map)
    check(forward_hopper.attention, plain.gradients, (2, 1, 1, 270, 270, 24), "holes", 0.2, torch.bfloat16)


def test_the_forward_pass_for_hopper_keeps_to_its_registers():
    assert not spilled_bytes(forward_hopper.kernel(torch.bfloat16, 64, strips=3, masks=True, drops=True))


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [(forward.attention, backward.gradients), (members.attention, members.gradients)])
@pytest.mark.parametrize(
    ("sizes", "name", "rate", "dtype"),
    [
        ((3, 12, 12, 197, 197, 64), "none", 0.0, torch.bfloat16),
        ((3, 12, 12, 1, 5, 64), "none", 0.0, torch.bfloat16),
        ((3, 12, 12, 1100, 900, 64), "causal", 0.1, torch.bfloat16),
        *(((3, 16, 4, 1000, 1000, 64), name, 0.0, torch.bfloat16) for name in ("padded", "packed", "holes")),
        ((1, 16, 4, 300, 4500, 64), "holes", 0.0, torch.bfloat16),
        ((3, 12, 2, 1000, 1030, 128), "padded", 0.0, torch.bfloat16),
        ((3, 12, 2, 700, 700, 80), "window", 0.25, torch.float16),
    ],
)
def test_both_passes_on_a_gpu(kernels, sizes, name, rate, dtype):
    check(*kernels, sizes, name, rate, dtype)


def test_a_summary_is_exact():
    seen = mask_of("padded", 2, 260, 200).mT.contiguous().mT
    kinds, bits = masks.summarise(seen)
    assert kinds[0].tolist() == [[1, 0], [1, 0], [2, 1], [2, 1], [1, 1], [0, 0]]
    assert torch.equal(plain.unpacked(bits, 260, 200), seen)
    assert_close((kinds, bits), tuple(plain.summarise(seen)))


def test_the_kernel_draws_the_bits_of_the_definition():
    query = torch.empty(2, 2, 9, 8, device=DEVICE)
    key = torch.empty(2, 2, 130, 8, device=DEVICE)
    arguments = (torch.tensor(0x123456789ABCDEF, device=DEVICE), 0.37, query, key, False, None)
    assert torch.equal(dropout.draw_keep(*arguments), plain.draw_keep(*arguments))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.001])
def test_bits_have_their_rate_and_are_independent(rate):
    query = torch.empty(2, 2, 512, 8, device=DEVICE)
    keep = plain.draw_keep(torch.tensor(7, device=DEVICE), rate, query, query, False, None)
    dropped = (~plain.unpacked(keep, 512, 512) * 1.0 - rate) / math.sqrt(rate * (1 - rate))
    assert abs(dropout.digits_of(rate) / 2**16 - rate) <= 2**-17
    neighbours = [dropped * dropped.roll(shift, axis) for shift, axis in [(1, 0), (1, 1), (1, 2), (1, 3), (32, 3)]]
    for sample in (dropped, *neighbours):
        assert sample.mean().abs() < 6 / math.sqrt(sample.numel())


def weights_of(keys, attend=ops.flash_attention):
    """With values that are the identity, the output shows the weights. So does the values' gradient."""
    query = torch.zeros(1, 2, 64, 64, device=DEVICE, dtype=torch.bfloat16)
    identity = torch.eye(keys, 64, device=DEVICE, dtype=torch.bfloat16).expand(1, 2, -1, -1)
    value = identity.clone().requires_grad_()
    out = attend(query, identity, value, dropout_p=0.25)
    out.backward(identity[:, :, :64])
    assert_close(value.grad[:, :, :64].mT, out, atol=0, rtol=0.02)
    return out.detach()


@pytest.mark.parametrize("keys", [64, 2100], ids=["saved", "drawn again"])
def test_dropout_is_the_same_in_both_passes_and_follows_the_seed(keys):
    first = weights_of(keys)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert first.max().item() == pytest.approx(1 / 0.75 / keys, rel=0.01)
    assert not torch.equal(weights_of(keys), first)
    torch.manual_seed(0)
    recomputed = weights_of(keys, lambda *args, **kw: checkpoint(ops.flash_attention, *args, use_reentrant=False, **kw))
    assert torch.equal(recomputed, first)


@pytest.mark.parametrize("shape", [None, (37,), (20, 37), (2, 1, 1, 37), (2, 1, 20, 37)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.04)])
def test_the_function_is_pytorch_s(shape, dtype, tolerance):
    gradient, *operands = operands_of(2, 4, 2, 20, 37, 16, dtype)
    operands[0] = operands[0].mT.contiguous().mT
    mask = None if shape is None else torch.rand(shape, device=DEVICE) < 0.1
    leaves = [operand.requires_grad_() for operand in map(torch.detach, operands)]
    found = ops.flash_attention(*leaves, mask, is_causal=mask is None)
    wide = [leaf.double() for leaf in leaves]
    mask = None if mask is None else mask.expand(2, 1, 20, 37)
    right = scaled_dot_product_attention(*wide, mask, is_causal=mask is None, enable_gqa=True)
    found, right = ((out, *torch.autograd.grad(out, leaves, gradient)) for out in (found, right.to(dtype)))
    assert_close(found, right, atol=tolerance, rtol=tolerance)


@pytest.mark.gpu
def test_deterministic_algorithms_give_the_same_gradients_each_time():
    gradient, *operands = operands_of(3, 16, 4, 1000, 1000, 64, torch.bfloat16)
    leaves = [operand.requires_grad_() for operand in map(torch.detach, operands)]
    out = ops.flash_attention(*leaves, mask_of("packed", 3, 1000, 1000)[:, None])
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(out, leaves, gradient, retain_graph=True) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(first, second, atol=0, rtol=0)


@pytest.mark.gpu
def test_it_may_be_the_first_call_of_a_thread():
    operands = operands_of(1, 2, 2, 77, 77, 64, torch.bfloat16)[1:]
    torch.empty(1 << 16, device=DEVICE)  # so that the thread allocates without the driver
    with ThreadPoolExecutor() as threads:
        found = threads.submit(ops.flash_attention, *operands).result()
    assert torch.equal(found, ops.flash_attention(*operands))


def test_no_keys_give_zeros():
    _, query, key, value = operands_of(1, 2, 2, 3, 0, 8, torch.bfloat16)
    assert torch.equal(ops.flash_attention(query, key, value), torch.zeros_like(query))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attn_mask": torch.zeros(3, 3, device=DEVICE)}, "attn_mask as torch.bool"),
        ({"attn_mask": torch.ones(2, 3, 3, device=DEVICE).bool()}, r"expands to \[1, 1, 3, 3\]"),
        ({"attn_mask": torch.ones(3, 3, device=DEVICE).bool(), "is_causal": True}, "not both"),
        ({"dropout_p": 1.0}, "under 1"),
        ({"scale": -1.0}, "positive scale"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.flash_attention(*operands_of(1, 2, 2, 3, 3, 8, torch.float16)[1:], **settings)
