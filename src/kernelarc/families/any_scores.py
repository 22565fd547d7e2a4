"""Attention with any steps on its scores, and FP32 attention, as one kernel that skips what a mask rules out.

Families apply in the order of their files, so this one has first choice among those for attention.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.codegen import score_function
from kernelarc.compiler.ir import Kernel, aten, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.passes.attention_operands import Heads, as_heads, shaped, with_factors_in_the_query
from kernelarc.compiler.patterns import softmax_chain
from kernelarc.compiler.patterns.score_masks import Guide, final_number, find_guide, on_four_axes, sizes_on_four_axes
from kernelarc.compiler.patterns.score_steps import ScoredAttention, ScoreStep, attention_at
from kernelarc.compiler.program import Program
from kernelarc.families.attention_calls import formula, is_quicker_on_the_library
from kernelarc.kernels.attention import scored_hopper, scored_tilings
from kernelarc.kernels.attention.scored import Band, Scoring
from kernelarc.kernels.attention.scored_hopper import Form
from kernelarc.ops import softmax_attention
from kernelarc.problem.recipe import Knobs

_ANY_FORM = Kernel("kernels.attention.scored", "attention", softmax_attention.SCORED_ATTENTION)
_WITH_WEIGHTS = Kernel("kernels.attention.scored", "attention_and_weights", softmax_attention.ATTENTION_AND_WEIGHTS)
_USUAL_FORM = Kernel("kernels.attention.scored_hopper", "attention", softmax_attention.CAPPED_ATTENTION)
_FIND_SPANS = Kernel("kernels.attention.scored_spans", "find_spans", softmax_attention.KEY_SPANS)
_TILING = ("block_q", "block_k", "stages")  # 0 leaves each to the cost model
_KNOBS: dict[str, list[Any]] = {
    "takes": ["usual", "all"],
    "kernel": ["best", "triton"],
    "roundings": [False, True],  # the scores are rounded wherever the reference rounds them
    "block_q": [0, 64, 128],
    "block_k": [0, 32, 64, 128],
    "stages": [0, 2, 3],
}
_LARGEST_SIZE = 256
_LARGEST_CAP = 1024  # it multiplies the error of the CUDA kernel's tanh
_MOST_KEYS = 1 << 24  # spans count them in FP32
_MOST_LOADED = 1 << 31  # elements of a bias
_FEW_SHARERS = 4
_FEW_KEYS = 128  # in which there is nothing to skip


class _Call(NamedTuple):
    found: ScoredAttention
    heads: Heads
    scale: float
    steps: list[ScoreStep]  # after that, and without a band that hides wholly
    band: Band | None
    keeps_roundings: bool
    guide: Guide | None  # of the step that `band` or the spans stand for

    @property
    def hidden_row(self) -> float:
        return 0.0 if self.found.is_call else math.nan

    @property
    def is_narrow(self) -> bool:
        """Whether each product is one product of 16-bit numbers."""
        query, key, values = map(value, self.heads)
        return self.found.rounds_weights and query.dtype == key.dtype == values.dtype != torch.float32


def _factor(steps: Sequence[ScoreStep]) -> float:
    return math.prod((step.number for step in steps if step.kind == "scale"), start=1.0)


def _read(program: Program, found: ScoredAttention, keeps_roundings: bool) -> _Call | None:
    scaled = with_factors_in_the_query(program, found)
    if not (scaled and (heads := as_heads(program, found, scaled[0]))):
        return None
    sizes = heads.sizes
    if max(value(one).shape[3] for one in heads) > _LARGEST_SIZE or max(sizes[2:]) > _MOST_KEYS:
        return None
    steps = scaled[1]
    # A mask without axes may lie on the host.
    if any(
        step.operand and not (value(step.operand).ndim and value(step.operand).numel() < _MOST_LOADED) for step in steps
    ):
        return None
    start = 0
    while (
        start < len(steps)
        and steps[start].kind == "scale"
        and not (keeps_roundings and steps[start].dtype.itemsize == 2)
    ):
        start += 1
    scale = _factor(steps[:start])
    steps = steps[start:]
    guide = None if found.is_causal else find_guide(program, steps, sizes)
    band = Band(-sizes[2], 0) if found.is_causal else guide and guide.band
    if guide and band and band.gap == math.inf:
        del steps[guide.index]
        guide = None
    elif guide and not band and sizes[3] <= _FEW_KEYS:
        guide = None
    return _Call(found, heads, scale, steps, band, keeps_roundings, guide)


def _usual_form(call: _Call) -> tuple[Form, ScoreStep | None] | None:
    """Returns what the CUDA kernel would do, and the step of its mask."""
    query, _, values = map(value, call.heads)
    if call.keeps_roundings or not call.is_narrow or _is_formula(call):
        return None
    if math.gcd(query.shape[3], values.shape[3]) % scored_hopper.UNIT:
        return None
    steps = call.steps
    kinds = [step.kind for step in steps if step.kind != "scale"]
    form = Form(call.scale * _factor(steps), hidden_row=call.hidden_row)
    if kinds[:1] == ["tanh"]:
        place = [step.kind for step in steps].index(kinds.pop(0))
        form = Form(call.scale * _factor(steps[:place]), _factor(steps[place:]), steps[place].dtype.itemsize == 2)
    if (form.cap or 0) > _LARGEST_CAP or kinds not in ([], ["add"], ["fill"], ["keep"]):
        return None
    if not kinds:
        return form, None
    rest = steps[[step.kind for step in steps].index(kinds[0]) :]
    mask = rest[0]
    shape = sizes_on_four_axes(mask, call.heads.sizes)
    dtypes = {step.dtype for step in rest}
    if mask.operand is None or shape is None or shape[3] == 1 or not dtypes <= {query.dtype, torch.float32}:
        return None
    if mask.kind != "add":
        return form._replace(fill=final_number(rest)), mask
    is_as_given = final_number(rest) == 1 and value(mask.operand).dtype == query.dtype
    return (form._replace(rounds=query.dtype in dtypes), mask) if is_as_given else None


def _sinks_by_head(program: Program, call: _Call) -> Node | None:
    """Returns them as a vector, if they differ in nothing else."""
    sinks = call.found.sinks
    while sinks and sinks.target is aten.expand.default:
        sinks = sinks.all_input_nodes[0]
    heads = call.heads.sizes[1]
    is_by_head = sinks and value(sinks).shape[-3:] == (heads, 1, 1) and value(sinks).numel() == heads
    return shaped(program, sinks, [heads]) if sinks and is_by_head else None


def _is_left_to_others(program: Program, call: _Call, has_cuda_kernel: bool) -> bool:
    """In 16 bits, the library is as quick without a mask or with a causal one, and other kernels are with few keys."""
    if call.keeps_roundings or not call.is_narrow:
        return False
    _, _, queries, keys = call.heads.sizes
    is_plain_band = call.band is None or (call.band.first <= 1 - queries and call.band.last in (0, keys - 1))
    masks = [step.operand for step in call.steps if step.operand]
    if call.found.is_call:
        return not (has_cuda_kernel and masks) or is_quicker_on_the_library(value(masks[0]), keys)
    chain = softmax_chain.match(call.found.result, may_be_capped=True)
    if chain is None or not is_plain_band:
        return False
    if chain.under_tanh is None and (not masks or softmax_chain.causal_fill(program, chain) is not None):
        return True
    return program.target.is_hopper and not has_cuda_kernel and len(chain.masks) <= 1 and not _is_formula(call)


def _is_formula(call: _Call) -> bool:
    """Whether the score function spares a bias that few heads share its trip through memory."""
    sizes = call.heads.sizes
    biases = [step.operand for step in call.steps if step.operand]
    large = [bias for bias in biases if value(bias).numel() * _FEW_SHARERS > math.prod(sizes)]
    return call.guide is None and not set(large) <= set(score_function.write(call.steps, sizes, None).tensors)


class _Rewriter:
    """Layers share their mask, or each makes the same one. So each mask is prepared once."""

    def __init__(self, program: Program, knobs: Knobs) -> None:
        self._program = program
        self._knobs = knobs
        self._made: dict[tuple[Any, ...], Node] = {}

    def _spans(self, call: _Call) -> Node | None:
        if call.guide is None:
            return None
        step = call.steps[call.guide.index]
        assert step.operand is not None
        shape = sizes_on_four_axes(step, call.heads.sizes) or []
        key = (formula(step.operand), step.kind, call.guide.factor, *shape)
        if key not in self._made:
            mask = on_four_axes(self._program, step, call.heads.sizes)
            if step.kind == "fill":
                mask = self._program.call(aten.logical_not.default, mask)
            like = value(mask).new_empty([*shape[:3], 4], dtype=torch.float32)
            self._made[key] = self._program.call(_FIND_SPANS, mask, call.guide.factor, like=like)
        return self._made[key]

    def _in_units(self, call: _Call, step: ScoreStep) -> Node:
        """Returns the mask as the copy engine reads it: in 16 bits, and with rows that start at multiples of 8."""
        assert step.operand is not None
        program = self._program
        dtype = value(call.heads.query).dtype
        key = (formula(step.operand), step.kind, dtype, str(sizes_on_four_axes(step, call.heads.sizes)))
        if key not in self._made:
            mask = on_four_axes(program, step, call.heads.sizes)
            mask = program.cast(program.call(aten.logical_not.default, mask) if step.kind == "keep" else mask, dtype)
            if spare := -value(mask).shape[3] % scored_hopper.UNIT:
                mask = program.call(aten.constant_pad_nd.default, mask, [0, spare])
            self._made[key] = mask
        return self._made[key]

    def _in_cuda(self, call: _Call, form: Form, mask: ScoreStep | None, like: torch.Tensor) -> Node:
        options = {
            "band": call.band if call.guide is None else None,
            "mask": mask and self._in_units(call, mask),
            "spans": self._spans(call),
            "sinks": _sinks_by_head(self._program, call),
        }
        given = {name: option for name, option in options.items() if option is not None}
        return self._program.call(_USUAL_FORM, *call.heads, form, like=like, **given)

    def _in_triton(self, call: _Call, like: torch.Tensor) -> list[Node]:
        program = self._program
        sizes = call.heads.sizes
        options: dict[str, Any] = {"band": call.band, "spans": None if call.band else self._spans(call)}
        if call.found.sinks:
            options["sinks"] = shaped(program, call.found.sinks, sizes[:3])
        scale = call.scale
        tiles = 0
        if all(step.kind == "scale" and not (call.keeps_roundings and step.dtype.itemsize == 2) for step in call.steps):
            scale *= _factor(call.steps)
        else:
            function = score_function.write(call.steps, sizes, call.guide and call.guide.index, call.keeps_roundings)
            options |= {"function": function.carried(program), "tensors": function.tensors}
            tiles = function.tiles
        guide = call.guide and call.steps[call.guide.index]
        is_biased = any(step.kind not in ("scale", "tanh") for step in call.steps if step is not guide)
        scoring = Scoring(
            scale, call.scale * _factor(call.steps), is_biased, call.found.rounds_weights, call.hidden_row
        )
        tiling = scored_tilings.choose(*map(value, call.heads), call.is_narrow, tiles, program.target.shared_memory)
        tiling = tiling._replace(**{name: self._knobs[name] for name in _TILING if self._knobs[name]})
        given = {name: option for name, option in options.items() if option is not None}
        given |= {"dtype": like.dtype, "tiling": tiling}
        if (returned := call.found.returned) is None:
            return [program.call(_ANY_FORM, *call.heads, scoring, like=like, **given)]
        likes: Any = [like, value(returned).new_empty(sizes)]
        both = program.call(_WITH_WEIGHTS, *call.heads, scoring, weights_dtype=likes[1].dtype, like=likes, **given)
        return [program.call(operator.getitem, both, index, like=likes[index]) for index in range(2)]

    def results(self, found: ScoredAttention) -> list[Node]:
        """Returns the attention, and then any weights, each with four axes. Nothing if it is left as it is."""
        program = self._program
        # Returned weights show each score's rounding, which their sum with the values would average out.
        keeps_roundings = bool(self._knobs["roundings"] or found.returned) and not found.is_call
        if (found.returned and program.saved_outputs) or not (call := _read(program, found, keeps_roundings)):
            return []
        batch, heads, queries, _ = call.heads.sizes
        result = value(found.result)
        usual = _usual_form(call) if program.target.is_hopper and self._knobs["kernel"] != "triton" else None
        is_filling = queries * (heads // value(call.heads.key).shape[1]) >= scored_hopper.FEWEST_ROWS
        if not is_filling or result.itemsize > 2 or (found.sinks and not _sinks_by_head(program, call)):
            usual = None
        if self._knobs["takes"] == "usual" and _is_left_to_others(program, call, usual is not None):
            return []
        like = result.new_empty([batch, queries, heads, result.shape[-1]]).transpose(1, 2)
        return [self._in_cuda(call, *usual, like)] if usual else self._in_triton(call, like)


def _replace(program: Program, old: Node, new: Node) -> None:
    """Weights may have been cast or reshaped for the caller before the values were there."""
    early = []
    waiting = [old]
    while waiting:
        waiting = [user for node in waiting for user in node.users if user < new]
        early += waiting
    for user in sorted(early, reverse=True):
        new.append(user)
    program.replace(old, new)


def _use_kernels(program: Program, knobs: Knobs) -> bool:
    rewriter = _Rewriter(program, knobs)
    changed = False
    for node in program.nodes:
        if not (found := attention_at(node)):
            continue
        with program.before(node):
            pairs = zip((node, found.returned), rewriter.results(found), strict=False)
            results = [(old, shaped(program, new, value(old).shape)) for old, new in pairs if old]
        for old, new in results:
            _replace(program, old, new)
            changed = True
    program.prune()
    return changed


def _priors(_: Sequence[Program]) -> list[Knobs]:
    usual = {name: values[0] for name, values in _KNOBS.items()}
    return [usual, usual | {"takes": "all"}, usual | {"roundings": True}, usual | {"takes": "all", "kernel": "triton"}]


SCORED_ATTENTION = Move(
    "scored_attention",
    "attention with any biases, windows, caps and sinks, or in FP32, as one kernel on the tensor cores",
    _use_kernels,
    runs_on=lambda target: target.has_bf16_cores,
    knobs=lambda _: _KNOBS,
    priors=_priors,
    phase=Phase.ATTENTION,
    strategy="architecture-native",
)
