import functools
import itertools
import math
import random
from unittest import mock

import pytest
import torch

from kernelarc import ops
from kernelarc.kernels.attention import decoding_paged, paged, paged_hopper, plain
from kernelarc.kernels.attention.paged_inputs import Call
from tests.support.decoding_emulation import gpu_or_emulator
from tests.support.helpers import spilled_bytes

SMALL = paged.Config(16, 16, 2)
WIDE = paged.Config(16, 64, 2)
HOPPER = paged.Config(16, 16, 2, hopper=True)
FEW = {
    "few keys": lambda _: paged_hopper.ALONE,
    "paired warps": lambda _: paged_hopper.IN_PAIRS,
    "staged keys": paged_hopper.staged_kernel_for,
}
ON_HOPPER = ("tiles", "split tiles", *FEW, "decoding")


@pytest.fixture(params=["triton", *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_HOPPER)])
def each(request, monkeypatch):
    """The configuration of each kernel, whatever the count of keys, as far as the kernel has room for them."""
    monkeypatch.setattr(paged_hopper, "has_few_keys", lambda call: request.param in FEW and call.keys <= 256)
    monkeypatch.setattr(paged_hopper, "few_kernel_for", FEW.get(request.param, paged_hopper.few_kernel_for))
    monkeypatch.setattr(paged_hopper, "may_split", lambda _: request.param == "split tiles")
    monkeypatch.setattr(decoding_paged, "has_few_queries", lambda _: request.param == "decoding")
    return SMALL if request.param == "triton" else HOPPER


