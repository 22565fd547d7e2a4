"""The operators of the scan kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelarc.kernels.scan import recurrence
from kernelarc.kernels.scan.scan_tiles import empty_in_order
from kernelarc.ops.operators import Operator


def _laid_out(result: Tensor, dtype: torch.dtype, order: Sequence[int] | None) -> Tensor:
    return empty_in_order(result.shape, order, dtype, result).copy_(result)


def _lower(length: int, like: Tensor, diagonal: int = 0) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=like.device).tril(diagonal)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _segment_sums(steps: Tensor, exponential: bool, dtype: torch.dtype, sums: torch.dtype | None = None) -> Tensor:
    length = steps.shape[-1]
    found = _wide(torch.where(_lower(length, steps, -1), _wide(steps)[..., None], 0).cumsum(-2, dtype=sums))
    found = found.masked_fill(~_lower(length, steps), -torch.inf)
    return _laid_out(found.exp() if exponential else found, dtype, None)


def _scaled_product(
    left: Tensor, right: Tensor, scale: Tensor | None, dtype: torch.dtype, order: Sequence[int] | None = None
) -> Tensor:
    return _laid_out((_wide(left) if scale is None else _wide(left) * scale) @ _wide(right), dtype, order)


def _decayed_product(
    decays: Tensor,
    values: Tensor,
    queries: Tensor | None,
    keys: Tensor | None,
    scale: Tensor | None,
    is_cumulative: bool,
    dtype: torch.dtype,
    order: Sequence[int] | None = None,
) -> Tensor:
    decays = _wide(decays)
    if is_cumulative:
        weights = (decays.mT - decays).masked_fill(~_lower(decays.shape[-1], decays), -torch.inf).exp()
    else:
        weights = _segment_sums(decays.squeeze(-2), True, decays.dtype)
    if queries is not None:
        weights = weights * (queries if keys is None else _wide(queries) @ _wide(keys).mT).tril()
    return _scaled_product(weights, values, scale, dtype, order)


def _chunk_states(
    steps: Tensor,
    initial: Tensor,
    left: Tensor,
    right: Tensor,
    scale: Tensor | None,
    order: Sequence[int] | None = None,
) -> Tensor:
    dtype = _wide(left).dtype
    gains = _scaled_product(left, right, scale, dtype)
    batch = torch.broadcast_shapes(initial.shape[:-3], gains.shape[:-3])
    parts = [
        one.expand(*batch, count, *gains.shape[-2:]) for one, count in ((initial, 1), (gains, steps.shape[-1] - 1))
    ]
    states = _decayed_product(steps.squeeze(-3), torch.cat(parts, -3).flatten(-2), None, None, None, False, dtype)
    return _laid_out(states.unflatten(-1, gains.shape[-2:]), dtype, order)


def _substitute(matrices: Tensor, right: Tensor | None = None) -> Tensor:
    if right is not None:
        solved: Tensor = torch.linalg.solve_triangular(matrices, right, upper=False, unitriangular=True)
        return solved.contiguous()
    lower = _lower(matrices.shape[-1], matrices, -1)
    result = matrices[..., :1, :]
    for row in range(1, matrices.shape[-1]):
        own = matrices[..., row : row + 1, :]
        result = torch.cat([result, torch.where(lower[row], own + own[..., :row] @ result, own)], -2)
    return result.clone(memory_format=torch.contiguous_format)


def _scan(
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    step: Callable[..., Any],
    turns: int,
    outputs: Sequence[tuple[int, torch.dtype]],
) -> list[Tensor]:
    rooms = _scan_shapes(states, inputs, step, turns, outputs)
    results = rooms[len(states) :]
    sequences = [one.unbind() for one in inputs]
    made = []
    for turn in range(turns):
        states, values = step(states, [one[min(turn, len(one) - 1)] for one in sequences])
        made.append([one.expand(room.shape[1:]) for one, room in zip(values, results, strict=True)])
    found = [*states, *map(torch.stack, zip(*made, strict=True))]
    return [room.copy_(one) for room, one in zip(rooms, found, strict=True)]


def _scan_shapes(
    states: Sequence[Tensor], _: Any, __: Any, turns: int, outputs: Sequence[tuple[int, torch.dtype]]
) -> list[Tensor]:
    return [*(state.new_empty(state.shape) for state in states), *recurrence.empty_outputs(states, turns, outputs)]


def _substitute_shape(matrices: Tensor, right: Tensor | None) -> Tensor:
    return matrices.new_empty((matrices if right is None else right).shape)


SEGMENT_SUMS = Operator("segment_sums", _segment_sums)
SCALED_PRODUCT = Operator("scaled_product", _scaled_product)
DECAYED_PRODUCT = Operator("decayed_product", _decayed_product)
CHUNK_STATES = Operator("chunk_states", _chunk_states)
SUBSTITUTE = Operator("substitute", _substitute, fake=_substitute_shape)
SCAN = Operator("scan", _scan, fake=_scan_shapes)
