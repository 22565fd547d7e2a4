"""Attention as a site: a `scaled_dot_product_attention` call, or the written-out chain."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, operation, sole_user, tensor_argument, value
from kernelarc.compiler.move import Phase
from kernelarc.compiler.patterns import constants
from kernelarc.compiler.patterns.products import DTYPES, SETTLED
from kernelarc.compiler.patterns.softmax_chain import Attention, causal_fill, match
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites.site import Site, dtype_name

_REARRANGEMENTS = ("permute", "reshape", "flatten", "unsqueeze", "expand", "contiguous", "clone", "repeat")


@dataclass(frozen=True, eq=False)
class AttentionSite(Site):
    """Its calls include those that make a constant mask, and those that only repeat, turn or cast an operand."""

    phases = (Phase.ATTENTION,)

    query: Node  # as the site gets it
    sizes: tuple[int, ...]  # of the scores
    head_size: int
    scale: float
    is_causal: bool
    given_masks: dict[Node, float]  # those that depend on inputs, each with the value that hides nothing

    @classmethod
    def find(cls, program: Program) -> list[Self]:
        sites = []
        for node in program.nodes:
            if node.meta.get(SETTLED):
                continue
            if node.target is aten.scaled_dot_product_attention.default and not argument(node, "dropout_p"):
                sites.append(cls._of_call(node))
            elif found := match(node, may_be_capped=True):
                sites.append(cls._of_chain(program, found))
        return [site for site in sites if value(site.results[0]).dtype in DTYPES and 0 not in site.sizes]

    @classmethod
    def _of_call(cls, node: Node) -> Self:
        query, key, values, mask = (argument(node, name) for name in ("query", "key", "value", "attn_mask"))
        masks = {} if mask is None else {mask: float(value(mask).dtype == torch.bool)}
        sizes = (*value(node).shape[:-1], value(key).shape[-2])
        scale = argument(node, "scale") or value(query).shape[-1] ** -0.5
        return cls._around([node], [query, key, values], masks, sizes, scale, argument(node, "is_causal"))

    @classmethod
    def _of_chain(cls, program: Program, found: Attention) -> Self:
        masks = {mask.node: float(mask.fill is not None and not mask.marks_hidden) for mask in found.masks}
        scale = found.scale * (found.under_tanh or 1.0)
        is_causal = causal_fill(program, found) is not None
        return cls._around(found.calls, list(found.operands), masks, found.shape, scale, is_causal)

    @classmethod
    def _around(
        cls,
        core: list[Node],
        operands: list[Node],
        masks: dict[Node, float],
        sizes: tuple[int, ...],
        scale: float,
        is_causal: bool,
    ) -> Self:
        calls = set(core)
        sources = []
        for node in operands:
            while _only_rearranges(node) and sole_user(node):
                calls.add(node)
                node = tensor_argument(node, 0)
            sources.append(node)
        given = {mask: clear for mask, clear in masks.items() if not constants.is_constant(mask)}
        for mask in masks.keys() - given.keys():
            calls.update(constants.ancestors(mask) or ())
        return cls(sorted(calls), core[-1:], sources[0], sizes, value(operands[0]).shape[-1], scale, is_causal, given)

    @property
    def roots(self) -> list[Node]:
        return list(self.results)

    @property
    def is_tuned(self) -> bool:
        """A kernel may skip what a given mask hides, and the drawn one hides nothing."""
        return not self.given_masks

    @functools.cached_property
    def dtype(self) -> str:
        """The narrowest, since a kernel may multiply the operands from before they were widened."""
        tensors = [node for node in (*self.inputs, *self.results) if node not in self.given_masks]
        return dtype_name(min(tensors, key=lambda node: value(node).itemsize))

    @property
    def label(self) -> str:
        """Such as `attention 8x12x512x512x64 bfloat16, causal`: batch, heads, queries, keys and head dimension."""
        name = f"attention {'x'.join(map(str, (*self.sizes, self.head_size)))} {self.dtype}"
        if self.is_causal:
            return f"{name}, causal"
        return f"{name}, mask" if self.given_masks else name

    @property
    def flop(self) -> int:
        *batch, queries, keys = self.sizes
        diagonal = min(queries, keys)
        scores = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys if self.is_causal else queries * keys
        return 2 * math.prod(batch) * scores * (self.head_size + value(self.results[0]).shape[-1])

    def distribution(self, node: Node) -> tuple[float, float]:
        if node in self.given_masks:
            return 0.0, self.given_masks[node]
        return (1 / abs(self.scale) / self.head_size**0.5 if node is self.query else 1.0), 0.0

    def can_draw(self, node: Node) -> bool:
        return node in self.given_masks or value(node).dtype in DTYPES

    def lay_out_results(self, alone: Program) -> None:
        """In any order: the heads are usually joined next, which some kernels' order makes free."""
        alone.contiguous_outputs = (False,)


def _only_rearranges(node: Node) -> bool:
    return operation(node) in _REARRANGEMENTS or node.target in (aten.to.dtype, aten.repeat_interleave.self_int)