def batch(device, requests, heads=(4, 2), size=16, page=1, dtype=torch.bfloat16):
    """A request is its counts of queries and of keys. Slots that hold no key hold NaN."""
    torch.manual_seed(0)
    counts = [-(-keys // page) for _, keys in requests]
    order = torch.randperm(sum(counts) + 3)
    caches = torch.full((len(order), 2, page, heads[1], size), torch.nan, dtype=dtype)  # interleaved, as servers do
    for (_, keys), pages in zip(requests, order[:-3].split(counts), strict=True):
        slots = torch.arange(keys)
        caches[pages[slots // page], :, slots % page] = torch.randn(keys, 2, heads[1], size).to(dtype)
    q = torch.randn(sum(queries for queries, _ in requests), heads[0], size).to(dtype)
    integers = [[0, *itertools.accumulate(queries for queries, _ in requests)], [0, *itertools.accumulate(counts)]]
    integers += [order[:-3].tolist(), [(keys - 1) % page + 1 for _, keys in requests]]
    *offsets, last = (torch.tensor(values, dtype=torch.int32, device=device) for values in integers)
    return [q.to(device), *caches.to(device).unbind(1), *offsets], last


def row_by_row(q, k_cache, v_cache, qo_indptr, kv_indptr, kv_indices, scale, last):
    q, k_cache, v_cache = (tensor.double() for tensor in (q, k_cache, v_cache))
    out = torch.zeros_like(q)
    lse = q.new_full(q.shape[:2], -torch.inf)
    for request, (start, end) in enumerate(itertools.pairwise(qo_indptr.tolist())):
        pages = kv_indices[kv_indptr[request] : kv_indptr[request + 1]]
        group = q.shape[1] // k_cache.shape[2]
        keys = (len(pages) - 1) * k_cache.shape[1] + int(last[request])
        k, v = (cache[pages].flatten(0, 1).repeat_interleave(group, 1) for cache in (k_cache, v_cache))
        for row in reversed(range(max(start, end - max(keys, 0)), end)):  # the largest first, to reuse its memory
            scores = (k[: keys - (end - 1 - row)] * q[row]).sum(-1) * scale
            out[row] = (scores.softmax(0)[..., None] * v[: len(scores)]).sum(0)
            lse[row] = scores.logsumexp(0) / math.log(2)
    return out, lse


def assert_right(result, inputs, scale, last):
    out, lse = row_by_row(*inputs, scale, last)
    assert (result[0].dtype, result[1].dtype) == (inputs[0].dtype, torch.float32)
    rounding = torch.finfo(inputs[0].dtype).eps
    torch.testing.assert_close(result[0].double(), out, atol=rounding, rtol=rounding)
    torch.testing.assert_close(result[1].double(), lse, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("requests", "options", "config"),
    [
        ([(40, 40), (3, 70)], {}, SMALL),  # a prompt, and a chunk of a longer one
        ([(0, 5), (9, 0), (0, 0), (30, 7), (2, 2)], {}, SMALL),  # empty requests, and more queries than keys
        ([(1, 16), (1, 17), (1, 32), (1, 1)], {"page": 16}, WIDE),  # one query each, at the edges of pages and tiles
        ([(21, 37), (5, 3)], {"page": 16, "heads": (5, 1), "size": 64}, SMALL),  # tiles cut through a query's heads
        ([(9, 50)], {"page": 3, "heads": (3, 3), "size": 24, "dtype": torch.float16}, SMALL),  # no power of two
        ([(2, 40), (3, 1)], {"heads": (40, 1), "size": 256}, WIDE),  # more heads than are cleared at once
        ([(0, 1)] * 127 + [(3, 2), (2, 0), (1, 4)], {"heads": (1, 1)}, SMALL),  # more requests than are read at once
        ([(20, 0)], {}, WIDE),  # no key at all
        ([(0, 4)], {}, WIDE),  # and no query
        *(
            pytest.param(
                [(700, 700), (1, 1500), (300, 20), (130, 900)],
                {"heads": (32, 4), "size": size, "page": page, "dtype": dtype},
                paged.Config(128, 32, 3),
                marks=pytest.mark.gpu,
            )
            for size, page, dtype in [(64, 1, torch.float16), (128, 1, torch.bfloat16), (256, 16, torch.bfloat16)]
        ),
    ],
)
def test_the_kernel_and_the_op_give_each_row_its_own_softmax(requests, options, config, each, kernel_device):
    inputs, last = batch(kernel_device, requests, **options)
    config = each if each.hopper else config
    assert_right(paged.attention(*inputs, 0.11, last, config=config), inputs, 0.11, last)
    assert_right(ops.paged_prefill(*inputs, last_page_len=last), inputs, inputs[0].shape[2] ** -0.5, last)


@pytest.mark.parametrize("seed", range(6))
def test_random_ragged_batches(seed, each, kernel_device):
    rng = random.Random(seed)
    requests = [(rng.choice([0, 1, rng.randrange(30)]), rng.choice([0, rng.randrange(60)])) for _ in range(5)]
    inputs, last = batch(kernel_device, requests, heads=(rng.choice([1, 3, 7]), 1), page=rng.choice([1, 16]))
    inputs[3:] = [integers.long() if rng.random() < 0.3 else integers for integers in inputs[3:]]
    assert_right(paged.attention(*inputs, 0.3, last, config=each), inputs, 0.3, last)


@pytest.mark.parametrize("scale", [0.0, -0.4, 30.0])
@pytest.mark.parametrize("is_stored", [False, True])
def test_any_scale(scale, is_stored, each, kernel_device):
    inputs, last = batch(kernel_device, [(3, 50)])
    given = torch.tensor(scale, device=kernel_device) if is_stored else scale
    assert_right(paged.attention(*inputs, given, config=each), inputs, scale, last)


def test_one_query_a_request_needs_no_offsets_and_the_logarithm_may_be_natural(each, kernel_device):
    inputs, last = batch(kernel_device, [(1, 20), (1, 0), (1, 3)])
    for function in (functools.partial(paged.attention, config=each), plain.paged_attention):
        out, lse = function(*inputs[:3], None, *inputs[4:], 0.2, natural_log=True)
        assert_right((out, lse / math.log(2)), inputs, 0.2, last)


def test_queries_past_the_last_request_are_empty(each, kernel_device):
    inputs, last = batch(kernel_device, [(5, 9), (14, 20)])
    inputs[3:5] = inputs[3][:2], inputs[4][:2]
    assert_right(paged.attention(*inputs, 0.2, config=each), inputs, 0.2, last)


@pytest.mark.parametrize("seed", range(3))
def test_false_offsets_and_pages_touch_no_other_memory(seed, each, kernel_device):
    inputs, last = batch(kernel_device, [(5, 9), (14, 20), (3, 3)], page=4)
    torch.manual_seed(seed)
    for position in (1, 2):  # huge numbers on both sides, which any stray read would spread
        fenced = inputs[position].new_full((3, *inputs[position].shape), 1e20)
        inputs[position] = fenced[1].normal_()
    for integers in (*inputs[3:], last):
        integers.random_(-20, 40).mul_(torch.where(torch.rand_like(integers.float()) < 0.2, 1 << 25, 1))
    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        out, _ = paged.attention(*inputs, 0.2, last, config=each)
    assert out.nan_to_num().abs().max() < 10


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["later NaN", "infinite keys", "huge scores", "negative pages"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)])
def test_hostile_values_give_the_reference_s_finite_results(kind, dtype, each, kernel_device):
    inputs, last = batch(kernel_device, [(5, 21), (2, 3)], heads=(2, 1), dtype=dtype)
    q, k, v, _, _, pages = inputs
    if kind == "later NaN":
        v[pages[19], :, :, 3] = torch.nan
        k[pages[20]] = torch.nan
        v[pages[-1]] = torch.inf
    if kind == "infinite keys":  # a whole chunk of them, with a weight of zero
        q[..., 0] = 1
        k[pages[1:21], :, :, 0] = -torch.inf
    if kind == "huge scores":
        q *= 1e4
        k *= 1e4
    if kind == "negative pages":
        pages[::2] -= len(k)
    expected = row_by_row(*inputs, 3.0, last)
    for result in (paged.attention(*inputs, 3.0, last, config=each), plain.paged_attention(*inputs, 3.0, last)):
        for mine, theirs in zip(result, expected, strict=True):
            assert torch.equal(mine.isfinite(), theirs.isfinite())
            torch.testing.assert_close(mine[mine.isfinite()].double(), theirs[mine.isfinite()], atol=1e-2, rtol=1e-2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("page", [27, -28])
def test_a_page_that_does_not_exist_gives_nan_to_the_queries_that_see_it(page, each, kernel_device):
    inputs, last = batch(kernel_device, [(5, 21), (2, 3)], heads=(2, 1))
    expected, _ = row_by_row(*inputs, 0.2, last)
    expected[3:5] = torch.nan
    inputs[5][19] = page
    out, _ = paged.attention(*inputs, 0.2, last, config=each)
    torch.testing.assert_close(out.double(), expected, atol=1e-2, rtol=1e-2, equal_nan=True)


def test_the_op_compiles_whole_and_has_gradients(device):
    inputs, last = batch(device, [(5, 9), (4, 2)])
    compiled = torch.compile(ops.paged_prefill, fullgraph=True, backend="aot_eager")
    assert_right(compiled(*inputs, 0.2), inputs, 0.2, last)
    floats = [tensor.double().nan_to_num().requires_grad_() for tensor in inputs[:3]]
    assert torch.autograd.gradcheck(lambda *given: ops.paged_prefill(*given, *inputs[3:])[0], floats, fast_mode=True)


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda q: q[0], r"takes q as \[queries, heads, size\], not \[4, 16\]"),
        (0, lambda q: q[:, :3], "cannot share 2 heads of keys among 3"),
        (1, lambda k: k.half(), "takes k_cache as torch.bfloat16, not torch.float16"),
        (2, lambda v: v[1:], r"takes v_cache as \[pages=14, page_size=1, kv_heads=2, size=16\]"),
        (3, lambda offsets: offsets.tolist(), "takes a tensor as qo_indptr, not a list"),
        (3, lambda offsets: None, r"takes kv_indptr as \[requests \+ 1=10\], not \[3\]"),
        (5, lambda pages: pages.to("meta"), "has kv_indices on meta, and other tensors on cpu"),
    ],
)
def test_wrong_arguments_are_named(position, change, message):
    inputs, _ = batch("cpu", [(5, 9), (4, 2)])
    inputs[position] = change(inputs[position])
    with pytest.raises((TypeError, ValueError), match=message):
        ops.paged_prefill(*inputs)


