import pytest
import torch

import kernelarc.ops
from kernelarc.kernels.scan import chunk_products, chunk_states, decayed_products, segment_sums, substitution
from kernelarc.ops import scan_operators, scans
from tests.support import scan_references
from tests.support.scan_references import delta_by_tokens, delta_inputs, falling, normal, state_space_by_tokens

SMALL = chunk_products.Tiling(rows=16, columns=32, terms=16)


@pytest.fixture
def on(kernel_device, monkeypatch):
    """Moves tensors to where the kernels run, and has `ops` use them there."""
    torch.manual_seed(0)
    if kernel_device.type == "cpu":
        monkeypatch.setattr(scans, "triton_shared_memory", lambda _: 1)
        monkeypatch.setattr(scans, "_KERNELS", scans._KERNELS._replace(substitute=scans._DEFINITIONS.substitute))
    return lambda *tensors: [tensor.to(kernel_device) for tensor in tensors]


def doubles(tensors):
    return [tensor.double() for tensor in tensors]


def assert_as_accurate_as_fp32(found, exact):
    for one, other in zip(found, exact, strict=True):
        assert one.shape == other.shape and one.is_contiguous()
        assert (one - other).norm() / other.norm() <= 2e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_cumulative", [False, True])
def test_a_decayed_product_over_several_tiles(on, dtype, is_cumulative):
    tensors = [normal(2, 41, 35, dtype=dtype), normal(19, 41, dtype=dtype).T, normal(2, 41, 19, dtype=dtype)]
    operands = on(falling(2, 1, 41), *tensors, normal(1, 41))
    found = decayed_products.decayed_product(*operands, is_cumulative, torch.float32, tiling=SMALL)
    exact = scan_operators.DECAYED_PRODUCT.definition(*doubles(operands), is_cumulative, torch.float64)
    assert_as_accurate_as_fp32([found], [exact])


@pytest.mark.parametrize("step", [-1e9, -torch.inf])
def test_a_huge_step_does_not_cancel_the_small_ones_after_it(on, step):
    steps, values = on(falling(1, 41), normal(41, 5))
    steps[0, [0, 3, 16, 31]] = step
    sums = scan_references.segment_sums(steps[0].double())
    torch.testing.assert_close(segment_sums.segment_sums(steps[0], False, torch.float32), sums.float())
    found = decayed_products.decayed_product(steps, values, None, None, None, False, torch.float32, tiling=SMALL)
    assert_as_accurate_as_fp32([found], [sums.exp() @ values.double()])


@pytest.mark.gpu
def test_segment_sums_in_16_bits_round_as_pytorch_does(on):
    [steps] = on(normal(5, 70, dtype=torch.bfloat16))
    found = segment_sums.segment_sums(steps, False, torch.bfloat16, torch.bfloat16)
    assert torch.equal(found, scan_references.segment_sums(steps))


def test_totals_that_would_overflow_above_the_diagonal(on):
    totals, values = on(-20.0 * torch.arange(41)[None], normal(41, 5))
    found = decayed_products.decayed_product(totals, values, None, None, None, True, torch.float32, tiling=SMALL)
    torch.testing.assert_close(found, values)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("size", "terms"), [(16, 16), (32, 32), (64, 64), (128, 64), (64, 128)])
def test_a_decayed_product_in_its_usual_tiles(on, dtype, size, terms):
    operands = on(falling(3, 1, 128), *(normal(3, 128, width, dtype=dtype) for width in (size, terms, terms)))
    found = decayed_products.decayed_product(*operands, None, False, torch.float32)
    exact = scan_operators.DECAYED_PRODUCT.definition(*doubles(operands), None, False, torch.float64)
    assert_as_accurate_as_fp32([found], [exact])


def test_heads_share_their_scores(on):
    operands = on(falling(8, 1, 20), normal(8, 20, 3), normal(20, 5), normal(20, 5))
    found = decayed_products.decayed_product(*operands, None, False, torch.float32, tiling=SMALL)
    exact = scan_operators.DECAYED_PRODUCT.definition(*doubles(operands), None, False, torch.float64)
    assert_as_accurate_as_fp32([found], [exact])


