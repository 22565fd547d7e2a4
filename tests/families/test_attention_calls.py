import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kernelarc.device.target import described_target, present_target
from tests.support.planning import plan

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TARGET = present_target(DEVICE) if DEVICE.type == "cuda" else described_target(90)
RECIPE = {"plain_attention": {}}
LENGTH = 64


def heads(x):
    return x.unflatten(-1, (-1, 64)).transpose(1, 2)


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def positions(x):
    keys = torch.arange(LENGTH, device=x.device)
    return keys[:, None], keys


def clear(x, mask):
    rows, _ = positions(x)
    return sdpa(heads(x), heads(x + 1), heads(x - 1), (rows >= 0).expand(LENGTH, LENGTH))


def causal_with_repeats(x, mask):
    rows, keys = positions(x)
    fewer = heads(x[..., :128])
    return sdpa(heads(x), repeated(fewer), repeated(fewer + 1), keys <= rows)


def almost_causal(x, mask):
    rows, keys = positions(x)
    return sdpa(heads(x), heads(x + 1), heads(x - 1), keys <= rows + 1)


def given_mask(x, mask):
    once = sdpa(heads(x), heads(x + 1), heads(x - 1), mask)
    return sdpa(once, heads(x + 1), heads(x - 1), mask)


def scaled_copies(x, mask):
    query = (x * 0.125).reshape(2, LENGTH, 4, 64).transpose(1, 2).contiguous()
    return sdpa(query, heads(x + 1).contiguous(), heads(x - 1).contiguous(), scale=1.0)


def scaled_keys_too(x, mask):
    both = (x * 0.125).reshape(2, LENGTH, 4, 64).transpose(1, 2)
    return sdpa(both, both, heads(x - 1).contiguous(), scale=8.0)


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (clear, {"arange": 0, "is_causal": 0}),
        (causal_with_repeats, {"arange": 0, "is_causal=True": 1, "enable_gqa=True": 1}),
        (almost_causal, {"is_causal": 0}),
        (given_mask, {".masked_fill(": 1}),
        (scaled_copies, {"* 0.125": 0, "scale=0.125": 1}),
        (scaled_keys_too, {"* 0.125": 1}),
    ],
)
def test_a_call_loses_what_it_does_not_need_and_keeps_its_value(function, counts):
    torch.manual_seed(0)
    x = torch.randn(2, LENGTH, 256, device=DEVICE, dtype=torch.float16)
    mask = torch.rand(2, 1, LENGTH, LENGTH, device=DEVICE) < 0.7
    mask[0, 0, 3] = False  # a wholly hidden row, as left padding gives
    result = plan(function, [(x, mask)], target=TARGET).result(RECIPE)
    source = result.source.files["solution.py"]
    assert {text: source.count(text) for text in counts} == counts
    torch.testing.assert_close(result.kernel(x, mask), function(x, mask), atol=5e-3, rtol=5e-3)


def bias_in_each_layer(x, table, mask):
    out = heads(x)
    for fill in (-100.0, -100.0, -1.0):
        out = sdpa(out, heads(x + 1), heads(x - 1), torch.where(mask, table.permute(2, 0, 1)[None], fill))
    return out


@pytest.mark.parametrize("length", [LENGTH, 320])
def test_a_bias_for_each_head_is_made_once_and_dense_for_the_library(length):
    torch.manual_seed(0)
    x = torch.randn(1, length, 128, device=DEVICE, dtype=torch.float16)
    table = torch.randn(length, length, 2, device=DEVICE, dtype=torch.float16)
    mask = torch.rand(1, 1, length, length, device=DEVICE) < 0.7
    planned = plan(bias_in_each_layer, [(x, table, mask)], target=TARGET)
    result = planned.result(RECIPE | {"masked_attention": {"block_q": 64, "block_k": 64, "stages": 3}})
    source = result.source.files["solution.py"]
    assert "masked.attention" not in source
    assert source.count("torch.where(") == source.count("where.contiguous()") == 2
    torch.testing.assert_close(result.kernel(x, table, mask), bias_in_each_layer(x, table, mask), atol=5e-3, rtol=5e-3)
