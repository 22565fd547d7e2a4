"""The steps of attention's scores as a Triton function, for kernels/attention/scored.py."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.codegen.score_indices import Digit, Index, reshaped
from kernelarc.compiler.codegen.score_operands import Operands, literal, rounded
from kernelarc.compiler.ir import Code
from kernelarc.compiler.patterns.score_steps import ScoreStep
from kernelarc.compiler.program import Program
from kernelarc.ops.operators import Generated
from kernelarc.problem.candidate import content_hash

_AXES = ("batch", "heads", "queries", "keys")
_HEAD = f"@triton.jit\ndef score(scores, given, {', '.join(_AXES)}, exists, IS_CLEAR: tl.constexpr):\n"
_HELPERS = ("as_bf16", "as_fp16", "tanh")
_FORMULAS = {
    "scale": "scores * {number}",
    "tanh": "tanh(scores)",
    "min": "tl.maximum(scores, {number}, tl.PropagateNan.ALL)",
    "max": "tl.minimum(scores, {number}, tl.PropagateNan.ALL)",
    "add": "scores + {operand} * {number}",
    "fill": "tl.where({operand}, {number}, scores)",
    "keep": "tl.where({operand}, scores, {number})",
}


class ScoreFunction(NamedTuple):
    source: str
    plain: Callable[[Tensor, Sequence[Tensor]], Tensor]  # the same in PyTorch
    calls: str  # that `plain` makes
    tensors: list[Node]
    tiles: int  # bytes that it loads for each score

    def carried(self, program: Program) -> Code:
        """Puts it in a file of its own, because a function's line number is part of Triton's cache key."""
        module = self._module(PACKAGE)
        name = f"score_{content_hash(module)}"
        program.files[f"{name}.py"] = module
        # An operator tells functions apart by their source, and one source may stand for steps of other shapes.
        own = f"{self._module('kernelarc')}# {content_hash(self.calls)}\n"
        return Code(f"{name}.score", Generated(own, "score", self.plain))

    def _module(self, package: str) -> str:
        used = ", ".join(name for name in _HELPERS if f"{name}(" in self.source)
        imported = f"\nfrom {package}.kernels.attention.scored_kernel import {used}\n" if used else ""
        return f"import triton\nimport triton.language as tl\n{imported}\n\n{self.source}"


def _indented(lines: Sequence[str]) -> str:
    return "".join(f"        {line}\n" for line in lines)


def _operand(operands: Operands, step: ScoreStep, index: Index, is_guide: bool) -> str:
    lines = operands.lines
    start = len(lines)
    wanted = torch.float32 if step.kind == "add" else torch.bool
    text = operands.converted(step.operand, reshaped(index, step.shape), wanted)
    if not is_guide:
        return text
    own = [*lines[start:], f"mask = {text}"]
    lines[start:] = ["mask = keys", "if not IS_CLEAR:", *(f"    {line}" for line in own)]
    operands.forget()
    return "mask"


def write(
    steps: Sequence[ScoreStep], sizes: Sequence[int], guide: int | None, keeps_roundings: bool = False
) -> ScoreFunction:
    """Arithmetic is FP32. It rounds as the reference does where a mask may swallow a score, or else at every step.

    The step `guide` is left out in a block that its mask leaves clear.
    """
    operands = Operands(torch.Size(sizes).numel())
    index = tuple((Digit(name, size),) for name, size in zip(_AXES, sizes, strict=True))
    names: list[str] = []
    lines = []
    dtype = torch.float32
    for place, step in enumerate(steps):
        if step.operand is not None:
            names.append(_operand(operands, step, index, is_guide=place == guide))
        number = literal(step.number, torch.float32 if step.kind in ("scale", "add") else step.dtype)
        text = _FORMULAS[step.kind].format(number=number, operand=f"given[{len(names) - 1}]").removesuffix(" * 1.0")
        may_round = step.dtype != dtype or step.kind == "add" or (keeps_roundings and text != "scores")
        if may_round and (names or keeps_roundings):
            text = rounded(text, step.dtype)
        dtype = step.dtype
        if text != "scores":
            lines += ["if not IS_CLEAR:", f"    scores = {text}"] if place == guide else [f"scores = {text}"]
    fetching = _indented([*operands.lines, f"return ({', '.join(names or ['keys'])},)"])
    source = f"{_HEAD}    if scores is None:\n{fetching}    else:\n{_indented([*lines, 'return scores'])}"
    calls = repr([steps, list(operands.tensors), [node.format_node() for node in sorted(operands.computed)]])
    return ScoreFunction(source, _plain(steps, operands), calls, list(operands.tensors), operands.tiles)


def _stepped(scores: Tensor, step: ScoreStep, operand: Any) -> Tensor:
    if step.kind == "scale":
        return scores * step.number
    if step.kind == "tanh":
        return scores.tanh()
    if step.kind == "add":
        return scores.add(operand.float(), alpha=step.number).to(step.dtype).float()
    number = scores.new_full((), step.number, dtype=torch.float64).to(step.dtype).float()
    if step.kind in ("min", "max"):
        return scores.clamp(**{step.kind: number})
    return torch.where(operand if step.kind == "fill" else ~operand, number, scores)


def _plain(steps: Sequence[ScoreStep], operands: Operands) -> Callable[[Tensor, Sequence[Tensor]], Tensor]:
    loaded = list(operands.tensors)
    recorded = [
        (node, node.target, node.args, node.kwargs) for node in sorted(operands.computed)
    ]  # they will be erased

    def function(scores: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        values = dict(zip(loaded, tensors, strict=True))
        read = functools.partial(_read, values, scores.device)
        for node, target, args, kwargs in recorded:
            values[node] = target(*map_aggregate(args, read), **map_aggregate(kwargs, read))  # type: ignore[operator]
        result = scores
        for step in steps:
            result = _stepped(result.reshape(step.shape), step, read(step.operand))
        return result.reshape(scores.shape)

    return function


def _read(values: dict[Node, Tensor], device: torch.device, item: Any) -> Any:
    if isinstance(item, torch.device):
        return device
    return values[item] if isinstance(item, Node) else item
