import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_SIZE = 128


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x: Tensor, theta: float) -> Tensor:
    frequencies = 1 / theta ** (torch.arange(0, HEAD_SIZE, 2, device=x.device) / HEAD_SIZE)
    angles = torch.outer(torch.arange(x.shape[2], device=x.device).float(), frequencies).repeat(1, 2)
    first, second = x.chunk(2, dim=-1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], dim=-1) * angles.sin().to(x.dtype)


def run(
    x: Tensor, mask: Tensor, input_norm_weight: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor,
    out_weight: Tensor, mlp_norm_weight: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor,
    theta: float,
) -> Tensor:  # fmt: skip
    batch, seq, _ = x.shape
    normed = rms_norm(x, input_norm_weight)
    q, k, v = (
        F.linear(normed, weight).view(batch, seq, -1, HEAD_SIZE).transpose(1, 2)
        for weight in (q_weight, k_weight, v_weight)
    )
    q, k = rotated(q, theta), rotated(k, theta)
    k, v = (shared.repeat_interleave(q.shape[1] // shared.shape[1], dim=1) for shared in (k, v))
    scores = q @ k.transpose(2, 3) * HEAD_SIZE**-0.5 + mask
    attended = F.softmax(scores, dim=-1, dtype=torch.float32).to(x.dtype) @ v
    x = x + F.linear(attended.transpose(1, 2).reshape(batch, seq, -1), out_weight)
    normed = rms_norm(x, mlp_norm_weight)
    return x + F.linear(F.silu(F.linear(normed, gate_weight)) * F.linear(normed, up_weight), down_weight)


def generate(axes: dict[str, int], device: torch.device) -> dict[str, Tensor]:
    """Timed masks are causal. Those that are only checked are also padded on the left, or are random."""
    batch, seq = axes["batch"], axes["seq"]
    keys = torch.arange(seq, device=device)
    hidden = (keys > keys[:, None]).expand(batch, 1, seq, seq)
    if "padded" in axes:
        hidden = hidden | (keys < torch.randint(seq, (batch, 1, 1, 1), device=device))
    if "random_mask" in axes:
        hidden = torch.rand(hidden.shape, device=device) < 0.5
    mask = torch.zeros(hidden.shape, dtype=torch.bfloat16, device=device)
    scales = (1 + torch.randn(2, axes["hidden"], device=device) / 10).bfloat16()
    return {
        "mask": mask.masked_fill_(hidden, torch.finfo(mask.dtype).min),
        "input_norm_weight": scales[0].clone(),
        "mlp_norm_weight": scales[1].clone(),
    }
