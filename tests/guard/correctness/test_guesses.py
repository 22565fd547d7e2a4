import pytest
import torch

from kernelarc.compiler.program import RaggedGuess
from kernelarc.guard.correctness.guesses import confirm

EVEN = torch.arange(0, 49, 6)


def centred(x, bounds, *_):
    return torch.cat([part - part.sum(0) for part in x.split(bounds.diff().tolist())])


def holds(reference, guess, *integers, tables=(1,), pages=None, dtype=torch.bfloat16):
    x = torch.randn(48, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    [verdict] = confirm(reference, [x, *integers], [RaggedGuess(guess, frozenset(tables), pages)])
    return verdict


def test_a_guess_that_rounds_otherwise_holds():
    assert holds(centred, lambda x, bounds: centred(x.float(), bounds).bfloat16(), EVEN)


def test_a_guess_that_is_right_only_for_the_usual_lengths_does_not():
    def reference(x, bounds):
        return torch.cat([part - part.sum(0) * (len(part) != 1) for part in x.split(bounds.diff().tolist())])

    assert not holds(reference, centred, EVEN)


def test_a_guess_that_no_other_lengths_could_test_does_not_hold():
    def insisting(x, bounds):
        assert (bounds.diff() == 6).all()
        return centred(x, bounds)

    def from_floats(x, bounds):
        return centred(x, bounds.long())

    assert not holds(insisting, centred, EVEN)
    assert not holds(from_floats, from_floats, EVEN.float())


@pytest.mark.parametrize("pages", [[5, -1, 7], [900_000, 4, 800_000]])
def test_page_numbers_are_no_offsets(pages):
    assert not holds(lambda x, _: x, lambda x, _: x, torch.tensor(pages))


def test_one_segment_is_tried_as_it_is():
    assert holds(centred, centred, EVEN[::8])
    assert not holds(centred, lambda x, _: x, EVEN[::8])


def test_a_gradient_that_is_zero_but_for_rounding_is_no_difference():
    def with_noise(order):
        return lambda x, bounds: (centred(x, bounds), (x / 3 - (x / 3).mean(0))[order].sum(0))

    assert holds(with_noise(torch.arange(48)), with_noise(torch.arange(48).flip(0)), EVEN)


def test_a_reference_that_insists_on_its_dtype_is_tried_in_that():
    def reference(x, bounds):
        assert x.dtype == torch.float32
        return centred(x, bounds)

    assert holds(reference, centred, EVEN, dtype=torch.float32)
    assert not holds(reference, lambda x, _: centred(x, EVEN), EVEN, dtype=torch.float32)


@pytest.mark.parametrize(("window", "verdict"), [(4000, False), (5000, True)])
def test_one_request_gets_nearly_all_pages(window, verdict):
    def sums(last):
        def run(x, offsets, pages):
            return torch.stack([x[own[-last:]].sum(0) for own in pages.split(offsets.diff().tolist())])

        return run

    pages = torch.arange(4800) * 7 % 48
    assert holds(sums(window), sums(0), torch.arange(0, 4801, 100), pages, pages=1) == verdict


def test_a_count_for_each_request_varies_too():
    def reference(x, bounds, counts):
        return centred(x, bounds) * counts.min()

    assert not holds(reference, lambda x, bounds, _: centred(x, bounds) * 16, EVEN, torch.full([8], 16))
