"""The kernels behind `scored_attention`, against FP64."""

import math

import pytest
import torch
import triton
import triton.language as tl

from kernelarc.kernels.attention import scored, scored_hopper
from kernelarc.kernels.attention.scored import Band, Scoring, Tiling
from kernelarc.kernels.attention.scored_guests import add_guests
from kernelarc.kernels.attention.scored_hopper import Form
from kernelarc.kernels.attention.scored_spans import find_spans
from kernelarc.ops.softmax_attention import KEY_SPANS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
HAS_GPU = torch.cuda.is_available()
needs_hopper = pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
SCALE = 0.125
SMALL = Tiling(64, 32)


@triton.jit
def added(scores, given, batch, heads, queries, keys, exists, IS_CLEAR: tl.constexpr):
    if scores is None:
        result = tl.load(given[0] + batch * given[1] + queries * given[3] + keys * given[4], exists)
    else:
        result = scores if IS_CLEAR else scores + given
    return result


def draw(device, queries, keys, size=24, dtype=torch.float32, heads=(2, 1), batch=1):
    torch.manual_seed(0)
    shapes = [(queries, heads[0]), (keys, heads[1]), (keys, heads[1])]
    return [torch.randn(batch, *shape, size, device=device).to(dtype).transpose(1, 2) for shape in shapes]


def in_fp64(q, k, v, mask=0.0, sinks=None, change=lambda scores: scores):
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = change(q.double() @ k.mT * SCALE) + mask
    if sinks is None:
        return scores.softmax(-1) @ v
    weights = (scores - torch.logaddexp(scores.logsumexp(-1), sinks.double()[:, None])[..., None]).exp()
    return weights @ v


def banded(q, k, band):
    lag = torch.arange(k.shape[2], device=q.device) - torch.arange(q.shape[2], device=q.device)[:, None]
    return torch.where((lag >= band.first) & (lag <= band.last), 0, -torch.inf)


def attend(q, k, v, tiling=SMALL, **options):
    return scored.attention(q, k, v, Scoring(SCALE, SCALE), dtype=torch.float32, tiling=tiling, **options)


def assert_as_fp32(found, expected):
    """Each column by its own size."""
    assert ((found - expected).abs() <= 3e-6 * expected.abs().amax((0, 1, 2))).all()


@pytest.mark.parametrize("tiling", [SMALL, Tiling(16, 32, shares=3, halves=False)])
def test_fp32_in_a_window_with_sinks(tiling, kernel_device):
    q, k, v = draw(kernel_device, 37, 130)
    band = Band(5, 93)
    sinks = torch.tensor([1.5, -torch.inf], device=kernel_device)
    found = attend(q, k, v, tiling, band=band, sinks=sinks[:, None])
    assert_as_fp32(found, in_fp64(q, k, v, banded(q, k, band), sinks))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_operands_of_16_bits_give_an_fp32_result(dtype, kernel_device):
    q, k, v = draw(kernel_device, 20, 70, dtype=dtype)
    assert_as_fp32(attend(q, k, v), in_fp64(q, k, v))


@pytest.mark.parametrize("kind", ["far from 1", "terms apart", "faint column", "faint rows", "infinite key"])
def test_numbers_that_halves_cannot_hold(kind, kernel_device):
    q, k, v = draw(kernel_device, 7, 40)
    if kind == "far from 1":
        q, k, v = q * 1e25, k * 1e-25, v * 1e-30
    elif kind == "terms apart":
        q[..., ::2] *= 1e12
        k[..., ::2] *= 1e-12
    elif kind == "faint column":
        v[..., 3] *= 1e-12
    elif kind == "faint rows":  # beside one that has no weight
        q[..., 0] = 10
        k[:, :, 5, 0] = -200
        v[:, :, 5] *= 1e12
    else:
        q[..., 0] = 1
        k[:, :, 5, 0] = -torch.inf
    assert_as_fp32(attend(q, k, v), in_fp64(q, k, v))


def test_hidden_blocks_are_skipped_unless_a_score_could_outweigh_the_mask(kernel_device):
    q, k, v = draw(kernel_device, 32, 100)
    mask = banded(q, k, Band(-40, 31)).clamp(min=-1e4)[None, None]
    options = {"function": added, "tensors": [mask], "spans": find_spans(mask, 1.0)}
    assert_as_fp32(
        attend(q, k, v.index_fill(2, torch.tensor(70, device=q.device), torch.nan), **options), in_fp64(q, k, v, mask)
    )
    q[..., 0] = 100
    k[:, :, 90, 0] = 2000
    assert_as_fp32(attend(q, k, v, **options), in_fp64(q, k, v, mask))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "tiling"), [(64, Tiling(64, 64)), (128, Tiling(128, 64)), (80, Tiling(64, 32))])
def test_long_sums_of_like_signs_keep_fp32s_accuracy(size, tiling):
    q, k, v = draw("cuda", 301, 8191, size, heads=(6, 2))
    assert_as_fp32(attend(q, k, v + 3, tiling), in_fp64(q, k, v + 3))


