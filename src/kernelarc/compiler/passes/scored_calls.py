"""Attention as the call of a kernel: its heads, the steps that are left for its scores, and the keys to skip."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.codegen import score_function
from kernelarc.compiler.ir import aten, value
from kernelarc.compiler.passes.attention_operands import Heads, as_heads, with_factors_in_the_query
from kernelarc.compiler.patterns.heads import narrowing_of
from kernelarc.compiler.patterns.score_masks import Guide, find_guide, sizes_on_four_axes
from kernelarc.compiler.patterns.score_steps import ScoredAttention, ScoreStep, factor_of, final_number
from kernelarc.compiler.program import Program
from kernelarc.kernels.attention import scored_hopper
from kernelarc.kernels.attention.scored_hopper import Form
from kernelarc.kernels.attention.scored_spans import Band

_LARGEST_SIZE = 256
_SMALLEST_FLEX_SIZE = 16
_LARGEST_CAP = 1024  # it multiplies the error of the CUDA kernel's tanh
_MOST_KEYS = 1 << 24  # spans count them in FP32
_MOST_LOADED = 1 << 31  # elements of a bias
_FEW_SHARERS = 4  # heads, over the whole batch
_FEW_KEYS = 128  # in which there is nothing to skip
_RESIDENT_QUERIES = 1 << 14


class Call(NamedTuple):
    found: ScoredAttention
    heads: Heads
    scale: float
    steps: list[ScoreStep]  # after that, and without a band that hides wholly
    band: Band | None
    guide: Guide | None  # of the step that `band` or the spans stand for
    keeps_roundings: bool
    narrowing: Node | None  # the cast that takes an FP32 result back to its operands' 16 bits

    @property
    def dtype(self) -> torch.dtype:
        return value(self.narrowing or self.found.result).dtype

    @property
    def hidden_row(self) -> float:
        return 0.0 if self.found.is_call else math.nan

    @property
    def rounds_weights(self) -> bool:
        """The reference's are rounded, or else its result is, by more than that would change it."""
        return self.found.rounds_weights or self.narrowing is not None

    @property
    def is_narrow(self) -> bool:
        """Whether each product is one product of 16-bit numbers."""
        query, key, values = map(value, self.heads)
        return self.rounds_weights and query.dtype == key.dtype == values.dtype != torch.float32

    @property
    def suits_our_kernels(self) -> bool:
        return max(value(one).shape[3] for one in self.heads) <= _LARGEST_SIZE

    @property
    def suits_flex(self) -> bool:
        operands = list(map(value, self.heads))
        is_plain = self.is_narrow or all(one.dtype == torch.float32 for one in operands)
        fits = min(one.shape[3] for one in operands) >= _SMALLEST_FLEX_SIZE
        return is_plain and fits and not (self.found.sinks or self.found.returned)

    @property
    def slope(self) -> float:
        return self.scale * factor_of(self.steps)

    @property
    def is_biased(self) -> bool:
        others = [step for index, step in enumerate(self.steps) if not (self.guide and index == self.guide.step)]
        return any(step.kind not in ("scale", "tanh") for step in others)

    @property
    def has_formula(self) -> bool:
        """Whether the score function spares a bias that few heads share its trip through memory."""
        sizes = self.heads.sizes
        biases = [step.operand for step in self.steps if step.operand]
        large = {bias for bias in biases if value(bias).numel() * _FEW_SHARERS > math.prod(sizes)}
        return self.guide is None and not large <= set(score_function.write(self.steps, sizes, None).tensors)

    @property
    def sinks_by_head(self) -> Node | None:
        """The sinks from before they were expanded, if they differ only from head to head."""
        sinks = self.found.sinks
        while sinks and sinks.target is aten.expand.default:
            sinks = sinks.all_input_nodes[0]
        heads = self.heads.sizes[1]
        return sinks if sinks and value(sinks).shape[-3:] == (heads, 1, 1) and value(sinks).numel() == heads else None


