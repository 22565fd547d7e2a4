import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from kernelarc.kernels.flash import backward_hopper, operands, plain
from tests.support import warpgroup_emulation
from tests.support.helpers import spilled_bytes

BF16, FP16 = torch.bfloat16, torch.float16
_EMULATED = functools.cache(backward_hopper.kernel.__wrapped__)


class Case(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    mask: str = "none"
    drops: bool = False
    dtype: torch.dtype = BF16


@pytest.fixture
def device(monkeypatch):
    """The GPU, or else the CPU with the kernels in an emulator of two processors."""
    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setattr(backward_hopper, "Kernel", warpgroup_emulation.WarpgroupKernel)
    monkeypatch.setattr(backward_hopper, "kernel", _EMULATED)
    monkeypatch.setattr(operands, "tensor_map", warpgroup_emulation.tensor_map)
    monkeypatch.setattr(backward_hopper, "multiprocessors", lambda _: 2)
    return "cpu"


def visible_of(case, device):
    """Returns [1 or batch, queries, keys]."""
    query = torch.arange(case.queries, device=device)[None, :, None]
    key = torch.arange(case.keys, device=device)[None, None, :]
    shift = torch.arange(case.batch, device=device)[:, None, None]
    return {
        "none": (query >= 0) & (key >= 0),
        "causal": key <= query,
        "window": (key <= query) & (key > query - 150),
        "padded": (key <= query) & (key >= 135 * shift),  # some queries see nothing, and nothing sees some keys
        "packed": (key <= query) & ((key + 37 * shift) // 210 == (query + 37 * shift) // 210),
    }[case.mask]


def operands_of(case, device):
    """The keys and values are views of one projection, and the queries lie by heads."""
    torch.manual_seed(0)
    gradient, query = torch.randn(2, case.batch, case.heads, case.queries, case.size, device=device).to(case.dtype)
    merged = torch.randn(case.batch, case.keys, 2 * case.key_heads, case.size, device=device).to(case.dtype)
    return gradient, query, *merged.transpose(1, 2).chunk(2, 1)


def by_autograd(tensors, scale, visible, factors, dtype):
    """Returns the output, the rows' log-sums and the three gradients."""
    gradient, *leaves = (tensor.to(dtype).requires_grad_() for tensor in map(torch.detach, tensors))
    query, key, value = (leaf.repeat_interleave(gradient.shape[1] // leaf.shape[1], 1) for leaf in leaves)
    is_blind = ~visible.any(-1, keepdim=True)
    scores = (query @ key.mT * scale).masked_fill(~visible & ~is_blind, -math.inf)
    out = (scores.softmax(-1) * factors * ~is_blind).to(dtype) @ value
    log_sums = scores.logsumexp(-1).masked_fill(is_blind[..., 0], math.inf)
    return out.detach(), log_sums.detach(), torch.autograd.grad(out, leaves, gradient)


def gradients_by(member, gradient, query, key, value, *rest):
    """The keys' and the values' gradients share a buffer."""
    merged = operands.empty_heads(torch.cat([key, value], 1)).fill_(math.nan)
    results = torch.full_like(query, math.nan), *merged.chunk(2, 1)
    member.gradients(gradient, query, key, value, *rest, results)
    return results


def check(case, device):
    tensors = operands_of(case, device)
    scale = case.size**-0.5
    visible = visible_of(case, device)
    kept = torch.rand(case.batch, case.heads, case.queries, case.keys, device=device) < 0.8 if case.drops else None
    reference = functools.partial(by_autograd, tensors, scale, visible[:, None], 1.25 * kept if case.drops else 1)
    out, log_sums, exact = reference(torch.float64)
    *_, eager = reference(case.dtype)
    mask = None if case.mask in ("none", "causal") else plain.summarise(visible)
    keep = plain.summarise(kept.flatten(0, 1)).bits if case.drops else None
    saved = out.to(case.dtype), log_sums.float()
    found = gradients_by(backward_hopper, *tensors, *saved, scale, case.mask == "causal", mask, keep, 1.25)
    for ours, theirs, true in zip(found, eager, exact, strict=True):
        assert (ours - true).norm() <= (theirs - true).norm() + 1e-4
        assert (ours - true).abs().max() <= 2 * (theirs - true).abs().max() + 1e-4


def on_gpu(*fields):
    return pytest.param(Case(*fields), marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    "case",
    [
        Case(1, 4, 2, 197, 197, 64),
        Case(1, 4, 2, 150, 300, 64, "causal"),
        Case(2, 2, 2, 270, 270, 64, "padded", True),
        Case(1, 2, 1, 330, 260, 104, "window", False, FP16),
        on_gpu(3, 4, 4, 197, 197, 40, "none", True, FP16),
        on_gpu(2, 6, 2, 333, 1000, 128),
        on_gpu(5, 16, 8, 1000, 900, 128, "causal", True),
        on_gpu(5, 16, 8, 1000, 1000, 80, "padded"),
        on_gpu(5, 16, 8, 1000, 1000, 64, "packed"),
        on_gpu(1, 4, 1, 4300, 4300, 64, "window"),
        on_gpu(2, 4, 1, 2200, 2200, 128, "packed", True),
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def test_gradients_are_as_accurate_as_eager_ones(case, device):
    check(case, device)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 130), (65, 2)])
def test_keys_that_do_not_exist_stay_hidden_when_all_scores_are_far_below_zero(queries, keys, device):
    gradient, query, key, value = operands_of(Case(1, 2, 2, queries, keys, 64), device)
    tensors = query + 4, key - 4, value
    options = 0.125, False, None, None, 1.0
    inputs = gradient, *tensors, *plain.attention(*tensors, *options), *options
    for ours, theirs in zip(gradients_by(backward_hopper, *inputs), gradients_by(plain, *inputs), strict=True):
        assert (ours - theirs).abs().max() <= 0.02 * theirs.abs().max() + 1e-4


@pytest.mark.parametrize(
    ("matrices", "group", "key_blocks", "job_heads"), [(128, 4, 16, 4), (48, 6, 16, 3), (12, 6, 16, 1), (96, 1, 8, 1)]
)
def test_a_group_is_split_only_where_jobs_are_few(matrices, group, key_blocks, job_heads):
    assert backward_hopper.schedule(matrices, group, key_blocks, 132).job_heads == job_heads


@pytest.mark.parametrize("size", [64, 128])
def test_the_fullest_build_has_registers_enough(size):
    assert spilled_bytes(backward_hopper.kernel("backward", BF16, size, MASKS=True, DROPS=True, SPLITS=True)) == 0


@pytest.mark.gpu
def test_it_runs_in_another_thread_and_in_a_cuda_graph():
    gradient, *tensors = operands_of(Case(4, 12, 2, 1000, 1000, 128), "cuda")
    options = 0.1, True, None, None, 1.0
    inputs = gradient, *tensors, *plain.attention(*tensors, *options), *options
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(gradients_by, backward_hopper, *inputs).result()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradients_by(backward_hopper, *inputs)
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(found, expected, rtol=0.01, atol=1e-4)
