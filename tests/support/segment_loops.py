"""Attention over a ragged batch, as people write it. Each takes `q`, `k`, `v` of [tokens, heads, size] and offsets."""

import itertools
import math

import torch
import torch.nn.functional as F

HEADS = 4
SIZE = 16


def draw(lengths=(5, 0, 9, 1), kv_heads=HEADS, dtype=torch.float32, device="cpu", key_lengths=None):
    generator = torch.Generator().manual_seed(len(lengths))
    q = torch.randn(sum(lengths), HEADS, SIZE, generator=generator)
    k, v = torch.randn(2, sum(key_lengths or lengths), kv_heads, SIZE, generator=generator)
    offsets = [[0, *itertools.accumulate(each)] for each in (lengths, key_lengths) if each]
    tables = [torch.tensor(each, dtype=torch.int32, device=device) for each in offsets]
    return [*(rows.to(device, dtype).clone() for rows in (q, k, v)), *tables]


def _spans(offsets):
    return itertools.pairwise(offsets.tolist())


def _attend(q, k, v):
    return torch.einsum("hqk,khd->qhd", (torch.einsum("qhd,khd->hqk", q, k) / 4).softmax(-1), v)


def items_and_slices(q, k, v, offsets):
    out = torch.zeros_like(q)
    for index in range(offsets.shape[0] - 1):
        start = offsets[index].item()
        end = offsets[index + 1].item()
        if end - start == 0:
            continue
        a, b, c = (x[start:end].transpose(0, 1).unsqueeze(0) for x in (q, k, v))
        weights = F.softmax(torch.matmul(a, b.transpose(2, 3)) * SIZE**-0.5, dim=-1, dtype=torch.float32)
        out[start:end] = torch.matmul(weights.to(q.dtype), c).squeeze(0).transpose(0, 1)
    return out


def split_and_cat(q, k, v, offsets):
    lengths = offsets[1:] - offsets[:-1]
    splits = [torch.split(x.transpose(0, 1)[None], lengths.tolist(), dim=2) for x in (q, k, v)]
    parts = [F.scaled_dot_product_attention(*part).transpose(1, 2).contiguous() for part in zip(*splits, strict=True)]
    return torch.cat(parts, dim=1).reshape(len(q), -1).relu()


def tensors_as_bounds(q, k, v, offsets):
    out = q.new_empty(1, HEADS, len(q), SIZE)
    q, k, v = (x.permute(1, 0, 2).unsqueeze(0) for x in (q, k, v))
    for start, end in itertools.pairwise(offsets):
        if end > start:
            parts = [x[:, :, start:end, :] for x in (q, k, v)]
            out[:, :, start:end] = F.scaled_dot_product_attention(*parts, is_causal=True, scale=0.3)
    return out


def a_running_sum(q, k, v, offsets):
    parts = []
    start = 0
    for length in offsets.diff().cpu().numpy().tolist():
        a, b, c = (x.narrow(0, start, length).permute(1, 0, 2).contiguous() for x in (q, k, v))
        scores = torch.bmm(a * 0.25, b.mT)
        scores += torch.full((length, length), -math.inf, device=q.device).triu_(1)
        parts.append(torch.bmm(F.dropout(scores.softmax(2), 0.1, training=False), c).transpose(0, 1).flatten(1))
        start += length
    return torch.cat(parts)


def a_softmax_by_hand(q, k, v, offsets):
    out = torch.ones_like(q)
    lse = q.new_zeros(HEADS, len(q))
    for start, end in _spans(offsets):
        if start == end:
            continue
        scores = torch.einsum("khd,qhd->hkq", k[start:end], q[start:end]) / math.sqrt(SIZE)
        peak = scores.max(dim=1, keepdim=True).values
        exponentials = (scores - peak).exp()
        total = exponentials.sum(1, keepdim=True)
        out[start:end] += torch.einsum("hkq,khd->qhd", exponentials / total, v[start:end])
        lse[:, start:end] = (peak + total.log()).squeeze(1)
    return out, lse


