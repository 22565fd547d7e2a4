import math

import torch
import torch.nn.functional as F

KV_HEADS, GROUP, SIZE = 8, 3, 128


def rotate_pairs(x, cos, sin):
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[:, None].float(), sin[:, None].float()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).type_as(x)


def run(
    qkv_weight, qkv_bias, proj_weight, gate_up_weight, down_weight, norm1_weight, norm2_weight, cos, sin,
    attention_mask, tokens,
):  # fmt: skip
    batch, seq, width = tokens.shape
    stream = tokens.view(-1, width)
    qkv = torch.addmm(qkv_bias, F.rms_norm(stream, (width,), norm1_weight, 1e-6), qkv_weight.t())
    q, k, v = qkv.view(batch, seq, -1, SIZE).split([KV_HEADS * GROUP, KV_HEADS, KV_HEADS], dim=2)
    q, k = rotate_pairs(q, cos, sin).view(batch, seq, KV_HEADS, GROUP, SIZE), rotate_pairs(k, cos, sin)
    scores = torch.einsum("bskgd,btkd->bkgst", q, k).float() / math.sqrt(SIZE)
    weights = (attention_mask[:, None, None] + scores).softmax(-1).type_as(v)
    context = torch.einsum("bkgst,btkd->bskgd", weights, v).reshape(-1, width)
    stream = torch.mm(context, proj_weight.t()) + stream
    gate, up = torch.mm(F.rms_norm(stream, (width,), norm2_weight, 1e-6), gate_up_weight.t()).chunk(2, dim=1)
    return (stream + torch.mm(gate * torch.sigmoid(gate) * up, down_weight.t())).view_as(tokens)
