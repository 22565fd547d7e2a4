"""When a CUDA graph's trial counts as having given the same results."""

import torch

from kernelarc.runtime.cuda.agreement import agreement

SUMS = torch.linspace(-1, 1, 9)
INDICES = torch.arange(4)


def test_runs_with_the_same_bits_demand_them():
    agrees = agreement([SUMS, INDICES], [SUMS, INDICES])
    assert agrees([SUMS.clone(), INDICES])
    assert not agrees([SUMS + 1e-7, INDICES])


def test_runs_that_round_differently_allow_as_much_again():
    agrees = agreement([SUMS, INDICES], [SUMS + 1e-5, INDICES])
    assert agrees([SUMS - 2e-5, INDICES])
    assert not agrees([SUMS + 1e-3, INDICES])
    assert not agrees([SUMS.index_fill(0, INDICES[:1], torch.nan), INDICES])
    assert not agrees([SUMS, INDICES + 1])


def test_random_results_allow_no_trial():
    assert agreement([SUMS], [SUMS + 0.1]) is None
    assert agreement([SUMS, INDICES], [SUMS, INDICES.flip(0)]) is None
    assert agreement([SUMS / 0], [SUMS / 0]) is None
