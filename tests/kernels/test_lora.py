"""LoRA's kernels beside their definitions, and their masks. On a CPU, an emulator runs the kernels."""

import functools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from kernelarc.kernels.lora import adapters, launch
from kernelarc.ops import lora_operators as defined
from tests.support import emulation
from tests.support.helpers import spilled_bytes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FACTOR = 1.5


class Emulated(emulation.EmulatedKernel):
    def __init__(self, path, name, *_, **macros):
        with tempfile.TemporaryDirectory() as folder:
            sources = shutil.copytree(path.parent, Path(folder, "lora"))
            Path(folder, "cuda").mkdir()
            stand_ins = Path(emulation.__file__).parent / "emulator" / "lora.h"
            Path(folder, "cuda", "warps.cuh").write_text(f'#include "{stand_ins}"')
            super().__init__(sources / path.name, name, "-O0", **{"SHARED_BYTES": 1024} | macros)

    def early_launcher(self, blocks, threads, shared, arguments):
        return lambda: self(blocks, threads, arguments)


BUILDERS = {name: functools.cache(getattr(launch, name).__wrapped__) for name in ("walking_kernel", "totals_kernel")}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernels(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(launch, "Kernel", Emulated)
        monkeypatch.setattr(launch, "multiprocessors", lambda _: 4)
        for name, builder in BUILDERS.items():
            monkeypatch.setattr(launch, name, builder)


def new(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape, device=DEVICE) / 4).to(dtype)


def dropout(rate):
    seeds = torch.randint(-(2**31), 2**31 - 1, (4, 2), dtype=torch.int32, device=DEVICE)
    return (seeds if rate else None, 1, rate)


def lows_of(count, rows, rank):
    return [torch.nn.functional.pad(new(rows, rank), (0, -rank % 16)) for _ in range(count)]


def exactly(value):
    if isinstance(value, list):
        return list(map(exactly, value))
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def check(name, *args):
    found = getattr(adapters, name)(*args)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = getattr(defined, name)(*args)
    assert [(one.shape, one.dtype, one.stride()) for one in found] == [
        (one.shape, one.dtype, one.stride()) for one in fakes
    ]
    for one, exact in zip(found, getattr(defined, name)(*map(exactly, args)), strict=True):
        torch.testing.assert_close(one.double(), exact, rtol=0, atol=0.012 * float(exact.abs().max()))


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("count", "rows", "width", "rank", "rate", "dtype"),
    [
        (2, 37, 264, 20, 0.25, torch.float32),
        on_gpu(3, 8192, 1536, 16, 0.05, torch.float32),
        on_gpu(1, 2049, 8968, 4, 0.0, torch.bfloat16),
        on_gpu(1, 1, 40, 128, 0.5, torch.float32),
        on_gpu(2, 1100, 1032, 64, 0.1, torch.float32),
    ],
)
def test_adapters_that_share_an_input(kernels, count, rows, width, rank, rate, dtype):
    outputs = [width, 8, 264][:count]
    x = new(rows, width + 8)[:, 8:]
    downs = [new(rank, width, dtype=dtype) for _ in outputs]
    ups = [new(size, rank, dtype=dtype) for size in outputs]
    lows = lows_of(count, rows, rank)
    weights = [new(size, width) / 8 for size in outputs]
    d_outs = [new(rows, size) for size in outputs]
    masks = dropout(rate)
    rows_vary = rows < 2000
    padded_ups = [new(size, lows[0].shape[1]) for size in outputs]
    check("down", x, downs, *masks, FACTOR)
    check("project", x, weights, [new(width), None, None][:count], lows, padded_ups, rows_vary)
    check("up_gradients", d_outs, lows, ups, FACTOR)
    check("down_gradients", x, lows, downs, d_outs, weights, rows_vary, *masks)
    check("down_gradients", x, lows, downs, [], [], False, *masks)


@pytest.mark.parametrize(
    ("rows", "width", "rank", "rate", "dtype", "activation"),
    [
        (35, 264, 6, 0.25, torch.bfloat16, "gelu_tanh"),
        on_gpu(2049, 8960, 16, 0.05, torch.float32, "silu"),
        on_gpu(777, 1032, 32, 0.0, torch.bfloat16, "gelu_tanh"),
    ],
)
def test_the_inside_of_a_gated_mlp(kernels, rows, width, rank, rate, dtype, activation):
    products = [8 * new(rows, width), new(rows, width), new(rows, width)]
    lows = lows_of(3, rows, rank)
    trained = [new(*shape, dtype=dtype) for shape in ((width, rank), (width, rank), (rank, width))]
    settings = (activation, *dropout(rate), FACTOR)
    check("hidden", products[:2], lows[:2], trained, *settings)
    check("hidden_gradients", products, lows, trained, *settings)


def test_no_rows_give_gradients_of_zero():
    d_low, d_up = adapters.up_gradients([new(0, 8)], [new(0, 16)], [new(8, 4)], FACTOR)
    assert d_low.shape == (0, 16)
    assert not d_up.any()


def test_the_largest_kernel_compiles_without_spills():
    kernel, _ = launch.walking_kernel(launch.hidden_gradients("silu"), torch.float32, 1, True)
    assert not spilled_bytes(kernel)


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_a_mask_has_its_rate_and_no_pattern(rate):
    size = 512
    seeds, _, _ = dropout(rate)
    masks = [defined.dropped(torch.ones(size, size, device=DEVICE), seeds, index, rate) for index in (0, 1)]
    first, second = ((mask - (1 - rate)) / (rate * (1 - rate)) ** 0.5 for mask in masks)
    for terms in (first, first * second, first[1:] * first[:-1], first[:, 1:] * first[:, :-1]):
        assert terms.mean().abs() < 4 / size
    # Independent entries would give this largest singular value, and a pattern among rows or columns a larger one.
    assert torch.linalg.matrix_norm(first, 2) < 2.1 * size**0.5
