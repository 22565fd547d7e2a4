"""The parts of a chunked scan as kernels, and any other sum of broadcast products as a matmul."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import RETURNED_VIEW, Kernel, argument, aten, has_fixed_sizes, operation, sole_user, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.contractions import (
    Axes,
    Factor,
    Index,
    are_floats,
    arranged,
    as_contraction,
    broadcast_products,
    expanded,
    flat,
    fresh_axes,
    origin,
    size_of,
)
from kernelarc.compiler.patterns.decays import DecayedProduct, as_decayed_product, private_index, segments_of
from kernelarc.compiler.patterns.labels import is_cast, is_contraction
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.program import Program
from kernelarc.kernels.scan.chunk_products import Tiling
from kernelarc.kernels.scan.scan_tiles import SMALLEST_TILE
from kernelarc.ops import scan_operators
from kernelarc.problem.recipe import Knobs

_DECAYED = Kernel("kernels.scan.decayed_products", "decayed_product", scan_operators.DECAYED_PRODUCT)
_SCALED = Kernel("kernels.scan.chunk_products", "scaled_product", scan_operators.SCALED_PRODUCT)
_STATES = Kernel("kernels.scan.chunk_states", "chunk_states", scan_operators.CHUNK_STATES)
_SEGMENT_SUMS = Kernel("kernels.scan.segment_sums", "segment_sums", scan_operators.SEGMENT_SUMS)
_KNOBS = {"columns": [128, 64], "terms": [64, 128]}
_FEWEST_STATE_ENTRIES = 1 << 19  # with which chunks that run in order fill a GPU
_MOST_TERMS = 512  # a longer sum is a matmul family's


class _Product(NamedTuple):
    """The sum over `terms` of `left * scales * right`, times `others`."""

    left: Factor
    rows: Index
    right: Factor
    columns: Index
    terms: list[Index]
    scales: list[Factor]
    others: list[Factor]


def _as_product(node: Node, axes: Axes) -> _Product | None:
    whole = as_contraction(node, axes, broadcast_products(value(node).dtype))
    if not (whole and are_floats(whole.factors)):
        return None
    terms = flat(whole.summed)
    inside = [factor for factor in whole.factors if set(terms) & set(factor.indices)]
    if size_of(terms) < SMALLEST_TILE or not all(set(terms) <= set(factor.indices) for factor in inside):
        return None
    wide = [(factor, index) for factor in inside if (index := private_index(factor, inside, terms))]
    wide = sorted(wide, key=lambda pair: -pair[1].size)[:2]
    if len(wide) < 2 or wide[1][1].size < SMALLEST_TILE:
        return None
    (left, rows), (right, columns) = sorted(wide, key=lambda pair: flat(axes).index(pair[1]))
    scales = [factor for factor in inside if factor is not left and factor is not right]
    return _Product(left, rows, right, columns, terms, scales, [one for one in whole.factors if one not in inside])


def _ending(node: Node, axes: Axes) -> tuple[Node, Axes]:
    """Returns the last of the permutes and the cast that alone follow it, which a kernel's store can do."""
    while (user := sole_user(node)) and user.args[0] is node and not user.meta.get(RETURNED_VIEW):
        if user.target is aten.permute.default:
            axes = tuple(axes[axis] for axis in argument(user, "dims"))
        elif not (is_cast(user) and value(node).dtype == torch.float32 and value(user).dtype in DTYPES):
            break
        node = user
    return node, axes


def _batch(axes: Axes, factors: Sequence[Factor | None], *matrix: Index) -> Axes:
    """Returns the axes of the result that some factor has, other than those of its matrices."""
    present = {index for factor in factors if factor for index in factor.indices}
    return tuple((index,) for index in flat(axes) if index in present and index not in matrix)


def _product_of(
    program: Program, factors: Sequence[Factor], axes: Sequence[Sequence[Index]], dtype: Any
) -> Node | None:
    nodes = [arranged(program, factor, axes) for factor in factors]
    if len(nodes) < 2:
        return nodes[0] if nodes else None
    return functools.reduce(
        functools.partial(program.call, aten.mul.Tensor), [program.cast(one, dtype) for one in nodes]
    )


