"""Backward passes, written out and derived by autograd, as launches of the Hopper kernel."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, operation
from kernelarc.device.target import described_target
from kernelarc.families.hopper_backward import HOPPER_BACKWARD
from kernelarc.runtime.torch_compat.training import select_decomp_table


def rewritten(function, device, dtype=torch.bfloat16):
    """Returns its kernels' calls and its other operators, once it has given the function's results."""
    torch.manual_seed(0)
    shapes = [(3, 47, 24), (24, 136), (24, 136), (3, 47, 136), (3, 47, 136)]
    inputs = [(torch.randn(shape) / (5 if len(shape) == 2 else 1)).to(dtype) for shape in shapes]
    program = trace(function, inputs, described_target(90), updates=False, varying=False)
    calls = []
    if HOPPER_BACKWARD.apply(program, {"tile": 0}):
        calls = [node for node in program.nodes if isinstance(node.target, Kernel)]
        inputs = [one.to(device) for one in inputs]
        for found, expected in zip(run(program, *inputs), function(*inputs), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            assert (found - expected).float().norm() <= 0.01 * expected.float().norm()
    return calls, set(map(operation, program.nodes))


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def under_autocast(x):
    return (0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.float() ** 3)))).to(x.dtype)


FORWARDS = {
    "GELU": (lambda x, up: F.gelu(x), "gelu", 1),
    "GELU by its formula": (lambda x, up: tanh_gelu(x), "gelu_tanh", 1),
    "and under autocast": (lambda x, up: under_autocast(x), "gelu_tanh", 1),
    "quick GELU": (lambda x, up: x * torch.sigmoid(1.702 * x), "quick_gelu", 1),
    "SwiGLU": (lambda x, up: F.silu(x) * up, "silu", 2),
    "GeGLU, gated by the second": (lambda x, up: x * F.gelu(up, approximate="tanh"), "gelu_tanh", 2),
    "another activation": (lambda x, up: x * torch.sigmoid(1.7 * x), None, 0),
    "a plain gate": (lambda x, up: torch.sigmoid(x) * up, None, 0),
    "a squared half": (lambda x, up: F.silu(x) * up * up, None, 0),
}


@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize("name", FORWARDS)
def test_a_derivative_from_autograd(name, is_decomposed):
    forward, activation, saved = FORWARDS[name]

    def gradients(gradient, *halves):
        found = torch.autograd.grad(forward(*halves), halves, gradient, allow_unused=True)
        return [one for one in found if one is not None]

    examples = [torch.ones(3, 47, 136, dtype=torch.bfloat16, requires_grad=bool(place)) for place in range(3)]
    derived = make_fx(gradients, select_decomp_table() if is_decomposed else None)(*examples)
    for cast in derived.graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        cast.target = torch.ops.aten.to.dtype
    derived.recompile()
    calls, others = rewritten(lambda dy, w, v, x, up: derived(dy @ w, x, up), "cpu")
    assert [(call.args[3], len(call.args[2])) for call in calls] == ([(activation, saved)] if activation else [])
    assert bool(activation) != ("mul" in others)


def swiglu_by_hand(dy, w, v, x, up, outer=lambda gradient: gradient):
    gradient = (dy @ w + F.linear(dy, v.T)).float()
    share = torch.sigmoid(x.float())
    of_x = (outer(gradient) * up * (share + x * share * (1 - share))).to(x.dtype)
    return of_x, (gradient * (x * share)).to(x.dtype), of_x.sum((0, 1)), of_x.sum(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_derivative_by_hand_takes_two_products_and_a_bias_s_gradient(dtype, device):
    [call], _ = rewritten(swiglu_by_hand, device, dtype)
    lefts, _, _, activation, has_column_sums = call.args
    assert (len(lefts), activation, has_column_sums) == (2, "silu", True)


@pytest.mark.parametrize("outer", [torch.square, lambda x: x.clamp(-1, 1), lambda x: 2 * x - 1])
def test_what_agrees_only_for_a_gradient_of_one_is_no_derivative(outer, device):
    calls, _ = rewritten(lambda *inputs: swiglu_by_hand(*inputs, outer), device)
    assert [call.target.name for call in calls] == ["summed"]


def shared_product(dy, w, v, x, up):
    first = dy @ w
    return first + dy @ v, first


SUMS = {
    "with other terms between": (lambda dy, w, v, x, up: [dy @ w + x + dy[..., :16] @ v[:16] + up], ["summed"]),
    "by addmm": (lambda dy, w, v, x, up: [torch.addmm(dy.flatten(0, 1) @ w, dy.flatten(0, 1), v)], ["summed"]),
    "in FP32, as autocast adds": (lambda dy, w, v, x, up: [(dy @ w + x).float() + (dy @ v).float()], ["summed"]),
    "a difference": (lambda dy, w, v, x, up: [torch.add(dy @ w, dy @ v, alpha=-1)], []),
    "in two layouts": (lambda dy, w, v, x, up: [dy @ w + F.linear(dy, v.T.contiguous())], []),
    "one that is needed alone": (shared_product, []),
    "a weight's gradient": (lambda dy, w, v, x, up: [(x.flatten(0, 1).T @ dy.flatten(0, 1)).T.float()], ["fp32_sums"]),
    "an activation in FP32": (lambda dy, w, v, x, up: [(dy @ w).float()], []),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_and_fp32_results(name, device):
    function, kernels = SUMS[name]
    assert [call.target.name for call in rewritten(function, device)[0]] == kernels
