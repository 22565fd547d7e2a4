import pytest
import torch

from kernelarc.kernels.attention import masked

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float16  # the interpreter has no BF16 products
LOWEST = torch.finfo(torch.bfloat16).min if torch.bfloat16 == DTYPE else -1e4
OPTIONS = {"scale": 0.1, "rounds": True, "config": masked.Config()}


def mask_of(kind, queries, keys):
    rows = torch.arange(queries, device=DEVICE)[:, None] + keys - queries
    columns = torch.arange(keys, device=DEVICE)
    causal = columns <= rows
    chance = torch.rand(2, 1, queries, keys, device=DEVICE)
    padding = columns >= torch.tensor([0, keys // 2 + 3], device=DEVICE)[:, None, None, None]

    def added(visible, fill=LOWEST):
        return torch.where(visible, 0, fill).to(DTYPE)

    return {
        "causal": added(causal),
        "left padding": added(causal & padding),  # wholly hidden rows, which attend to all keys alike
        "keys alone": added(padding, -torch.inf),
        "sink and window": added(causal & ((rows - columns < 70) | (columns < 4)), -1e4),
        "random": added(chance > 0.5),
        "boolean": causal & (chance > 0.01) | (columns == 0),
        "bias by head": torch.randn(4, queries, keys, device=DEVICE, dtype=DTYPE),
        "one raised key": added(columns != keys - 2, 2e4),  # which hides the tiles that are all zero
    }[kind]


def written_out(q, k, v, mask):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = q.float() @ k.float().mT * 0.1
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.to(DTYPE).double().softmax(-1) @ v.double()


KINDS = ["causal", "left padding", "keys alone", "sink and window", "random"]
KINDS += ["boolean", "bias by head", "one raised key"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("queries", "keys", "size"),
    [
        (37, 37, 16),  # smaller than a tile
        (150, 321, 24),  # ragged tiles, and a size that is no power of two
        pytest.param(1024, 1024, 128, marks=pytest.mark.gpu),
    ],
)
def test_any_mask_gives_the_written_out_result(kind, queries, keys, size):
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, length, heads, size, device=DEVICE, dtype=DTYPE).transpose(1, 2)
        for length, heads in [(queries, 4), (keys, 2), (keys, 2)]
    )
    mask = mask_of(kind, queries, keys)
    result = masked.attention(q, k, v, mask, **OPTIONS)
    torch.testing.assert_close(result.double(), written_out(q, k, v, mask), atol=2e-2, rtol=2e-2)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("spread", [1, 300])  # the second overflows the exponential inside tanh
def test_a_soft_cap(spread):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 150, 16, device=DEVICE, dtype=DTYPE)
    mask = mask_of("causal", 150, 150)
    expected = (3 * ((q * spread).double() @ k.double().mT / 5).tanh() + mask).softmax(-1) @ v.double()
    result = masked.attention(q * spread, k, v, mask, scale=3.0, under_tanh=0.2, rounds=False, config=masked.Config())
    torch.testing.assert_close(result.double(), expected, atol=2e-2, rtol=2e-2)


def test_hidden_tiles_are_never_read():
    q, k, v = torch.randn(3, 1, 1, 512, 16, device=DEVICE, dtype=DTYPE)
    mask = mask_of("causal", 512, 512)
    expected = masked.attention(q, k, v, mask, **OPTIONS)[:, :, :384]
    v[:, :, 384:] = torch.nan
    assert torch.equal(masked.attention(q, k, v, mask, **OPTIONS)[:, :, :384], expected)
