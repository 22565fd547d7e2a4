"""Random chains of views and pointwise calls, each read as a formula and compared with PyTorch's own result."""

import random

import pytest
import torch

from kernelarc.compiler.codegen.rule import fused_pass
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import returned_nodes, value
from kernelarc.compiler.patterns.formula_reader import Reader
from kernelarc.compiler.patterns.places import whole
from kernelarc.compiler.patterns.quantised import simplified
from kernelarc.device.target import described_target, present_target
from kernelarc.kernels.quantised.quantiser import Spread
from tests.families.test_quantised_gemm import with_real_kernels


def divisor(rng, size):
    return rng.choice([one for one in range(1, size + 1) if size % one == 0])


def over_its_block(x, rng):
    """Divides by the largest magnitude of blocks along either side, or both."""
    rows, terms = x.shape
    blocks = x.reshape(rows // (height := divisor(rng, rows)), height, -1, divisor(rng, terms))
    return (blocks / (blocks.abs().amax(rng.choice([1, 3, (1, 3)]), keepdim=True) + 1)).reshape(rows, terms)


def shuffled(x, rng):
    pieces = x.reshape(divisor(rng, len(x)), -1, (width := divisor(rng, x.shape[1])), x.shape[1] // width)
    pieces = pieces.permute(rng.sample(range(4), 4))
    return pieces.reshape(pieces.shape[0] * pieces.shape[1], -1)


def in_a_buffer(x, rng):
    buffer = x.new_ones(len(x) + 2, x.shape[1] + 4)
    buffer[rng.choice([slice(2, None), slice(-2)]), 4:] = x
    return buffer[rng.choice([0, 2]) :, rng.choice([0, 4]) :]


MOVES = [
    over_its_block,
    over_its_block,
    shuffled,
    in_a_buffer,
    lambda x, rng: x.T,
    lambda x, rng: x[rng.randrange(len(x)) // 2 :, :: rng.choice([1, 2])],
    lambda x, rng: x.chunk(2, 1)[-1],
    lambda x, rng: x.repeat_interleave(rng.choice([2, 3]), rng.choice([0, 1])),
    lambda x, rng: x.repeat(rng.choice([1, 2]), 2),
    lambda x, rng: torch.cat([x, -x], rng.choice([0, 1]))[: len(x), -x.shape[1] :],
    lambda x, rng: x * x[:, :1] - x[0],
]
ARITHMETIC = [
    lambda x, rng: (x.bfloat16() * 1.3 / 7).float(),
    lambda x, rng: (x * 5).round().clamp(-6, 7) - x.floor(),
    lambda x, rng: torch.round(x, decimals=1),
    lambda x, rng: torch.add(x, x.sign(), alpha=rng.choice([1, 2])),
    lambda x, rng: torch.where((x > 0.5) | ~(x >= -1), 1 - x, 3 / (x.abs() + 1)),
    lambda x, rng: (((x * 8).clamp(-99, 99).to(torch.uint8) * 7 >> 2) ^ 5).float() / 16,
    lambda x, rng: (x.abs() + 0.1).to(torch.float8_e8m0fnu).float() * x.clamp(-9, 9).to(torch.float8_e4m3fn).float(),
    lambda x, rng: torch.exp2(x.clamp(-9, 9).ceil()).masked_fill(x == 0, 3),
]


def check(seed, steps, device, is_launched):
    def function(x):
        rng = random.Random(seed)
        for step in rng.choices(steps, k=4):
            x = step(x, rng)
        return x * 2

    x = torch.randn(12, 32, generator=torch.Generator().manual_seed(seed)).to(device)
    target = present_target(device) if x.is_cuda else described_target(90)
    program = trace(function, [x], target, updates=False, varying=False)
    [result] = returned_nodes(program.output)
    extents = (1, *value(result).shape)
    found = simplified(Reader(program, set()), result, whole(extents))
    with program.before(program.output):
        program.output.replace_input_with(result, fused_pass(program, [found], [Spread(1, 1)], extents)[0])
    actual = run(with_real_kernels(program) if is_launched else program, x)
    assert torch.equal(actual[0], function(x)), seed


def test_a_formula_reads_each_element_from_its_place():
    for seed in range(16):
        check(seed, MOVES, torch.device("cpu"), is_launched=False)


@pytest.mark.parametrize("seed", range(8))
def test_a_pass_rounds_as_pytorch_does(seed, kernel_device):
    check(seed, [*ARITHMETIC, over_its_block], kernel_device, is_launched=True)