def _finished(program: Program, result: Factor, others: Sequence[Factor], axes: Axes) -> Node:
    if not others:
        return expanded(program, result, axes)
    every = _batch(axes, [result, *others])
    product = _product_of(program, [result, *others], every, value(result.node).dtype)
    assert product
    return expanded(program, Factor(product, every), axes)


def _order(own: Axes, axes: Axes) -> list[int]:
    """Returns the memory order in which a kernel's result is a dense tensor with those `axes`, if it can store so."""
    order = [flat(own).index(index) for index in flat(axes) if index in flat(own)]
    return order if order[-1] >= len(order) - 2 else sorted(order)


def _launch(
    program: Program, node: Node, axes: Axes, own: Axes, others: Sequence[Factor], *call: Any, **knobs: Any
) -> None:
    """Puts a kernel's call in the place of `node`. Its result has the axes `own`."""
    last, axes = (node, axes) if others else _ending(node, axes)
    result = program.call(*call, value(last).dtype, _order(own, axes), **knobs)
    program.replace(last, _finished(program, Factor(result, own), others, axes))


def _use_decayed(program: Program, node: Node, axes: Axes, found: DecayedProduct, tiling: Tiling) -> None:
    segments = found.segments
    row = (segments.row,)
    column = (segments.column,)
    inside = [segments.source, found.values, found.queries, found.keys, *found.scales]
    batch = _batch(axes, inside, segments.row, found.columns)
    operands = (
        arranged(program, segments.source, [*batch, (), row]),
        arranged(program, found.values, [*batch, column, (found.columns,)]),
        found.queries and arranged(program, found.queries, [*batch, row, found.terms or column]),
        found.keys and arranged(program, found.keys, [*batch, column, found.terms]),
        _product_of(program, found.scales, [*batch, (), column], torch.float32),
    )
    own = (*batch, row, (found.columns,))
    _launch(program, node, axes, own, found.others, _DECAYED, *operands, segments.is_cumulative, tiling=tiling)


def _use_states(program: Program, node: Node, axes: Axes, found: DecayedProduct, tiling: Tiling) -> bool:
    """If the values are an initial state and then each chunk's product, one kernel makes both."""
    segments = found.segments
    joined = found.values
    if found.queries or found.scales or found.others or segments.is_cumulative or joined.pads:
        return False
    if joined.node.target is not aten.cat.default or len(argument(joined.node, "tensors")) != 2:
        return False
    first, rest = argument(joined.node, "tensors")
    at = argument(joined.node, "dim") % len(joined.axes)
    if flat([joined.axes[at]]) != [segments.column] or value(first).shape[at : at + 1] != (1,):
        return False
    chunk = (Index(segments.column.size - 1),) if segments.column.size > 2 else ()
    initial = origin(first, (*joined.axes[:at], (), *joined.axes[at + 1 :]))
    gains = origin(rest, (*joined.axes[:at], chunk, *joined.axes[at + 1 :]))
    is_its_own = sole_user(gains.node) and sole_user(rest) and value(gains.node).dtype == torch.float32
    product = _as_product(gains.node, gains.axes) if is_its_own and are_floats([initial]) else None
    if not product or product.others or size_of(product.terms) > _MOST_TERMS or flat([chunk]) != list(chunk):
        return False
    matrix = [product.rows, product.columns]
    inside = [segments.source, initial, product.left, product.right, *product.scales]
    batch = _batch(axes, inside, segments.row, *matrix)
    if set(matrix) & {*chunk, *segments.source.indices} or size_of([*flat(batch), *matrix]) < _FEWEST_STATE_ENTRIES:
        return False
    own = (*batch, (segments.row,), (product.rows,), (product.columns,))
    steps = arranged(program, segments.source, [*batch, (), (), (segments.row,)])
    start = arranged(program, initial, [*batch, (), *own[-2:]])
    operands = _operands(program, product, (*batch, chunk), torch.float32)
    result = program.call(_STATES, steps, start, *operands, _order(own, axes), tiling=tiling)
    program.replace(node, expanded(program, Factor(result, own), axes))
    return True


def _operands(program: Program, found: _Product, batch: Axes, dtype: torch.dtype) -> tuple[Node, Node, Node | None]:
    """Returns the two matrices and the scale."""
    left = arranged(program, found.left, [*batch, (found.rows,), found.terms])
    right = arranged(program, found.right, [*batch, found.terms, (found.columns,)])
    return left, right, _product_of(program, found.scales, [*batch, (), found.terms], dtype)


