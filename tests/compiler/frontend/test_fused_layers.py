"""Torch's own transformer layers, whose eager code is one fused call."""

import pytest
import torch
from torch import nn

from tests.support.planning import plan

MASKS = {
    "no mask": lambda padding, causal: {},
    "padding": lambda padding, causal: {"src_key_padding_mask": padding},
    "both": lambda padding, causal: {"src_key_padding_mask": padding, "src_mask": causal},
}


def assert_has_products_and_agrees(module, example):
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        planned = plan(module, example)
        result = planned.result()
        torch.testing.assert_close(result.kernel(**example), module(**example), atol=2e-5, rtol=2e-5)
    assert "aten.linear" in planned.space.operators and not result.kernel.fallbacks


@pytest.mark.parametrize(
    ("masks", "activation", "norm_first"),
    [("no mask", "relu", False), ("padding", "gelu", True), ("both", "gelu", False)],
)
def test_an_encoder_layer_shows_its_products(masks, activation, norm_first, device):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True, norm_first=norm_first)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    causal = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1)
    example = {"src": torch.randn(2, 5, 16, device=device), **MASKS[masks](padding, causal)}
    assert_has_products_and_agrees(layer.to(device).eval(), example)


def test_self_attention_shows_its_products(device):
    attention = nn.MultiheadAttention(16, 2, batch_first=True).to(device).eval()
    example = {"x": torch.randn(2, 5, 16, device=device)}
    assert_has_products_and_agrees(lambda x: attention(x, x, x, need_weights=False), example)
