"""`nn.TransformerEncoder` zeroes padded rows in eager inference only. Compiled calls must agree with each case."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernelarc
from kernelarc.runtime.torch_compat import amendments

PADDINGS = [
    [[0, 0, 0, 0], [0, 0, 1, 1]],
    [[0, 0, 0, 1], [1, 1, 1, 1]],
    [[0, 0, 0, 1], [1, 0, 0, 0]],  # not all on the right, so eager code zeroes nothing
]


class Subclass(nn.TransformerEncoder):
    def forward(self, src, **masks):
        return super().forward(src, **masks) + 1


def encoder(kind=nn.TransformerEncoder):
    torch.compiler.reset()
    torch.manual_seed(0)
    return kind(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()


def assert_as_eager(fast, model, *inputs, paddings=PADDINGS):
    for padding in paddings:
        masks = {"src_key_padding_mask": torch.tensor(padding, dtype=torch.bool)}
        assert_close(fast(*inputs, **masks), model(*inputs, **masks))


@torch.no_grad()
def test_a_decoder_sees_the_rows_that_it_sees_in_eager_code(inductor):
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    fast = torch.compile(model, backend="kernelarc")
    assert_as_eager(fast, model, torch.randn(2, 4, 8), torch.randn(2, 3, 8))
    assert kernelarc.explain(fast).eager_calls == 0


@pytest.mark.parametrize("kind", [nn.TransformerEncoder, Subclass])
def test_a_stand_in_follows_eager_code_with_and_without_gradients(kind):
    amendments.install()
    model = encoder(kind)
    fast = torch.compile(model, backend="eager", fullgraph=True)
    with amendments.standing_in():
        with torch.no_grad():
            assert_as_eager(fast, model, torch.randn(2, 4, 8))
        assert_as_eager(fast, model, torch.randn(2, 4, 8), paddings=PADDINGS[:1])


@torch.no_grad()
def test_a_forward_that_is_replaced_later_is_followed(inductor, monkeypatch):
    model = encoder()
    fast = torch.compile(model, backend="kernelarc")
    assert_as_eager(fast, model, torch.randn(2, 4, 8))
    monkeypatch.setattr(nn.TransformerEncoder, "forward", lambda self, src, **masks: src * 2)
    assert_as_eager(fast, model, torch.randn(2, 4, 8))
