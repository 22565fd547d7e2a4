"""The written-out attention that a library's kernel can run: `softmax(scale * q @ k' + mask) @ v`, perhaps capped."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import tensor_argument, value
from kernelarc.compiler.patterns.score_masks import MASK_KINDS, constant_band
from kernelarc.compiler.patterns.score_steps import ScoredAttention, factor_of, final_number, written_out_at
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import at
from kernelarc.kernels.attention.blocked import Step

_HIDING_FILL = -9984.0  # -10,000 in BF16. On ordinary scores, it leaves a weight of zero


class Mask(NamedTuple):
    """A step that has a mask, as the softmax sees it."""

    node: Node
    fill: float | None  # after all later factors and casts. None: `node` is added to the scores
    marks_hidden: bool
    scale: float  # applied to the scores after the mask
    dtypes: set[torch.dtype]  # to which the masked scores are rounded


@dataclass
class Attention(ScoredAttention):
    product: Node

    @property
    def operands(self) -> tuple[Node, Node, Node]:
        """Queries, transposed keys, and values."""
        return self.query, self.keys, self.values

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {value(self.result).dtype, *(step.dtype for step in self.steps)}

    @property
    def scale(self) -> float:
        return factor_of(self.steps[self._after_tanh :])

    @property
    def under_tanh(self) -> float | None:
        """With a soft cap, `scale` applies to `tanh(under_tanh * q @ k')`."""
        return factor_of(self.steps[: self._after_tanh]) if self._after_tanh else None

    @property
    def masks(self) -> list[Mask]:
        """In the order in which they are applied."""
        found = []
        for index, step in enumerate(self.steps):
            if step.operand is not None:
                rest = self.steps[index:]
                fill = None if step.kind == "add" else final_number(rest)
                dtypes = {one.dtype for one in rest}
                found.append(Mask(step.operand, fill, step.kind == "fill", factor_of(rest), dtypes))
        return found

    @property
    def kernel_steps(self) -> list[Step]:
        """As the kernels take them that repeat the reference step by step."""
        return [(step.kind, step.number, step.operand, step.dtype) for step in self.steps]

    @property
    def _after_tanh(self) -> int:
        return next((index + 1 for index, step in enumerate(self.steps) if step.kind == "tanh"), 0)


def _is_plain(found: Attention, may_be_capped: bool) -> bool:
    if found.sinks or found.returned or value(tensor_argument(found.result, 0)).shape != found.shape:
        return False
    steps = [step for step in found.steps if step.kind != "scale"]
    if may_be_capped and steps and steps[0].kind == "tanh":  # a mask under a cap hides nothing
        del steps[0]
    if not all(step.kind in MASK_KINDS and step.shape == found.shape for step in steps):
        return False
    if any(step.kind == "add" and step.number != 1 for step in steps):
        return False
    # A mask without axes may lie on the host.
    return all(value(mask.node).ndim and (mask.fill is None or mask.fill <= _HIDING_FILL) for mask in found.masks)


def match(result: Node, *, may_be_capped: bool = False) -> Attention | None:
    written = written_out_at(result)
    found = Attention(**vars(written)) if written else None
    return found if found and _is_plain(found, may_be_capped) else None


def causal_fill(program: Program, found: Attention) -> float | None:
    """If the one mask is causal, the most that it puts on a later key. One that an input affects may hold anything."""
    places = [index for index, step in enumerate(found.steps) if step.operand]
    if len(places) != 1:
        return None
    rest = found.steps[places[0] :]
    fills = set()
    for point in program.sizes.points if program.sizes else [{}]:
        band = constant_band(program, rest[0], final_number(rest), point)
        fills.add(-band.gap if band and band.is_causal(at(found.shape[-2], point)) else None)
    fill = fills.pop() if len(fills) == 1 else None
    return fill if fill and fill <= _HIDING_FILL else None