def a_layer_in_the_loop(q, k, v, offsets):
    """With a norm, angles from each row's place in its segment, and a projection."""
    table = torch.arange(64, device=q.device).float().sin()[:, None, None]
    weight = torch.eye(HEADS * SIZE, device=q.device).roll(3, 0)
    parts = []
    for start, end in _spans(offsets):
        length = end - start
        turn = torch.arange(length, device=q.device).float().cos().view(length, 1, 1)
        first, second = F.layer_norm(q[start:end], [SIZE]).chunk(2, -1)
        turned = torch.cat([-second, first], -1) * turn + table[:length]
        parts.append(F.linear(_attend(turned, k[start:end], v[start:end]).reshape(length, HEADS * SIZE), weight))
    return torch.cat(parts)


def a_window(q, k, v, offsets):
    out = torch.zeros_like(q)
    for start, end in _spans(offsets):
        place = torch.arange(end - start, device=q.device)
        is_near = (place[:, None] - place[None, :]).abs() <= 2
        scores = torch.einsum("qhd,khd->hqk", q[start:end], k[start:end])
        scores = torch.where(is_near, scores, torch.finfo(q.dtype).min)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[start:end])
    return out


def a_head_at_a_time(q, k, v, offsets):
    out = torch.zeros_like(q)
    for start, end in _spans(offsets):
        for head in range(HEADS):
            weights = torch.softmax(q[start:end, head] @ k[start:end, head].T, -1)
            out[start:end, head] = weights @ v[start:end, head]
    return out


def an_additive_block_mask(q, k, v, offsets):
    mask = torch.full([1, len(q), len(q)], torch.finfo(q.dtype).min, device=q.device, dtype=q.dtype)
    for index in range(1, len(offsets)):
        mask[..., offsets[index - 1] : offsets[index], offsets[index - 1] : offsets[index]] = 0
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return (F.softmax(q @ k.transpose(1, 2) / 4 + mask, -1) @ v).transpose(0, 1)


def a_boolean_block_mask(q, k, v, offsets):
    mask = torch.zeros(len(q), len(q), device=q.device, dtype=torch.bool)
    for start, end in _spans(offsets):
        mask[start:end, start:end] = True
    return F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), mask[None, None])


def gradients(q, k, v, offsets):
    grad = (q + v).cos()
    dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for start, end in _spans(offsets):
        a, b, c, g = (x[start:end].transpose(0, 1).float() for x in (q, k, v, grad))
        is_later = torch.ones(end - start, end - start, dtype=torch.bool, device=q.device).triu(1)
        weights = (a @ b.mT * 0.25).masked_fill(is_later, -math.inf).softmax(-1)
        dv[start:end] = (weights.mT @ g).transpose(0, 1)
        slopes = g @ c.mT
        slopes = weights * (slopes - (slopes * weights).sum(-1, keepdim=True)) * 0.25
        dq[start:end] = (slopes @ b).transpose(0, 1)
        dk[start:end] = (slopes.mT @ a).transpose(0, 1)
    return dq, dk, dv


def gradients_from_a_log_sum_exp(q, k, v, offsets):
    parts = []
    for start, end in _spans(offsets):
        a, b, c = (x[start:end] for x in (q, k, v))
        scores = torch.einsum("qhd,khd->qhk", a, b) / 4
        weights = torch.exp(scores - scores.logsumexp(-1, keepdim=True))
        delta = (torch.einsum("qhk,khd->qhd", weights, c) * a).sum(-1)
        slopes = (torch.einsum("qhd,khd->qhk", a, c) - delta.unsqueeze(-1)) * weights
        parts.append(torch.einsum("qhk,qhd->khd", slopes, a))
    return torch.cat(parts)


def ends_alone(q, k, v, offsets):
    ends = offsets.diff().cumsum(0)
    parts = []
    for index in range(len(ends)):
        rows = slice(ends[index - 1].item() if index else 0, ends[index].item())
        parts.append(_attend(q[rows], k[rows], v[rows]))
    return torch.cat(parts)


def without_empty_lengths(q, k, v, offsets):
    lengths = offsets[1:].diff(prepend=offsets.new_zeros(1))
    splits = (x.split(lengths[lengths > 0].tolist()) for x in (q, k, v))
    return torch.cat([_attend(*part) for part in zip(*splits, strict=True)])


def cut_at_the_offsets(q, k, v, offsets):
    splits = (x.tensor_split(offsets[1:-1].tolist()) for x in (q, k, v))
    return torch.cat([_attend(*part) for part in zip(*splits, strict=True)])


def clamped_bounds(q, k, v, offsets):
    out = torch.zeros_like(q)
    for start, end in _spans(offsets):
        rows = slice(start, min(end, len(q)))
        out[rows] = _attend(q[rows], k[rows], v[rows])
    return out


