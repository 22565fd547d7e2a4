"""The attention of scored.py as a call of FlexAttention, which Inductor compiles at its first use.

The score function is the same Triton function. Its code runs on tensors here, with `_Language` in the place of `tl`.
"""

import functools
import itertools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from ...runtime.dispatch.tree import reach
from .scored import Scoring as Scoring
from .scored_spans import Band as Band

_HUGE = 2.0**100
_OPTIONS: dict[str, Any] = {"compile_threads": 1}  # in this process, where Triton's knobs hold
_numbers = itertools.count()
_known: dict[tuple[Any, ...], Callable[..., Tensor]] = {}


class _Pointer:
    def __init__(self, memory: Tensor, offset: Tensor) -> None:
        self.memory = memory
        self.offset = offset

    def __add__(self, offset: Any) -> "_Pointer":
        return _Pointer(self.memory, self.offset + offset)


class _Language:
    """As much of `triton.language` as a score function uses."""

    int1 = torch.bool
    int32 = torch.int32
    int64 = torch.int64
    float16 = torch.float16
    bfloat16 = torch.bfloat16
    float32 = torch.float32
    PropagateNan = types.SimpleNamespace(ALL=None)
    abs = torch.abs
    where = torch.where
    zeros_like = torch.zeros_like

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def full(self, _: Any, number: float, dtype: torch.dtype) -> Tensor:
        return torch.full((), number, dtype=dtype, device=self._device)

    def maximum(self, numbers: Tensor, bound: Any, _: Any = None) -> Tensor:
        return numbers.clamp(min=bound)

    def minimum(self, numbers: Tensor, bound: Any, _: Any = None) -> Tensor:
        return numbers.clamp(max=bound)

    def load(self, pointer: _Pointer, *_: Any) -> Tensor:
        """FlexAttention keeps its positions within the scores, so no load needs its mask."""
        return torch.ops.aten.index.Tensor(pointer.memory, [pointer.offset])  # type: ignore[no-any-return]


def _rounded(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """Inductor leaves out a pair of casts, and also a pair of views unless their bits seem to change between them."""
    inverted = ~numbers.to(dtype).view(torch.int16)
    return (~inverted).view(dtype).float()


_HELPERS = {
    "as_bf16": functools.partial(_rounded, dtype=torch.bfloat16),
    "as_fp16": functools.partial(_rounded, dtype=torch.float16),
    "tanh": torch.tanh,
}


def _blocks(band: Band | None, query: Tensor, key: Tensor) -> BlockMask | None:
    if band is None or band.gap < math.inf:
        return None
    first, last, _ = band

    def is_inside(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (column - row >= first) & (column - row <= last)

    return create_block_mask(is_inside, None, None, query.shape[2], key.shape[2], query.device)


def _score_mod(function: Any, strides: Sequence[Sequence[int]], memories: Sequence[Tensor], like: Tensor) -> Any:
    """Returns the function as a graph, which takes a score, its four positions, and the memories."""
    score = types.FunctionType(function.fn.__code__, {"tl": _Language(like.device), **_HELPERS})

    def modified(scores: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor, *memories: Tensor) -> Tensor:
        start = row.new_zeros(())
        given = [item for one, own in zip(memories, strides, strict=True) for item in (_Pointer(one, start), *own)]
        place = (batch.long(), head.long(), row, column, None, False)
        scores = score(scores, score(None, given, *place), *place)
        # FlexAttention multiplies by log2(e), which would take the lowest finite fill to -inf.
        return torch.maximum(scores, scores * 0.5 - _HUGE)

    positions = [like.new_zeros((), dtype=torch.int32) for _ in range(4)]
    return make_fx(modified)(like.new_zeros((), dtype=torch.float32), *positions, *memories).forward


def _compile(score_mod: Any, scale: float, blocks: BlockMask | None) -> Callable[..., Tensor]:
    def attend(query: Tensor, key: Tensor, value: Tensor, *memories: Tensor) -> Tensor:
        def modified(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Any:
            return score if score_mod is None else score_mod(score.float(), batch, head, row, column, *memories)

        out: Any = flex_attention(query, key, value, modified, blocks, scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous().transpose(1, 2)  # type: ignore[no-any-return]

    # Dynamo keeps only a few variants of one code object.
    attend.__code__ = attend.__code__.replace(co_name=f"attend_{next(_numbers)}")
    return torch.compile(attend, fullgraph=True, dynamic=False, options=_OPTIONS)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    *,
    dtype: torch.dtype,
    function: Any = None,
    tensors: Sequence[Tensor] = (),
    band: Band | None = None,
) -> Tensor:
    """As `scored.attention`, for operands of one dtype. It skips keys only outside a band whose gap is infinite."""
    memories = [tensor.as_strided([reach(tensor) // tensor.itemsize], [1]) for tensor in tensors]
    layouts = ((tensor.device, tensor.dtype, tensor.shape, tensor.stride()) for tensor in (query, key, value, *tensors))
    call = (function, scoring.scale, band, *layouts)
    if call not in _known:
        score_mod = function and _score_mod(function, [tensor.stride() for tensor in tensors], memories, query)
        _known[call] = _compile(score_mod, scoring.scale, _blocks(band, query, key))
    with triton.knobs.language.scope(), torch.no_grad():
        triton.knobs.language.default_fp_fusion = False  # or a huge score would not cancel against itself as the peak
        return _known[call](query, key, value, *memories).to(dtype)
