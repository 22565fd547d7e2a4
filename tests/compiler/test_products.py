"""The description of a matmul: which calls have one, and what it says."""

import pytest
import torch

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import aten, value
from kernelarc.compiler.patterns.products import Traits, as_product, find_products
from kernelarc.compiler.program import Program
from kernelarc.device.target import described_target

TARGET = described_target(90)
EVERY_TRAIT = ~Traits.PLAIN


def traced(function, *inputs):
    return trace(function, list(inputs), TARGET, updates=False, varying=False)


@pytest.mark.parametrize(
    ("function", "traits", "batch", "sizes"),
    [
        (lambda a, b: a @ b[0], Traits.PLAIN, (), (30, 4, 7)),
        (lambda a, b: a @ b, Traits.BATCHED, (2, 3), (5, 4, 7)),
        (lambda a, b: a[0, 0] @ b, Traits.BATCHED, (3,), (5, 4, 7)),
        (lambda a, b: torch.einsum("hmk,hkn->hmn", a[0], b), Traits.BATCHED, (3,), (5, 4, 7)),
        (lambda a, b: torch.baddbmm(b[:, :1], a[0], b), Traits.BATCHED, (3,), (5, 4, 7)),
    ],
)
def test_a_family_is_shown_only_the_traits_that_it_names(function, traits, batch, sizes):
    program = traced(function, torch.randn(2, 3, 5, 7), torch.randn(3, 7, 4))
    [product] = find_products(program, EVERY_TRAIT)
    assert (product.traits, product.batch, product.sizes) == (traits, batch, sizes)
    assert bool(find_products(program)) == (traits is Traits.PLAIN)


def test_groups_and_scales():
    program = Program(TARGET, torch.fx.Graph())

    def given(*shape, dtype):
        node = program.graph.placeholder("given")
        node.meta["val"] = torch.empty(shape, dtype=dtype, device="meta")
        return node

    result = torch.empty(32, 48, device="meta")
    offsets = given(4, dtype=torch.int32)
    operands = (given(32, 16, dtype=torch.bfloat16), given(4, 16, 48, dtype=torch.bfloat16))
    call = program.call(aten._grouped_mm.default, *operands, offsets, like=result)
    grouped = as_product(call, Traits.GROUPED)
    assert (grouped.offsets, grouped.batch, grouped.sizes) == (offsets, (), (32, 48, 16))
    assert not as_product(call, Traits.BATCHED | Traits.SCALED)

    scales = (given(32, 2, dtype=torch.float8_e4m3fn), given(48, 2, dtype=torch.float8_e4m3fn))
    operands = (given(32, 16, dtype=torch.float4_e2m1fn_x2), given(16, 48, dtype=torch.float4_e2m1fn_x2))
    call = program.call(aten._scaled_mm.default, *operands, *scales, like=result)
    scaled = as_product(call, Traits.SCALED)
    assert (scaled.scales, scaled.sizes) == (scales, (32, 48, 32))
    assert not as_product(call)


@pytest.mark.parametrize(
    ("operand", "dtype"),
    [
        (lambda x: x.float(), torch.bfloat16),
        (lambda x: x.T.to(torch.float32).flatten().reshape(6, 6)[torch.arange(6) // 2].T, torch.bfloat16),
        (lambda x: x.float() * 3, torch.float32),
        (lambda x: x.float().half().float(), torch.float16),  # the second cast rounds
        (lambda x: x.view(torch.int16).float(), torch.float32),
    ],
)
def test_a_prologue_leads_to_the_narrowest_type_that_holds_an_operand(operand, dtype):
    inputs = [torch.randn(6, 6).bfloat16(), torch.randn(6, 3)]
    program = traced(lambda x, w: operand(x) @ w, *inputs)
    [product] = find_products(program)
    assert [prologue.dtype for prologue in product.prologues] == [dtype, torch.float32]
    with program.before(product.node):
        narrow = product.prologues[0].narrow(program)
        product.node.replace_input_with(product.a, program.cast(narrow, torch.float32))
    assert value(narrow).dtype == dtype
    assert torch.equal(run(program, *inputs), operand(inputs[0]) @ inputs[1])
