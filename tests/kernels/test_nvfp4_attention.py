import pytest
import torch
import triton
import triton.language as tl

from kernelarc import ops
from kernelarc.kernels.attention import nvfp4, nvfp4_hopper, plain
from kernelarc.kernels.attention.nvfp4_format import quantised, tensor_scales
from tests.support.helpers import spilled_bytes
from tests.support.interpreter import E2M1

SMALL = nvfp4.Config(32, 32, 2)
NATIVE = nvfp4.Config(128, 64, 2, native=True)
HOPPER = SMALL._replace(hopper=True)
needs_fp4_cores = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (10, 0), reason="needs a Blackwell GPU, or none"
)


@pytest.fixture
def specification(bundled):
    return bundled("nvfp4-attention")


@pytest.fixture(params=[SMALL, pytest.param(HOPPER, marks=pytest.mark.gpu)], ids=["triton", "hopper"])
def either(request):
    return request.param


@triton.jit
def quantise_rows(x, largest, numbers, scales, NATIVE: tl.constexpr):
    rows = tl.program_id(0) * 256 + tl.arange(0, 256)[:, None]
    tile = tl.load(x + rows * 32 + tl.arange(0, 32)[None, :]).to(tl.float32)
    operand, scale = quantised(tile, tensor_scales(tl.load(largest), False), NATIVE)
    tl.store(numbers + rows * operand.shape[1] + tl.arange(0, operand.shape[1])[None, :], operand)
    tl.store(scales + rows * 2 + tl.arange(0, 2)[None, :], scale)


def every_bf16_up_to(largest, device):
    """Each is the largest of one block, and lies in the blocks of larger ones. Simple ratios make exact ties."""
    torch.manual_seed(0)
    top = torch.tensor(largest).bfloat16().view(torch.int16).item()
    peaks = (top - torch.arange(4096)).clamp(min=0)[:, None]  # 32 binades: scales go subnormal, and then to zero
    bits = (peaks - torch.randint(700, (4096, 16)) * (torch.arange(16) > 0)).clamp(min=0).short()
    return (bits.view(torch.bfloat16) * (torch.randint(2, bits.shape) * 2 - 1)).view(-1, 32).to(device)