def repays_spans(sizes: Sequence[int]) -> bool:
    """Finding them takes launches. While the card holds all queries at once, the one that sees most sets the time."""
    return sizes[3] > (_FEW_KEYS if math.prod(sizes[:3]) > _RESIDENT_QUERIES else 4 * _FEW_KEYS)


def _fits(heads: Heads, steps: Sequence[ScoreStep]) -> bool:
    """A mask without axes may lie on the host."""
    masks = [value(step.operand) for step in steps if step.operand]
    if not all(mask.ndim and mask.numel() < _MOST_LOADED and mask.dtype != torch.float64 for mask in masks):
        return False
    return max(heads.sizes[2:]) <= _MOST_KEYS


def as_call(program: Program, found: ScoredAttention, keeps_roundings: bool) -> Call | None:
    """It may add calls that nothing needs."""
    query, steps = with_factors_in_the_query(program, found) or (None, [])
    heads = as_heads(program, found, query) if query else None
    if heads is None or not _fits(heads, steps):
        return None
    narrowing = narrowing_of(found.result)
    if keeps_roundings or (narrowing and value(narrowing).dtype != value(heads.values).dtype):
        narrowing = None
    keeps_roundings &= any(step.dtype.itemsize == 2 for step in steps)

    def only_scales(step: ScoreStep) -> bool:
        return step.kind == "scale" and not (keeps_roundings and step.dtype.itemsize == 2)

    guide = None if found.is_causal else find_guide(program, steps, heads.sizes)
    band = guide.band if guide else Band(-heads.sizes[2], 0) if found.is_causal else None
    if guide and band and band.gap == math.inf:
        del steps[guide.step]
        guide = None
    elif not band and not repays_spans(heads.sizes):
        guide = None
    first = list(itertools.takewhile(only_scales, steps))
    guide = guide and guide._replace(step=guide.step - len(first))
    return Call(found, heads, factor_of(first), steps[len(first) :], band, guide, keeps_roundings, narrowing)


def _suits_cuda(call: Call) -> bool:
    query, key, values = map(value, call.heads)
    if call.keeps_roundings or call.found.returned or not call.is_narrow or call.dtype != query.dtype:
        return False
    is_filling = query.shape[2] * query.shape[1] // key.shape[1] >= scored_hopper.FEWEST_ROWS
    is_in_units = math.gcd(query.shape[3], values.shape[3]) % scored_hopper.UNIT == 0
    return is_filling and is_in_units and bool(call.sinks_by_head or not call.found.sinks) and not call.has_formula


def usual_form(call: Call) -> tuple[Form, ScoreStep | None] | None:
    """Returns what the CUDA kernel would do, and the step of its mask."""
    steps = call.steps
    places = [index for index, step in enumerate(steps) if step.kind != "scale"]
    form = Form(call.slope, hidden_row=call.hidden_row)
    if places and steps[places[0]].kind == "tanh":
        cap = places.pop(0)
        form = Form(call.scale * factor_of(steps[:cap]), factor_of(steps[cap:]), steps[cap].dtype.itemsize == 2)
    if len(places) > 1 or (form.cap or 0) > _LARGEST_CAP or not _suits_cuda(call):
        return None
    if not places:
        return form, None
    rest = steps[places[0] :]
    mask = rest[0]
    shape = sizes_on_four_axes(mask, call.heads.sizes) if mask.operand else None
    dtypes = {step.dtype for step in rest}
    if mask.operand is None or shape is None or shape[3] == 1 or not dtypes <= {call.dtype, torch.float32}:
        return None
    if mask.kind != "add":
        return form._replace(fill=final_number(rest)), mask
    is_as_given = final_number(rest) == 1 and value(mask.operand).dtype == call.dtype
    return (form._replace(rounds=call.dtype in dtypes), mask) if is_as_given else None
