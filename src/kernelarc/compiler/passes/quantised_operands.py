"""Reads the operands of a program's products as formulas, and adds the passes that compute them, each once."""

import functools
from collections.abc import Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.rule import block_of, fused_pass, loaded
from kernelarc.compiler.ir import aten, memory_order, value
from kernelarc.compiler.passes.largest import measured_tensors
from kernelarc.compiler.patterns import formulas
from kernelarc.compiler.patterns.formula_reader import Reader, device_of
from kernelarc.compiler.patterns.formulas import Formula, cast, evaluate, loads_in, shared_by
from kernelarc.compiler.patterns.places import MEMBERS, ROWS, TERMS, Place
from kernelarc.compiler.patterns.products import Product
from kernelarc.compiler.patterns.quantised import Scaled, places_of, simplified
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program, in_order
from kernelarc.kernels.quantised.quantiser import Spread

_EACH = Spread(1, 1)
_NO_BLOCK = Spread(1, 1)


def varies_by_member(*results: Formula) -> bool:
    return any(load.detail.place.unit(MEMBERS) for load in loads_in(*results))


def is_one_number(scale: Formula) -> bool:
    return shared_by(scale) == (0, 0) and block_of(scale) == _NO_BLOCK and not varies_by_member(scale)


def is_one_pass(operand: Scaled) -> bool:
    """Whether a pass can give its scales beside its numbers. It stores one for each block that it measures."""
    block = block_of(operand.scale)
    if block == _NO_BLOCK:
        return True
    measured = {step.detail for step in formulas.in_order(operand.numbers, operand.scale) if step.name == "largest"}
    return operand.terms == block.terms != 1 and measured <= {(ROWS, block.rows), (TERMS, block.terms)}


def spread_of(scale: Formula) -> Spread:
    """Returns how its tensor is spread over the operand."""
    block = block_of(scale)
    if block == _NO_BLOCK:
        return Spread(*shared_by(scale))
    return block if shared_by(scale)[0] % block.rows == 0 else Spread(1, block.terms)


class Operands:
    """Tensors here are [members, rows, terms], with one entry along an axis on which they do not depend."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._reader = Reader(program, set(measured_tensors(program).values()))
        # Products of one input share its pass, and then have the same operand.
        self.read = functools.cache(functools.partial(simplified, self._reader))
        self.reshaped = functools.cache(functools.partial(shaped, program))
        self.matrices = functools.cache(self._matrices)
        self.scaled = functools.cache(self._scaled)

    def of(self, product: Product) -> list[Formula]:
        return [self.read(*both) for both in zip((product.a, product.weight), places_of(product), strict=True)]

    def _matrices(self, x: Formula, extents: tuple[int, ...], scale: Formula | None = None) -> list[Node]:
        """Returns its values, and perhaps a `scale` for each block that the pass measures."""
        members, rows, terms = extents
        results = [x] if scale is None else [x, scale]
        shape = (members if varies_by_member(*results) else 1, rows, terms)
        if scale is None and x.name == "load" and shared_by(x) == (min(1, rows - 1), 1):
            return [loaded(self._program, x)]
        spreads = [_EACH] if scale is None else [_EACH, spread_of(scale)]
        return fused_pass(self._program, results, spreads, shape)

    def scales(self, scale: Formula, extents: tuple[int, ...]) -> Node:
        """Of a formula that measures no block."""
        program = self._program
        if scale.name == "load":
            return loaded(program, scale)
        if not loads_in(scale):
            number = evaluate([scale], {})[0].item()
            options = {"dtype": torch.float32, "device": program.target.device}
            return program.call(
                aten.full.default, [1, 1, 1], number, like=torch.empty(1, 1, 1, device="meta"), **options
            )
        members, rows, terms = extents
        shared_rows, shared_terms = shared_by(scale)
        units = (shared_rows or rows, shared_terms or terms)
        shape = (members if varies_by_member(scale) else 1, -(-rows // units[0]), -(-terms // units[1]))
        return fused_pass(program, [scale], [_EACH], shape, units)[0]

    def _scaled(self, operand: Scaled, extents: tuple[int, ...], wanted: Spread, widened: bool) -> list[Node]:
        """Returns its numbers, and its scales with the `wanted` spread."""
        program = self._program
        numbers = cast(operand.numbers, torch.bfloat16) if widened else operand.numbers
        scale = operand.scale
        if block_of(scale) == _NO_BLOCK:
            [matrix] = self.matrices(numbers, extents)
            scales = self.scales(scale, extents)
        else:
            matrix, scales = self.matrices(numbers, extents, scale)
        for axis, has, wants in zip((1, 2), spread_of(scale)[:2], wanted[:2], strict=True):
            if value(scales).shape[axis] > 1 and wants and has != wants:
                repeated = program.call(aten.repeat_interleave.self_int, scales, has // wants, axis)
                scales = program.call(aten.narrow.default, repeated, axis, 0, -(-extents[axis] // wants))
        return [matrix, scales]

    def vector(self, factor: Node, size: int, dtype: torch.dtype) -> Node | None:
        """Returns a tensor that has no axes as a vector, by one launch. None if it is a constant, or the host's."""
        extents = (1, 1, size)
        rounded = cast(self.read(factor, Place(extents)), dtype)
        device = device_of(factor)
        if not loads_in(rounded) or device is None or device.type != self._program.target.device.type:
            return None
        return shaped(self._program, self.matrices(rounded, extents)[0], [size])

    def laid_out(self, node: Node, like: torch.Tensor) -> Node:
        """Returns it with the shape and the strides of a matrix, whose rows or columns may lie further apart."""
        program = self._program
        if like.numel() == 1:
            return shaped(program, node, like.shape)
        order: Sequence[int] = memory_order(like) or sorted(range(2), key=like.stride, reverse=True)
        dense = program.permuted(program.call(aten.expand.default, node, list(like.shape)), order)
        gap = like.stride(order[0]) - like.shape[order[1]] if like.shape[order[0]] > 1 else 0
        if gap > 0:
            dense = program.call(aten.constant_pad_nd.default, dense, [0, gap])
        dense = program.call(aten.narrow.default, in_order(program, dense, (0, 1)), 1, 0, like.shape[order[1]])
        return program.permuted(dense, order)
