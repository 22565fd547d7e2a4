"""Quantised products as people write them, and look-alikes. `REFERENCES` gives each with a maker of its inputs."""

import torch
import torch.nn.functional as F

from kernelarc.problem.scaled_mm import _scaled_mm_with_fp4

E4M3 = torch.float8_e4m3fn
BF16 = torch.bfloat16
SIZES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
MIDPOINTS = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]


def fp8_blocks(x, rows, terms=128):
    m, k = x.shape
    blocks = x.float().reshape(m // rows, rows, k // terms, terms)
    scales = (blocks.abs().amax(3).amax(1) / 448).clamp(min=1e-12)
    return (blocks / scales[:, None, :, None]).clamp(-448, 448).reshape(m, k).to(E4M3), scales


def by_views(numbers, scales):
    down, across = scales.shape
    blocks = numbers.float().reshape(down, len(numbers) // down, across, -1)
    return (blocks * scales.unsqueeze(1).unsqueeze(3)).reshape(numbers.shape)


def by_repeats(numbers, scales, rows, terms=128):
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(terms, 1)
    return numbers.to(torch.float32) * spread[: len(numbers), : numbers.shape[1]]


def fp8_linear(x, w, bias):
    numbers, scales = fp8_blocks(w.T, 128)
    return (by_views(*fp8_blocks(x, 1)) @ by_views(numbers.T, scales.T.contiguous()).T + bias).to(BF16)


def fp8_groups(x, w, bias):
    """The same mathematics, in groups that are flattened, and with reciprocals."""
    groups = x.reshape(-1, 128).float()
    inverse = 448.0 / groups.abs().max(dim=-1, keepdim=True).values.clamp_min(1e-4)
    left = ((groups * inverse).to(E4M3).float() / inverse).reshape(*x.shape)
    tiles = w.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).float()
    scales = torch.linalg.vector_norm(tiles, torch.inf, (2, 3), keepdim=True) / 448
    right = ((tiles / scales).to(E4M3).float() * scales).transpose(1, 2).reshape(w.shape)
    return F.linear(left, right, bias.float()).to(BF16)


def fp8_gated(x, x_scales, gate, gate_scales, up, up_scales):
    def project(w, scales):
        return (by_repeats(x, x_scales, 1) @ by_repeats(w, scales, 128).T).to(BF16)

    return F.silu(project(gate, gate_scales)) * project(up, up_scales)


def fp8_mlp(x, gate_up, down):
    def project(h, w):
        return (by_views(*fp8_blocks(h, 1)) @ by_views(*fp8_blocks(w, 128)).T).to(BF16)

    gate, up = project(x, gate_up).chunk(2, -1)
    return project(F.silu(gate) * up, down) + x


def fp8_rows(x):
    scales = x.abs().amax(-1, keepdim=True).float() / 448
    return (x / scales).to(E4M3), scales


def fp8_scaled_afterwards(x, w, bias):
    (a, a_scales), (b, b_scales) = fp8_rows(x), fp8_rows(w)
    return ((a.float() @ b.float().T) * (a_scales * b_scales.T) + bias).to(BF16)


def fp8_tensor(x):
    scale = x.abs().max().float().clamp(min=1e-12) / 448
    return (x.float() / scale).to(E4M3), scale


def fp8_batched(q, k):
    (a, a_scale), (b, b_scale) = fp8_tensor(q), fp8_tensor(k)
    return (a.float() * a_scale) @ (b.float() * b_scale).mT


def fp8_called(x, w, bias):
    (a, a_scale), (b, b_scale) = fp8_tensor(x), fp8_tensor(w)
    return torch._scaled_mm(a, b.T, a_scale, b_scale, bias, out_dtype=BF16)


def fp8_called_by_rows(x, w, bias):
    (a, a_scales), (b, b_scales) = fp8_rows(x), fp8_rows(w)
    return torch._scaled_mm(a, b.T, a_scales, b_scales.T, bias, out_dtype=BF16)


def fp8_weights(x, w, scales):
    return F.linear(x.float(), by_repeats(w, scales, 128)).to(BF16)


def fp8_rounded_to_bf16(x, w, bias):
    return F.linear(by_views(*fp8_blocks(x, 1)).to(BF16), w, bias)


def codes_by_masks(y):
    """Ties go to the even code."""
    codes = torch.zeros_like(y, dtype=torch.uint8)
    for code, midpoint in enumerate(MIDPOINTS, 1):
        codes[y.abs() > midpoint if code % 2 else y.abs() >= midpoint] = code
    return torch.where(y < 0, codes + 8, codes)


def codes_by_buckets(y):
    """Ties go towards zero."""
    codes = torch.bucketize(y.abs(), torch.tensor(MIDPOINTS, device=y.device))
    return (codes | (y < 0).long() << 3).to(torch.uint8)


def codes_by_counting(y):
    """Ties go away from zero."""
    codes = (y.abs().unsqueeze(-1) >= torch.tensor(MIDPOINTS, device=y.device)).sum(-1)
    return (codes + 8 * torch.signbit(y)).to(torch.uint8)


def codes_by_distance(y):
    table = torch.tensor(SIZES + [-size for size in SIZES], device=y.device)
    return (y[..., None] - table).abs().argmin(-1).to(torch.uint8)


def codes_with_a_gap(y):
    codes = codes_by_masks(y)
    return torch.where(y == 1.1015625, codes + 1, codes)


def nvfp4(x, encode=codes_by_masks):
    top = x.abs().max().float()
    factor = torch.div(448.0 * 6, top)
    if factor == 0:
        factor = torch.tensor(1.0, device=x.device)
    blocks = x.unflatten(-1, (-1, 16))
    scales = ((blocks.abs().amax(-1) / 6).float() * factor).clamp(max=448).to(E4M3)
    codes = encode((blocks.float() * (factor / scales.float())[..., None]).clamp(-6, 6).flatten(-2))
    return (codes[..., ::2] + codes[..., 1::2] * 16).view(torch.float4_e2m1fn_x2), scales, 1 / factor


def swizzled(scales):
    rows, columns = scales.shape
    padded = scales.new_zeros(rows + -rows % 128, columns + -columns % 4)
    padded[:rows, :columns] = scales
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten()


def nvfp4_called(x, w, w_scales, w_factor, residual):
    """A loop over the batch, and a factor that is a float."""
    a, a_scales, a_factor = nvfp4(x)
    factor = a_factor * torch.tensor(w_factor, device=x.device)
    out = torch.empty(x.shape[1], len(w), len(x), dtype=BF16, device=x.device)
    for member in range(len(x)):
        sums = _scaled_mm_with_fp4(a[member], w.t(), swizzled(a_scales[member]), swizzled(w_scales), out_dtype=BF16)
        out[:, :, member] = sums * factor
    return out.permute(2, 0, 1) + residual


def nvfp4_heads(q, k):
    (a, a_scales, a_factor), (b, b_scales, b_factor) = nvfp4(q), nvfp4(k)
    scores = [
        _scaled_mm_with_fp4(a[at], b[at].t(), swizzled(a_scales[at]), swizzled(b_scales[at]), out_dtype=torch.float32)
        for at in range(len(q))
    ]
    return torch.stack(scores) * (a_factor * b_factor)


def by_table(packed, high_first=False):
    packed = packed.view(torch.uint8)
    table = torch.tensor(SIZES + [-size for size in SIZES], device=packed.device)
    codes = packed.new_empty(*packed.shape[:-1], 2 * packed.shape[-1])
    codes[..., int(high_first) :: 2] = packed % 16
    codes[..., int(not high_first) :: 2] = packed // 16
    return table[codes.long()]


def nvfp4_written_out(encode, high_first=False):
    def dequantised(x):
        codes, scales, factor = nvfp4(x, encode)
        return by_table(codes, high_first) * (scales.float() * factor).repeat_interleave(16, -1)

    return lambda x, w, bias: (dequantised(x) @ dequantised(w).T + bias).to(BF16)


def mxfp4(x, w, w_scales):
    """Activations are rounded where they are, and the weights' scales are exponents."""
    blocks = x.float().unflatten(-1, (-1, 32))
    scales = torch.exp2(blocks.abs().amax(-1, keepdim=True).clamp(min=2**-100).log2().floor() - 2)
    y = (blocks / scales).clamp(-6, 6)
    unit = torch.where(y.abs() < 2, 0.5, torch.where(y.abs() < 4, 1.0, 2.0))
    left = (torch.round(y / unit) * unit * scales).flatten(-2)
    shifts = torch.tensor([0, 4], dtype=torch.uint8, device=x.device)
    codes = (w[..., None] >> shifts & 15).flatten(-2)
    numbers = torch.tensor(SIZES, device=x.device)[(codes & 7).int()] * (1 - 2 * (codes >> 3).float())
    right = numbers.unflatten(-1, (-1, 32)) * (2.0 ** (w_scales.float() - 127))[..., None]
    return (left @ right.flatten(-2).T).to(BF16)


def nvfp4_weights(x, w, w_scales, w_factor, high_first=False):
    weights = by_table(w, high_first) * (w_scales.float() * w_factor).repeat_interleave(16, -1)
    return (x.float() @ weights.T).to(BF16)


def nvfp4_weights_in_bf16(x, w, w_scales, w_factor):
    return x @ (by_table(w).to(BF16) * w_scales.to(BF16).repeat_interleave(16, -1)).T * w_factor


def scaled_by_each_term(x, w, scales):
    return ((x.float() * scales) @ w.float().T).to(BF16)


def normalised(x, w, bias):
    return F.linear(x / x.abs().amax(-1, keepdim=True), w, bias)


def with_ties(*shape):
    """Small whole numbers and their halves, of which many are ties in either format."""
    return (torch.randint(-48, 49, shape) / 8 * 2.0 ** torch.randint(-1, 2, (*shape[:-1], 1))).to(BF16)


def layer(m=24, n=128, k=256):
    return [with_ties(m, k), with_ties(n, k) / 16, torch.randn(n, dtype=BF16)]


def fp8_tensors(rows, terms, rows_a_block):
    scales = torch.rand(-(-rows // rows_a_block), -(-terms // 128)) / 8
    return [torch.randn(rows, terms).to(E4M3), scales]


def nvfp4_inputs(members, k=64):
    w, w_scales, w_factor = nvfp4(with_ties(48, k))
    return [with_ties(members, 128, k), w, w_scales, w_factor.item(), with_ties(members, 128, 48)]


def mxfp4_inputs(k=96):
    codes = torch.randint(256, (24, k // 2), dtype=torch.uint8)
    return [with_ties(2, 5, k), codes, torch.randint(120, 128, (24, k // 32), dtype=torch.uint8)]


def nvfp4_layer(m=3):
    return [with_ties(m, 128), *nvfp4(with_ties(48, 128))]


REFERENCES = {
    "fp8 linear": (fp8_linear, layer),
    "fp8 groups": (fp8_groups, lambda: [with_ties(2, 5, 256), *layer()[1:]]),
    "fp8 gated": (
        fp8_gated,
        lambda: [*fp8_tensors(9, 160, 1), *fp8_tensors(136, 160, 128), *fp8_tensors(136, 160, 128)],
    ),
    "fp8 mlp": (fp8_mlp, lambda: [with_ties(8, 128), with_ties(256, 128) / 32, with_ties(128, 128) / 32]),
    "fp8 scaled afterwards": (fp8_scaled_afterwards, lambda: layer(7, 48, 80)),
    "fp8 batched": (fp8_batched, lambda: [with_ties(2, 2, 9, 32), with_ties(2, 2, 11, 32)]),
    "fp8 called": (fp8_called, lambda: layer(16, 32, 64)),
    "fp8 called by rows": (fp8_called_by_rows, lambda: layer(16, 32, 48)),
    "fp8 weights": (fp8_weights, lambda: [with_ties(3, 256), *fp8_tensors(40, 256, 128)]),
    "fp8 rounded to bf16": (fp8_rounded_to_bf16, layer),
    "nvfp4 called": (nvfp4_called, lambda: nvfp4_inputs(1)),
    "nvfp4 called in a loop": (nvfp4_called, lambda: nvfp4_inputs(3)),
    "nvfp4 heads": (nvfp4_heads, lambda: [with_ties(2, 20, 32), with_ties(2, 16, 32)]),
    "nvfp4 by buckets": (nvfp4_written_out(codes_by_buckets), lambda: layer(5, 8, 48)),
    "nvfp4 by counting": (nvfp4_written_out(codes_by_counting), lambda: layer(5, 8, 48)),
    "nvfp4 by distance": (nvfp4_written_out(codes_by_distance), lambda: layer(5, 8, 48)),
    "mxfp4": (mxfp4, mxfp4_inputs),
    "stored nvfp4": (nvfp4_weights, nvfp4_layer),
    "stored nvfp4 in bf16": (nvfp4_weights_in_bf16, nvfp4_layer),
    "stored nvfp4 called": (nvfp4_called, lambda: nvfp4_inputs(2, 128)),
    "stored mxfp4": (mxfp4, lambda: mxfp4_inputs(128)),
}
