import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from kernelarc import ops
from kernelarc.kernels.ragged import backward, forward, plain
from kernelarc.kernels.ragged.forward import Config
from tests.support.interpreter import mended

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUERIES = (3, 0, 37, 5, 20, 2)
KEYS = (9, 4, 37, 0, 7, 70)
BANDS = {"all": (-1, -1, False), "causal": (-1, 0, False), "from start": (-1, 0, True), "window": (5, 2, False)}


@pytest.fixture(autouse=True)
def with_bf16():
    with mended():
        yield


def batch(dtype, queries=QUERIES, keys=KEYS, heads=(4, 2), sizes=(24, 40)):
    """Two rows before the first segment, and three after the last, are in none."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(heads[0], sum(queries) + 5, sizes[0], generator=generator).transpose(0, 1)
    k, v = (torch.randn(sum(keys) + 5, heads[1], size, generator=generator) for size in sizes)
    offsets = [torch.tensor([*itertools.accumulate(each, initial=2)], device=DEVICE) for each in (queries, keys)]
    return [*(rows.to(DEVICE, dtype) for rows in (q, k, v)), offsets[0], offsets[1].int()]


def exactly(q, k, v, *rest):
    return plain.attention(q.double(), k.double(), v.double(), *rest)


def assert_near(found, expected, tolerance):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize("band", BANDS)
def test_attention_in_each_band(band):
    inputs = [*batch(torch.bfloat16), 0.2, *BANDS[band]]
    assert_near(forward.attention(*inputs, config=Config(32, 16)), exactly(*inputs), 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fp32_accuracy_with_a_negative_scale(dtype):
    inputs = [*batch(dtype, QUERIES[:3], KEYS[:3]), -0.2, *BANDS["causal"], 1.5]
    assert_near(forward.attention(*inputs, in_fp32=True), exactly(*inputs), 5e-6)


def test_huge_scores_and_a_neighbour_that_is_not_finite():
    q, k, v, *offsets = batch(torch.bfloat16, (3, 4), (5, 6))
    k[7:] = v[7:] = k[:2] = v[:2] = math.nan
    inputs = [q * 2.0**20, k * 2.0**20, v, *offsets, 0.3]
    assert_near(forward.attention(*inputs)[0][:5], exactly(*inputs)[0][:5], 0.02)


def test_more_segments_than_are_searched_at_once():
    lengths = [0] * 127 + [2, 0, 3]
    inputs = [*batch(torch.bfloat16, lengths, lengths, heads=(1, 1)), 0.2]
    assert_near(forward.attention(*inputs), exactly(*inputs), 0.02)


def test_offsets_are_clamped_to_their_tensors():
    q, k, v, *_ = batch(torch.bfloat16, (9,), (9,))
    offsets = torch.tensor([-(2**40), 6, 2**40], device=DEVICE)
    assert_near(forward.attention(q, k, v, offsets, offsets, 0.2), exactly(q, k, v, offsets, offsets, 0.2), 0.02)


@pytest.mark.parametrize(("band", "dtype"), [("window", torch.float32), ("from start", torch.bfloat16)])
def test_the_three_sums_are_the_gradients(band, dtype):
    q, k, v, *offsets = batch(dtype, QUERIES[2:], KEYS[2:], heads=(2, 1))
    wide = [rows.double().requires_grad_() for rows in (q, k, v)]
    out, lse = plain.attention(*wide, *offsets, 0.2, *BANDS[band])
    grad = out.detach().cos().float()
    expected = torch.autograd.grad(out, wide, grad.double())
    more = (grad, v, (out.detach() * grad).sum(2).float())
    for sums in (backward.weighted_sums, plain.weighted_sums):
        common = (*offsets, lse.detach().float())
        dq = sums(q, k, k, *common, *more, 0.2, *BANDS[band], 0.2)
        dk = sums(q, k, q, *common, *more, 0.2, *BANDS[band], 0.2, True)
        dv = sums(q, k, grad, *common, None, None, None, 0.2, *BANDS[band], 1.0, True)
        assert_near((dq, dk.sum(1, keepdim=True), dv.sum(1, keepdim=True)), expected, 2e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_the_public_function_is_sdpa_on_each_sequence(causal):
    q, k, v, offsets, _ = batch(torch.float32, (4, 11), (4, 11))
    out, lse = ops.ragged_attention(q, k, v, offsets, causal=causal)
    heads = [rows[6:17].transpose(0, 1) for rows in (q, k, v)]
    assert_near(
        out[6:17], F.scaled_dot_product_attention(*heads, is_causal=causal, enable_gqa=True).transpose(0, 1), 1e-5
    )
    assert not out[:2].any() and lse[17:].isneginf().all()
    compiled = torch.compile(ops.ragged_attention, backend="aot_eager", fullgraph=True)
    assert_near(compiled(q, k, v, offsets, causal=causal), (out, lse), 0)


def test_the_public_function_says_what_is_wrong():
    q, k, v, offsets, _ = batch(torch.float32)
    with pytest.raises(ValueError, match="kv_offsets as"):
        ops.ragged_attention(q, k, v, offsets, offsets[1:])
    with pytest.raises(TypeError, match="q_offsets as"):
        ops.ragged_attention(q, k, v, offsets.float())
    with pytest.raises(ValueError, match="window of at least 0"):
        ops.ragged_attention(q, k, v, offsets, window=-1)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 80, 128])
@pytest.mark.parametrize("band", ["all", "causal"])
def test_long_segments_on_either_kernel(size, band):
    inputs = batch(torch.bfloat16, (300, 0, 129, 40, 700, 9), (300, 5, 1000, 0, 650, 128), sizes=(size, size))
    inputs += [0.1, *BANDS[band]]
    inputs[1] = inputs[1].transpose(0, 1).contiguous().transpose(0, 1)
    inputs[2][-3:] = math.nan  # in no segment
    for config in (Config(hopper=True), Config(128, 64, 2)):
        assert_near(forward.attention(*inputs, config=config), exactly(*inputs), 0.02)
