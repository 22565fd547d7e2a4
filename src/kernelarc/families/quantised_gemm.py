"""Products of FP8 and FP4 operands: each quantiser as one pass, and the product on tensor cores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.rule import APPLY_RULE
from kernelarc.compiler.ir import Kernel, Program, aten, has_fixed_sizes, is_tensor, operation, value
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.passes.largest import measure_once
from kernelarc.compiler.passes.loops import batch_loops, drop_unread_buffers, stack_buffers
from kernelarc.compiler.passes.quantised_operands import Operands, is_one_pass, spread_of, varies_by_member
from kernelarc.compiler.passes.roundings import keep_roundings_before
from kernelarc.compiler.patterns.epilogues import Epilogue, find_epilogues
from kernelarc.compiler.patterns.formulas import FP8, Formula, cast, loads_in
from kernelarc.compiler.patterns.places import Place
from kernelarc.compiler.patterns.products import Product, Traits, as_product, find_products
from kernelarc.compiler.patterns.quantised import Scaled, as_scaled, is_quantised, places_of, quantises
from kernelarc.compiler.patterns.scaled_tails import Tail, factor_after, scales_of_call, tail_of
from kernelarc.compiler.patterns.stages import Linear
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.families.hopper_gemm import BUILDS
from kernelarc.kernels.gemm.tilings import Form
from kernelarc.kernels.quantised.quantiser import Spread
from kernelarc.kernels.quantised.scaled_gemm import Block, fits_hopper, fits_the_library
from kernelarc.kernels.quantised.scaled_hopper import SCALED_ROWS, ranked
from kernelarc.kernels.quantised.scaled_triton import LEAST_TERMS
from kernelarc.ops.quantised import FP8_CAPABILITY, SCALED_MATMUL
from kernelarc.problem.recipe import Knobs

_MATMUL = Kernel("kernels.quantised.scaled_gemm", "matmul", SCALED_MATMUL)
_TRAITS = Traits.BATCHED | Traits.SCALED
_AUTO = "auto"
_KNOBS: KnobValues = {
    "cores": [_AUTO, "fp8", "16-bit"],
    "roundings": [True, False],
    "kernel": [_AUTO, "library", "triton"],
    "tile": range(6),  # a rank in each product's own list
}
_CHOICES = {"topk", "sort", "argsort", "argmax", "argmin", "round"}
_WAITING = "waiting"  # in the `meta` of a call of `_scaled_mm` that stands for the kernel until its epilogue is known


class _Call(NamedTuple):
    block: Block
    feeds_a_choice: bool


def _is_bytes(node: Node) -> bool:
    return is_tensor(node) and value(node).itemsize == 1 and value(node).dtype != torch.bool


def _feeding_choices(program: Program) -> set[Node]:
    """Returns the calls whose results are later quantised or ranked. There a small error can grow to a whole step."""
    found: set[Node] = set()
    for node in reversed(program.nodes):
        if node in found or _is_bytes(node) or operation(node) in _CHOICES or node.target is APPLY_RULE:
            found.update(node.all_input_nodes)
    return found


class _Rewriter:
    """Erases nothing, since the formulas that it has read may name any call."""

    def __init__(self, program: Program, knobs: Knobs) -> None:
        self._program = program
        self._knobs = knobs
        self._operands = Operands(program)
        self._feeding_choices = _feeding_choices(program)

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
        if len(value(a)) < math.prod(product.batch):
            a = program.call(aten.expand.default, a, [math.prod(product.batch), -1, -1])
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
        if not (is_fp8 or a.scales or b.scales or tail.row_scales or tail.column_scales or tail.bias):
            self._multiply_exactly(product, tail, a.numbers, b.numbers, places)
        elif value(product.node).dtype != torch.float32 and not is_fp8:
            return False
        else:
            a = a.with_scales(tail.row_scales)
            b = b.with_scales(tail.column_scales)
            feeds_a_choice = product.node in self._feeding_choices
            cores = self._knobs["cores"]
            is_coarse = dtype.itemsize == 2 and (cores == "fp8" or (cores == _AUTO and not feeds_a_choice))
            return self._multiply_scaled(product, tail, (a, b), places, precise=not is_coarse)
        return True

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
        program = self._program
        _, n, k = product.sizes
        terms = math.gcd(*(operand.terms for operand in operands))
        rows = spread_of(operands[1].scale).rows
        block = (rows or n, terms or k)
        dtype = value(tail.last).dtype
        is_plain = not varies_by_member(operands[1].numbers, operands[1].scale)
        b = torch.empty((n, k) if is_plain else (2, n, k), device="meta")
        by_hopper = program.target.is_hopper and self._knobs["kernel"] == _AUTO
        by_hopper = by_hopper and fits_hopper(b, block, dtype, tail.bias and value(tail.bias))
        is_widened = any(operand.numbers.dtype not in FP8 for operand in operands) or (precise and by_hopper)
        if not all(map(is_one_pass, operands)):
            return False
        with program.before(tail.last):
            tensors = [
                self._operands.scaled(operand, place.extents, Spread(shared, terms), widened=is_widened)
                for operand, place, shared in zip(operands, places, (1, rows), strict=True)
            ]
            a, a_scales, b, b_scales = self._in_one_batch(*tensors[0], *tensors[1], places[0].extents[0], is_plain)
            like = value(a).new_empty((*value(a).shape[:-1], n), dtype=dtype)
            if by_hopper:
                result = program.call(
                    aten._scaled_mm.default, a, program.transposed(b), a_scales, b_scales, tail.bias, like=like
                )
                result.meta[_WAITING] = _Call(block, product.node in self._feeding_choices)
            else:
                bias = tail.bias and value(tail.bias)
                is_offered = fits_the_library(value(a), value(b), block, dtype, bias) and not precise
                kernel = "library" if is_offered and self._knobs["kernel"] != "triton" else "triton"
                arguments = (a, b, a_scales, b_scales, block, dtype, tail.bias)
                result = program.call(_MATMUL, *arguments, like=like, precise=precise, kernel=kernel)
            result = shaped(program, result, value(tail.last).shape)
            if tail.addend is not None:
                result = program.call(aten.add.Tensor, result, tail.addend)
        tail.last.replace_all_uses_with(result)
        return True

    def _in_one_batch(
        self, a: Node, a_scales: Node, b: Node, b_scales: Node, members: int, is_plain: bool
    ) -> list[Node]:
        """With one `b` for all, the members of `a` count as rows."""
        program = self._program
        m = value(a).shape[1]
        if len(value(a)) < members:
            a = program.call(aten.expand.default, a, [members, -1, -1])
        if not is_plain:
            return [a, a_scales, b, b_scales]
        if members > 1 and value(a_scales).shape[:2] not in ((1, 1), (members, m)):
            a_scales = program.call(aten.expand.default, a_scales, [members, m, -1])
        flattened = []
        for tensor in (a, a_scales, b, b_scales):
            count, rows, columns = value(tensor).shape
            flattened.append(self._operands.reshaped(tensor, (count * rows, columns)))
        return flattened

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
        if is_in_blocks and is_free and self._knobs["kernel"] == _AUTO:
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


def _is_aligned(linear: Linear) -> bool:
    return linear.columns.start % SCALED_ROWS == 0


def _takes(epilogue: Epilogue) -> bool:
    stages = epilogue.stages
    calls = [product.node.meta.get(_WAITING) for product in epilogue.products]
    if not (stages and calls[0] and len(set(calls)) == 1 and stages.has_only("activation", "up", "residual")):
        return False
    if len({product.scales and product.scales[0] for product in epilogue.products}) > 1 or stages.residual_first:
        return False
    # The kernel adds a bias before it rounds, and the reference may have rounded first.
    has_later_bias = any(linear.bias and linear.product.addend is None for linear in stages.linears)
    return all(map(_is_aligned, stages.linears)) and not (has_later_bias and calls[0].feeds_a_choice)


def _right_operand(program: Program, linear: Linear) -> tuple[Node, Node, Node | None]:
    product = linear.product
    assert product.scales
    b = product.rows(program)
    scales = product.scales[1]
    bias = linear.bias.vector(program) if linear.bias else None
    if linear.is_whole:
        return b, scales, bias
    start = linear.columns.start
    count = len(linear.columns)
    if len(value(scales)) > 1:
        scales = program.call(aten.narrow.default, scales, 0, start // SCALED_ROWS, -(-count // SCALED_ROWS))
    bias = bias and program.call(aten.narrow.default, bias, 0, start, count)
    return program.call(aten.narrow.default, b, 0, start, count), scales, bias


def _launch(program: Program, epilogue: Epilogue, tile: int) -> None:
    stages = epilogue.stages
    assert stages
    product = stages.first.product
    assert product.scales
    m, _, k = product.sizes
    n = len(stages.first.columns)
    like = value(product.node).new_empty((m, n))
    form = Form(
        stages.dtype,
        parts=len(stages.linears),
        aligned=n % 8 == 0,
        bias=any(linear.bias for linear in stages.linears),
        activation=stages.activation,
        gated=stages.up is not None,
        residual=stages.residual is not None,
        scaled=value(product.a).itemsize,
    )
    tilings = ranked(form, m, n, k)
    tiling = tilings[tile % len(tilings)]
    with program.before(epilogue.last):
        b, b_scales, bias = _right_operand(program, stages.first)
        options: dict[str, Any] = {"bias": bias, "activation": stages.activation}
        if stages.up:
            options |= zip(("up", "up_scales", "up_bias"), _right_operand(program, stages.up), strict=True)
        if stages.residual:
            options["residual"] = shaped(program, stages.residual.unpermuted(program), like.shape)
        given = {name: option for name, option in options.items() if option}
        arguments = (product.a, b, product.scales[0], b_scales, product.node.meta[_WAITING].block, stages.dtype)
        call = program.call(_MATMUL, *arguments, like=like, **given, tiling=tiling)
        result = epilogue.restored(program, call)
    call.meta[BUILDS] = [(form, tiling)]
    program.replace(epilogue.last, result)


def _fixed_products(program: Program) -> list[Product]:
    return [product for product in find_products(program, _TRAITS) if has_fixed_sizes(product.node)]


def _may_quantise(program: Program) -> bool:
    """A quick look, which spares all other programs the reading of their operands."""
    names = set(map(operation, program.nodes))
    takes_magnitudes = "linalg_vector_norm" in names or ("abs" in names and not names.isdisjoint(("amax", "max")))
    return takes_magnitudes or any(map(_is_bytes, program.nodes))


def _has_quantised_operands(program: Program) -> bool:
    operands = Operands(program)
    return any(is_quantised(x) for product in _fixed_products(program) for x in operands.of(product))


def _is_one_formula(program: Program, node: Node) -> bool:
    """Whether a product of stacks is quantised, and needs neither stack in memory."""
    product = as_product(node, _TRAITS)
    assert product
    formulas = Operands(program).of(product)
    stacks = {product.a, product.weight}
    return any(map(is_quantised, formulas)) and all(load.detail.node not in stacks for load in loads_in(*formulas))


def _move_operands_before(node: Node) -> None:
    """Two products may share a pass, and the one for which it was made may end later."""
    for operand in node.all_input_nodes:
        if operand > node:
            node.prepend(operand)
            _move_operands_before(operand)


def _rewritten(program: Program, knobs: Knobs) -> Program | None:
    """Returns a copy in which products of the Hopper kernel are still `_WAITING`, or None if nothing changes."""
    if not _has_quantised_operands(program):
        return None
    program = program.copy()
    measure_once(program)
    stack_buffers(program)
    batch_loops(program, lambda node: _is_one_formula(program, node))
    rewriter = _Rewriter(program, knobs)
    changed = False
    for node in [product.node for product in _fixed_products(program)]:
        if product := as_product(node, _TRAITS):
            changed |= rewriter.rewrite(product)
    drop_unread_buffers(program)
    for node in program.nodes:
        _move_operands_before(node)
    return program if changed else None


def _use_tensor_cores(program: Program, knobs: Knobs) -> bool:
    if not _may_quantise(program):
        return False
    # Reading a loop's operands takes seconds, and a search applies this to the same graph again and again.
    key = (_rewritten, knobs["cores"], knobs["kernel"], tuple((node.name, node.target) for node in program.nodes))
    if key not in program.findings:
        program.findings[key] = _rewritten(program, knobs)
    if program.findings[key] is None:
        return False
    program.continue_from(program.findings[key])
    for epilogue in find_epilogues(program, _takes, traits=Traits.SCALED):
        _launch(program, epilogue, int(str(knobs["tile"])))
    program.prune()
    if knobs["roundings"]:
        keep_roundings_before(program, _feeding_choices(program))
    return True


QUANTISED_GEMM = Move(
    "quantised_gemm",
    "FP8 and FP4 products on tensor cores, each operand quantised by one pass with the reference's bits",
    _use_tensor_cores,
    runs_on=lambda target: target.capability >= FP8_CAPABILITY,
    knobs=lambda _: _KNOBS,
    priors=lambda _: each_alone({**_KNOBS, "tile": range(3)}),
    phase=Phase.PREPARATION,
    strategy="quantised",
)