def test_a_state_that_vanishes_comes_back(on):
    steps = torch.tensor([[0, -0.5, -0.25, -torch.inf, -1], [0, -120, 40, 40, 0.5]]).view(2, 1, 1, 5)
    left = normal(2, 4, 18, 19)
    left[1, :3] = 0
    operands = on(steps, normal(18, 17)[None], left, normal(4, 19, 17), normal(2, 4, 1, 19))
    found = chunk_states.chunk_states(*operands, tiling=SMALL)
    exact = scan_operators.CHUNK_STATES.definition(*doubles(operands))
    assert_as_accurate_as_fp32([found], [exact])
    torch.testing.assert_close(found[1, 3], exact[1, 3].float(), rtol=1e-5, atol=0)


def test_the_largest_numbers_are_split_without_overflow(on):
    left, right = on(torch.eye(17) * torch.finfo(torch.float32).max, torch.rand(17, 18) / 2)
    torch.testing.assert_close(chunk_products.scaled_product(left, right, None, torch.float32), left @ right)


@pytest.mark.gpu
@pytest.mark.parametrize("has_right", [False, True])
def test_substitution(on, has_right):
    matrices, right = on(normal(3, 13, 13).mT / 4, normal(3, 13, 150))
    identity = torch.eye(13, device=matrices.device)
    if has_right:
        exact = torch.linalg.solve(identity + matrices.double().tril(-1), right.double())
    else:
        exact = scan_references.invert_by_rows(matrices.double()) - identity
    assert_as_accurate_as_fp32([substitution.substitute(matrices, right if has_right else None)], [exact])


def test_linear_scan(on):
    a, b, initial = on(torch.rand(2, 19, 5), normal(2, 5, 19).mT, normal(2, 5))
    products = a.double().cumprod(1)
    exact = products * (initial[:, None] + (b / products).cumsum(1))
    assert_as_accurate_as_fp32([kernelarc.ops.linear_scan(a, b, initial)], [exact])


def test_ssd_scan(on):
    inputs = on(
        normal(1, 135, 4, 5), falling(1, 135, 4), normal(1, 135, 2, 7), normal(1, 135, 2, 7), normal(1, 4, 5, 7)
    )
    assert_as_accurate_as_fp32(kernelarc.ops.ssd_scan(*inputs), state_space_by_tokens(*doubles(inputs)))


@pytest.mark.parametrize("length", [5, 70])
def test_gated_delta_rule_by_tokens_and_by_chunks(on, monkeypatch, length):
    monkeypatch.setattr(scans, "_FEWEST_CHUNKED", 64)
    inputs = on(*delta_inputs(length, 20, 7), normal(1, 2, 20, 7))
    assert_as_accurate_as_fp32(kernelarc.ops.gated_delta_rule(*inputs), delta_by_tokens(*doubles(inputs)))


def _small_calls(length):
    return {
        "linear_scan": [torch.rand(2, length, 3), normal(2, length, 3), normal(2, 3)],
        "ssd_scan": [normal(1, length, 2, 3), falling(1, length, 2), normal(1, length, 1, 2), normal(1, length, 1, 2)],
        "gated_delta_rule": delta_inputs(length, 3, 2),
    }


@pytest.mark.parametrize("name", _small_calls(1))
def test_each_function_has_a_gradient_and_compiles(name):
    function = getattr(kernelarc.ops, name)
    inputs = [one.requires_grad_() for one in doubles(_small_calls(3)[name])]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    torch.testing.assert_close(torch.compile(function, backend="eager", fullgraph=True)(*inputs), function(*inputs))


@pytest.mark.parametrize("name", ["ssd_scan", "gated_delta_rule"])
def test_an_empty_sequence_leaves_the_state(name):
    results, state = getattr(kernelarc.ops, name)(*_small_calls(0)[name])
    assert results.shape[1] == 0 and state.numel() and not state.any()


def test_bad_arguments_get_one_message():
    x, decays, b, c = _small_calls(3)["ssd_scan"]
    with pytest.raises(ValueError, match=r"takes decays as \[batch=1, length=3, heads=2\]"):
        kernelarc.ops.ssd_scan(x, decays.mT, b, c)
    with pytest.raises(ValueError, match="cannot share 3 groups among 2 heads"):
        kernelarc.ops.ssd_scan(x, decays, b.expand(1, 3, 3, 2), c.expand(1, 3, 3, 2))