@pytest.mark.gpu
def test_the_host_never_waits():
    inputs, last = batch("cuda", [(50, 90), (40, 2)], page=16)
    ops.paged_prefill(*inputs, 0.2, last_page_len=last)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ops.paged_prefill(*inputs, 0.2, last_page_len=last)
    inputs[3][1] = 7
    graph.replay()
    assert_right(result, inputs, 0.2, last)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "later NaN", "infinite keys", "false page"])
@pytest.mark.parametrize(("heads", "size", "page"), [((32, 4), 128, 1), ((3, 3), 40, 7)])
def test_a_request_with_most_of_the_keys_is_divided_among_blocks(kind, heads, size, page):
    requests = [(3, 10), (0, 40)] * 20 + [(150, 9000), (40, 20), (1, 2500)]
    inputs, last = batch("cuda", requests, heads, size, page)
    q, k, v, _, kv_indptr, pages = inputs
    long = pages[kv_indptr[40] : kv_indptr[41]]
    if kind == "later NaN":
        v[long[-2]] = torch.nan
    if kind == "infinite keys":  # whole parts of them
        q[..., 0] = 1
        k[pages[kv_indptr[42] : kv_indptr[42] + 1400 // page], :, :, 0] = -torch.inf
    expected = row_by_row(*inputs, 0.2, last)
    if kind == "false page":
        pages[-30] = len(k)
        expected[0][-1] = expected[1][-1] = torch.nan
    for mine, theirs in zip(paged.attention(*inputs, 0.2, last, config=HOPPER), expected, strict=True):
        torch.testing.assert_close(mine.double(), theirs, atol=1e-2, rtol=1e-2, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [[(300, 130), (7, 0), (0, 9), (200, 257)], [(70, 5000), (3, 1)]])
def test_tiles_need_neither_a_mask_nor_a_list_of_pages(requests):
    (q, k, v, qo_indptr, kv_indptr, pages), _ = batch("cuda", requests, heads=(3, 3), size=80)
    k, v = k[pages], v[pages]
    v[-1] = torch.nan  # so that the last request's rows are computed again
    out, lse = paged_hopper.attend(Call(q, k, v, None, qo_indptr, kv_indptr, None, None, 0.1, True, is_causal=False))
    for own, seen in zip(*(itertools.pairwise(x.tolist()) for x in (qo_indptr, kv_indptr)), strict=True):
        rows, keys = slice(*own), slice(*seen)
        scores = torch.einsum("qhd,khd->qhk", q[rows].double(), k[keys, 0].double()) * 0.1
        expected = torch.einsum("qhk,khd->qhd", scores.softmax(2), v[keys, 0].double())
        torch.testing.assert_close(out[rows].double(), expected, atol=1e-2, rtol=1e-2, equal_nan=True)
        torch.testing.assert_close(lse[rows].double(), scores.logsumexp(2), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("requests", "options"),
    [
        ([(3, 2), (0, 3), (2, 0), (6, 37), (20, 50)], {"heads": (9, 1), "size": 40, "page": 3}),
        pytest.param([(2, 2)] * 9 + [(40, 150), (0, 9), (3, 1)], {"heads": (2, 1)}, marks=pytest.mark.gpu),
        pytest.param([(1, 1), (1, 0), (2, 0)] * 90 + [(70, 90)], {"heads": (12, 2), "size": 96}, marks=pytest.mark.gpu),
        pytest.param([(250, 250)], {"heads": (32, 4), "size": 128}, marks=pytest.mark.gpu),
        pytest.param([(300, 1)] * 9 + [(900, 140)], {"heads": (32, 8), "size": 128}, marks=pytest.mark.gpu),
        pytest.param([(3, 256)], {"page": 16, "size": 64, "dtype": torch.float16}, marks=pytest.mark.gpu),
    ],
)
def test_staged_keys_may_fall_to_the_requests_in_any_way(requests, options, monkeypatch):
    card = gpu_or_emulator(monkeypatch)
    inputs, last = batch(card, requests, **options)
    monkeypatch.setattr(paged_hopper, "has_few_keys", lambda _: True)
    monkeypatch.setattr(paged_hopper, "few_kernel_for", paged_hopper.staged_kernel_for)
    assert_right(paged.attention(*inputs, -0.2, last), inputs, -0.2, last)


USUAL = paged_hopper.Form(torch.bfloat16, torch.int32, 128, 4, 8, 1)
AWKWARD = paged_hopper.Form(torch.float16, torch.int64, 40, 1, 9, 16, splits=True)


@pytest.mark.parametrize(
    ("file", "form", "options"),
    [
        ("paged_few.cu", USUAL, [4]),
        ("paged_few.cu", USUAL, [2]),
        ("paged_few.cu", AWKWARD, [2]),
        ("paged_staged.cu", USUAL, [8, 256]),
        ("paged_hopper.cu", USUAL, []),
        ("paged_hopper.cu", AWKWARD._replace(is_causal=False, is_listed=False), []),
    ],
)
def test_hopper_s_kernels_compile_and_all_but_stay_in_their_registers(file, form, options):
    assert spilled_bytes(paged_hopper.kernel(file, form, *options)) <= 16


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "later NaN", "false page"])
def test_one_request_with_most_of_few_keys_keeps_the_guarantees(kind):
    inputs, last = batch("cuda", [(2, 2), (0, 3), (300, 203), (3, 5)], heads=(32, 4), size=128, page=4)
    _, k, v, _, _, pages = inputs
    if kind == "later NaN":
        v[pages[40], 1, :, 5] = torch.nan
    expected = row_by_row(*inputs, 0.1, last)
    if kind == "false page":
        pages[52] = len(k)  # the long request's last three keys
        expected[0][299:302] = expected[1][299:302] = torch.nan
    first, again = (ops.paged_prefill(*inputs, 0.1, last_page_len=last) for _ in range(2))
    torch.testing.assert_close(first, again, atol=0, rtol=0, equal_nan=True)
    for mine, theirs in zip(first, expected, strict=True):
        torch.testing.assert_close(mine.double(), theirs, atol=1e-2, rtol=1e-2, equal_nan=True)


@pytest.mark.gpu
def test_many_short_requests_have_their_tiles_dealt_in_turn():
    inputs, last = batch("cuda", [(9, 30), (0, 4), (17, 17)] * 50 + [(300, 600)], heads=(32, 4), size=128)
    assert_right(paged.attention(*inputs, 0.1, last, config=HOPPER), inputs, 0.1, last)
