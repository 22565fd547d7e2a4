"""What the results of a recorded call look like. Calls that look alike share one answer."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.answers import UNIQUES, Answers
from kernelarc.compiler.frontend.expert_loops.tape import (
    OPEN_END,
    RAGGED,
    Call,
    NotALoop,
    Value,
    called,
    is_ragged,
    items_in,
    mapped,
    ragged_axis,
)
from kernelarc.compiler.ir import aten
from kernelarc.runtime.torch_compat.core import is_alias_of

META = torch.device("meta")


class Result(NamedTuple):
    like: Tensor
    axis: int | None  # whose size depends on the data
    viewed: int | None = None  # the place of the operand that it is a view of


class Shapes:
    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._known: dict[Hashable, list[Result]] = {}

    def of(self, call: Call) -> list[Result]:
        if sized := self._sized_by_data(call):
            return sized
        arguments = call.arguments
        if call.name == "select" and 0 <= arguments["index"] < arguments["self"].like.shape[arguments["dim"]]:
            arguments = arguments | {"index": 0}
        if call.name == "eq" and type(arguments["other"]) is int:
            arguments = arguments | {"other": 0}
        outline = (call.operator, *map(_outline, items_in(arguments)))
        if outline not in self._known:
            self._known[outline] = _inferred(call)
        return self._known[outline]

    def _sized_by_data(self, call: Call) -> list[Result]:
        arguments = call.arguments
        if call.operator is aten.where.default:
            mask = call.operands[0]
            # Among rows that were selected, each is taken to have one place. See `Lanes`.
            count = self._answers.selected_by(mask) if mask.axis is None else len(mask.like)
            return [_new([count])] * mask.like.ndim
        if call.name in UNIQUES and not arguments.get("return_inverse"):
            return [_new([RAGGED])] * len(call.operator._schema.returns)
        if call.name == "bincount" and arguments["weights"] is None:
            return [_new([arguments["minlength"] or self._answers.experts])]
        if call.name == "slice":
            return self._ragged_slice(call)
        if call.is_joining:
            first = call.operands[0].like
            return [_new([call.spanned, *first.shape[1:]], first.dtype)]
        return []

    def _ragged_slice(self, call: Call) -> list[Result]:
        whole = call.operands[0]
        shape = list(whole.like.shape)
        axis = call.arguments["dim"] % len(shape)
        start = call.arguments["start"] or 0
        end = OPEN_END if call.arguments["end"] is None else call.arguments["end"]
        if axis == whole.axis:
            if end < RAGGED:  # a capacity
                shape[axis] += 2
        elif is_ragged(start) or is_ragged(end):
            call.spanned = shape[axis]
            shape[axis] = end if start == 0 and self._answers.is_a_size(end) else self._answers.size_of((start, end))
        else:
            return []
        return [_new(shape, whole.like.dtype)._replace(viewed=0)]


def _new(shape: Sequence[int], dtype: torch.dtype = torch.int64) -> Result:
    return _hollow(tuple(shape), dtype)


@functools.lru_cache(256)
def _hollow(shape: tuple[int, ...], dtype: torch.dtype) -> Result:
    like = torch.empty(shape, dtype=dtype, device=META)
    return Result(like, ragged_axis(like))


def _outline(item: Any) -> Any:
    """Values that look alike mostly share their meta tensor, which lives as long as the tape."""
    return id(item.like) if isinstance(item, Value) else (type(item), item)


def _inferred(call: Call) -> list[Result]:
    arguments = mapped(lambda item: item.like if isinstance(item, Value) else item, call.arguments)
    if "device" in arguments:
        arguments["device"] = META
    found = []
    for result in called(call.operator, arguments):
        if not isinstance(result, Tensor):
            raise NotALoop(f"it calls {call.name}")
        viewed = (at for at, operand in enumerate(call.operands) if is_alias_of(result, operand.like))
        found.append(Result(result, ragged_axis(result), next(viewed, None)))
    return found