@pytest.mark.parametrize("largest", [2688.0, 5.25, 6.0, 1.0, 4.71875, 0.0371, 1e-20, 1e30])
@pytest.mark.parametrize("native", [False, pytest.param(True, marks=needs_fp4_cores)])
def test_quantisation_is_the_specification_s_bit_for_bit(largest, native, specification, kernel_device):
    x = every_bf16_up_to(largest, kernel_device)
    expected, decode = specification.quantise(x)
    numbers = x.new_empty((len(x), 16), dtype=torch.uint8) if native else torch.empty_like(x)
    scales = x.new_empty((len(x), 2), dtype=torch.float8_e4m3fn if native else torch.float32)
    quantise_rows[(len(x) // 256,)](x, x.abs().max().float().view(torch.int32), numbers, scales, native)
    if native:
        codes = torch.stack([numbers & 15, numbers >> 4], -1).flatten(1).long()
        numbers = torch.from_numpy(E2M1).to(x.device)[codes] * scales.float().repeat_interleave(16, 1)
    assert torch.equal(numbers.float(), expected.float())
    assert len(scales.float().unique()) > 120  # of the 127 that e4m3 has
    by_torch, own_decode = plain.nvfp4_quantised(x[None, None], per_head=False)
    assert torch.equal(by_torch[0, 0], expected.float()) and own_decode.item() == decode.item()


@pytest.mark.gpu
@pytest.mark.parametrize("largest", [2688.0, 5.25, 6.0, 1.0, 4.71875, 0.0371, 1e-20, 1e30])
def test_hopper_s_quantisation_is_the_specification_s_bit_for_bit(largest, specification):
    """Each query sees one key, with a weight of 1, so the output shows each quantised value."""
    v = every_bf16_up_to(largest, "cuda").view(1, 8, 64, 128).mT.contiguous()
    mask = torch.where(torch.eye(128, device="cuda") > 0, 0, -torch.inf).bfloat16()
    out, weights = nvfp4.attention(v * 0, v * 0, v, mask, config=HOPPER)
    assert torch.equal(weights, (mask == 0).expand_as(weights).bfloat16())
    assert torch.equal(out, specification.product(weights, v.mT))


def test_the_specification_rounds_ties_to_even(specification):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    assert specification.to_e2m1(torch.cat([ties, -ties])).tolist() == [0, 1, 1, 2, 2, 4, 4, 0, -1, -1, -2, -2, -4, -4]


def draw(device, queries=48, keys=48, size=32, heads=(4, 2)):
    torch.manual_seed(0)
    sizes = [(queries, heads[0]), (keys, heads[1]), (keys, heads[1])]
    q, k, v = (torch.randn(2, rows, count, size, device=device).bfloat16().transpose(1, 2) for rows, count in sizes)
    mask = torch.full((2, 1, queries, keys), torch.finfo(torch.bfloat16).min, device=device).triu(1 + keys - queries)
    mask[1, :, :, :5] = mask.min()  # left padding: where queries are as many as keys, its first rows attend to all
    return q, k, v, mask.bfloat16()


def assert_same(actual, expected):
    """The last bit of an exponential may round a weight otherwise, and that weight may then be quantised otherwise."""
    for mine, theirs, same in zip(actual, expected, (0.98, 0.995), strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        assert (mine == theirs).float().mean() > same
        assert (mine - theirs).float().norm() < 4e-3 * theirs.float().norm()


@pytest.mark.parametrize(
    ("sizes", "config"),
    [
        ({}, SMALL),  # ragged tiles both ways
        ({"queries": 1, "keys": 64, "heads": (5, 1)}, SMALL),  # one query, and a group that is no power of two
        ({"queries": 80, "keys": 16, "size": 80, "heads": (1, 1)}, SMALL),  # more queries than keys
        ({"queries": 128, "keys": 128, "size": 128, "heads": (2, 1)}, nvfp4.Config()),
        pytest.param({"keys": 80}, NATIVE, marks=needs_fp4_cores),
        pytest.param(
            {"queries": 1024, "keys": 1024, "size": 128, "heads": (40, 8)}, nvfp4.Config(), marks=pytest.mark.gpu
        ),
    ],
)
def test_the_kernel_and_the_op_round_where_the_specification_does(sizes, config, specification, kernel_device):
    inputs = draw(kernel_device, **sizes)
    expected = specification.run(*inputs)
    assert_same(nvfp4.attention(*inputs, config=config), expected)
    assert_same(ops.nvfp4_attention(*inputs), expected)


@pytest.mark.parametrize("kind", ["none", "by head", "keys alone", "fp32"])
def test_any_mask_and_a_scale_for_each_head(kind, specification, kernel_device):
    q, k, v, causal = draw(kernel_device)
    q = q * 2.0 ** torch.arange(4, device=q.device).bfloat16()[:, None, None]
    v = v * v[:, :, :1, :1]
    hidden = torch.where(torch.arange(48, device=q.device) < 35, -torch.inf, 0).bfloat16()  # a whole first tile
    masks = {"none": None, "by head": torch.randn_like(q[0, :, :, :1] * hidden), "keys alone": hidden}
    mask = (masks | {"fp32": causal.float()})[kind]
    added = torch.zeros_like(causal) if mask is None else mask.bfloat16()
    alone = [
        specification.run(
            *(x[b, h][None, None] for x, h in [(q, h), (k, h // 2), (v, h // 2), (added.expand(2, 4, 48, 48), h)])
        )
        for b in range(2)
        for h in range(4)
    ]
    expected = [torch.cat(parts).view(2, 4, 48, -1) for parts in zip(*alone, strict=True)]
    assert_same(nvfp4.attention(q, k, v, mask, per_head=True, config=SMALL), expected)
    assert_same(ops.nvfp4_attention(q, k, v, mask, per_head=True), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [-torch.inf, -1e9, -3e3, -150.0, -20.0])
@pytest.mark.parametrize("spread", [1, 30])
def test_only_weights_that_are_zero_are_skipped(hidden, spread, specification):
    q, k, v, _ = draw("cuda", queries=200, keys=400, size=64, heads=(3, 1))
    distance = (2 * torch.arange(200, device="cuda")[:, None] - torch.arange(400, device="cuda")).abs()
    inputs = q * spread, k * spread, v, torch.where(distance < 40, 0, hidden).bfloat16()
    assert_same(nvfp4.attention(*inputs, config=HOPPER), specification.run(*inputs))


def test_division_by_the_reciprocal_moves_ties_as_in_pytorch(either, kernel_device):
    inputs = [x.clamp(-147 / 64, 147 / 64) for x in draw(kernel_device, queries=32, keys=32, heads=(1, 1))[:3]]
    moved = nvfp4.attention(*inputs, by_reciprocal=True, config=either)
    assert_same(moved, plain.nvfp4_attention(*inputs, by_reciprocal=True))
    assert (moved[0] == plain.nvfp4_attention(*inputs)[0]).float().mean() < 0.5


def test_the_factor_may_be_rounded_as_a_gpu_rounds_it(either, specification, kernel_device, monkeypatch):
    def product(a, b):
        left, left_scale = specification.quantise(a)
        right, right_scale = specification.quantise(b)
        return (left @ right.mT) * (left_scale * right_scale).bfloat16()

    inputs = draw(kernel_device, queries=32, keys=32, heads=(1, 1))
    unrounded = specification.run(*inputs)
    monkeypatch.setattr(specification, "product", product)
    expected = specification.run(*inputs)
    assert (expected[0] == unrounded[0]).float().mean() < 0.9
    assert_same(nvfp4.attention(*inputs, bf16_factor=True, config=either), expected)
    assert_same(plain.nvfp4_attention(*inputs, bf16_factor=True), expected)


@pytest.mark.parametrize("position", range(3))
def test_an_infinite_entry_saturates(position, either, kernel_device):
    inputs = draw(kernel_device, queries=16, keys=16, heads=(1, 1))
    inputs[position][1, 0, 3, 2] = -torch.inf
    assert plain.nvfp4_quantised(inputs[position], per_head=False)[0][1, 0, 3, 2] == -448 * 6
    assert_same(nvfp4.attention(*inputs, config=either), plain.nvfp4_attention(*inputs))


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("position", range(3))
def test_a_tensor_of_zeros_is_zero_and_a_nan_is_not_lost(position, kernel_device):
    inputs = list(draw(kernel_device, queries=16, keys=16))
    inputs[position] = torch.zeros_like(inputs[position])
    for out, _ in (nvfp4.attention(*inputs, config=SMALL), ops.nvfp4_attention(*inputs)):
        assert out.isfinite().all() and out.any() == (position != 2)
    inputs[position][1, 1, 3, 2] = torch.nan
    assert nvfp4.attention(*inputs, config=SMALL)[0].isnan().all() and ops.nvfp4_attention(*inputs)[0].isnan().all()


def test_the_op_compiles_whole_and_refuses_what_it_cannot_do(device):
    q, k, v, mask = draw(device)
    compiled = torch.compile(ops.nvfp4_attention, fullgraph=True, backend="aot_eager")
    assert_same(compiled(q, k, v, mask), ops.nvfp4_attention(q, k, v, mask))
    assert ops.nvfp4_attention(q[:, :, :0], k, v)[1].shape == (2, 4, 0, 48)
    with pytest.raises(ValueError, match="blocks of 16, and cannot on 40 keys of size 32"):
        ops.nvfp4_attention(q, k[:, :, :40], v[:, :, :40])
    with pytest.raises(ValueError, match=r"cannot add a mask of \[2, 1, 48, 47\] to scores of \[2, 4, 48, 48\]"):
        ops.nvfp4_attention(q, k, v, mask[..., 1:])
    with pytest.raises(RuntimeError, match="has no gradient"):
        ops.nvfp4_attention(q, k, v.requires_grad_())[0].sum().backward()


@pytest.mark.parametrize("form", [(128, False, False, True, True), (48, True, True, False, False)])
def test_hopper_s_kernels_compile_and_all_but_stay_in_their_registers(form):
    assert max(map(spilled_bytes, nvfp4_hopper.kernels(*form))) <= 16
