import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from kernelarc.kernels.attention import decoding, decoding_paged
from kernelarc.kernels.attention.decoding import Scoring, Split
from kernelarc.kernels.attention.decoding_launch import Heads, Tiling, merge_kernel
from kernelarc.kernels.attention.paged_inputs import Call
from kernelarc.kernels.norms import Norm
from kernelarc.ops.decoding_attention import APPENDING_ATTENTION, DECODING_ATTENTION, MASK_SPANS
from tests.kernels.test_paged_prefill import assert_right, batch
from tests.support.decoding_emulation import gpu_or_emulator
from tests.support.helpers import spilled_bytes

BF16 = torch.bfloat16
FP16 = torch.float16


@pytest.fixture
def card(monkeypatch):
    return gpu_or_emulator(monkeypatch)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@dataclass
class Case:
    batch: int = 2
    kv_heads: int = 2
    group: int = 4
    size: int = 64
    length: int = 150
    dtype: torch.dtype = BF16
    mask: torch.dtype | None = torch.bool
    cap: float | None = None
    write: str = "position"  # or "shift", or none
    rotated: int = 0
    norm: Norm | None = None
    split: Split | None = None


def drawn(case, device, seed):
    """Each row has left padding, a hole and an unfilled end."""
    torch.manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, device=device).to(case.dtype)

    heads = case.kv_heads * case.group
    projected = normal(case.batch, 1, heads + 2 * case.kv_heads, case.size).transpose(1, 2)
    query, key, value = projected.split([heads, case.kv_heads, case.kv_heads], 1)
    filled = case.length if case.write == "shift" or seed == 0 else int(torch.randint(case.length, ())) + 1
    keys = torch.arange(case.length)
    is_visible = (keys >= torch.randint(filled, (case.batch, 1, 1, 1)) // 2) & (keys < filled)
    is_visible &= (keys % 37 != 5) | (keys == filled - 1)
    mask = is_visible if case.mask == torch.bool else None
    if case.mask not in (None, torch.bool):
        bias = torch.randn(case.batch, heads if seed else 1, 1, case.length) * seed
        mask = bias.to(case.mask).masked_fill(~is_visible, torch.finfo(case.mask).min)
    scoring = Scoring(case.size**-0.5) if case.cap is None else Scoring(case.cap, 0.3 / case.cap)
    given = {
        "query": query,
        "key_cache": normal(case.batch, case.kv_heads, case.length, case.size),
        "value_cache": normal(case.batch, case.length, case.kv_heads, case.size).transpose(1, 2),
        "mask": None if mask is None else mask.to(device),
        "spans": None,
        "scoring": scoring,
    }
    if case.write:
        position = torch.tensor([filled - 1 - seed % 2 * case.length], device=device)
        given |= {"key": key, "value": value, "position": position if case.write == "position" else None}
    if case.rotated:
        angles = 3 * normal(case.batch if seed else 1, 1, 1, case.rotated)
        given |= {"cos": angles.cos(), "sin": angles.sin()}
    if case.norm:
        given |= {"query_weight": normal(case.size), "key_weight": normal(case.size), "norm": case.norm}
    return given


def assert_as_defined(given, **knobs):
    operator = APPENDING_ATTENTION if "key" in given else DECODING_ATTENTION
    function = decoding.append_and_attend if "key" in given else decoding.attend
    copies = {name: given[name].clone() for name in ("key_cache", "value_cache")}
    expected = operator.definition(**given | copies | {"spans": None})
    result = function(**given, **knobs)
    rounding = torch.finfo(result.dtype).eps
    assert result.is_contiguous() and expected.is_contiguous()
    torch.testing.assert_close(result, expected, atol=rounding * (4 if "norm" in given else 1), rtol=rounding)
    tolerance = 2 * rounding if "norm" in given else 0  # its sum has another order
    for name, cache in copies.items():
        torch.testing.assert_close(given[name], cache, atol=tolerance, rtol=tolerance)


SMALL = Case(kv_heads=1, group=3, size=24, mask=BF16, write="", split=Split(Tiling(2, 1, 1)))
CASES = [
    Case(rotated=64, norm=Norm(1e-6, rounds_first=True), split=Split(Tiling(2, 2, 2), parts=2)),
    Case(1, 1, 5, 80, 70, FP16, FP16, 30.0, "shift", 32, Norm(1e-3, offset=1.0), Split(Tiling(2, 1, 2))),
    SMALL,
    on_gpu(Case(1, 8, 4, 64, 355, rotated=64)),
    on_gpu(Case(8, 8, 4, 128, 4099, rotated=128, norm=Norm(1e-6, rounds_first=True))),
    on_gpu(Case(1, 1, 4, 256, 512, write="shift", rotated=256, norm=Norm(1e-6, offset=1.0))),
    on_gpu(Case(3, 8, 4, 128, 4096, write="shift", rotated=128)),
    on_gpu(Case(3, 4, 2, 256, 1001, mask=BF16, cap=50.0, rotated=256)),
    on_gpu(Case(1, 2, 6, 128, 100_003, rotated=128)),
    on_gpu(Case(37, 1, 20, 96, 300, FP16, torch.float32, rotated=48)),
    on_gpu(Case(70, 8, 2, 128, 200, rotated=128)),
    on_gpu(Case(40, 8, 8, 256, 77, write="shift", rotated=256)),
    on_gpu(Case(2, 12, 1, 64, 1, mask=None)),
]


@pytest.mark.parametrize("case", CASES)
def test_a_step_gives_its_definition_s_result_and_cache(case, card):
    for seed in range(3):
        given = drawn(case, card, seed)
        if seed and case.mask and case.write != "shift":
            given["spans"] = decoding.find_spans(given["mask"], -math.inf, 1e4)
        assert_as_defined(given, split=case.split, early=case is not SMALL)


@pytest.mark.gpu
def test_a_position_outside_the_cache_is_a_device_side_assertion():
    script = """if True:
        from tests.kernels.test_decoding_attention import Case, decoding, drawn
        given = drawn(Case(length=9), "cuda", 0)
        given["position"].fill_(9)
        decoding.append_and_attend(**given).cpu()
    """
    root = Path(__file__).parents[2]
    ended = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=False)
    assert ended.returncode
    assert "the position of the new key is outside the cache" in ended.stderr + ended.stdout


