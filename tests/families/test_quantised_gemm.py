import dataclasses

import pytest
import torch

from kernelarc.agents.pipeline import MOVES, apply_recipe
from kernelarc.compiler.frontend.scalars import Varying
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel, operation, value
from kernelarc.compiler.patterns.products import Traits, find_products
from kernelarc.device.target import described_target, present_target
from kernelarc.families.hopper_gemm import HOPPER_GEMM
from kernelarc.families.quantised_gemm import QUANTISED_GEMM
from kernelarc.families.quantised_products import FP4_WEIGHTS
from tests.support import quantised_references as references
from tests.support.quantised_references import REFERENCES, layer

USUAL = {"cores": "auto", "roundings": True, "kernel": "auto", "tile": 0}
ANY = Traits.BATCHED | Traits.SCALED
# The passes that each needs, its calls of our products, and the types of the products that are left to others.
EXPECTED = {
    "fp8 linear": (2, 1, []),
    "fp8 groups": (2, 1, []),
    "fp8 gated": (0, 1, []),
    "fp8 mlp": (4, 2, []),
    "fp8 scaled afterwards": (2, 1, []),
    "fp8 batched": (4, 1, []),
    "fp8 called": (4, 0, [torch.float8_e4m3fn]),
    "fp8 called by rows": (2, 0, [torch.float8_e4m3fn]),
    "fp8 weights": (1, 1, []),
    "fp8 rounded to bf16": (1, 0, [torch.bfloat16]),
    "nvfp4 called": (3, 0, [torch.bfloat16]),
    "nvfp4 called in a loop": (3, 0, [torch.bfloat16]),
    "nvfp4 heads": (3, 1, []),
    "nvfp4 by buckets": (4, 1, []),
    "nvfp4 by counting": (4, 1, []),
    "nvfp4 by distance": (4, 1, []),
    "mxfp4": (2, 0, [torch.bfloat16]),
    "stored nvfp4": (0, 1, []),
    "stored nvfp4 in bf16": (0, 1, []),
    "stored nvfp4 called": (1, 1, []),
    "stored mxfp4": (1, 1, []),
}


def traced(function, inputs):
    device = inputs[0].device
    target = present_target(device) if device.type == "cuda" else described_target(90)
    floats = [Varying() if isinstance(given, float) else given for given in inputs]
    program = trace(function, floats, target, updates=False, varying=False)
    assert program.graph, program.untraced_because
    return program


def rewritten(function, inputs, **knobs):
    program = traced(function, inputs)
    assert QUANTISED_GEMM.apply(program, USUAL | knobs)
    program.graph.lint()
    return program


def inputs_of(name, device="cpu"):
    torch.manual_seed(0)
    return [given.to(device) if torch.is_tensor(given) else given for given in REFERENCES[name][1]()]


def kernels(program, name):
    return [node for node in program.nodes if isinstance(node.target, Kernel) and node.target.name == name]


def with_real_kernels(program):
    """On a CPU, Triton's interpreter then runs them."""
    program = program.copy()
    for node in program.nodes:
        if isinstance(node.target, Kernel):
            node.target = dataclasses.replace(node.target, needs_gpu=False)
    return program


