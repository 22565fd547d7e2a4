import math

import torch
import torch.nn.functional as F

HEADS = 4


def run(
    x: torch.Tensor, q_weight: torch.Tensor, k_weight: torch.Tensor, v_weight: torch.Tensor, out_weight: torch.Tensor
) -> torch.Tensor:
    batch, seq, width = x.shape
    head_size = width // HEADS
    normed = F.layer_norm(x, (width,))

    q = F.linear(normed, q_weight).view(batch, seq, HEADS, head_size).transpose(1, 2)
    k = F.linear(normed, k_weight).view(batch, seq, HEADS, head_size).transpose(1, 2)
    v = F.linear(normed, v_weight).view(batch, seq, HEADS, head_size).transpose(1, 2)

    scores = q @ k.transpose(-2, -1) / math.sqrt(head_size)
    mask = torch.tril(torch.ones(seq, seq, device=x.device))
    scores = scores.masked_fill(mask == 0, float("-inf"))
    attended = F.softmax(scores, dim=-1) @ v

    merged = attended.transpose(1, 2).contiguous().view(batch, seq, width)
    return x + F.linear(merged, out_weight)
