import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, operation
from kernelarc.device.target import described_target
from kernelarc.families.head_rotation import ROTATE_HEADS
from kernelarc.runtime.torch_compat.training import select_decomp_table


def normed(x, weight):
    wide = x.float()
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def with_swapped_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def norm_then_heads_first(x, weight, cos, sin):
    return with_swapped_halves(normed(x, weight).transpose(1, 2), cos, sin)


def heads_first_then_norm(x, weight, cos, sin):
    return with_swapped_halves(normed(x.transpose(1, 2), weight), cos[None, None], sin[None, None])


def half_by_half(x, weight, cos, sin):
    cos, sin = cos[:, None, :8], sin[:, None, :8]
    return torch.cat([x[..., :8] * cos - x[..., 8:] * sin, sin * x[..., :8] + x[..., 8:] * cos], -1)


def in_part(x, weight, cos, sin):
    x = normed(x, weight)
    return torch.cat([with_swapped_halves(x[..., :4], cos[:, None, :4], sin[:, None, :4]), x[..., 4:]], -1)


def with_wider_tables(x, weight, cos, sin):
    return with_swapped_halves(x, cos[:, None].float(), sin[:, None].float()).to(x.dtype)


def in_fp32(x, weight, cos, sin):
    return half_by_half(normed(x, weight).float(), weight, cos.float(), sin.float()).to(x.dtype)


def backwards(x, weight, cos, sin):
    cos, sin = cos[:, None, :8], sin[:, None, :8]
    return torch.cat([x[..., 8:] * sin - x[..., :8] * cos, x[..., 8:] * cos + x[..., :8] * sin], -1)


def after_other_work(x, weight, cos, sin):
    return with_swapped_halves(x.tanh(), cos[:, None], sin[:, None])


def with_the_norm_in_use(x, weight, cos, sin):
    x = normed(x, weight)
    return with_swapped_halves(x, cos[:, None], sin[:, None]) * x


def traced(rotated):
    def function(q, k, weights, cos, sin):
        return 2 * rotated(q, weights[0], cos, sin), rotated(k, weights[1], cos, sin)

    torch.manual_seed(0)
    inputs = [torch.randn(shape).half() for shape in [(2, 5, 3, 16), (2, 5, 1, 16), (2, 16), (5, 16), (5, 16)]]
    return trace(function, inputs, described_target(90), updates=False, varying=False), inputs, function(*inputs)


@pytest.mark.parametrize(
    "rotated", [norm_then_heads_first, heads_first_then_norm, half_by_half, in_part, with_wider_tables, in_fp32]
)
def test_queries_and_keys_share_one_launch(rotated):
    program, inputs, expected = traced(rotated)
    assert ROTATE_HEADS.apply(program, {})
    assert sum(isinstance(node.target, Kernel) for node in program.nodes) == 1
    assert not {"rsqrt", "cat"} & set(map(operation, program.nodes))
    torch.testing.assert_close(run(program, *inputs), expected)


@pytest.mark.parametrize("rotated", [backwards, after_other_work, with_the_norm_in_use])
def test_look_alikes_are_left_alone(rotated):
    assert not ROTATE_HEADS.apply(traced(rotated)[0], {})


def with_one_half_negated_twice(x, cos, sin):
    return x * cos + torch.cat([-x[..., 8:], -x[..., :8]], -1) * sin


def by_slices(x, cos, sin):
    return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin


def under_autocast(x, cos, sin):
    return by_slices(x, cos.float(), sin.float()).to(x.dtype)


@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize("rotated", [by_slices, under_autocast, with_one_half_negated_twice])
def test_their_gradients_share_one_launch(rotated, is_decomposed):
    def gradients(of_q, of_k, cos, sin):
        given = [one.transpose(1, 2) for one in (of_q, of_k)]
        heads = [torch.zeros_like(one, requires_grad=True) for one in given]
        return torch.autograd.grad([rotated(one, cos, sin) for one in heads], heads, given)

    torch.manual_seed(0)
    inputs = [torch.randn(shape).half() for shape in [(2, 5, 3, 16), (2, 5, 1, 16), (5, 16), (5, 16)]]
    derived = make_fx(gradients, select_decomp_table() if is_decomposed else None)(*inputs)
    for cast in derived.graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        cast.target = torch.ops.aten.to.dtype
    derived.recompile()
    program = trace(derived, inputs, described_target(90), updates=False, varying=False)
    ROTATE_HEADS.apply(program, {})
    assert sum(isinstance(node.target, Kernel) for node in program.nodes) == (
        rotated is not with_one_half_negated_twice
    )
    torch.testing.assert_close(run(program, *inputs), gradients(*inputs), atol=2e-3, rtol=2e-3)


def test_a_sum_of_numbers_is_no_rotation():
    inputs = [torch.randn(()) for _ in range(3)]
    program = trace(lambda a, b, c: a * b + c, inputs, described_target(90), updates=False, varying=False)
    assert not ROTATE_HEADS.apply(program, {})
