"""Attention with any steps on its scores, and FP32 attention, as one kernel that skips what a mask rules out.

Families apply in the order of their files, so this one has first choice among those for attention.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.codegen import score_function
from kernelarc.compiler.ir import Kernel, aten, tensor_argument, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.passes.attention_operands import shaped
from kernelarc.compiler.passes.scored_calls import Call, as_call, repays_spans, usual_form
from kernelarc.compiler.patterns import softmax_chain
from kernelarc.compiler.patterns.heads import before_widening
from kernelarc.compiler.patterns.score_masks import on_four_axes, sizes_on_four_axes
from kernelarc.compiler.patterns.score_steps import ScoredAttention, ScoreStep, attention_at
from kernelarc.compiler.program import Program
from kernelarc.families.attention_calls import formula, is_quicker_on_the_library
from kernelarc.kernels.attention import scored_hopper, scored_tilings
from kernelarc.kernels.attention.scored import Scoring
from kernelarc.kernels.attention.scored_hopper import Form
from kernelarc.ops import softmax_attention
from kernelarc.problem.recipe import Knobs

_ANY_FORM = Kernel("kernels.attention.scored", "attention", softmax_attention.SCORED_ATTENTION)
_WITH_WEIGHTS = Kernel("kernels.attention.scored", "attention_and_weights", softmax_attention.ATTENTION_AND_WEIGHTS)
_USUAL_FORM = Kernel("kernels.attention.scored_hopper", "attention", softmax_attention.CAPPED_ATTENTION)
_FLEX = Kernel("kernels.attention.scored_flex", "attention", softmax_attention.SCORED_ATTENTION)
_FIND_SPANS = Kernel("kernels.attention.scored_spans", "find_spans", softmax_attention.KEY_SPANS)
_NARROW_HEAD = 64
_TILING = ("block_q", "block_k", "stages")  # 0 leaves each to the cost model
_KNOBS: dict[str, list[Any]] = {
    "takes": ["usual", "all"],
    "kernel": ["best", "triton", "flex"],
    "roundings": [False, True],  # the scores are rounded wherever the reference rounds them
    "block_q": [0, 64, 128],
    "block_k": [0, 32, 64, 128],
    "stages": [0, 2, 3],
}


def _is_left_to_others(program: Program, call: Call, has_cuda_kernel: bool) -> bool:
    """In 16 bits, the library is as quick without a mask or with a causal one, and other kernels are with few keys."""
    if not call.suits_our_kernels:
        return True
    if call.keeps_roundings or call.narrowing or not call.is_narrow:
        return False
    _, _, queries, keys = call.heads.sizes
    masks = [step.operand for step in call.steps if step.operand]
    if call.found.is_call:
        return not (has_cuda_kernel and masks) or is_quicker_on_the_library(value(masks[0]), keys)
    chain = softmax_chain.match(call.found.result, may_be_capped=True)
    is_plain_band = call.band is None or call.band.is_causal(queries) or call.band.is_whole(queries, keys)
    if chain and not program.target.is_hopper:
        return chain.under_tanh is None
    if chain is None or not is_plain_band:
        return False
    if chain.under_tanh is None and not masks:
        return True
    if chain.under_tanh is None and softmax_chain.causal_fill(program, chain) is not None:
        # A finite fill costs the library's kernel a repair, which outweighs its lead only on wide heads.
        return not has_cuda_kernel or value(call.heads.query).shape[3] <= _NARROW_HEAD
    return not has_cuda_kernel and len(chain.masks) <= 1 and not call.has_formula


class _Rewriter:
    """Layers share their mask, or each makes the same one. So each mask is prepared once."""

    def __init__(self, program: Program, knobs: Knobs) -> None:
        self._program = program
        self._knobs = knobs
        self._made: dict[tuple[Any, ...], Node] = {}

    def _spans(self, call: Call) -> Node | None:
        if call.guide is None:
            return None
        step = call.steps[call.guide.step]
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

    def _in_units(self, call: Call, step: ScoreStep) -> Node:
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

    def _in_cuda(self, call: Call, form: Form, mask: ScoreStep | None, like: torch.Tensor) -> Node:
        sinks = call.sinks_by_head
        options = {
            "band": call.band if call.guide is None else None,
            "mask": mask and self._in_units(call, mask),
            "spans": self._spans(call) if repays_spans(call.heads.sizes) else None,
            "sinks": sinks and shaped(self._program, sinks, call.heads.sizes[1:2]),
        }
        given = {name: option for name, option in options.items() if option is not None}
        return self._program.call(_USUAL_FORM, *call.heads, form, like=like, **given)

    def _scoring(self, call: Call) -> tuple[dict[str, Any], int]:
        """Returns what the Triton kernel and FlexAttention both take, and the bytes that are loaded for each score."""
        scoring = Scoring(call.scale, call.slope, call.is_biased, call.rounds_weights, call.hidden_row)
        given: dict[str, Any] = {"scoring": scoring, "dtype": call.dtype}
        if call.band:
            given["band"] = call.band
        if not call.steps:
            return given, 0
        guide = call.guide and call.guide.step
        function = score_function.write(call.steps, call.heads.sizes, guide, call.keeps_roundings)
        tensors = [self._along_the_keys(tensor, call.heads.sizes) for tensor in function.tensors]
        return given | {"function": function.carried(self._program), "tensors": tensors}, function.tiles

    def _along_the_keys(self, bias: Node, sizes: Sequence[int]) -> Node:
        """One that was looked up in a table has its heads innermost, and each load would fetch them all."""
        if value(bias).shape[-2:] != sizes[2:] or value(bias).stride(-1) <= 1:
            return bias
        if (bias,) not in self._made:
            self._made[bias,] = self._program.call(aten.contiguous.default, bias)
        return self._made[bias,]

    def _in_triton(self, call: Call, like: torch.Tensor) -> list[Node]:
        program = self._program
        sizes = call.heads.sizes
        given, tiles = self._scoring(call)
        if call.guide and not call.band:
            given["spans"] = self._spans(call)
        if call.found.sinks:
            given["sinks"] = shaped(program, call.found.sinks, sizes[:3])
        query, key, values = map(value, call.heads)
        tiling = scored_tilings.choose(query, key, values, call.is_narrow, tiles, program.target.shared_memory)
        chosen: dict[str, Any] = {name: self._knobs[name] for name in _TILING if self._knobs[name]}
        given["tiling"] = tiling._replace(**chosen)
        if (returned := call.found.returned) is None:
            return [program.call(_ANY_FORM, *call.heads, like=like, **given)]
        likes: Any = [like, value(returned).new_empty(sizes)]
        both = program.call(_WITH_WEIGHTS, *call.heads, weights_dtype=likes[1].dtype, like=likes, **given)
        return [program.call(operator.getitem, both, index, like=likes[index]) for index in range(2)]

    def _results(self, call: Call) -> list[Node]:
        """Returns the attention, and then any weights, each with four axes. Nothing if it is left as it is."""
        program = self._program
        kernel = self._knobs["kernel"] if call.suits_our_kernels else "flex"
        usual = usual_form(call) if program.target.is_hopper else None
        if self._knobs["takes"] == "usual" and _is_left_to_others(program, call, usual is not None):
            return []
        batch, heads, queries, _ = call.heads.sizes
        result = value(call.found.result)
        like = result.new_empty([batch, queries, heads, result.shape[-1]], dtype=call.dtype).transpose(1, 2)
        if kernel == "flex" and call.suits_flex:
            return [program.call(_FLEX, *call.heads, like=like, **self._scoring(call)[0])]
        if not call.suits_our_kernels:
            return []
        return [self._in_cuda(call, *usual, like)] if usual and kernel == "best" else self._in_triton(call, like)

    def rewrite(self, found: ScoredAttention) -> bool:
        program = self._program
        if found.returned and program.saved_outputs:
            return False
        # Returned weights show each score's rounding, which their sum with the values would average out.
        keeps_roundings = bool(self._knobs["roundings"] or found.returned)
        with program.before(found.result):
            if not (call := as_call(program, found, keeps_roundings)):
                return False
            pairs = zip((found.result, found.returned), self._results(call), strict=False)
            results = [(old, shaped(program, new, value(old).shape)) for old, new in pairs if old]
            results = [(old, program.cast(new, value(old).dtype)) for old, new in results]
        for old, new in results:
            _replace(program, old, new)
        if call.narrowing:
            with program.before(call.narrowing):
                narrow = before_widening(program, tensor_argument(call.narrowing, 0))
            program.replace(call.narrowing, narrow)
        return bool(results)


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
        if found := attention_at(node):
            changed |= rewriter.rewrite(found)
    program.prune()
    return changed


def _priors(_: Sequence[Program]) -> list[Knobs]:
    usual = {name: values[0] for name, values in _KNOBS.items()}
    every = usual | {"takes": "all"}
    return [usual, every, usual | {"roundings": True}, every | {"kernel": "triton"}, every | {"kernel": "flex"}]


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
