import itertools
import math

import pytest
import torch

from kernelarc import ops
from kernelarc.kernels.attention import latent_decoding, paged, paged_hopper, plain
from kernelarc.kernels.attention.decoding_launch import Heads
from tests.support.decoding_emulation import gpu_or_emulator
from tests.support.helpers import spilled_bytes

BF16 = torch.bfloat16
TRITON = paged.LATENT._replace(hopper=False)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


class Kernel:
    """One of the kernels, whatever the batch, with a size that it covers."""

    def __init__(self, name, device):
        self.device = device
        self.size = 24 if name == "triton" else 512 if device == "cuda" else 128
        self._config = TRITON if name == "triton" else paged.LATENT

    def batch(self, requests, **options):
        return batch(self.device, requests, **{"size": self.size} | options)

    def __call__(self, *inputs, **options):
        return paged.latent_attention(*inputs, config=self._config, **options)


@pytest.fixture(params=["triton", "decoding", on_gpu("tiles"), on_gpu("split tiles")])
def kernel(request, monkeypatch, kernel_device):
    monkeypatch.setattr(latent_decoding, "has_few_queries", lambda _: request.param == "decoding")
    monkeypatch.setattr(paged_hopper, "may_split", lambda _: request.param == "split tiles")
    return Kernel(request.param, kernel_device if request.param == "triton" else gpu_or_emulator(monkeypatch))


