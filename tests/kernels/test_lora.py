"""LoRA's kernels beside their definitions in FP64, and the masks that their keys make."""

import pytest
import torch

from kernelarc.kernels.lora import adapters, gated
from kernelarc.ops import lora_operators as defined

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # on a CPU, Triton's interpreter runs the kernels
SCALE = 1.5
AWKWARD = [(70, 72, 16, 0.25, torch.bfloat16), (1, 35, 32, 0.0, torch.float16)]
LARGE = [
    (8192, 1536, 16, 0.05, torch.bfloat16),
    (2049, 8960, 16, 0.1, torch.bfloat16),
    (1000, 2501, 32, 0.5, torch.float16),
    (777, 4096, 16, 0.0, torch.float16),
]
SIZES = pytest.mark.parametrize(
    ("rows", "width", "rank", "rate", "dtype"),
    [*AWKWARD, *(pytest.param(*sizes, marks=pytest.mark.gpu) for sizes in LARGE)],
)


@pytest.fixture(autouse=True)
def seeded(kernel_device):
    torch.manual_seed(0)


def maker(dtype):
    return lambda *shape: (torch.randn(shape, device=DEVICE) / 4).to(dtype)


def keys_for(count, rows, width, rate):
    return torch.randint(-(2**31), 2**31 - 1, (count, rows + width), dtype=torch.int32, device=DEVICE) if rate else None


def exactly(value):
    if isinstance(value, list):
        return list(map(exactly, value))
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def check(kernel, definition, *args, **knobs):
    found = kernel(*args, **knobs)
    right = definition(*map(exactly, args))
    for one, exact in zip(found, right, strict=True):
        assert one.shape == exact.shape
        assert one.is_contiguous()
        assert (one - exact).abs().max() <= 2 * torch.finfo(args[0].dtype).eps * exact.abs().max()


def check_adapters(count, rows, width, rank, rate, dtype):
    new = maker(dtype)
    outputs = [width, 264, 9][:count]
    x = new(rows, width)
    downs = new(count, rank, width)
    keys = keys_for(count, rows, width, rate)
    lows = new(count, rows, rank)
    weights = [new(size, width) / 8 for size in outputs]
    biases = [new(outputs[0]), None, None][:count]
    ups = [new(size, rank) for size in outputs]
    d_outs = [new(rows, size) for size in outputs]
    check(adapters.down, defined.down, x, downs, keys, rate)
    check(adapters.project, defined.project, x, weights, biases, lows, ups, SCALE)
    check(adapters.up_gradients, defined.up_gradients, lows, ups, d_outs, SCALE, rate)
    check(adapters.down_gradients, defined.down_gradients, x, downs, keys, lows, weights, d_outs, rate)
    check(adapters.down_gradients, defined.down_gradients, x, downs, keys, lows, [], [], rate)


@SIZES
def test_adapters_that_share_an_input(rows, width, rank, rate, dtype):
    check_adapters(3, rows, width, rank, rate, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "rank"), [(1, 16), (2, 16), (2, 64), (1, 128)])
def test_fewer_adapters_and_high_ranks(count, rank):
    check_adapters(count, 1100, 1536, rank, 0.1, torch.bfloat16)


@SIZES
def test_the_inside_of_a_gated_mlp(rows, width, rank, rate, dtype):
    new = maker(dtype)
    activation = "silu" if dtype == torch.bfloat16 else "gelu_tanh"
    inner = (8 * new(rows, width), new(rows, width), new(2, rows, rank), new(2, width, rank), new(1, rank, width))
    inner += (keys_for(1, rows, width, rate), SCALE, rate, activation)
    check(gated.hidden, defined.hidden, *inner)
    check(gated.gradients, defined.hidden_gradients, new(rows, width), new(1, rows, rank), *inner)


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_a_mask_has_its_rate_and_no_pattern(rate):
    size = 512
    identity = torch.eye(size, dtype=torch.float64, device=DEVICE).expand(2, -1, -1)
    masks = defined.down(torch.ones_like(identity[0]), identity, keys_for(2, size, size, rate), rate) * (1 - rate)
    noise = (masks - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    first, second = noise
    for terms in (first, first * second, first[1:] * first[:-1], first[:, 1:] * first[:, :-1]):
        assert terms.mean().abs() < 4 / size
    # Independent entries would give this largest singular value, and a pattern among rows or columns a larger one.
    assert torch.linalg.matrix_norm(first, 2) < 2.1 * size**0.5
