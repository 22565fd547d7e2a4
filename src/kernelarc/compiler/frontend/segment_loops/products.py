"""The products that make scores from rows, and those that make rows of them again, as calls of the ragged kernels."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.tape import NotALoop
from kernelarc.compiler.frontend.segment_loops.pairs import Kind, Pairs, Scores
from kernelarc.compiler.frontend.segment_loops.rows import Labels
from kernelarc.compiler.frontend.segment_loops.tape import Table, Value
from kernelarc.ops.ragged import RAGGED_ATTENTION, RAGGED_SUMS


def _with_heads(rows: Tensor, heads: int) -> Tensor:
    return rows if rows.shape[1] == heads else rows.repeat_interleave(heads // rows.shape[1], 1)


def _reshaped(tensor: Tensor, shape: list[int]) -> Tensor:
    return tensor if list(tensor.shape) == shape else tensor.reshape(shape)


def _as_heads(tensor: Tensor, labels: list[str], token: str, heads: dict[str, int], features: list[str]) -> Tensor:
    """Returns it as [tokens, heads, size]. If it lacks the last axes of `heads`, groups share each of its heads."""
    sizes = dict(zip(labels, tensor.shape, strict=True))
    if not {token, *features} <= sizes.keys() <= {token, *heads, *features}:
        raise NotALoop("it sums over an axis that only one operand has")
    kept = list(heads)
    while kept and sizes.get(kept[-1], 1) == 1:
        kept.pop()
    rows = tensor.permute([labels.index(label) for label in (token, *heads, *features) if label in sizes])
    size = math.prod(sizes[label] for label in features)
    if any(sizes.get(label, 1) != heads[label] for label in kept):
        rows = rows.reshape(len(rows), *(sizes.get(label, 1) for label in kept), size)
        rows = rows.expand(len(rows), *(heads[label] for label in kept), size)
    return _reshaped(rows, [len(rows), math.prod(heads[label] for label in kept), size])


def _laid_out(rows: Tensor, sizes: dict[str, int], labels: list[str], dtype: torch.dtype) -> Tensor:
    """From [tokens, heads, size], whose axes are those of `sizes`, to the axes of `labels`. Others are summed over."""
    rows = _reshaped(rows, list(sizes.values()))
    if summed := [axis for axis, label in enumerate(sizes) if label not in labels]:
        rows = rows.sum(summed)
    left = [label for label in sizes if label in labels]
    return rows.permute([left.index(label) for label in labels]).to(dtype)


def scores_of(labels: Labels, values: list[Value], tensors: list[Tensor]) -> Pairs:
    """Returns the product of two operands of rows, over their features."""
    tokens = [axes[next(iter(value.axes))] for axes, value in zip(labels, values, strict=False)]
    sizes: dict[str, int] = {}
    for axes, tensor in zip(labels, tensors, strict=False):
        sizes |= {label: max(size, sizes.get(label, 1)) for label, size in zip(axes, tensor.shape, strict=True)}
    heads = {label: sizes[label] for label in labels.result if label not in tokens}
    features = [label for label in labels.left if label not in labels.result]
    q, k = (_as_heads(tensors[side], labels[side], tokens[side], heads, features) for side in (0, 1))
    if q.shape[2] != k.shape[2]:
        raise NotALoop("its product broadcasts a summed axis")
    q_table, k_table = (next(iter(value.axes.values())) for value in values)
    is_turned = labels.result.index(tokens[0]) > labels.result.index(tokens[1])
    return Pairs(Kind.SCORES, Scores(q, k, q_table, k_table, math.prod(heads.values())), is_turned)


def for_each_query(rows: Tensor, shape: list[int], pairs: Pairs, value: Value) -> Tensor:
    """Returns what broadcasts along the keys of `value` as [queries, heads]."""
    queries, keys = pairs.axes_in(value)
    sizes = [1 if axis == keys else size for axis, size in enumerate(shape)]
    order = [queries, *(axis for axis in range(len(sizes)) if axis != queries)]
    return rows.expand(sizes).permute(order).reshape(sizes[queries], -1).float()


class Kernels:
    """Makes each call of the attention kernel once."""

    def __init__(self, offsets_of: Callable[[Table], Tensor]) -> None:
        self._offsets_of = offsets_of
        self._attended: dict[Scores, dict[Hashable, tuple[Tensor, Tensor, Tensor]]] = {}

    def _offsets(self, scores: Scores) -> tuple[Tensor, Tensor]:
        return self._offsets_of(scores.q_table), self._offsets_of(scores.k_table)

    def _attention(self, scores: Scores, v: Tensor, in_fp32: bool) -> tuple[Tensor, Tensor]:
        in_fp32 |= v.itemsize > 2 or v.dtype != scores.q.dtype
        calls = self._attended.setdefault(scores, {})
        place = (v.untyped_storage()._cdata, v.storage_offset(), v.shape, v.stride(), in_fp32)
        if place not in calls:
            shared = math.lcm(scores.k.shape[1], v.shape[1])
            operands = _with_heads(scores.q, scores.heads), _with_heads(scores.k, shared), _with_heads(v, shared)
            out, lse = RAGGED_ATTENTION(*operands, *self._offsets(scores), scores.scale, *scores.band, in_fp32=in_fp32)
            calls[place] = (out, lse, v)  # while `v` lives, no other tensor has its place
        return calls[place][:2]

    def lse(self, scores: Scores) -> Tensor:
        """Where no call has given it yet, the keys stand in for the values."""
        if calls := self._attended.get(scores):
            return next(iter(calls.values()))[1]
        return self._attention(scores, scores.k, in_fp32=False)[1]

    def _sums(self, weights: Pairs, x: Tensor, over_queries: bool, in_fp32: bool) -> Tensor:
        scores = weights.scores
        products = weights.products
        if not (over_queries or products) and weights.shift is None:
            out = self._attention(scores, x, in_fp32)[0]
            return out if weights.factor == 1 else out * weights.factor
        lse = self.lse(scores) if weights.shift is None else weights.shift
        factor = weights.factor
        more: tuple[Tensor | None, ...] = (None, None, None)
        if products:
            if not products.scores.scale:
                raise NotALoop("it scales a gradient by zero")
            delta = torch.zeros_like(lse) if products.shift is None else products.shift
            delta = delta if products.scores.scale == 1 else delta / products.scores.scale
            more = (products.scores.q, products.scores.k, delta)
            factor *= products.scores.scale
        operands = (_with_heads(scores.q, scores.heads), scores.k, x, *self._offsets(scores), lse, *more)
        sums: Tensor = RAGGED_SUMS(*operands, scores.scale, *scores.band, factor, over_queries)
        return sums

    def row_sums(self, weights: Pairs) -> Tensor:
        """Of weights times `grad @ v'`, as [queries, heads]. Each is the product of `grad` and attention's output."""
        if weights.products is None or not weights.products.is_plain_scores:
            raise NotALoop("it adds up its weights")
        products = weights.products.scores
        alone = replace(weights, products=None, factor=weights.factor * products.scale)
        out = self._sums(alone, products.k, over_queries=False, in_fp32=True)
        return (out * _with_heads(products.q, products.heads)).sum(2)

    def weighted(self, labels: Labels, weights: Pairs, values: list[Value], x: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the product of weights, on the left, and rows."""
        queries, keys = (labels.left[axis] for axis in weights.axes_in(values[0]))
        token = labels.right[next(iter(values[1].axes))]
        kept = keys if token == queries else queries
        if weights.kind is not Kind.WEIGHTS or token not in (queries, keys) or token in labels.result:
            raise NotALoop("it multiplies scores that are no softmax")
        sizes = dict(zip(labels.left, values[0].shape, strict=True))
        heads = {label: size for label, size in sizes.items() if label not in (queries, keys)}
        features = {label: size for label, size in zip(labels.right, x.shape, strict=True) if label not in sizes}
        if kept not in labels.result or any(
            size > sizes.get(label, size) for label, size in zip(labels.right, x.shape, strict=True)
        ):
            raise NotALoop("it shares weights between heads")
        rows = _as_heads(x, labels.right, token, heads, list(features))
        sums = self._sums(weights, rows, over_queries=token == queries, in_fp32=False)
        return _laid_out(sums, {kept: len(sums), **heads, **features}, labels.result, dtype)
