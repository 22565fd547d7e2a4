"""The thin matmul against its definition: on a CPU its own source runs in the emulator."""

import contextlib
import functools
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from kernelarc.kernels.norms import Norm
from kernelarc.kernels.thin import launch, plain, thin
from kernelarc.kernels.thin.tilings import Knobs, tiling_of
from tests.support import emulation

LLAMA = Norm(1e-5, rounds_first=True)
GEMMA = Norm(1e-6, offset=1.0)
LAYER = Norm(1e-5, is_centred=True)


def drawn(rows, widths, k, *stages, dtype=torch.bfloat16, device="cpu", **settings):
    """Returns the arguments of `linears`, with a tensor for each of the `stages`."""

    def draw(*shape):
        return torch.randn(shape, device=device).to(dtype)

    tensors = {
        "biases": lambda: [draw(n) if index != 1 or len(widths) == 2 else None for index, n in enumerate(widths)],
        "scale": lambda: draw(widths[0]),
        "shift": lambda: draw(widths[0]),
        "residual": lambda: draw(rows, widths[0]),
        "skip": lambda: draw(rows, k),
    }
    for name, vectors in (("norm", "norm_vectors"), ("inner_norm", "inner_vectors")):
        if norm := settings.get(name):
            settings[vectors] = [draw(k), draw(k) if norm.is_centred else None]
    # Each weight is a window of a wider matrix.
    weights = [(draw(n, k + 8) / k**0.5)[:, :k] for n in widths]
    return {"a": draw(rows, k) + 0.5, "weights": weights, **{name: tensors[name]() for name in stages}, **settings}


def assert_right(arguments, **knobs):
    """It must be as near to FP64 as PyTorch is."""
    results = thin.linears(**arguments, **knobs)
    expected = plain.linears(**arguments)
    exact = plain.linears(**tree_map_only(torch.Tensor, torch.Tensor.double, arguments))
    for result, rounded, true in zip(results, expected, exact, strict=True):
        assert (result.shape, result.dtype) == (rounded.shape, rounded.dtype)
        rounding = torch.finfo(result.dtype).eps * true.abs().max()
        assert (result - true).abs().max() <= 1.5 * (rounded - true).abs().max() + rounding


class Emulated(emulation.EmulatedKernel):
    def __call__(self, grid, block, job, shared, early):
        super().__call__(grid, block, job)


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    folder = shutil.copytree(Path(launch.__file__).parent, tmp_path / "thin")
    stand_ins = Path(emulation.__file__).with_name("emulator") / "thin.h"
    (folder / "instructions.cuh").write_text(f'#include "{stand_ins}"\n')

    def kernel(file, name, **macros):
        return Emulated(folder / file, name, **{"SHARED_BYTES": 1024} | macros)

    monkeypatch.setattr(launch, "_kernel", kernel)
    monkeypatch.setattr(thin, "has_hopper", lambda tensor: True)
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 3)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)


CASES = {
    "projections": functools.partial(drawn, 1, (70, 9, 25), 592, "biases", norm=LLAMA, factors=[0.3, None, None]),
    "between two norms": functools.partial(
        drawn, 2, (45, 45), 2064, "skip", norm=GEMMA, inner_norm=GEMMA, gated=True, activation="silu"
    ),
    "a streamed input": functools.partial(
        drawn, 13, (110,), 2064, "residual", "scale", "shift", norm=LAYER, keeps_normed=True, dtype=torch.float16
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_source_in_the_emulator(emulated, case):
    torch.manual_seed(0)
    assert_right(CASES[case](), knobs=Knobs(kilobytes=48), ahead=32)


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_compile_and_two_blocks_fit_a_multiprocessor(case, monkeypatch):
    built = []
    monkeypatch.setattr(thin, "has_hopper", lambda tensor: True)
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(launch.Kernel, "__call__", lambda kernel, *_, **__: built.append(kernel.resources))
    thin.linears(**CASES[case]())
    assert int(built[-1].split()[0]) <= 96
    assert all(" 0 bytes spill stores" in resources for resources in built)


def test_any_size_fits_the_card_twice():
    sizes = random.Random(0)
    for _ in range(2000):
        widths = tuple(sizes.randint(1, 10 ** sizes.randint(1, 5)) for _ in range(sizes.randint(1, 3)))
        k = 16 * sizes.randint(1, 10 ** sizes.randint(1, 4))
        tiling = tiling_of(sizes.randint(1, 16), widths, k, len(widths) == 1 and k % 32 == 0, 132, Knobs())
        assert 132 * tiling.passes * tiling.tiles >= sum(-(-n // tiling.columns) for n in widths)
        assert 2 * (tiling.shared_bytes + 1024) <= 228 << 10


def random_case(seed):
    choices = random.Random(seed)
    rows = choices.choice([1, 1, 2, 3, 5, 8, 9, 16, 21])
    k = choices.choice([16, 48, 576, 1152, 2048, 2064, 4096, 5120, 8960, 16384])
    n = choices.choice([1, 7, 130, 2048, 2113, 9001, 50257 if k <= 2048 else 4096])
    epilogue = choices.choice(
        [
            ((n,), ["residual"], {}),
            ((n,), ["biases", "scale", "shift"], {"factors": [0.7], "activation": "gelu"}),
            ((n,), ["biases", "residual"], {"activation": "relu", "residual_first": True}),
            ((n, n), [], {"gated": True, "activation": "silu"}),
            ((n, n), ["biases", "residual"], {"gated": True, "activation": "gelu_tanh"}),
            ((n, 77, 512), ["biases"], {"factors": [0.125, None, None]}),
        ]
    )
    prologue = choices.choice(
        [
            ([], {}),
            ([], {"norm": LLAMA}),
            ([], {"norm": LAYER, "keeps_normed": True}),
            (["skip"], {"norm": LLAMA}),
            (["skip"], {"norm": GEMMA, "inner_norm": GEMMA}),
        ]
    )
    widths, stages, settings = epilogue
    dtype = choices.choice([torch.bfloat16, torch.float16])
    torch.manual_seed(seed)
    return drawn(rows, widths, k, *stages, *prologue[0], dtype=dtype, device="cuda", **settings, **prologue[1])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_awkward_sizes_on_the_card(seed):
    assert_right(random_case(seed), ahead=64)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "k", "n"), [(1, 2048, 8192), (3, 576, 1552), (8, 4096, 1040), (16, 1152, 6912)])
def test_a_chain_of_early_launches_gives_the_same_bits(rows, k, n):
    """Each result is freed at once, so later kernels write where earlier ones read."""
    torch.manual_seed(0)
    up = drawn(rows, (n, n), k, device="cuda", norm=LLAMA, gated=True, activation="silu")
    down = drawn(rows, (k,), n, device="cuda")["weights"]
    first = up.pop("a")

    def chain(early):
        x = first
        for layer in range(30):
            [y] = thin.linears(x, **up, early=early and layer > 0, ahead=64)
            [x] = thin.linears(y, down, residual=x, early=early)
        return x

    expected = chain(False)
    assert expected.isfinite().all()
    assert torch.equal(chain(True), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(True)
    for _ in range(20):
        result.zero_()
        graph.replay()
        assert torch.equal(result, expected)