def batch(device, requests, heads=3, size=128, rotary=40, page=3, dtype=BF16):
    """A request is its counts of queries and of keys. Both parts lie in one row, and spare slots hold NaN."""
    torch.manual_seed(0)
    counts = [-(-keys // page) for _, keys in requests]
    order = torch.randperm(sum(counts) + 3)
    cache = torch.full((len(order), page, size + rotary), torch.nan, dtype=dtype)
    for (_, keys), pages in zip(requests, order[:-3].split(counts), strict=True):
        slots = torch.arange(keys)
        cache[pages[slots // page], slots % page] = torch.randn(keys, size + rotary).to(dtype)
    q = torch.randn(sum(queries for queries, _ in requests), heads, size + rotary).to(dtype)
    integers = [[0, *itertools.accumulate(queries for queries, _ in requests)], [0, *itertools.accumulate(counts)]]
    integers += [order[:-3].tolist(), [(keys - 1) % page + 1 for _, keys in requests]]
    *offsets, last = (torch.tensor(values, dtype=torch.int32, device=device) for values in integers)
    parts = [part for whole in (q, cache) for part in whole.to(device).split([size, rotary], -1)]
    return [*parts, *offsets], last


def query_by_query(q, q_rotary, cache, rotary_cache, qo_indptr, kv_indptr, kv_indices, scale, last):
    out = torch.zeros_like(q, dtype=torch.float64)
    lse = out.new_full(q.shape[:2], -torch.inf)
    for request, (start, end) in enumerate(itertools.pairwise(qo_indptr.tolist())):
        pages = kv_indices[kv_indptr[request] : kv_indptr[request + 1]]
        keys = max((len(pages) - 1) * cache.shape[1] + int(last[request]), 0)
        rows, rotary_rows = (one[pages].flatten(0, 1).double() for one in (cache, rotary_cache))
        for query in range(max(start, end - keys), end):
            seen = keys - (end - 1 - query)
            scores = (q[query].double() @ rows[:seen].T + q_rotary[query].double() @ rotary_rows[:seen].T) * scale
            out[query] = scores.softmax(1) @ rows[:seen]
            lse[query] = scores.logsumexp(1) / math.log(2)
    return out, lse


def assert_right(result, inputs, scale, last):
    out, lse = query_by_query(*inputs, scale, last)
    assert (result[0].dtype, result[1].dtype) == (inputs[0].dtype, torch.float32)
    rounding = torch.finfo(inputs[0].dtype).eps
    torch.testing.assert_close(result[0].double(), out, atol=1.5 * rounding, rtol=rounding)
    torch.testing.assert_close(result[1].double(), lse, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("requests", "options"),
    [
        ([(0, 5), (2, 0), (0, 0), (4, 2), (3, 37)], {}),  # empty requests, more queries than keys, and a chunk
        ([(1, 200), (1, 0), (1, 32), (1, 1)], {}),  # one request has most of the keys
        on_gpu([(300, 300), (1, 1500), (30, 20), (13, 5000)], {"heads": 16, "rotary": 64, "page": 1}),
        on_gpu([(1, 3000), (1, 64), (1, 65)] * 12, {"heads": 128, "rotary": 64, "page": 64, "dtype": torch.float16}),
        on_gpu([(1, 70_001)], {"heads": 20, "size": 256, "rotary": 32}),
    ],
)
def test_each_kernel_gives_each_row_its_own_softmax(requests, options, kernel):
    inputs, last = kernel.batch(requests, **options)
    assert_right(kernel(*inputs, 0.07, last), inputs, 0.07, last)


def test_one_query_a_request_needs_no_offsets_and_any_scale_and_base_will_do(kernel):
    inputs, last = kernel.batch([(1, 35), (1, 0), (1, 3)])
    for scale in (-0.1, torch.tensor(0.0, device=kernel.device)):
        out, lse = kernel(*inputs[:4], None, *inputs[5:], scale, last, natural_log=True)
        assert_right((out, lse / math.log(2)), inputs, float(scale), last)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["later NaN", "infinite keys", "huge scores", "negative pages", "false page"])
def test_hostile_values_give_the_reference_s_finite_results(kind, kernel):
    inputs, last = kernel.batch([(4, 40), (1, 3)])
    _, q_rotary, cache, rotary_cache, _, _, pages = inputs
    if kind == "later NaN":
        cache[pages[13], :, -1] = torch.nan
    if kind == "infinite keys":  # a whole tile of them, with a weight of zero
        q_rotary[..., 0] = 1
        rotary_cache[pages[:11], :, 0] = -torch.inf
    if kind == "huge scores":
        q_rotary *= 1e4
        rotary_cache *= 1e4
    if kind == "negative pages":
        pages[::2] -= len(cache)
    expected = query_by_query(*inputs, 0.3, last)
    if kind == "false page":
        pages[13] = len(cache)
        expected[0][3] = expected[1][3] = torch.nan
    for mine, theirs in zip(kernel(*inputs, 0.3, last), expected, strict=True):
        torch.testing.assert_close(mine.double(), theirs, atol=2e-2, rtol=1e-2, equal_nan=True)


def test_false_offsets_and_pages_touch_no_other_memory(kernel, monkeypatch):
    inputs, last = kernel.batch([(1, 9), (1, 150), (1, 3)])
    for position in (2, 3):  # huge numbers on both sides, which any stray read would spread
        fenced = inputs[position].new_full((3, *inputs[position].shape), 1e20)
        inputs[position] = fenced[1].normal_()
    for integers in (*inputs[4:], last):
        integers.random_(-20, 60).mul_(torch.where(torch.rand_like(integers.float()) < 0.2, 1 << 25, 1))
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    assert kernel(*inputs, 0.2, last)[0].nan_to_num().abs().max() < 10


def test_the_op_compiles_whole_and_has_gradients(device):
    inputs, last = batch(device, [(5, 9), (4, 2)], size=16, rotary=8)
    compiled = torch.compile(ops.latent_attention, fullgraph=True, backend="aot_eager")
    out, lse = compiled(*inputs, 0.2, last_page_len=last, natural_log=True)
    assert_right((out, lse / math.log(2)), inputs, 0.2, last)
    assert_right(plain.latent_attention(*inputs, 0.2, last), inputs, 0.2, last)
    floats = [tensor.double().nan_to_num().requires_grad_() for tensor in inputs[:4]]
    assert torch.autograd.gradcheck(lambda *x: ops.latent_attention(*x, *inputs[4:], 0.2)[0], floats, fast_mode=True)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (1, lambda q: q[:, :2], r"takes q_rotary as \[queries=9, heads=3, rotary_size\], not \[9, 2, 40\]"),
        (2, lambda cache: cache[:, :, None], r"takes cache as \[pages, page_size, size=128\]"),
        (3, lambda cache: cache.half(), "takes rotary_cache as torch.bfloat16, not torch.float16"),
        (4, lambda offsets: None, r"takes kv_indptr as \[requests \+ 1=10\], not \[3\]"),
    ],
)
def test_wrong_arguments_are_named(position, change, message):
    inputs, _ = batch("cpu", [(5, 9), (4, 2)])
    inputs[position] = change(inputs[position])
    with pytest.raises((TypeError, ValueError), match=message):
        ops.latent_attention(*inputs, 0.2)


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [[(1, 900), (1, 2000)], [(50, 900), (40, 2000)]])
def test_the_host_never_waits_and_the_bits_repeat(requests):
    inputs, last = batch("cuda", requests, heads=16, size=512, rotary=64, page=4)
    ops.latent_attention(*inputs, 0.05, last_page_len=last)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ops.latent_attention(*inputs, 0.05, last_page_len=last)
    inputs[5][1] = 30
    graph.replay()
    assert_right(result, inputs, 0.05, last)
    assert all(map(torch.equal, result, ops.latent_attention(*inputs, 0.05, last_page_len=last)))


def test_hopper_s_kernels_compile_and_stay_in_their_registers():
    form = paged_hopper.Form(BF16, torch.int32, 512, 1, 16, 1, rotary=64, splits=True)
    assert spilled_bytes(paged_hopper.kernel("latent_hopper.cu", form)) == 0
    assert spilled_bytes(paged_hopper.kernel("paged_merge.cu", form)) == 0
    heads = Heads(BF16, 512, 1, 16)
    assert spilled_bytes(latent_decoding.kernel(heads, 64, torch.int32, 1, True)) == 0
