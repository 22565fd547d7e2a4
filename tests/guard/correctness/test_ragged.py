import contextlib

import pytest
import torch

from kernelarc.guard.correctness.ragged import APART, LONG, ROUNDS, SHORT
from kernelarc.guard.fault import Fault
from kernelarc.problem.errors import InputError
from tests.guard.correctness.test_correctness import Bench, generating

TOLERANCE = {"max_atol": 1e-4, "max_rtol": 1e-4}
ROWS = "torch.randn(48, 4, device=device)"
EVEN = "torch.arange(0, 49, 6, device=device)"
CENTRED = "return torch.cat([part - part.sum(0) for part in x.split(bounds.diff().tolist())])"


def bench(device, body, **made):
    return Bench(device, body, dict.fromkeys(made, "custom"), TOLERANCE, generating(**made))


def rounds_of(found):
    return {name: inputs for name, inputs in found.hidden().items() if name in ROUNDS}


@pytest.mark.parametrize(
    ("candidate", "name"),
    [
        ("return (x.view(8, 6, 4) - x.view(8, 6, 4).sum(1, keepdim=True)).view(48, 4)", SHORT),
        (CENTRED.replace("part.sum(0)", "part.sum(0) * (len(part) > 1)"), SHORT),
        (CENTRED.replace("part.sum(0)", "part[:40].sum(0)"), (SHORT, LONG)),
    ],
)
def test_a_kernel_may_not_rely_on_the_generator_s_lengths(candidate, name, device):
    found = bench(device, CENTRED, x=ROWS, bounds=EVEN)
    assert found.reason(CENTRED) == ""
    assert found.reason(candidate).startswith(name)


def test_what_follows_from_the_lengths_changes_with_them(device):
    made = {"lengths": f"{EVEN}.diff()", "places": "torch.arange(48, device=device) % 6"}
    rounds = rounds_of(bench(device, CENTRED, x=ROWS, bounds=EVEN, **made))
    assert rounds[SHORT][2].min() == 0 and rounds[LONG][2].max() == 41
    for _, bounds, lengths, places in rounds.values():
        assert (bounds[0], bounds[-1]) == (0, 48) and torch.equal(bounds.diff(), lengths)
        assert places.tolist() == [place for length in lengths.tolist() for place in range(length)]


@pytest.mark.parametrize(("name", "table"), [("cu_seqlens", f"{EVEN}[1:]"), ("seq_lens", f"{EVEN}.diff()")])
def test_a_table_may_hold_only_the_ends_or_the_lengths(name, table, device):
    rounds = rounds_of(bench(device, f"return x + {name}.float().std()", x=ROWS, **{name: table}))
    varied = rounds[LONG][1]
    lengths = varied if name == "seq_lens" else varied.diff(prepend=varied.new_zeros(1))
    assert sorted(lengths.tolist()) == [1] * 7 + [41]


def test_no_segment_outgrows_a_stated_maximum(device):
    uneven = "torch.tensor([0, 20, 24, 30, 48], device=device)"
    rounds = rounds_of(bench(device, CENTRED, x=ROWS, bounds=uneven, max_length="20"))
    assert rounds and all(inputs[1].diff().max() <= 20 for inputs in rounds.values())


def test_keys_stay_ahead_of_queries_until_a_segment_has_none(device):
    rounds = rounds_of(bench(device, CENTRED, x=ROWS, bounds=EVEN, kv_indptr=f"{EVEN} * 2"))
    for name, (_, queries, keys) in rounds.items():
        is_behind = keys.diff() < queries.diff()
        assert keys[-1] == 96 and keys.diff()[is_behind].tolist() == ([0] if name == APART else [])
    assert len(rounds) == 3


@pytest.mark.parametrize(
    "made",
    [
        {"bounds": "torch.arange(49, device=device)"},
        {"bounds": EVEN, "tokens": "torch.full([8], 90, device=device)"},
    ],
)
def test_positions_and_offsets_that_another_input_may_depend_on_stay(made, device):
    assert not rounds_of(bench(device, CENTRED, x=ROWS, **made))


def test_an_index_beyond_a_table_only_drops_the_round(device):
    body = "return x * x[:6][torch.cat([torch.arange(n, device=x.device) for n in bounds.diff().tolist()])]"
    found = bench(device, body, x=ROWS, bounds=EVEN)
    with pytest.raises(InputError, match="an index is out of range"):
        found.oracle.question(0, rounds_of(found)[LONG], LONG).pairs(None)
    assert found.reason(body) == ""


@pytest.mark.parametrize("tolerance", [TOLERANCE, None])
def test_an_output_that_is_only_rounding_noise_does_not_excuse_the_others(tolerance, device):
    noise = "return (x - x.mean(0)).sum(0).repeat(16) * 1e-3, "
    body = CENTRED.replace("return ", noise)
    inputs = {"x": "custom", "bounds": "custom"}
    found = Bench(device, body, inputs, tolerance, generating(x=ROWS, bounds=EVEN), outputs=("zero", "centred"))
    other_noise = body.replace(".sum(0).repeat(16)", ".flip(0).cumsum(0)[-1].repeat(16) * 99")
    wrong = other_noise.replace("part.sum(0)", "part.sum(0) * (len(part) > 1)")
    for candidate, outcome in [(other_noise, contextlib.nullcontext()), (wrong, pytest.raises(Fault, match="centred"))]:
        question = found.oracle.question(0, rounds_of(found)[SHORT], SHORT)
        with outcome:
            found.oracle.check(question, found.answer(candidate, question))


def test_segments_that_are_long_and_even_still_vary(device):
    rounds = rounds_of(
        bench(device, CENTRED, x="torch.randn(8192, 1, device=device)", bounds=f"{EVEN}[:3] // 6 * 4096")
    )
    assert rounds[LONG][1].diff().max() == 5120
