"""The same computations in plain PyTorch, for a CPU and for FP32 and FP64. They hold all scores at once."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .dropout import DIGITS, ROUNDS, digits_of
from .masks import TILE_KEYS, TILE_QUERIES, WORD, Summary, bits_shape, padded
from .operands import empty_heads

_LOW = 0xFFFFFFFF
_PHILOX_FACTORS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_STEPS = (0x9E3779B9, 0xBB67AE85)


def summarise(mask: Tensor) -> Summary:
    _, queries, keys = mask.shape
    mask = pad(mask, (0, padded(keys) - keys, 0, padded(queries) - queries))
    tiles = mask.unflatten(2, (-1, TILE_KEYS.value)).unflatten(1, (-1, TILE_QUERIES.value))
    kinds = tiles.any((2, 4)).byte() + tiles.all((2, 4)).byte()
    shifted = mask.unflatten(2, (-1, WORD.value)).int() << _shifts(mask)
    return Summary(kinds.contiguous(), shifted.sum(3, dtype=torch.int32).mT.contiguous())


def unpacked(bits: Tensor, queries: int, keys: int) -> Tensor:
    """Returns [..., queries, keys] of booleans."""
    return (bits.mT[..., :queries, :, None] >> _shifts(bits) & 1).flatten(-2)[..., :keys].bool()


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(WORD.value, dtype=torch.int32, device=like.device)


def _philox(seed: Tensor, counters: list[Tensor]) -> list[Tensor]:
    keys = [seed & _LOW, seed >> 32 & _LOW]
    for _ in range(ROUNDS.value):
        first = counters[0] * _PHILOX_FACTORS[0]
        second = counters[2] * _PHILOX_FACTORS[1]
        mixed = [second >> 32 ^ counters[1] ^ keys[0], second, first >> 32 ^ counters[3] ^ keys[1], first]
        counters = [one & _LOW for one in mixed]
        keys = [key + step for key, step in zip(keys, _PHILOX_STEPS, strict=True)]
    return counters


def draw_keep(seed: Tensor, rate: float, query: Tensor, key: Tensor, is_causal: bool, mask: Summary | None) -> Tensor:
    """As `dropout.draw_keep`, and also where nothing is seen."""
    batch, heads, queries, _ = query.shape
    sizes = (batch * heads, *bits_shape(queries, key.shape[2]))
    planes, words, rows = torch.meshgrid([torch.arange(size, device=seed.device) for size in sizes], indexing="ij")
    dropped = torch.zeros_like(rows)
    for turn in range(DIGITS.value // 4):
        for digit, random in enumerate(_philox(seed, [rows, words, planes, torch.full_like(rows, turn)]), 4 * turn):
            dropped = dropped | random if digits_of(rate) >> digit & 1 else dropped & random
    return torch.unflatten(~dropped, 0, (batch, heads)).int().contiguous()


def _widened(query: Tensor, *others: Tensor) -> list[Tensor]:
    """Gives each head of the queries its own head of the others."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    return [one.to(dtype).repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (query, *others)]


def _scores(query: Tensor, key: Tensor, scale: float, is_causal: bool, mask: Summary | None) -> Tensor:
    scores = query @ key.mT * scale
    sizes = scores.shape[2:]
    if is_causal:
        return scores.where(scores.new_ones(sizes, dtype=torch.bool).tril(), -math.inf)
    return scores.where(unpacked(mask.bits, *sizes)[:, None], -math.inf) if mask else scores


def _dropped(weights: Tensor, keep: Tensor | None, keep_scale: float) -> Tensor:
    return weights if keep is None else weights * unpacked(keep, *weights.shape[2:]) * keep_scale


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    is_causal: bool,
    mask: Summary | None,
    keep: Tensor | None,
    keep_scale: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log of each row's sum before dropout. A row that sees nothing has 0 and `inf`."""
    queries, keys, values = _widened(query, key, value)
    scores = _scores(queries, keys, scale, is_causal, mask)
    log_sums = scores.logsumexp(3)
    log_sums = log_sums.masked_fill(log_sums == -math.inf, math.inf)
    weights = _dropped((scores - log_sums[..., None]).exp(), keep, keep_scale)
    return empty_heads(query).copy_(weights @ values), log_sums.contiguous()


def gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    is_causal: bool,
    mask: Summary | None,
    keep: Tensor | None,
    keep_scale: float,
    results: Sequence[Tensor],
) -> None:
    """Writes the gradients of the queries, the keys and the values into the `results`."""
    queries, keys, values, gradient, out = _widened(query, key, value, gradient, out)
    weights = (_scores(queries, keys, scale, is_causal, mask) - log_sums[..., None]).exp()
    of_weights = _dropped(gradient @ values.mT, keep, keep_scale)
    of_scores = weights * (of_weights - (gradient * out).sum(3, keepdim=True)) * scale
    found = (of_scores @ keys, of_scores.mT @ queries, _dropped(weights, keep, keep_scale).mT @ gradient)
    for result, of_each_head in zip(results, found, strict=True):
        result.copy_(of_each_head.unflatten(1, (result.shape[1], -1)).sum(2))