def test_keys_outside_the_span_are_not_read(card):
    given = drawn(SMALL, card, 0)
    given["mask"][..., :33] = given["mask"][..., 90:] = -torch.inf
    expected = DECODING_ATTENTION.definition(**given)
    for cache in (given["key_cache"], given["value_cache"]):
        cache[:, :, :33] = cache[:, :, 90:] = torch.nan
    given["spans"] = decoding.find_spans(given["mask"], 0.0, 1e4)
    torch.testing.assert_close(decoding.attend(**given, split=SMALL.split), expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(BF16).min, -1e4])
@pytest.mark.parametrize("hidden_row", [0.0, math.nan])
def test_a_row_that_is_wholly_hidden(hidden, hidden_row, card):
    given = drawn(SMALL, card, 0)
    given["mask"][0] = hidden
    given["scoring"] = Scoring(0.2, hidden_row=hidden_row)
    expected = DECODING_ATTENTION.definition(**given)
    given["spans"] = decoding.find_spans(given["mask"], 0.0, 1e3)
    result = decoding.attend(**given, split=SMALL.split)
    torch.testing.assert_close(result, expected, atol=0.01, rtol=0.01, equal_nan=True)


def test_huge_scores_cancel_against_their_peak(card):
    given = drawn(SMALL, card, 0)
    given["query"] *= 1e15
    given["key_cache"] *= 1e15
    assert_as_defined(given, split=SMALL.split)