def assert_rounded_alike(actual, expected):
    """One number quantised otherwise would move a row by a hundredth of its size."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    size = expected.float().square().mean().sqrt().item()
    if expected.dtype == torch.float32:
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * size)
    else:
        torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2**-7 * size)
        assert (actual.float() - expected.float()).square().mean().sqrt() < 2**-8 * size


@pytest.mark.parametrize("name", REFERENCES)
def test_each_spelling_becomes_passes_and_a_product_on_tensor_cores(name, kernel_device):
    function = REFERENCES[name][0]
    inputs = inputs_of(name, kernel_device)
    program = rewritten(function, inputs)
    left = [value(product.a).dtype for product in find_products(program, ANY)]
    assert (len(kernels(program, "apply_rule")), len(kernels(program, "matmul")), left) == EXPECTED[name]
    assert not {operation(node) for node in program.nodes} & {"amax", "index_put", "bucketize", "argmin", "copy_"}
    expected = function(*inputs)
    assert_rounded_alike(run(program, *inputs), expected)
    if kernel_device.type == "cpu":
        assert_rounded_alike(run(with_real_kernels(program), *inputs), expected)


ROUNDINGS = ["codes_by_masks", "codes_by_buckets", "codes_by_counting", "codes_by_distance", "codes_with_a_gap"]


def fp4_operand(encode, high_first=False):
    def operand(x):
        codes, scales, _ = references.nvfp4(x, getattr(references, encode))
        return references.by_table(codes, high_first) * scales.float().repeat_interleave(16, -1)

    return operand


OPERANDS = {
    **{encode: fp4_operand(encode) for encode in ROUNDINGS},
    "neighbours swapped": fp4_operand("codes_by_masks", high_first=True),
    "fp8 rows of 128": lambda x: references.by_views(*references.fp8_blocks(x, 1)),
    "fp8 blocks": lambda x: references.by_views(*references.fp8_blocks(x, 32, 64)),
    "fp8 blocks of the transpose": lambda x: references.by_views(*references.fp8_blocks(x.T, 128, 32)).T,
    "fp8 along the wrong axis": lambda x: references.by_views(*references.fp8_blocks(x.T, 1, 32)).T,
    "fp8 by another row's scale": lambda x: references.by_views(
        references.fp8_blocks(x, 1)[0], references.fp8_blocks(x.flip(0), 1)[1]
    ),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_an_operand_keeps_every_bit(name, kernel_device):
    """A product with the identity shows it. Look-alikes keep theirs too, though no pass may take them."""

    def function(x, identity):
        return OPERANDS[name](x) @ identity.float()

    torch.manual_seed(0)
    x = torch.cat([references.with_ties(16, 128), torch.randn(16, 128).bfloat16()]).to(kernel_device)
    x[3, :16] = 0
    inputs = [x, torch.eye(128, dtype=torch.bfloat16, device=kernel_device)]
    program = traced(function, inputs)
    QUANTISED_GEMM.apply(program, USUAL)
    assert kernels(program, "apply_rule") or name in (
        "neighbours swapped",
        "codes_with_a_gap",
        "fp8 by another row's scale",
    )
    assert torch.equal(run(with_real_kernels(program), *inputs), function(*inputs))


@pytest.mark.parametrize(
    ("function", "m", "is_read_in_place"),
    [
        (references.nvfp4_weights, 3, True),
        (references.nvfp4_weights, 257, False),
        (lambda *inputs: references.nvfp4_weights(*inputs, high_first=True), 3, False),
        (lambda x, w, scales, factor: references.nvfp4_weights(x, w, scales.float().abs(), factor), 3, False),
        (lambda x, w, scales, factor: references.nvfp4_weights(x, w, scales, factor * x[0, :48, None]), 3, False),
    ],
)
def test_fp4_weights_are_read_in_place_only_if_rows_are_few_and_the_format_is_the_usual(function, m, is_read_in_place):
    torch.manual_seed(0)
    inputs = references.nvfp4_layer(m)
    program = traced(function, inputs)
    QUANTISED_GEMM.apply(program, USUAL)
    assert any(node.target == FP4_WEIGHTS for node in program.nodes) == is_read_in_place
    assert_rounded_alike(run(program, *inputs), function(*inputs))


@pytest.mark.parametrize("is_first", [True, False])
def test_a_factor_without_axes_is_rounded_as_the_device_rounds_it(is_first, kernel_device):
    def function(x, factor, identity):
        scaled = factor * x if is_first else x * factor
        return scaled.to(torch.float8_e4m3fn).float() @ identity

    torch.manual_seed(0)
    inputs = [
        given.to(kernel_device) for given in (torch.randn(32, 32).bfloat16(), torch.tensor(1.0038), torch.eye(32))
    ]
    assert torch.equal(run(rewritten(function, inputs), *inputs), function(*inputs))


def test_look_alikes_are_left_alone():
    numbers = [torch.randn(8, 64).to(torch.float8_e4m3fn) for _ in range(2)]
    for function, inputs in [
        (references.scaled_by_each_term, [*numbers, torch.rand(64)]),
        (references.normalised, layer()),
        (lambda x, w: x @ (w.bfloat16() * 3).T, [torch.randn(4, 64).bfloat16(), numbers[0]]),
    ]:
        program = traced(function, inputs)
        before = str(program.graph)
        assert not QUANTISED_GEMM.apply(program, USUAL)
        assert str(program.graph) == before


@pytest.mark.parametrize(("cores", "widths"), [("auto", [2, 1]), ("fp8", [1, 1]), ("16-bit", [2, 2])])
def test_a_product_that_is_quantised_again_keeps_all_bits_of_its_sums(cores, widths):
    program = rewritten(references.fp8_mlp, inputs_of("fp8 mlp"), cores=cores)
    first, second = kernels(program, "matmul")
    assert [value(call.args[0]).itemsize for call in (first, second)] == widths
    assert first.kwargs["activation"] == "silu" and first.kwargs["up"] and second.kwargs["residual"]


def test_an_fp32_result_never_comes_from_fp8_cores():
    program = rewritten(references.fp8_batched, inputs_of("fp8 batched"), cores="fp8")
    assert kernels(program, "matmul")[0].kwargs["precise"]


def test_projections_of_one_input_share_its_quantiser():
    def function(x, w, other):
        linear = references.nvfp4_written_out(references.codes_by_masks)
        return linear(x, w, 0), linear(x, other, 0)

    x, w, _ = layer(5, 8, 48)
    program = rewritten(function, [x, w, w.flip(0)])
    assert len(kernels(program, "largest")) == 3
    assert len({call.args[0] for call in kernels(program, "matmul")}) == 1
    for actual, expected in zip(run(program, x, w, w.flip(0)), function(x, w, w.flip(0)), strict=True):
        assert_rounded_alike(actual, expected)


def test_a_loop_over_a_batch_ends_as_one_launch_with_its_factor_and_residual():
    inputs = inputs_of("nvfp4 called in a loop")
    program = rewritten(references.nvfp4_called, inputs)
    assert HOPPER_GEMM.apply(program, {"tile": 0})
    [call] = kernels(program, "matmul")
    assert {"scale", "residual"} <= call.kwargs.keys()
    inputs[3] *= 3
    assert_rounded_alike(run(program, *inputs), references.nvfp4_called(*inputs))


def called_in_blocks(x, w, bias):
    (a, a_scales), (b, b_scales) = references.fp8_blocks(x, 1), references.fp8_blocks(w, 128)
    return torch._scaled_mm(a, b.T, a_scales.T.contiguous().T, b_scales.T, out_dtype=torch.bfloat16).relu()


@pytest.mark.parametrize("kernel", ["auto", "library"])
def test_a_call_with_blocks_of_scales_gets_the_kernel_or_keeps_the_layout_of_its_scales(kernel, device):
    inputs = [given.to(device) for given in layer(36, 256, 512)]
    program = rewritten(called_in_blocks, inputs, kernel=kernel)
    assert len(kernels(program, "apply_rule")) == 2
    if kernel == "auto":
        assert kernels(program, "matmul")[0].kwargs["activation"] == "relu"
    else:
        [call] = find_products(program, ANY)
        assert [value(scales).stride() for scales in call.scales] == [(1, 36), (1, 4)]
    if kernel == "auto" or device.type == "cuda":  # a CPU has no such call
        assert_rounded_alike(run(program, *inputs), references.fp8_linear(*inputs[:2], 0).relu())


@pytest.mark.parametrize("roundings", [True, False])
def test_attention_before_a_quantiser_keeps_its_roundings(roundings):
    def function(q, w, bias):
        attended = ((q @ q.mT) * 0.1).softmax(-1) @ q
        return references.fp8_linear(attended.flatten(0, 2), w, bias)

    program = traced(function, [torch.randn(1, 2, 16, 128).bfloat16(), *layer(k=128)[1:]])
    recipe = {"quantised_gemm": USUAL | {"roundings": roundings}, "inductor": {}}
    applied = apply_recipe(program, recipe | {"sdpa": MOVES["sdpa"].options([program], False)[1][0]})
    assert ("sdpa" not in applied) == roundings == ("emulate_precision_casts" in (program.compile_options or {}))
