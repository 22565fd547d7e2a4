"""The FP32 convolution kernels. Without a Hopper GPU a few small cases run in the emulator."""

import contextlib
import random
import struct

import pytest
import torch

from kernelarc.kernels.convolution.epilogue import ACTIVATIONS, Axis, Epilogue, channels_last
from kernelarc.kernels.convolution.fp32 import launch, tilings
from tests.kernels.test_convolution_cuda import on_hopper, spoil
from tests.support.emulation import in_convolution_emulator

DEVICE = "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) else "cpu"
SAME = Axis(1, 1, 1)


def emulated_map(address, sizes, strides, box, steps):
    axes = [(*numbers, 1)[:4] for numbers in (sizes, (1, *strides), box, steps)]
    return struct.pack("Q16i56x", address, *(number for numbers in axes for number in numbers))


@pytest.fixture
def kernels(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(launch, "has_hopper", lambda _: True)
        monkeypatch.setattr(launch, "multiprocessors", lambda _: 2)
        monkeypatch.setattr(launch, "tf32_map", emulated_map)
        monkeypatch.setattr(launch, "Kernel", in_convolution_emulator)
        monkeypatch.setattr(launch, "halo_kernel", launch.halo_kernel.__wrapped__)
        monkeypatch.setattr(launch, "direct_kernel", launch.direct_kernel.__wrapped__)


def draw(*shape):
    return torch.randn(shape, device=DEVICE)


def to_tf32(tensor):
    """To the nearest, and ties to even."""
    bits = tensor.view(torch.int32)
    return torch.where(tensor.isnan(), tensor, ((bits + 0xFFF + (bits >> 13 & 1)) & -0x2000).view(torch.float32))


def assert_as_plain(found, source, weight, axes, parts, *layout):
    on_host = {name: part.cpu() if torch.is_tensor(part) else part for name, part in parts.items()}
    expected = launch.plain(source.cpu(), weight.cpu(), axes, on_host, *layout)
    torch.testing.assert_close(found.cpu(), expected, atol=5e-5, rtol=2e-5, equal_nan=True)
    assert (found.movedim(1, -1) if layout[0] else found).is_contiguous()


def check_halo(source, weight, axes, parts, tile, has_channels_last, pooling=None, is_reversed=False):
    found = launch.halo_convolution(source, weight, axes, parts, tile, has_channels_last, pooling, is_reversed)
    assert_as_plain(found, to_tf32(source), to_tf32(weight), axes, parts, has_channels_last, pooling)


def test_a_strided_image_with_its_channels_last_is_pooled(kernels):
    source = channels_last(draw(2, 36, 13, 9))
    spoil(source)
    parts = {"bias": draw(40), "activation": "relu"}
    check_halo(source, draw(40, 36, 3, 3) / 18, [Axis(2, 1, 1), Axis(2, 0, 3, 1)], parts, (64, 48), True, "max_pool2d")


def test_an_image_is_gathered_and_gets_a_batch_norm_and_a_residual(kernels):
    parts = {"mean": draw(24), "variance": draw(24).abs(), "epsilon": 0.5, "residual": draw(1, 24, 35, 10)}
    check_halo(draw(1, 20, 35, 10), draw(24, 20, 3, 2) / 11, [SAME, Axis(1, 1, 1, 2)], parts, (64, 256), False)


def test_lines_of_odd_length_are_stored_whole(kernels):
    weight = draw(136, 100, 1) / 10
    check_halo(draw(1, 100, 101), weight, [Axis()], {"bias": draw(136)}, (64, 80, 3), False, is_reversed=True)


@pytest.mark.parametrize(
    ("inputs", "groups", "column", "has_channels_last"), [(3, 1, (4, 4), True), (8, 8, (1, 7), False)]
)
def test_short_sums_are_not_rounded(inputs, groups, column, has_channels_last, kernels):
    source = draw(2, inputs, 17, 13)
    spoil(source)
    parts = {"bias": draw(8), "activation": "relu6", "residual": draw(2, 8, 9, 13)}
    operands = (source, draw(8, inputs // groups, 3, 3), [Axis(2, 1, 1), SAME], parts)
    assert_as_plain(launch.direct_convolution(*operands, column, has_channels_last), *operands, has_channels_last)


def test_an_infinite_weight_does_not_meet_the_padding_of_a_short_sum(kernels):
    source = draw(2, 8, 9, 13)
    weight = draw(8, 1, 3, 3)
    weight[:, :, 0, 0] = 0
    expected = launch.plain(source.cpu(), weight.cpu(), [SAME, SAME], {}, False)
    weight[:, :, 0, 0] = torch.inf
    found = launch.direct_convolution(source, weight, [SAME, SAME], {}, (1, 7), False).cpu()
    torch.testing.assert_close(found[:, :, 0], expected[:, :, 0])
    torch.testing.assert_close(found[..., 0], expected[..., 0])
    assert found[:, :, 1:, 1:].isinf().all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_largest_tile_compiles_and_spills_nothing(layout):
    source = torch.empty(2, 256, 60, 60, device="meta", memory_format=layout)
    form = launch.form_of(source, source.new_empty(256, 256, 3, 3), [SAME, SAME], None, source, pools=False)
    macros = Epilogue(source, activation="relu").macros(torch.float32)
    assert (
        " 0 bytes spill stores"
        in launch.halo_kernel(form, form.layouts, tilings.Tile(128, 144), None, **macros).resources
    )


def random_case(seed, inputs, outputs, groups):
    """Returns a source, a weight, axes and an epilogue."""
    rng = random.Random(seed)
    window = [rng.randint(1, 4) for _ in range(rng.choice([1, 2, 2]))]
    axes = [
        Axis(rng.choice([1, 1, 1, 2, 3]), rng.randint(0, 3), rng.randint(0, 3), rng.choice([1, 1, 2])) for _ in window
    ]
    extents = [4, 23, 64] if len(window) == 2 else [5, 256, 1001]
    lengths = [(taps - 1) * axis.dilation + rng.choice(extents) for taps, axis in zip(window, axes, strict=True)]
    source = draw(rng.choice([1, 3, 17]), inputs, *lengths)
    activation = list(ACTIVATIONS)[seed % len(ACTIVATIONS)]
    if seed % 3 == 0 and activation != "gelu":  # on a CPU, that turns an infinity into NaN
        spoil(source)
    shifted = channels_last(torch.cat([source, source[:, :4]], 1).roll(1, 1))[:, 1 : 1 + inputs]
    weight = draw(outputs, inputs // groups, *window)
    weight /= weight[0].numel() ** 0.5
    vectors = rng.sample(["bias", "mean", "variance", "scale", "shift"], rng.randint(0, 5))
    parts = {name: draw(outputs).abs() + 0.5 for name in vectors}
    parts |= {"epsilon": 0.1, "activation": activation}
    if rng.random() < 0.5:
        residual = launch.new_output(source, weight, axes, rng.random() < 0.5, pools=False).normal_()
        parts |= {"residual": residual, "residual_first": rng.random() < 0.5}
    sources = [source, source, channels_last(source), channels_last(source), shifted]
    return rng.choice(sources), rng.choice([weight, channels_last(weight)]), axes, parts


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("seed", range(24))
def test_dense_convolutions_of_awkward_sizes(seed, kernels):
    rng = random.Random(-seed - 100)
    source, weight, axes, parts = random_case(seed, rng.choice([16, 20, 64, 136]), rng.choice([3, 64, 200]), 1)
    has_channels_last = rng.random() < 0.5
    pooling = rng.choice([None, None, "max_pool2d", "avg_pool2d"]) if source.ndim == 4 else None
    out = launch.new_output(source, weight, axes, has_channels_last, bool(pooling))
    form = launch.form_of(source, weight, axes, parts.get("residual"), out, bool(pooling))
    tile = rng.choice(tilings.ranked(form.sizes, form.layouts, len(source)))
    check_halo(source, weight, axes, parts, tile, has_channels_last, pooling, is_reversed=seed % 2 == 0)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("seed", range(12))
def test_short_sums_of_awkward_sizes(seed, kernels):
    rng = random.Random(-seed - 100)
    inputs, outputs, groups = rng.choice([(3, 32, 1), (2, 6, 1), (10, 10, 10), (12, 24, 3)])
    operands = random_case(seed, inputs, outputs, groups)
    has_channels_last = seed % 2 == 0
    out = launch.new_output(*operands[:3], has_channels_last, pools=False)
    sizes = launch.form_of(*operands[:3], None, out, pools=False).for_columns().sizes
    column = rng.choice(tilings.ranked_columns(sizes, len(out), has_channels_last))
    found = launch.direct_convolution(*operands, column, has_channels_last, is_reversed=seed % 4 < 2)
    assert_as_plain(found, *operands, has_channels_last)
