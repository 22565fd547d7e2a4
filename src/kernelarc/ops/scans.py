"""`linear_scan`, `ssd_scan` and `gated_delta_rule`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelarc.kernels.scan import (
    chunk_products,
    chunk_states,
    decayed_products,
    recurrence,
    scan_steps,
    segment_sums,
    substitution,
)
from kernelarc.kernels.scan.scan_tiles import SMALLEST_TILE
from kernelarc.ops import scan_operators
from kernelarc.ops.arguments import FLOATS, Arguments
from kernelarc.ops.dispatch import is_watched, triton_shared_memory
from kernelarc.ops.operators import Operator

_SSD_CHUNK = 128
_DELTA_CHUNK = substitution.MOST_ROWS
_FEWEST_CHUNKED = 512  # tokens. Fewer are quicker one by one, in a single launch


def linear_scan(a: Tensor, b: Tensor, initial: Tensor | None = None) -> Tensor:
    """Returns every `h[:, t] = a[:, t] * h[:, t - 1] + b[:, t]`, for tensors [batch, length, channels]."""
    given = Arguments("linear_scan")
    given.require("a", a, "batch, length, channels", FLOATS)
    given.require("b", b, "batch, length, channels", FLOATS)
    if initial is not None:
        given.require("initial", initial, "batch, channels", FLOATS)
    result: Tensor = _call(LINEAR_SCAN, _usual_linear, a, b, initial)
    return result


def ssd_scan(x: Tensor, decays: Tensor, b: Tensor, c: Tensor, initial: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The scan of a selective state space with one decay for each head. Returns the results and the last state.

    For each token, `state = exp(decay) * state + outer(x, b)`, and the result is `state @ c`.
    Neighbouring heads share a group of `b` and `c`.
    """
    given = Arguments("ssd_scan")
    given.require("x", x, "batch, length, heads, size", FLOATS)
    given.require("decays", decays, "batch, length, heads", FLOATS)
    given.require("b", b, "batch, length, groups, state_size", FLOATS)
    given.require("c", c, "batch, length, groups, state_size", FLOATS)
    if initial is not None:
        given.require("initial", initial, "batch, heads, size, state_size", FLOATS)
    if not b.shape[2] or x.shape[2] % b.shape[2]:
        raise ValueError(f"ssd_scan cannot share {b.shape[2]} groups among {x.shape[2]} heads")
    results, state = _call(SSD_SCAN, _usual_ssd, x, decays, b, c, initial)
    return results, state


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decays: Tensor, beta: Tensor, initial: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the results and the last state. Queries and keys are neither scaled nor normalised here.

    For each token, the state is multiplied by `exp(decay)` and gains `outer(key, beta * (value - key @ state))`.
    The result is `query @ state`.
    """
    given = Arguments("gated_delta_rule")
    given.require("query", query, "batch, length, heads, key_size", FLOATS)
    given.require("key", key, "batch, length, heads, key_size", FLOATS)
    given.require("value", value, "batch, length, heads, value_size", FLOATS)
    given.require("decays", decays, "batch, length, heads", FLOATS)
    given.require("beta", beta, "batch, length, heads", FLOATS)
    if initial is not None:
        given.require("initial", initial, "batch, heads, key_size, value_size", FLOATS)
    results, state = _call(GATED_DELTA_RULE, _usual_delta, query, key, value, decays, beta, initial)
    return results, state


def _call(operator: Operator, usual: Callable[..., Any], *tensors: Tensor | None) -> Any:
    return operator(*tensors) if any(is_watched(one) for one in tensors if one is not None) else usual(*tensors)


def _suits_the_kernels(*tensors: Tensor | None) -> bool:
    given = [one for one in tensors if one is not None]
    return triton_shared_memory(given[0]) > 0 and all(one.numel() and one.dtype != torch.float64 for one in given)


def _state_type(*tensors: Tensor | None) -> torch.dtype:
    return torch.float64 if any(one is not None and one.dtype == torch.float64 for one in tensors) else torch.float32


def _start(initial: Tensor | None, like: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    return like.new_zeros(shape, dtype=dtype) if initial is None else initial.to(dtype)


def _new(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _in_chunks(tensor: Tensor, chunk: int) -> Tensor:
    """From [batch, length, heads, size] to [batch, chunks, heads, chunk, size]. Zeros leave a state as it is."""
    if missing := -tensor.shape[1] % chunk:
        tensor = F.pad(tensor, (0, 0, 0, 0, 0, missing))
    return torch.unflatten(tensor, 1, (tensor.shape[1] // chunk, chunk)).transpose(2, 3)


def _from_chunks(chunks: Tensor, like: Tensor) -> Tensor:
    return _new(chunks.transpose(2, 3), like.dtype).flatten(1, 2)[:, : like.shape[1]].contiguous()


def _plain_linear(a: Tensor, b: Tensor, initial: Tensor | None = None) -> Tensor:
    dtype = _state_type(a, b, initial)
    states = [_start(initial, b, dtype, b.shape[0], b.shape[2])]
    for factor, term in zip(a.unbind(1), b.unbind(1), strict=True):
        states.append(factor * states[-1] + term)
    return _new(torch.stack(states, 1)[:, 1:], b.dtype)


def _usual_linear(a: Tensor, b: Tensor, initial: Tensor | None) -> Tensor:
    if not _suits_the_kernels(a, b, initial):
        return _plain_linear(a, b, initial)
    state = _start(initial, b, torch.float32, b.shape[0], b.shape[2])
    inputs = [one.transpose(0, 1).unsqueeze(-2) for one in (a, b)]
    out = b.new_empty(b.shape)
    recurrence.scan_into([state.unsqueeze(-2)], inputs, scan_steps.linear, [out.transpose(0, 1).unsqueeze(-2)])
    return out


class _Parts(NamedTuple):
    """Kernels, or their definitions."""

    chunk_states: Callable[..., Tensor]
    decayed_product: Callable[..., Tensor]
    scaled_product: Callable[..., Tensor]
    segment_sums: Callable[..., Tensor]
    substitute: Callable[..., Tensor]


_KERNELS = _Parts(
    chunk_states.chunk_states,
    decayed_products.decayed_product,
    chunk_products.scaled_product,
    segment_sums.segment_sums,
    substitution.substitute,
)
_DEFINITIONS = _Parts(
    scan_operators.CHUNK_STATES.definition,
    scan_operators.DECAYED_PRODUCT.definition,
    scan_operators.SCALED_PRODUCT.definition,
    scan_operators.SEGMENT_SUMS.definition,
    scan_operators.SUBSTITUTE.definition,
)


def _ssd(
    parts: _Parts, x: Tensor, decays: Tensor, b: Tensor, c: Tensor, initial: Tensor | None
) -> tuple[Tensor, Tensor]:
    dtype = _state_type(x, decays, b, c, initial)
    batch, _, heads, size = x.shape
    groups, state_size = b.shape[2:]

    def by_groups(tensor: Tensor) -> Tensor:
        """Returns [batch, groups, heads of a group, chunks, chunk, size]."""
        chunks = _in_chunks(tensor.double() if dtype == torch.float64 else tensor, _SSD_CHUNK).transpose(1, 2)
        return torch.unflatten(chunks, 1, (groups, tensor.shape[2] // groups))

    values, keys, queries = map(by_groups, (x, b, c))
    steps = by_groups(decays[..., None]).mT.to(dtype, memory_format=torch.contiguous_format)
    totals = steps.cumsum(-1)
    remaining = F.pad(steps[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1)
    chunk_steps = F.pad(totals[..., 0, -1], (1, 0))[..., None, None, :]
    start = _start(initial, x, dtype, batch, heads, size, state_size).unflatten(1, values.shape[1:3]).unsqueeze(3)
    states = parts.chunk_states(chunk_steps, start, values.mT, keys, remaining.exp())
    by_tokens = [0, 3, 4, 1, 2, 5]
    between = parts.scaled_product(queries, states[:, :, :, :-1].mT, None, dtype, by_tokens)
    within = parts.decayed_product(steps, values, queries, keys, None, False, dtype, by_tokens)
    results = within.addcmul(between, totals.exp().mT).flatten(1, 2).transpose(1, 2)
    return _from_chunks(results, x), _new(states[:, :, :, -1].flatten(1, 2), dtype)


def _plain_ssd(x: Tensor, decays: Tensor, b: Tensor, c: Tensor, initial: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return _ssd(_DEFINITIONS, x, decays, b, c, initial)


def _usual_ssd(*tensors: Any) -> tuple[Tensor, Tensor]:
    return _ssd(_KERNELS if _suits_the_kernels(*tensors) else _DEFINITIONS, *tensors)


def _delta_chunks(parts: _Parts, dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    """Solves for what the tokens of each chunk do to each other. Returns the inputs of `gated_delta_chunk`."""
    query, key, value, decays, beta = (_in_chunks(one, _DELTA_CHUNK).transpose(0, 1) for one in tensors)
    steps = decays.to(dtype)
    beta = beta.to(dtype)
    weights = parts.segment_sums(steps.squeeze(-1), True, dtype)
    reached = steps.cumsum(-2).exp()
    system = parts.scaled_product(key, key.mT, None, dtype) * weights * beta
    scores = parts.scaled_product(query, key.mT, None, dtype) * weights
    erasers = parts.substitute(system, key * (beta * reached))
    values = parts.substitute(system, value * beta)
    return [query * reached, key.mT * weights[..., -1:, :], erasers, scores, values, reached[..., -1:, :]]


def _plain_delta(
    query: Tensor, key: Tensor, value: Tensor, decays: Tensor, beta: Tensor, initial: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    dtype = _state_type(query, key, value, decays, beta, initial)
    state = _start(initial, key, dtype, key.shape[0], *key.shape[2:], value.shape[3])
    tensors = (one.to(dtype) for one in (query, key, value, decays[..., None], beta[..., None]))
    results = [state.new_empty(*state.shape[:2], _DELTA_CHUNK, value.shape[3])]  # so that there is one to stack
    for queries, keys, erasers, scores, values, decay in zip(
        *_delta_chunks(_DEFINITIONS, dtype, *tensors), strict=True
    ):
        corrections = values - erasers @ state
        results.append(queries @ state + scores @ corrections)
        state = state * decay + keys @ corrections
    return _from_chunks(torch.stack(results, 1)[:, 1:], value), _new(state, dtype)


def _usual_delta(
    query: Tensor, key: Tensor, value: Tensor, decays: Tensor, beta: Tensor, initial: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, length, heads, key_size = key.shape
    if not _suits_the_kernels(query, key, value, decays, beta, initial) or key_size > recurrence.MOST_ROWS:
        return _plain_delta(query, key, value, decays, beta, initial)
    state = _start(initial, key, torch.float32, batch, heads, key_size, value.shape[3])
    decays = decays[..., None]
    beta = beta[..., None]
    if length >= _FEWEST_CHUNKED and SMALLEST_TILE <= key_size <= recurrence.MOST_MATRIX_ROWS:
        inputs = _delta_chunks(_KERNELS, torch.float32, query, key, value, decays, beta)
        out = value.new_empty(batch, math.ceil(length / _DELTA_CHUNK), _DELTA_CHUNK, *value.shape[2:])
        [final] = recurrence.scan_into(
            [state], inputs, scan_steps.gated_delta_chunk, [out.permute(1, 0, 3, 2, 4)], range(4)
        )
        return out.flatten(1, 2)[:, :length].contiguous(), final
    tiles = (query[..., None], key[..., None], value.unsqueeze(-2), decays[..., None], beta[..., None])
    out = value.new_empty(value.shape)
    inputs = [one.transpose(0, 1) for one in tiles]
    [final] = recurrence.scan_into([state], inputs, scan_steps.gated_delta, [out.transpose(0, 1).unsqueeze(-2)])
    return out, final


def _delta_shapes(query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None) -> tuple[Tensor, Tensor]:
    dtype = _state_type(query, key, value, *others)
    return value.new_empty(value.shape), key.new_empty(key.shape[0], *key.shape[2:], value.shape[3], dtype=dtype)


def _ssd_shapes(x: Tensor, decays: Tensor, b: Tensor, *others: Tensor | None) -> tuple[Tensor, Tensor]:
    dtype = _state_type(x, decays, b, *others)
    return x.new_empty(x.shape), x.new_empty(x.shape[0], *x.shape[2:], b.shape[3], dtype=dtype)


LINEAR_SCAN = Operator("linear_scan", _plain_linear, fake=lambda a, b, _: b.new_empty(b.shape), usual=_usual_linear)
SSD_SCAN = Operator("ssd_scan", _plain_ssd, fake=_ssd_shapes, usual=_usual_ssd)
GATED_DELTA_RULE = Operator("gated_delta_rule", _plain_delta, fake=_delta_shapes, usual=_usual_delta)
