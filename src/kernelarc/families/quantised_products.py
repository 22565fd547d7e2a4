"""Gives each product of quantised operands the cores and the kernel that suit it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.rule import loaded
from kernelarc.compiler.ir import Kernel, aten, value
from kernelarc.compiler.passes.quantised_operands import (
    Operands,
    is_one_number,
    is_one_pass,
    spread_of,
    varies_by_member,
)
from kernelarc.compiler.passes.roundings import feeding_choices
from kernelarc.compiler.patterns.formulas import FP8, Formula, cast
from kernelarc.compiler.patterns.places import Place
from kernelarc.compiler.patterns.products import Product
from kernelarc.compiler.patterns.quantised import Scaled, as_scaled, is_quantised, places_of, quantises
from kernelarc.compiler.patterns.scaled_tails import Tail, factor_after, scales_of_call, tail_of
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.patterns.stored_fp4 import as_stored_fp4
from kernelarc.compiler.program import Program
from kernelarc.families.scaled_launches import MATMUL, WAITING, Waiting
from kernelarc.kernels.quantised import fp4_weights
from kernelarc.kernels.quantised.quantiser import Spread
from kernelarc.kernels.quantised.scaled_gemm import Block, fits_hopper, fits_the_library
from kernelarc.kernels.quantised.scaled_hopper import SCALED_ROWS
from kernelarc.kernels.quantised.scaled_triton import LEAST_TERMS
from kernelarc.ops.quantised import FP4_MATMUL
from kernelarc.problem.recipe import Knobs

AUTO = "auto"
FP4_WEIGHTS = Kernel("kernels.quantised.fp4_weights", "matmul", FP4_MATMUL)


class Rewriter:
    """Erases nothing, since the formulas that it has read may name any call."""

    def __init__(self, program: Program, knobs: Knobs) -> None:
        self._program = program
        self._knobs = knobs
        self._operands = Operands(program)
        self._feeding_choices = feeding_choices(program)

    def rewrite(self, product: Product) -> bool:
        places = places_of(product)
        formulas = self._operands.of(product)
        if not any(map(is_quantised, formulas)):
            return False
        if product.scales:
            return self._rewrite_call(product, formulas, places)
        a, b = map(as_scaled, formulas)
        if a and b and self._rewrite_scaled(product, a, b, places):
            return True
        return self._fuse_operands(product, formulas, places)

    def _fuse_operands(self, product: Product, formulas: Sequence[Formula], places: Sequence[Place]) -> bool:
        """The product stays one of wide numbers, for other families."""
        if not any(map(quantises, formulas)):
            return False
        program = self._program
        with program.before(product.node):
            a, b = (self._operands.matrices(x, place.extents)[0] for x, place in zip(formulas, places, strict=True))
            result = self._product(product, a, b, product.addend)
        product.node.replace_all_uses_with(result)
        return True

    def _product(self, product: Product, a: Node, b: Node, addend: Node | None) -> Node:
        program = self._program
        shape = value(product.node).shape
        a = self._for_each_member(a, product)
        if len(value(b)) == 1:
            a = self._operands.reshaped(a, (*shape[:-1], value(a).shape[-1]))
            b = shaped(program, b, value(b).shape[1:])
            if addend is None or value(addend).ndim == 1:
                return program.call(aten.linear.default, a, b, addend)
        result = shaped(program, program.call(aten.matmul.default, a, program.transposed(b)), shape)
        return result if addend is None else program.call(aten.add.Tensor, result, addend)

    def _rewrite_scaled(self, product: Product, a: Scaled, b: Scaled, places: Sequence[Place]) -> bool:
        tail = tail_of(product, self._operands.read, places)
        is_fp8 = a.numbers.dtype in FP8 and b.numbers.dtype in FP8
        if not is_fp8 or math.gcd(a.terms, b.terms) % SCALED_ROWS:
            a = a.folded()
            b = b.folded()
        if math.gcd(a.terms, b.terms) % LEAST_TERMS:
            return False
        dtype = value(tail.last).dtype
        if self._multiply_by_stored_fp4(product, tail, a, b, places):
            return True
        if value(product.node).dtype != torch.float32 and not is_fp8:  # it is on tensor cores already
            return False
        if not (is_fp8 or a.scales or b.scales or tail.row_scales or tail.column_scales or tail.bias):
            self._multiply_exactly(product, tail, a.numbers, b.numbers, places)
            return True
        a = a.with_scales(tail.row_scales)
        b = b.with_scales(tail.column_scales)
        cores = self._knobs["cores"]
        is_coarse = cores == "fp8" or (cores == AUTO and product.node not in self._feeding_choices)
        return self._multiply_scaled(product, tail, (a, b), places, precise=not is_coarse or dtype.itemsize > 2)

    def _multiply_by_stored_fp4(
        self, product: Product, tail: Tail, a: Scaled, b: Scaled, places: Sequence[Place]
    ) -> bool:
        """With few rows, decoding the weights in a pass of their own would take most of the time."""
        program = self._program
        m, n, k = product.sizes
        rows = math.prod(product.batch) * m
        dtype = value(tail.last).dtype
        if not (self._knobs["kernel"] == AUTO and program.target.is_hopper and fp4_weights.suits(rows, k, dtype)):
            return False
        sides = (a.with_scales(tail.row_scales), b.with_scales(tail.column_scales))
        stored = as_stored_fp4(b.numbers)
        if stored is None or not all(is_one_number(side.scale) for side in sides):
            return False
        with program.before(tail.last):
            [x] = self._operands.matrices(cast(a.numbers, torch.bfloat16), places[0].extents)
            x = self._operands.reshaped(self._for_each_member(x, product), (rows, k))
            batches = [loaded(program, load) for load in stored]
            codes, scales = (shaped(program, batch, value(batch).shape[1:]) for batch in batches)
            factors = [
                self._operands.scales(side.scale, place.extents) if side.scales else None
                for side, place in zip(sides, places, strict=True)
            ]
            like = value(x).new_empty((rows, n), dtype=dtype)
            result = program.call(FP4_WEIGHTS, x, codes, scales, *factors, dtype, tail.bias, like=like)
            self._finish(tail, result)
        return True

    def _finish(self, tail: Tail, result: Node) -> None:
        result = shaped(self._program, result, value(tail.last).shape)
        if tail.addend is not None:
            result = self._program.call(aten.add.Tensor, result, tail.addend)
        tail.last.replace_all_uses_with(result)

    def _multiply_exactly(self, product: Product, tail: Tail, a: Formula, b: Formula, places: Sequence[Place]) -> None:
        """BF16 holds both operands, so the product is an ordinary one, which other families take."""
        program = self._program
        dtype = value(tail.last).dtype
        with program.before(tail.last):
            matrices = [
                self._operands.matrices(cast(numbers, torch.bfloat16), place.extents)[0]
                for numbers, place in zip((a, b), places, strict=True)
            ]
            if dtype != torch.bfloat16:
                matrices = [program.cast(matrix, torch.float32) for matrix in matrices]
            result = self._product(product, matrices[0], matrices[1], tail.addend)
            result = shaped(program, program.cast(result, dtype), value(tail.last).shape)
        tail.last.replace_all_uses_with(result)
        self._spread_factor(result)

    def _spread_factor(self, result: Node) -> None:
        """A GPU rounds a factor that has no axes to the result's type. As a vector, an epilogue can take it."""
        program = self._program
        found = factor_after(result)
        if found is None:
            return
        step, factor = found
        with program.before(step):
            vector = self._operands.vector(factor, value(step).shape[-1], value(step).dtype)
        if vector is not None:
            step.replace_input_with(factor, vector)

    def _multiply_scaled(
        self, product: Product, tail: Tail, operands: Sequence[Scaled], places: Sequence[Place], *, precise: bool
    ) -> bool:
        if not all(map(is_one_pass, operands)):
            return False
        program = self._program
        _, n, k = product.sizes
        terms = math.gcd(*(operand.terms for operand in operands))
        rows = spread_of(operands[1].scale).rows
        block = (rows or n, terms or k)
        dtype = value(tail.last).dtype
        has_one_b = not varies_by_member(operands[1].numbers, operands[1].scale)
        kernel = self._kernel_for(product, tail, operands, block, precise=precise) if has_one_b else "triton"
        # Only Triton's kernel can widen FP8 itself.
        is_widened = any(operand.numbers.dtype not in FP8 for operand in operands) or (precise and kernel == "hopper")
        with program.before(tail.last):
            a, a_scales = self._operands.scaled(operands[0], places[0].extents, Spread(1, terms), is_widened)
            b, b_scales = self._operands.scaled(operands[1], places[1].extents, Spread(rows, terms), is_widened)
            a = self._for_each_member(a, product)
            if has_one_b:
                a, b, a_scales, b_scales = self._as_matrices(a, b, a_scales, b_scales)
            like = value(a).new_empty((*value(a).shape[:-1], n), dtype=dtype)
            if kernel == "hopper":
                arguments = (a, program.transposed(b), a_scales, b_scales, tail.bias)
                result = program.call(aten._scaled_mm.default, *arguments, like=like)
                result.meta[WAITING] = Waiting(block, product.node in self._feeding_choices)
            else:
                options: dict[str, Any] = {"bias": tail.bias, "precise": precise, "kernel": kernel}
                result = program.call(MATMUL, a, b, a_scales, b_scales, block, dtype, like=like, **options)
            self._finish(tail, result)
        return True

    def _kernel_for(
        self, product: Product, tail: Tail, operands: Sequence[Scaled], block: Block, *, precise: bool
    ) -> str:
        m, n, k = product.sizes
        a = torch.empty(math.prod(product.batch) * m, k, dtype=operands[0].numbers.dtype, device="meta")
        b = torch.empty(n, k, dtype=operands[1].numbers.dtype, device="meta")
        bias = None if tail.bias is None else value(tail.bias)
        dtype = value(tail.last).dtype
        asked = self._knobs["kernel"]
        if asked == "triton" or not self._program.target.is_hopper:
            return "triton"
        # Where no scale changes along the terms, the library's sums need not leave the tensor cores as often.
        is_wanted = asked == "library" or block[1] >= k > SCALED_ROWS
        if is_wanted and not precise and fits_the_library(a, b, block, dtype, bias):
            return "library"
        return "hopper" if fits_hopper(b, block, dtype, bias) else "triton"

    def _for_each_member(self, a: Node, product: Product) -> Node:
        members = math.prod(product.batch)
        return a if len(value(a)) == members else self._program.call(aten.expand.default, a, [members, -1, -1])

    def _as_matrices(self, a: Node, b: Node, a_scales: Node, b_scales: Node) -> list[Node]:
        """With one `b` for all, the members of `a` count as rows."""
        members, m, _ = value(a).shape
        if members > 1 and value(a_scales).shape[:2] not in ((1, 1), (members, m)):
            a_scales = self._program.call(aten.expand.default, a_scales, [members, m, -1])
        matrices = []
        for tensor in (a, b, a_scales, b_scales):
            count, rows, columns = value(tensor).shape
            matrices.append(self._operands.reshaped(tensor, (count * rows, columns)))
        return matrices

    def _rewrite_call(self, product: Product, formulas: Sequence[Formula], places: Sequence[Place]) -> bool:
        """A call of `_scaled_mm` keeps the library's sums, unless its blocks suit the Hopper kernel."""
        program = self._program
        spreads = scales_of_call(product, places)
        if spreads is None or any(x.dtype not in FP8 for x in formulas):
            return False
        assert product.scales
        operands = [
            Scaled(numbers, (self._operands.read(scales, place),))
            for numbers, scales, (_, place) in zip(formulas, product.scales, spreads, strict=True)
        ]
        dtype = value(product.node).dtype
        is_in_blocks = spreads[1][0] == Spread(SCALED_ROWS, SCALED_ROWS) and dtype.itemsize == 2
        is_free = product.node not in self._feeding_choices or self._knobs["cores"] == "fp8"
        if is_in_blocks and is_free and self._knobs["kernel"] == AUTO:
            tail = Tail(product.node, bias=product.addend)
            return self._multiply_scaled(product, tail, operands, places, precise=False)
        changed = False
        with program.before(product.node):
            for side, (operand, place, (spread, _)) in enumerate(zip(operands, places, spreads, strict=True)):
                if quantises(operand.numbers) and is_one_pass(operand):
                    numbers, scales = self._operands.scaled(operand, place.extents, spread, widened=False)
                    self._replace_operand(product, side, numbers, scales)
                    changed = True
        return changed

    def _replace_operand(self, product: Product, side: int, numbers: Node, scales: Node) -> None:
        """The library wants the strides that the reference gave it."""
        program = self._program
        assert product.scales
        numbers, scales = (shaped(program, tensor, value(tensor).shape[1:]) for tensor in (numbers, scales))
        if side:
            numbers = program.transposed(numbers)
            scales = program.transposed(scales)
        product.node.update_arg(side, numbers)
        product.node.update_arg(2 + side, self._operands.laid_out(scales, value(product.scales[side])))