def _result_axes(found: _Product, axes: Axes) -> Axes:
    batch = _batch(axes, [found.left, found.right, *found.scales], found.rows, found.columns)
    return (*batch, (found.rows,), (found.columns,))


def _contractions(program: Program) -> Iterator[tuple[Node, Axes]]:
    """From the last, so that an outer one takes those inside it along. New calls go before each."""
    for node in reversed([node for node in program.nodes if is_contraction(node)]):
        if node.users and has_fixed_sizes(node) and value(node).dtype in DTYPES:
            with program.before(node.next):
                yield node, fresh_axes(node)


def _belongs_to_a_scan(found: _Product, shared: set[Node]) -> bool:
    """Whether a vector of decays weighs it, or it has an operand in common with a decayed product."""
    matrices = {found.rows, found.columns}
    vectors = [one for one in (*found.scales, *found.others) if one.indices and not matrices <= set(one.indices)]
    return any(operation(one.node) == "exp" for one in vectors) or not shared.isdisjoint(
        [found.left.node, found.right.node]
    )


def _use_segment_sums(program: Program) -> bool:
    changed = False
    for node in [node for node in program.nodes if operation(node) in ("masked_fill", "where")]:
        if not (node.users and has_fixed_sizes(node)):
            continue
        axes = fresh_axes(node)
        found = segments_of(node, axes)
        if not found or found.is_cumulative or not found.is_causal:
            continue
        user = sole_user(node)
        is_exponential = user is not None and user.target is aten.exp.default
        last, axes = _ending(user if user and is_exponential else node, axes)
        batch = _batch(axes, [found.source], found.row)
        with program.before(last):
            steps = arranged(program, found.source, [*batch, (found.row,)])
            sums = program.call(_SEGMENT_SUMS, steps, is_exponential, value(last).dtype, found.dtype)
            result = expanded(program, Factor(sums, (*batch, (found.row,), (found.column,))), axes)
        program.replace(last, result)
        changed = True
    return changed


def _use_kernels(program: Program, knobs: Knobs) -> bool:
    tiling = Tiling(**{name: int(str(knobs[name])) for name in _KNOBS})
    changed = False
    shared: set[Node] = set()
    for node, axes in _contractions(program):
        if decayed := as_decayed_product(node, axes):
            shared |= {factor.node for factor in (decayed.values, decayed.queries, decayed.keys) if factor}
            if not _use_states(program, node, axes, decayed, tiling):
                _use_decayed(program, node, axes, decayed, tiling)
            changed = True
    for node, axes in _contractions(program):
        found = _as_product(node, axes) if value(node).dtype == torch.float32 else None
        if not found or size_of(found.terms) > _MOST_TERMS:
            continue
        if operation(node) != "matmul" or _belongs_to_a_scan(found, shared):
            own = _result_axes(found, axes)
            operands = _operands(program, found, own[:-2], torch.float32)
            _launch(program, node, axes, own, found.others, _SCALED, *operands, tiling=tiling)
            changed = True
    changed |= _use_segment_sums(program)
    program.prune()
    return changed


def _use_matmuls(program: Program, _: Knobs) -> bool:
    changed = False
    for node, axes in _contractions(program):
        if operation(node) == "sum" and (found := _as_product(node, axes)):
            dtype = value(node).dtype
            own = _result_axes(found, axes)
            left, right, scale = _operands(program, found, own[:-2], dtype)
            left = program.cast(left, dtype)
            left = program.call(aten.mul.Tensor, left, scale) if scale else left
            product = program.call(aten.matmul.default, left, program.cast(right, dtype))
            program.replace(node, _finished(program, Factor(product, own), found.others, axes))
            changed = True
    program.prune()
    return changed


CHUNKED_SCAN = Move(
    "chunked_scan",
    "segment sums and the products that their decays weigh, as Triton kernels of FP32 accuracy",
    _use_kernels,
    runs_on=lambda target: target.has_bf16_cores,
    knobs=lambda _: _KNOBS,
    phase=Phase.PREPARATION,
    strategy="fusion",
)
CONTRACTIONS = Move(
    "contractions",
    "a broadcast product that is summed, as a matmul",
    _use_matmuls,
    phase=Phase.PREPARATION,
    strategy="fusion",
)