@pytest.mark.parametrize("length", [1, 5, 37, 4503])
def test_spans_of_random_masks(length, card):
    torch.manual_seed(0)
    entries = torch.tensor([0, -50, -990, torch.nan, -1100, -1e30, -torch.inf], dtype=BF16)
    choices = torch.randint(4, 7, (8, 2, 1, length))
    choices[0] = 6
    for row in range(2, 8):
        choices[row, row % 2, 0, torch.randint(length, (3,))] = torch.randint(4, (3,))
    choices[7, :, 0, length // 2] = 0
    choices[6, :, 0, length // 3] = 0
    mask = entries[choices].to(card)
    for given in (mask, mask[:, :1] == 0):
        spans = decoding.find_spans(given, -1e4, 1e3)
        assert torch.equal(spans, MASK_SPANS.definition(given, -1e4, 1e3))
    assert spans[0].tolist() == [0, length]


def attend_to_pages(inputs, last, split, has_offsets=False):
    q, k, v, qo_indptr, kv_indptr, kv_indices = inputs
    call = Call(q, k, v, None, qo_indptr if has_offsets else None, kv_indptr, kv_indices, last, 0.2, False)
    return decoding_paged.attend(call, split)


PAGED = {"heads": (9, 1), "size": 32, "page": 4}
IN_PARTS = (Tiling(2, 2, 1), 40)


@pytest.mark.parametrize(
    ("keys", "options", "split"),
    [
        ([400, 0, 1, 41, 0], PAGED, IN_PARTS),
        ([3, 70], PAGED, (IN_PARTS[0], 0)),
        on_gpu([546], {"heads": (32, 4), "size": 128}, None),
        on_gpu([5000, 1, 0, 77, 1300] * 3, {"heads": (32, 4), "size": 128}, None),
        on_gpu([3, 40] * 300, {"heads": (4, 2), "size": 64, "page": 16, "dtype": FP16}, None),
        on_gpu([30_001], {"heads": (2, 1), "size": 256, "page": 3}, None),
    ],
)
def test_paged_requests_of_any_lengths(keys, options, split, card):
    inputs, last = batch(card, [(1, count) for count in keys], **options)
    assert_right(attend_to_pages(inputs, last, split), inputs, 0.2, last)


@pytest.mark.parametrize(
    "requests", [[(1, 130), (1, 7)], [(3, 90), (0, 20), (0, 0)], [(2, 101), (5, 3)], [(0, 9), (1, 60), (0, 1)]]
)
def test_a_paged_request_may_have_any_number_of_queries(requests, card):
    inputs, last = batch(card, requests, **PAGED)
    assert_right(attend_to_pages(inputs, last, IN_PARTS, has_offsets=True), inputs, 0.2, last)


def test_paged_offsets_are_clamped_as_a_slice_s_are(card):
    inputs, last = batch(card, [(1, 100)] * 4, **PAGED)
    inputs[4] = torch.tensor([10, 70, 30, 99, 1 << 20], dtype=torch.int32, device=card)
    assert_right(attend_to_pages(inputs, last, IN_PARTS), inputs, 0.2, last)


def test_a_page_that_does_not_exist_gives_nan_to_its_request_alone(card):
    inputs, last = batch(card, [(1, 100), (1, 30)], **PAGED)
    inputs[5][::2] -= len(inputs[1])
    expected, _ = attend_to_pages(inputs, last, IN_PARTS)
    assert_right((expected, _), inputs, 0.2, last)
    expected[0] = torch.nan
    inputs[5][17] = len(inputs[1])
    torch.testing.assert_close(attend_to_pages(inputs, last, IN_PARTS)[0], expected, equal_nan=True)


def test_the_kernels_compile_and_stay_in_their_registers():
    heads = Heads(BF16, 128, 8, 4)
    split = decoding.usual_split(heads, 1, 4096, False, 132)
    form = decoding.Form(heads, split.tiling, (128, 128), "HALVES", True, True, True, torch.int64, 128, Norm(1e-6))
    assert spilled_bytes(decoding.kernel(form)) <= 16
    shifting = decoding.usual_split(heads, 1, 4096, True, 132).tiling
    assert spilled_bytes(decoding.kernel(form._replace(tiling=shifting, position=None, mask="FILLS"))) == 0
    assert spilled_bytes(decoding.spans_kernel("FILLS", torch.bool)) == 0
    assert spilled_bytes(merge_kernel(heads)) == 0
    assert spilled_bytes(decoding_paged.kernel(heads, split.tiling, torch.int64, 1)) <= 16