@pytest.mark.parametrize("is_boolean", [False, True])
def test_spans_are_as_their_operator_defines_them(is_boolean, kernel_device):
    rows = [
        [0, 0, -1e4, -1e9, -1e4],
        [-math.inf, 0.5, -math.inf, 0, -math.inf],
        [-1e9] * 5,
        [-1e4, 0, 0, math.nan, -1e4],
    ]
    mask = torch.tensor(rows, device=kernel_device)[None, None]
    mask, factor = (mask == 0, -1e9) if is_boolean else (mask, 2.0)
    spans = find_spans(mask, factor)
    assert spans[0, 0, :3, :3].tolist() == [[0, 2, 1], [3, 4, 1] if is_boolean else [1, 4, 0], [5, 0, 0]]
    torch.testing.assert_close(spans, KEY_SPANS.definition(mask, factor))


def test_a_guest_counts_by_its_share_of_the_weights(kernel_device):
    means = torch.tensor([1, 2, math.nan, 5, math.nan, 7], device=kernel_device)[:, None].repeat(1, 24)
    levels = [[9, 1], [0, 1], [-math.inf, 0], [9 - math.log(2), 6], [math.nan, 0], [-1e30, 2]]
    add_guests(means, torch.tensor(levels, device=kernel_device))
    torch.testing.assert_close(means[:3], means.new_tensor([4, 2, 7])[:, None].expand(3, 24))


def test_the_hopper_kernel_compiles_for_its_widest_heads():
    options = {"CAP": 1, "FILLS": 0, "ROUNDS": 1, "SINKS": 1, "BALANCES": 1}
    built = scored_hopper.kernel(torch.bfloat16, (256, 256), 8, 16, **options).build("sm_90a")
    assert " 0 bytes spill stores" in built.resources


def mask_of(kind, queries, keys, heads, dtype):
    rows = torch.arange(queries, device="cuda")[:, None] + keys - queries
    columns = torch.arange(keys, device="cuda")
    padding = columns >= torch.tensor([0, keys // 2 + 3], device="cuda")[:, None, None, None]
    mask = {
        "left padding": torch.where((columns <= rows) & padding, 0, torch.finfo(dtype).min),
        "keys alone": torch.where(padding, 0, -torch.inf),
        "window": torch.where((columns <= rows) & (rows - columns < 200), 0, -1e4)[None, None],
        "causal": torch.where(columns <= rows, 0, -1e4)[None, None],
        "bias by head": torch.randn(1, heads, queries, keys, device="cuda"),
    }[kind]
    return mask.to(dtype)


def assert_as_16_bits(found, expected):
    torch.testing.assert_close(found.double(), expected, atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("kind", ["left padding", "keys alone", "window", "bias by head"])
@pytest.mark.parametrize(
    ("queries", "keys", "size", "heads", "dtype"),
    [
        (1000, 1203, 128, (16, 4), torch.bfloat16),
        (700, 900, 256, (16, 2), torch.bfloat16),
        (1100, 1203, 256, (4, 1), torch.bfloat16),  # so few tiles that they are balanced
        (2100, 2100, 128, (3, 3), torch.float16),
        (37, 37, 40, (3, 1), torch.float16),
    ],
)
def test_any_mask_on_hopper(kind, queries, keys, size, heads, dtype):
    q, k, v = draw("cuda", queries, keys, size, dtype, heads, batch=2)
    mask = mask_of(kind, queries, keys, heads[0], dtype)
    found = scored_hopper.attention(q, k, v, Form(SCALE), mask=mask, spans=find_spans(mask, 1.0))
    assert_as_16_bits(found, in_fp64(q, k, v, change=lambda scores: (scores.float() + mask.float()).double()))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("size", "heads", "kind"), [(128, (16, 4), "window"), (192, (16, 4), "window"), (192, (4, 1), "causal")]
)
def test_scores_that_outweigh_the_mask_on_hopper(size, heads, kind):
    q, k, v = draw("cuda", 1400, 1603, size, torch.bfloat16, heads, batch=2)
    v = v[..., :128]
    mask = mask_of(kind, 1400, 1603, heads[0], torch.bfloat16)
    q[:, ::3, ::7, 0] = 1024
    k[:, :, 700, 0] = 128
    found = scored_hopper.attention(q, k, v, Form(SCALE), mask=mask, spans=find_spans(mask, 1.0))
    assert_as_16_bits(found, in_fp64(q, k, v, mask))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("is_rough", [False, True])
def test_a_capped_window_with_sinks_on_hopper(is_rough):
    q, k, v = draw("cuda", 700, 700, 64, torch.bfloat16, (16, 2), batch=2)
    band = Band(-300, 0)
    sinks = torch.randn(16, device="cuda") + 3
    found = scored_hopper.attention(q, k, v, Form(SCALE / 2, 2.0, is_rough), band=band, sinks=sinks)
    assert_as_16_bits(found, in_fp64(q, k, v, banded(q, k, band), sinks, lambda scores: 2 * (scores / 2).tanh()))


@pytest.mark.gpu
@needs_hopper
def test_a_fill_hides_a_nan_on_hopper():
    q, k, v = draw("cuda", 300, 500, 96, torch.bfloat16, (4, 2), batch=2)
    is_hidden = mask_of("left padding", 300, 500, 4, torch.bfloat16) < 0
    k[1, :, :9] = math.nan
    form = Form(SCALE, fill=-1e9)
    found = scored_hopper.attention(q, k, v, form, mask=is_hidden.to(q.dtype), spans=find_spans(~is_hidden, -1e9))
    assert_as_16_bits(found, in_fp64(q, k, v, change=lambda scores: scores.masked_fill(is_hidden, -1e9)))
