import torch


def _scaled_mm_with_fp4(
    input: torch.Tensor, mat2: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor,
    bias: torch.Tensor | None = None, scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None, use_fast_accum: bool = False, **out: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    """Added by KernelArc: `torch._scaled_mm`, emulated for FP4 operands where there are no FP4 tensor cores.

    An e2m1 number times its scale is exact in FP32, and so is the product of two. Only the order of the sum differs.
    """
    is_native = input.is_cuda and torch.cuda.get_device_capability(input.device)[0] >= 10
    if is_native or not input.dtype == mat2.dtype == torch.float4_e2m1fn_x2:
        return torch._scaled_mm(input, mat2, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum, **out)

    def decoded(packed: torch.Tensor, scales: torch.Tensor, name: str) -> torch.Tensor:
        block = {torch.float8_e4m3fn: 16, torch.float8_e8m0fnu: 32}.get(scales.dtype)
        rows, terms = packed.shape[0], 2 * packed.shape[1]
        if not block or scale_a.dtype != scale_b.dtype or terms % block:
            raise RuntimeError("FP4 `_scaled_mm` takes two e4m3 scales for blocks of 16, or two e8m0 for blocks of 32")
        down, across = -(-rows // 128), -(-terms // (4 * block))
        if scales.numel() != 512 * down * across:
            raise RuntimeError(f"{name} needs {512 * down * across} swizzled scales, and has {scales.numel()}")
        # A tile of 128 rows by 4 blocks is stored as [row % 32, row // 32, block].
        by_row = scales.float().reshape(down, across, 32, 4, 4).transpose(1, 3).reshape(128 * down, 4 * across)
        codes = torch.stack([packed & 15, packed >> 4], -1).view(rows, terms // block, block)
        exponent, fraction = (codes >> 1) & 3, codes & 1
        sizes = torch.where(exponent == 0, 2 * fraction, (2 + fraction) << exponent).float() / 4
        return (torch.where(codes < 8, sizes, -sizes) * by_row[:rows, : terms // block, None]).view(rows, terms)

    if out_dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise RuntimeError(f"FP4 `_scaled_mm` gives BF16, FP16 or FP32, not {out_dtype}")
    left, right = (
        decoded(input.view(torch.uint8), scale_a, "scale_a"),
        decoded(mat2.t().view(torch.uint8), scale_b, "scale_b"),
    )
    with torch.autocast(input.device.type, enabled=False):
        total = left @ right.T
    result = (total if bias is None else total + bias).to(out_dtype)
    return out["out"].resize_(result.shape).copy_(result) if out else result


def _each_member(count: int) -> range:
    """Added by KernelArc: the `range` of a loop whose turns are independent, which its compiler traces as one."""
    if torch.compiler.is_dynamo_compiling() or not torch.overrides.has_torch_function((count,)):
        return range(count)
    turns: range = torch.overrides.handle_torch_function(_each_member, (count,), count)
    return turns
