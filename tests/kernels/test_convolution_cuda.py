"""The 16-bit convolution kernels. Without a Hopper GPU they are only compiled."""

import itertools
import random

import pytest
import torch

from kernelarc.kernels.convolution import dense, depthwise, relayout, tilings
from kernelarc.kernels.convolution.epilogue import ACTIVATIONS, Axis, Epilogue, channels_last, plain

on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


def test_the_kernels_compile_and_the_dense_one_spills_nothing():
    macros = Epilogue(*[torch.empty(0)] * 5, activation="relu6", residual=torch.empty(0)).macros(torch.bfloat16)
    assert "0 bytes spill stores" in dense.kernel(tilings.Tiling(128, 256), **macros).resources
    assert "0 bytes spill stores" in dense.kernel(tilings.Tiling(128, 64, 2), gathers=1, **macros).resources
    depthwise.kernel((40, 9, 9), (3, 3), (Axis(2, 1, 1, 1),) * 2, (2, 2, 64), True, **macros)
    relayout.kernel(torch.bfloat16)


def test_every_tiling_has_the_stages_that_keep_its_ring_moving():
    """The stages of a tile's output are released only once the next tile has had its first one."""
    for inputs, taps, turns in itertools.product((3, 8, 24, 64, 640), (1, 9, 49, 672), (1, 2)):
        sizes = tilings.Sizes(1, 256, inputs, taps)
        for tiling in tilings.ranked(sizes):
            memory = tiling.memory(sizes, turns)
            chunks_a_stage = max(1, (tiling.block_m + tiling.block_n) * sizes.block_k // (64 * tiling.block_m))
            assert memory.stages > tiling.block_n / 64 / (1 if memory.keeps_weights else chunks_a_stage)
            assert memory.stages >= 3 and (memory.total + 1024) * tiling.blocks <= 228 << 10


def random_case(seed, inputs, outputs, groups, most_taps):
    """Returns a source, a weight, axes and an epilogue."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float16, torch.bfloat16])
    window = [rng.randint(1, most_taps) for _ in range(rng.choice([1, 2, 2, 2]))]
    axes = [Axis(rng.choice([1, 1, 2, 3]), rng.randint(0, 3), rng.randint(0, 3), rng.choice([1, 1, 2])) for _ in window]
    lengths = [(taps - 1) * axis.dilation + rng.choice([1, 5, 23, 90]) for taps, axis in zip(window, axes, strict=True)]

    def draw(*shape):
        """At an odd address, half of the time."""
        shift = rng.randint(0, 1)
        return torch.randn(torch.Size(shape).numel() + shift, device="cuda", dtype=dtype)[shift:].view(shape)

    source = draw(rng.choice([1, 3, 17]), inputs, *lengths)
    weight = draw(outputs, inputs // groups, *window)
    weight /= weight[0].numel() ** 0.5
    vectors = rng.sample(["bias", "mean", "variance", "scale", "shift"], rng.randint(0, 5))
    parts = {name: (draw(outputs).abs() + 0.5).to(rng.choice([dtype, torch.float32])) for name in vectors}
    parts |= {"epsilon": 0.1, "activation": list(ACTIVATIONS)[seed % len(ACTIVATIONS)]}
    if rng.random() < 0.5:
        parts["residual"] = draw(*plain(source, weight, axes, {}).shape)
        parts["residual_first"] = rng.random() < 0.5
    return rng.choice([source, channels_last(source)]), rng.choice([weight, channels_last(weight)]), axes, parts


def assert_as_plain(found, source, weight, *rest):
    with torch.backends.cudnn.flags(enabled=False):  # some of its kernels spread a NaN
        expected = plain(source, weight, *rest)
    step = torch.finfo(found.dtype).eps
    torch.testing.assert_close(found, expected, atol=8 * step, rtol=4 * step, equal_nan=True)
    assert found.movedim(1, -1).is_contiguous()


def spoil(source):
    """One NaN and one infinity, which may reach only the windows that hold them."""
    source[(0, 1, *(size // 2 for size in source.shape[2:]))] = torch.nan
    source[(-1, -1, *(0 for _ in source.shape[2:]))] = torch.inf


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("seed", range(36))
def test_dense_convolutions_of_awkward_sizes(seed):
    rng = random.Random(-seed)
    inputs = rng.choice([3, 5, 20, 8, 16, 24, 32, 64, 136])
    source, weight, axes, parts = random_case(seed, inputs, rng.choice([8, 40, 64, 200, 328]), 1, 5)
    if seed % 3 == 0:
        spoil(source)
    tiling = rng.choice(tilings.GATHERING if inputs % 8 else tilings.TILINGS)
    found = dense.convolution(source, weight, axes, parts, tiling, is_reversed=seed % 2 == 0)
    assert_as_plain(found, source, weight, axes, parts)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("seed", range(12))
def test_depthwise_convolutions_of_awkward_sizes(seed):
    rng = random.Random(-seed)
    normalises = seed % 2 == 1
    channels = rng.choice([8, 40, 96, 200, 1024] if normalises else [2, 6, 58, 130])
    source, weight, axes, parts = random_case(seed, channels, channels, channels, 4)
    if seed % 3 == 0:
        spoil(source)
    norm = (*torch.randn(2, channels, device="cuda", dtype=source.dtype), 0.1) if normalises else None
    patch = (rng.choice([1, 2]) if source.ndim == 4 else 1, rng.choice([3, 4, 7]), 128)
    found = depthwise.convolution(source, weight, axes, parts, patch, norm, is_reversed=seed % 4 < 2)
    assert_as_plain(found, source, weight, axes, parts, norm)


@pytest.mark.gpu
@on_hopper
def test_an_infinite_weight_of_a_depthwise_convolution_does_not_meet_the_padding():
    source = torch.randn(2, 6, 9, 13, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(6, 1, 3, 3, device="cuda", dtype=torch.bfloat16)
    weight[1, 0, 0, 0] = torch.inf
    axes = [Axis(1, 1, 1, 1)] * 2
    found = depthwise.convolution(source, weight, axes, {}, (2, 4, 128))
    assert found[:, :, 0].isfinite().all()
    with torch.backends.cudnn.flags(enabled=False):
        torch.testing.assert_close(found, torch.conv2d(source, weight, padding=1, groups=6), atol=0.06, rtol=0.03)


@pytest.mark.gpu
@on_hopper
def test_more_weights_than_one_launch_takes_keep_their_values():
    shapes = {relayout.DENSE: (24, 200, 3, 5), relayout.GATHERED: (72, 3, 7, 7), relayout.DEPTHWISE: (1026, 1, 9)}
    orders = list(shapes) * 40
    dtypes = itertools.cycle([torch.float16, torch.float32])
    weights = [torch.randn(shapes[order], device="cuda", dtype=next(dtypes)) for order in orders]
    for weight, order, found in zip(weights, orders, relayout.laid_out(weights, orders, torch.float16), strict=True):
        assert torch.equal(found, weight.half())
        assert relayout.is_in(order, found)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("seed", range(6))
def test_a_nan_stays_in_its_group(seed):
    width = dense.GROUP_WIDTHS[seed % 3]
    groups = (2, 7)[seed % 2]
    source, weight, axes, parts = random_case(seed, groups * width, groups * width, groups, 3)
    spoil(source)
    assert_as_plain(dense.convolution(source, weight, axes, parts, (128, 64, 2)), source, weight, axes, parts)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("inputs", "patch"), [(3, 16), (3, 14), (3, 4), (1, 3), (16, 2), (32, 1), (64, 2)])
def test_patches_of_many_images(inputs, patch):
    """Gathering then reads several taps at once, and each block has enough tiles to keep its weights."""
    source = torch.randn(16, inputs, 56 * patch, 56 * patch, device="cuda", dtype=torch.float16)
    weight = torch.randn(104, inputs, patch, patch, device="cuda", dtype=torch.float16) / patch / inputs**0.5
    axes = [Axis(patch, 1, 0), Axis(patch)]
    parts = {"residual": torch.randn_like(plain(source, weight, axes, {}))}
    for tiling in tilings.ranked(tilings.Sizes(16 * 56 * 56, 104, inputs, patch**2))[:2]:
        assert_as_plain(dense.convolution(source, weight, axes, parts, tiling), source, weight, axes, parts)