def other_slopes_of_a_softmax(q, k, v, offsets):
    parts = []
    for a, b, c in zip(*(x.transpose(0, 1).split(offsets.diff().tolist(), 1) for x in (q, k, v)), strict=True):
        weights = (a @ b.mT / 4).softmax(-1)
        slopes = weights * (a @ c.mT)
        slopes = slopes - weights * slopes.sum(-1, keepdim=True)
        parts.append(slopes @ b + torch.ops.aten._softmax_backward_data(a @ c.mT, weights, -1, q.dtype).mT @ a)
    return torch.cat(parts, 1)


SPELLINGS = [
    ends_alone,
    without_empty_lengths,
    cut_at_the_offsets,
    clamped_bounds,
    other_slopes_of_a_softmax,
    items_and_slices,
    split_and_cat,
    tensors_as_bounds,
    a_running_sum,
    a_softmax_by_hand,
    a_layer_in_the_loop,
    a_window,
    a_head_at_a_time,
    an_additive_block_mask,
    a_boolean_block_mask,
    gradients,
    gradients_from_a_log_sum_exp,
]


def prefill(q, k, v, q_offsets, kv_offsets):
    """Grouped heads in 16 bits, widened. The last query sees the last key."""
    assert len(k) == kv_offsets[-1].item() and q_offsets[-1].item() == len(q)
    out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
    lse = torch.full(q.shape[:2], -math.inf, device=q.device)
    for (start, end), (first, last) in zip(_spans(q_offsets), _spans(kv_offsets), strict=True):
        if start == end or first == last:
            continue
        keys, values = (x[first:last].float().repeat_interleave(HEADS // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float() * 0.25, keys)
        lead = (last - first) - (end - start)
        is_seen = torch.ones(end - start, last - first, dtype=torch.bool, device=q.device).tril(lead)
        scores.masked_fill_(~is_seen, -math.inf)
        lse[start:end] = scores.logsumexp(-1).T * math.log2(math.e)
        out[start:end] = (scores.softmax(-1) @ values.transpose(0, 1)).transpose(0, 1)
    return out, lse


def _looping(body):
    def reference(q, k, v, offsets):
        out = torch.zeros_like(q)
        for index, (start, end) in enumerate(_spans(offsets)):
            if start < end:
                out[start:end] = body(q[start:end], k[start:end], v[start:end], index=index, start=start, out=out)
        return out

    return reference


def _masked(mask_of):
    def body(q, k, v, **_):
        place = torch.arange(len(q))
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask_of(place[:, None] - place)).transpose(0, 1)

    return _looping(body)


def _all_but_the_first(q, k, v, offsets):
    out = torch.zeros_like(q)
    for start, end in _spans(offsets[1:]):
        out[start:end] = _attend(q[start:end], k[start:end], v[start:end])
    return out


LOOK_ALIKES = {
    "a scale from the length": _looping(lambda q, k, v, **_: _attend(q * len(q) ** -0.5, k, v)),
    "a scale from the segment's number": _looping(lambda q, k, v, index, **_: _attend(q * (index + 1), k, v)),
    "an offset as a number": _looping(lambda q, k, v, start, **_: _attend(q, k, v) + start),
    "a mean over the rows": _looping(lambda q, k, v, **_: _attend(q - q.mean(0), k, v)),
    "a running sum over the rows": _looping(lambda q, k, v, **_: _attend(q.cumsum(0), k, v)),
    "rows in reverse": _looping(lambda q, k, v, **_: _attend(q.flip(0), k, v)),
    "heads taken for rows": _looping(lambda q, k, v, **_: _attend(q.reshape(HEADS, -1, SIZE).transpose(0, 1), k, v)),
    "earlier results": _looping(lambda q, k, v, out, **_: _attend(q, k, v) + out.sum(0)),
    "no softmax": _looping(lambda q, k, v, **_: torch.einsum("hqk,khd->qhd", torch.einsum("qhd,khd->hqk", q, k), v)),
    "a strided mask": _masked(lambda distance: distance % 2 == 0),
    "a mask with a gap": _masked(lambda distance: (distance < 2) | (distance > 100)),
    "a window behind a factor": _masked(lambda distance: distance.abs() * 0.01 < 1),
    "a bias": _masked(lambda distance: -distance.abs().float()),
    "all but the first segment": _all_but_the_first,
}
