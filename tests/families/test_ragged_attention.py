import dataclasses

import pytest
import torch

from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import operation, value
from kernelarc.compiler.patterns.segments import ATTENTION
from kernelarc.device.target import described_target
from kernelarc.families.ragged_attention import RAGGED_ATTENTION
from tests.compiler.frontend.test_segment_loops import USUAL, joined
from tests.compiler.test_moves import assert_equivalent
from tests.support import segment_loops
from tests.support.helpers import problem, space_of
from tests.support.segment_loops import draw


def launches(program):
    return [node for node in program.nodes if node.target is ATTENTION or (operation(node) and not may_alias(node))]


@pytest.mark.parametrize("lengths", [(4, 0, 3, 2), (1,)])
def test_prefill_is_one_launch_on_the_inputs_as_they_are(lengths, device):
    key_lengths = (6, 2, 0, 5)[: len(lengths)]
    inputs = draw(lengths, kv_heads=2, dtype=torch.bfloat16, device=device, key_lengths=key_lengths)
    program = joined(segment_loops.prefill, inputs)
    assert program.untraced_because == ""
    assert RAGGED_ATTENTION.apply(program, USUAL)
    [call] = launches(program)
    assert not any(operation(node) == "to" for node in program.nodes)
    assert [value(operand).shape for operand in call.args] == [given.shape for given in inputs]
    torch.testing.assert_close(run(program, *inputs), segment_loops.prefill(*inputs), atol=0.02, rtol=0.01)


def test_a_knob_keeps_the_weights_in_fp32():
    inputs = draw(kv_heads=2, dtype=torch.bfloat16, key_lengths=(6, 2, 9, 5))
    program = joined(segment_loops.prefill, inputs)
    RAGGED_ATTENTION.apply(program, {"tiling": "64x32", "fp32_weights": True})
    assert launches(program)[0].kwargs["in_fp32"]
    torch.testing.assert_close(run(program, *inputs), segment_loops.prefill(*inputs))


def test_a_result_that_stays_in_fp32_is_not_rounded():
    def reference(q, k, v, offsets):
        return segment_loops.split_and_cat(q.float(), k.float(), v.float(), offsets)

    inputs = draw(dtype=torch.bfloat16)
    program = joined(reference, inputs)
    RAGGED_ATTENTION.apply(program, USUAL)
    assert value(launches(program)[0].args[0]).dtype == torch.bfloat16
    torch.testing.assert_close(run(program, *inputs), reference(*inputs))


@pytest.mark.parametrize(("inside", "outside"), [(0.0, -5.0), (-torch.inf, 0.0), (0.0, 0.0)])
def test_blocks_that_do_not_hide_the_rest_stay_a_mask(inside, outside):
    def reference(q, k, v, offsets):
        mask = q.new_full([len(q), len(q)], outside)
        for index in range(len(offsets) - 1):
            start, end = offsets[index : index + 2].tolist()
            mask[start:end, start:end] = inside
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        return (q @ k.mT + mask).softmax(-1) @ v

    inputs = draw()
    program = joined(reference, inputs)
    assert not RAGGED_ATTENTION.apply(program, USUAL)
    torch.testing.assert_close(run(program, *inputs), reference(*inputs))


BLOCK = """
def generate(axes, device):
    made = {"x": torch.randn(20, 32), "weight": torch.randn(96, 32) / 6, "offsets": torch.tensor([0, 7, 7, 20])}
    return {name: tensor.to(device) for name, tensor in made.items()}

def run(x, weight, offsets):
    BEFORE
    q, k, v = F.linear(x, weight).view(20, 3, 2, 16).permute(1, 2, 0, 3)
    parts = []
    bounds = offsets.tolist()
    for start, end in zip(bounds, bounds[1:]):
        parts.append(F.scaled_dot_product_attention(q[:, start:end], k[:, start:end], v[:, start:end]))
    attended = torch.cat(parts, 1).transpose(0, 1).reshape(20, 32)
    return x + attended.tanh()
"""


@pytest.mark.parametrize("before", ["pass", "x = x - x[x[:, 0] > 0].sum(0) / 9"], ids=["whole", "as a part"])
def test_a_search_finds_the_loop_in_a_larger_block(before, device, tmp_path):
    block = problem(BLOCK.replace("BEFORE", before), dict.fromkeys(("x", "weight", "offsets"), "custom"))
    reference, space = space_of(block, device, dataclasses.replace(described_target(90), device=device))
    recipe = {"ragged_attention": USUAL}
    assert space.programs[0].has_parts == (before != "pass")
    assert sum(node.target is ATTENTION for program in space.rewritten(recipe) for node in program.nodes) == 1
    assert_equivalent(reference, space, recipe, tmp_path)
