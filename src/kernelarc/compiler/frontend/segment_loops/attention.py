"""The steps that make a formula of pairs, take one, or end one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelarc.compiler.frontend.expert_loops.tape import NotALoop
from kernelarc.compiler.frontend.segment_loops import pairs as formulas
from kernelarc.compiler.frontend.segment_loops.bands import Band, Mask
from kernelarc.compiler.frontend.segment_loops.pairs import Kind, Pairs
from kernelarc.compiler.frontend.segment_loops.products import Kernels, for_each_query, scores_of
from kernelarc.compiler.frontend.segment_loops.rows import CONTRACTIONS, Labels, labels_of
from kernelarc.compiler.frontend.segment_loops.tape import Step, Value, number_in

SDPA = "scaled_dot_product_attention"


def _aligned(value: Value, result: Value) -> list[int]:
    """Returns its ragged axes among those of a result that it is broadcast to."""
    return [axis + result.like.ndim - value.like.ndim for axis in value.axes]


def _heads(value: Value, rank: int) -> list[int]:
    return [1] * (rank - value.like.ndim) + [1 if at in value.axes else size for at, size in enumerate(value.shape)]


def _like_queries(numbers: Tensor, result: Value) -> Tensor:
    """From [queries, heads] to the shape and dtype of `result`."""
    shape = result.shape
    axis = next(iter(result.axes))
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
    return numbers.reshape(shape.pop(axis), *shape).permute(order).to(result.like.dtype)


class Attention:
    def __init__(self, held: Callable[[Value], Any], kernels: Kernels) -> None:
        """`held` gives a value as a tensor of all rows, a formula or a mask."""
        self._held = held
        self._kernels = kernels

    def take(self, step: Step) -> tuple[Tensor | Pairs, float | None]:
        """Returns a step's first result. With rows comes what they hold where there is no key, if that is known."""
        if step.name == SDPA:
            return self._fused(step), 0.0
        if step.name in CONTRACTIONS:
            return self._product(step), 0.0
        if step.name == "_softmax_backward_data":
            return self._softmax_gradient(step), None
        source = next((one for one in step.operands if isinstance(self._held(one), Pairs)), None)
        if source is None:
            raise NotALoop(f"its {step.name} mixes the rows of a segment")
        pairs = self._held(source)
        result = step.results[0]
        if scores := self._log_sum_exp_of(step, pairs):
            return _like_queries(self._kernels.lse(scores), result), -math.inf
        if step.name == "sum" and pairs.kind is Kind.WEIGHTS:
            pairs = pairs.with_keys_along(source, step.arguments.get("dim"))
            return _like_queries(self._kernels.row_sums(pairs), result), None
        found = formulas.laid_out(step, pairs) if source is step.operands[0] else None
        found = found or formulas.transformed(step, pairs) or self._pointwise(step, source)
        if found is None:
            raise NotALoop(f"it calls {step.name} on a segment's scores")
        return found, None

    def _log_sum_exp_of(self, step: Step, pairs: Pairs) -> formulas.Scores | None:
        if step.name == "logsumexp" and pairs.is_plain_scores:
            return pairs.with_keys_along(step.operands[0], step.arguments["dim"]).scores
        if step.name != "add" or step.arguments["alpha"] != 1:
            return None
        terms = [self._held(one) for one in step.operands if one.shape == step.results[0].shape]
        kinds = {term.kind for term in terms if isinstance(term, Pairs) and term.scores is pairs.scores}
        return pairs.scores if kinds == {Kind.PEAK, Kind.LOG_TOTAL} else None

    def _product(self, step: Step) -> Tensor | Pairs:
        labels = labels_of(step)
        values = step.operands
        if isinstance(self._held(values[1]), Pairs):
            labels = Labels(labels.right, labels.left, labels.result)
            values.reverse()
        left, right = map(self._held, values)
        ragged = [len(value.axes) for value in (*values, *step.results)]
        if isinstance(left, Tensor) and ragged == [1, 1, 2]:
            return scores_of(labels, values, [left, right])
        if isinstance(left, Pairs) and isinstance(right, Tensor) and ragged == [2, 1, 1]:
            return self._kernels.weighted(labels, left, values, right, step.results[0].like.dtype)
        raise NotALoop(f"its {step.name} mixes the rows of a segment")

    def _pointwise(self, step: Step, source: Value) -> Pairs | None:
        result = step.results[0]
        rank = result.like.ndim
        pairs: Pairs = self._held(source)
        arguments = step.arguments
        others = [one for one in step.operands if one is not source and number_in(one) is None]
        if len(others) > 1 or arguments.get("alpha", 1) != 1 or arguments.get("rounding_mode"):
            return None
        if len(source.axes) != 2 or math.prod(_heads(source, rank)) != math.prod(_heads(result, rank)):
            return None
        if not others:
            return self._scaled(step, source)
        other = self._held(others[0])
        axes = _aligned(others[0], result)
        if isinstance(other, Mask):
            return formulas.masked(step, pairs, source, other)
        if step.name == "mul" and others[0].like.ndim == 0 and pairs.is_a_product:
            return replace(pairs, scores=replace(pairs.scores, q=pairs.scores.q.float() * other))
        if isinstance(other, Pairs) and _heads(others[0], rank) != _heads(source, rank):
            return None
        if isinstance(other, Pairs) and len(axes) == 2:
            return formulas.combined(step.name, pairs, other) if step.name in ("mul", "sub") else None
        if pairs.is_a_product and axes == [pairs.axes_in(result)[1]]:
            pairs = pairs.swapped()
        if axes != [pairs.axes_in(result)[0]] or (step.name != "mul" and arguments.get("self") is not source):
            return None
        if isinstance(other, Pairs):
            return formulas.combined(step.name, pairs, other)
        return formulas.with_numbers(step.name, pairs, for_each_query(other, result.shape, pairs, result))

    def _softmax_gradient(self, step: Step) -> Pairs:
        products, weights = map(self._held, step.operands)
        are_formulas = isinstance(products, Pairs) and isinstance(weights, Pairs)
        found = formulas.combined("mul", weights, products) if are_formulas else None
        if not (found and found.products):
            raise NotALoop("it differentiates another softmax than that of its scores")
        found.with_keys_along(step.operands[1], step.arguments["dim"])  # which raises if it is along the queries
        return replace(found, products=replace(found.products, shift=self._kernels.row_sums(found)))

    def _scaled(self, step: Step, source: Value) -> Pairs | None:
        is_first = step.arguments.get("self") is source
        number = number_in(step.arguments.get("other" if is_first else "self"))
        if number is None or not (step.name == "mul" or (step.name == "div" and is_first and number)):
            return None
        return formulas.scaled(self._held(source), number if step.name == "mul" else 1 / number)

    def _fused(self, step: Step) -> Tensor:
        arguments = step.arguments
        values = step.operands[:3]
        q, k, v = map(self._held, values)
        rank = values[0].like.ndim
        if arguments["dropout_p"] or any([*one.axes] != [rank - 2] or one.like.ndim != rank for one in values):
            raise NotALoop("its attention drops weights, or is not along the segment")
        if arguments["enable_gqa"]:
            k, v = (tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3) for tensor in (k, v))
        batch = list(map(str, range(rank - 2)))
        pairs = scores_of(Labels([*batch, "q", "d"], [*batch, "k", "d"], [*batch, "q", "k"]), values[:2], [q, k])
        scale = q.shape[-1] ** -0.5 if arguments["scale"] is None else arguments["scale"]
        found = formulas.scaled(pairs, scale)
        if found and arguments["is_causal"]:
            found = formulas.hidden(found, Band(after=0, from_start=True), -math.inf)
        if found and (given := arguments["attn_mask"]) is not None:
            mask = self._held(given)
            is_flags = given.like.dtype == torch.bool
            is_a_band = isinstance(mask, Mask) and mask.inside == is_flags
            found = formulas.hidden(found, mask.band, -math.inf if is_flags else mask.outside) if is_a_band else None
        if found is None:
            raise NotALoop("its mask is neither causal nor a window")
        result = step.results[0]
        tables = {rank - 2: found.scores.q_table, rank - 1: found.scores.k_table}
        values = [Value(step, result.like, 0, tables), values[2]]  # the first stands for the weights' shape alone
        labels = Labels([*batch, "q", "k"], [*batch, "k", "d"], [*batch, "q", "d"])
        return self._kernels.weighted(labels, replace(found, kind=Kind.WEIGHTS), values, v, result.like.dtype)
