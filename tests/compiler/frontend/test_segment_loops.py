import dataclasses
import functools

import pytest
import torch

from kernelarc.compiler.effects import waits_for_others
from kernelarc.compiler.frontend.scalars import Varying
from kernelarc.compiler.frontend.segment_loops.tracing import trace_with_segments
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import value
from kernelarc.device.target import described_target
from kernelarc.families.ragged_attention import RAGGED_ATTENTION
from kernelarc.guard.correctness.guesses import confirm
from tests.support import segment_loops
from tests.support.segment_loops import LOOK_ALIKES, SPELLINGS, draw

USUAL = {"tiling": "usual", "fp32_weights": False}


def joined(reference, inputs, real_inputs=None):
    target = dataclasses.replace(described_target(90), device=inputs[0].device)
    tried = functools.partial(confirm, reference, real_inputs or inputs)
    return trace_with_segments(reference, inputs, target, updates=False, confirm=tried)


@pytest.mark.parametrize("reference", SPELLINGS)
def test_each_spelling_becomes_one_pass_that_is_right_for_other_lengths(reference, device):
    program = joined(reference, draw(device=device))
    assert program.untraced_because == ""
    assert not any(map(waits_for_others, program.nodes))
    moved = program.copy()
    assert RAGGED_ATTENTION.apply(moved, USUAL)
    assert not any(getattr(node.meta.get("val"), "shape", ())[-2:] == (15, 15) for node in moved.nodes)
    for lengths in ((5, 0, 9, 1), (0, 15, 0, 0), (2, 3, 4, 6)):
        inputs = draw(lengths, device=device)
        for graph in (program, moved):
            torch.testing.assert_close(run(graph, *inputs), reference(*inputs), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("reference", [segment_loops.items_and_slices, segment_loops.split_and_cat])
@pytest.mark.parametrize("length", [1, 4])
def test_one_segment_that_is_as_long_as_another_axis(reference, length):
    inputs = draw([length])
    program = joined(reference, inputs)
    assert RAGGED_ATTENTION.apply(program, USUAL)
    torch.testing.assert_close(run(program, *inputs), reference(*inputs))


@pytest.mark.parametrize(
    "reference", [segment_loops.items_and_slices, segment_loops.a_softmax_by_hand, segment_loops.an_additive_block_mask]
)
def test_rows_in_no_segment_get_what_the_reference_gives_them(reference):
    inputs = draw()
    program = joined(reference, inputs)
    RAGGED_ATTENTION.apply(program, USUAL)
    inputs[3] = torch.tensor([2, 4, 4, 9, 12], dtype=torch.int32)
    torch.testing.assert_close(run(program, *inputs), reference(*inputs))


def test_lengths_may_be_given_in_the_place_of_offsets():
    def reference(q, k, v, lengths):
        parts = zip(*(x.transpose(0, 1).split(lengths.tolist(), 1) for x in (q, k, v)), strict=True)
        return torch.cat([(a @ b.mT / 4).softmax(-1) @ c for a, b, c in parts], 1).transpose(0, 1)

    *rows, offsets = draw()
    inputs = [*rows, offsets.diff()]
    torch.testing.assert_close(run(joined(reference, inputs), *inputs), reference(*inputs))


@pytest.mark.parametrize("grid", [[4, 4, 4, 4], [[2, 2], [1, 4], [4, 1], [2, 2]]])
def test_offsets_that_the_reference_adds_up_are_varied_at_their_source(grid):
    def reference(q, k, v, grid):
        offsets = grid.new_zeros(len(grid) + 1)
        offsets[1:] = grid.view(len(grid), -1).prod(1).cumsum(0)
        return segment_loops.items_and_slices(q, k, v, offsets)

    assert joined(reference, [*draw([4] * 4)[:3], torch.tensor(grid)]).untraced_because == ""


def test_a_scale_that_changes_from_call_to_call_stays_an_input():
    def reference(q, k, v, offsets, scale):
        parts = zip(*(x.transpose(0, 1).split(offsets.diff().tolist(), 1) for x in (q, k, v)), strict=True)
        return torch.cat([(a @ b.mT * scale).softmax(-1) @ c for a, b, c in parts], 1)

    inputs = draw()
    program = joined(reference, [*inputs, Varying()], [*inputs, 0.2])
    assert program.untraced_because == ""
    torch.testing.assert_close(run(program, *inputs, 0.3), reference(*inputs, 0.3))


def test_the_graph_does_not_grow_with_the_segments():
    few, many = (joined(segment_loops.gradients, draw([3] * count)) for count in (2, 20))
    assert len(few.nodes) == len(many.nodes) > 0
    assert value(many.nodes[0]).shape[0] == 60


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name):
    inputs = draw()
    LOOK_ALIKES[name](*inputs)
    program = joined(LOOK_ALIKES[name], inputs)
    assert program.graph is None
    assert program.untraced_because.startswith("it")


def test_a_branch_on_a_length_is_found_out():
    def reference(q, k, v, offsets):
        parts = zip(*(x.transpose(0, 1).split(offsets.diff().tolist(), 1) for x in (q, k, v)), strict=True)
        return torch.cat([(a @ b.mT).softmax(-1) @ c if a.shape[1] > 3 else a for a, b, c in parts], 1)

    assert "not confirmed" in joined(reference, draw([5] * 4)).untraced_because


@pytest.mark.parametrize("name", ["a scale from the length", "an offset as a number"])
def test_one_segment_does_not_hide_a_use_of_its_numbers(name):
    assert joined(LOOK_ALIKES[name], draw([7])).untraced_because == "it computes with an offset or a length"
