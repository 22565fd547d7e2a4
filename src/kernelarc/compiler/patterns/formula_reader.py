"""Reads the calls before a product as a formula: through views, pointwise calls, and the largest value of a block."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import (
    argument,
    aten,
    has_fixed_sizes,
    is_tensor,
    operation,
    pinned,
    tensor_argument,
    updated,
    value,
)
from kernelarc.compiler.patterns import constants
from kernelarc.compiler.patterns.formula_steps import Operand, count_below, first_least, looked_up, pointwise
from kernelarc.compiler.patterns.formulas import Formula, Load, cast, constant, formula, load, loads_in
from kernelarc.compiler.patterns.places import MEMBERS, ROWS, TERMS, Digit, Irregular, Place, combined, dense_strides
from kernelarc.compiler.program import Program
from kernelarc.kernels.quantised.quantiser import MOST_ELEMENTS, MOST_ROWS

KEEP_ORDER = {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "view_as", "reshape_as"}
_VIEWS = {"permute", "movedim", "select", "slice", "narrow", "expand", "expand_as", "broadcast_to"}
_CUTS = {"chunk", "split", "split_with_sizes", "unbind"}
_REPEATS = {"repeat", "repeat_interleave"}
_CASTS = {"to", "_to_copy", "type_as"}
_FILLS = {"zeros": 0, "ones": 1}
_DEEPEST = 160  # calls in a row
_MOST_CHOICES = 16  # in a table, or along the axis of a sum or an `argmin`


def reduced_axes(node: Node) -> tuple[Node, list[int]] | None:
    """Returns the tensor of which a call takes the largest value or magnitude, and along which axes."""
    if node.target is operator.getitem and tensor_argument(node, 0).target is aten.max.dim and node.args[1] == 0:
        node = tensor_argument(node, 0)
    elif not (node.target in (aten.amax.default, aten.max.default) or is_largest_norm(node)):
        return None
    source = tensor_argument(node, 0)
    rank = value(source).ndim
    axes = argument(node, "dim")
    axes = [axes] if isinstance(axes, int) else axes or range(rank)
    return (source, sorted(axis % rank for axis in axes)) if rank else None


def is_largest_norm(node: Node) -> bool:
    return operation(node) == "linalg_vector_norm" and argument(node, "ord") == math.inf


def device_of(node: Node) -> torch.device | None:
    """Calls that moves have added do not note theirs."""
    while not (found := node.meta.get("device") or node.kwargs.get("device")) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return torch.device(found) if found else None  # type: ignore[arg-type]


def _is_magnitude(x: Formula) -> bool:
    return x.name in ("abs", "largest") or (x.name == "cast" and x.dtype.itemsize > 1 and _is_magnitude(x.operands[0]))


def _within(index: Place, start: int, step: int, size: int) -> Place | None:
    """Returns the index within a slice, or None if it lies outside throughout."""
    index, rest = index.split(step)
    if rest.digits:
        raise Irregular
    index = index.plus((), -(start // step))
    if rest.offset != start % step or index.last < 0 or index.offset >= size:
        return None
    if index.offset < 0 or index.last >= size:
        raise Irregular
    return index


def _repeated(call: Node, dense: torch.Tensor) -> torch.Tensor:
    """Returns its elements in their order, as a view that has more axes."""
    repeats = argument(call, "repeats")
    if call.target is aten.repeat.default:
        dense = dense.view(*[1] * (len(repeats) - dense.ndim), *dense.shape)
        shape = [size for pair in zip(repeats, dense.shape, strict=True) for size in pair]
        return dense.as_strided(shape, [step for stride in dense.stride() for step in (0, stride)])
    if call.target is not aten.repeat_interleave.self_int or argument(call, "dim") is None:
        raise Irregular
    axis = argument(call, "dim") % dense.ndim + 1
    return dense.unsqueeze(axis).expand(*dense.shape[:axis], repeats, *dense.shape[axis:])


def _flat(place: Place, indices: Sequence[Place], shape: Sequence[int]) -> Place:
    return combined(place.extents, indices, dense_strides(shape))


class Reader:
    """What it cannot see through is a load. So is a call that joins two whole tensors, as a residual's sum does."""

    def __init__(self, program: Program, stored: set[Node]) -> None:
        """The `stored` tensors will exist in any case, so they are loads too."""
        self._on_gpu = program.target.device.type == "cuda"
        self._stored = stored
        self._known: dict[tuple[Node, Place], Formula] = {}
        self._views: dict[Node, tuple[Node, torch.Tensor]] = {}
        self._wholes: dict[Formula, frozenset[Node]] = {}
        self._depth = 0
        self.origins: dict[Formula, Load] = {}  # the call that each is the result of

    def read(self, node: Node, place: Place) -> Formula:
        """Raises Irregular if not even a load gives that place."""
        if (node, place) not in self._known:
            self._depth += 1
            try:
                found = self._computed(node, place)
            except Irregular:
                found = load(node, place)
            finally:
                self._depth -= 1
            self._known[node, place] = found
            self.origins.setdefault(found, Load(node, place))
        return self._known[node, place]

    def _computed(self, node: Node, place: Place) -> Formula:
        is_open = node.op == "call_function" and node not in self._stored and self._depth < _DEEPEST
        if not (is_open and has_fixed_sizes(node) and value(node).dtype != torch.float64):
            raise Irregular
        found = self._call(node, place)
        if len(self._whole_tensors(found)) > 1:
            raise Irregular
        return found

    def _whole_tensors(self, x: Formula) -> frozenset[Node]:
        """Returns those of which it reads an element for each of the operand's, or a byte for each two."""
        if x not in self._wholes:
            found = frozenset[Node]().union(*map(self._whole_tensors, x.operands))
            if isinstance(x.detail, Load):
                node, place = x.detail
                if place.unit(TERMS) in (1, 2) and place.unit(ROWS) == min(1, place.extents[ROWS] - 1):
                    found = frozenset([node])
            self._wholes[x] = found
        return self._wholes[x]

    def _call(self, node: Node, place: Place) -> Formula:
        name = operation(node)
        dtype = value(node).dtype
        if name in (*_FILLS, "full") and not node.all_input_nodes:
            return constant(_FILLS.get(name, argument(node, "fill_value")), dtype)
        if name in KEEP_ORDER or node.target is pinned:
            return self.read(tensor_argument(node, 0), place)
        if view := self._view(node):
            source, layout = view
            return self.read(source, place.in_view(layout.shape, layout.stride(), int(layout.storage_offset())))
        if not node.all_input_nodes or name in ("cat", "stack", "pad", "constant_pad_nd") or node.target is updated:
            return self._piecewise(node, place)
        if name in _CASTS or node.target is aten.view.dtype:
            return self._converted(node, place)
        if reduction := reduced_axes(node):
            return self._largest(node, *reduction, place)
        if node.target in (aten.sum.dim_IntList, aten.argmin.default, operator.getitem):
            return self._among_few(node, place)
        if name in ("index", "embedding", "take", "bucketize", "searchsorted"):
            return self._looked_up(node, place)
        return pointwise(node, functools.partial(self._operand, node, place), self._on_gpu)

    def _operand(self, call: Node, place: Place, node: Node) -> Operand:
        if not is_tensor(node):
            raise Irregular
        if self._on_gpu and device_of(node) == torch.device("cpu"):  # a GPU's kernel takes it as a Python number
            return self._table(node)[0]
        return self.read(node, place.in_broadcast(value(call).shape, value(node).shape))

    def _table(self, node: Node) -> list[float]:
        if not 0 < value(node).numel() <= _MOST_CHOICES or not constants.is_constant(node):
            raise Irregular
        entries: list[float] = constants.evaluate(node, {}).flatten().tolist()
        return entries

    def _view(self, node: Node) -> tuple[Node, torch.Tensor] | None:
        """Returns what it only moves or repeats the elements of, and itself as a view of that, were that dense."""
        call = tensor_argument(node, 0) if node.target is operator.getitem else node
        name = operation(call)
        if node not in self._views and name in _VIEWS | _CUTS | _REPEATS:
            source = tensor_argument(call, 0)
            dense = torch.empty(value(source).shape, device="meta")
            if name in _REPEATS:
                view = _repeated(call, dense)
            else:
                view = call.target(dense, *map_arg(call.args[1:], value), **call.kwargs)  # type: ignore[operator]
            piece: Any = node.args[1] if call is not node else ...
            self._views[node] = (source, view[piece])
        return self._views.get(node)

    def _converted(self, node: Node, place: Place) -> Formula:
        source = tensor_argument(node, 0)
        dtype = value(node).dtype
        if device_of(node) != device_of(source) and not constants.is_constant(source):
            raise Irregular
        if node.target is not aten.view.dtype:
            return cast(self.read(source, place), dtype)
        if dtype.itemsize != value(source).itemsize:
            raise Irregular
        bits = self.read(source, place)
        bits = bits.operands[0] if bits.name == "bits" else bits
        dtype = torch.uint8 if dtype == torch.float4_e2m1fn_x2 else dtype
        return bits if bits.dtype == dtype else formula("bits", bits, dtype=dtype)

    def _piecewise(self, node: Node, place: Place) -> Formula:
        """A table, or a tensor that is put together. Even and odd terms may lie in different pieces."""
        with contextlib.suppress(Irregular):
            return self._piece(node, place)
        return formula("pick", *(self._piece(node, half) for half in place.by_parity()))

    def _piece(self, node: Node, place: Place) -> Formula:
        name = operation(node)
        if not node.all_input_nodes:
            if place.digits:
                raise Irregular
            return constant(self._table(node)[place.offset], value(node).dtype)
        if node.target is updated:
            return self._written(node, place)
        indices = place.indices(value(node).shape)
        if name in ("cat", "stack"):
            return self._joined(node, place, indices)
        source = tensor_argument(node, 0)
        shape = value(source).shape
        for axis, start in zip(range(len(shape) - 1, -1, -1), argument(node, "pad")[::2], strict=False):
            if (index := _within(indices[axis], start, 1, shape[axis])) is None:
                raise Irregular
            indices[axis] = index
        return self.read(source, _flat(place, indices, shape))

    def _joined(self, node: Node, place: Place, indices: list[Place]) -> Formula:
        parts = argument(node, "tensors")
        dtype = value(node).dtype
        axis = argument(node, "dim") % len(indices)
        is_stack = operation(node) == "stack"
        index = indices.pop(axis)
        if is_stack and index.digits == (Digit(MEMBERS, 1, len(parts), 1),):
            within = _flat(place, indices, value(parts[0]).shape)
            return formula("each", *(cast(self.read(part, within), dtype) for part in parts))
        start = 0
        for part in (part for part in parts if value(part).numel()):
            shape = list(value(part).unsqueeze(axis).shape if is_stack else value(part).shape)
            if inside := _within(index, start, 1, shape[axis]):
                return cast(self.read(part, _flat(place, [*indices[:axis], inside, *indices[axis:]], shape)), dtype)
            start += shape[axis]
        raise Irregular

    def _written(self, node: Node, place: Place) -> Formula:
        previous = tensor_argument(node, 0)
        write = tensor_argument(node, 1)
        if not (operation(write) and is_tensor(write.args[0])):
            raise Irregular
        target = tensor_argument(write, 0)
        if operation(write) in ("index_put_", "masked_fill_") and target is previous:
            return pointwise(write, functools.partial(self._operand, write, place), self._on_gpu)
        if write.target is not aten.copy_.default:
            raise Irregular
        cuts = []
        view = target
        while view is not previous:
            if view.target not in (aten.slice.Tensor, aten.select.int) or not has_fixed_sizes(view):
                raise Irregular
            cuts.append(view)
            view = tensor_argument(view, 0)
        indices = place.indices(value(node).shape)
        for cut in reversed(cuts):
            axis = argument(cut, "dim")
            taken = range(value(tensor_argument(cut, 0)).shape[axis])
            if cut.target is aten.select.int:
                taken = taken[argument(cut, "index") :][:1]
            else:
                taken = taken[argument(cut, "start") : argument(cut, "end") : argument(cut, "step")]
            if (index := _within(indices[axis], taken.start, taken.step, len(taken))) is None:
                return self.read(previous, place)
            indices[axis] = index
            if cut.target is aten.select.int:
                del indices[axis]
        source = tensor_argument(write, 1)
        shape = value(target).shape
        within = _flat(place, indices, shape).in_broadcast(shape, value(source).shape)
        return cast(self.read(source, within), value(node).dtype)

    def _before_reduction(self, source: Node, axes: list[int], place: Place, within: Place) -> Formula:
        """Reads the source of a result at `place`. `within` counts the elements that are reduced to it."""
        shape = value(source).shape
        strides = dense_strides(shape)
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        start = place.in_view([shape[axis] for axis in kept], [strides[axis] for axis in kept])
        inner = within.in_view([shape[axis] for axis in axes], [strides[axis] for axis in axes])
        return self.read(source, start.plus(inner.digits, inner.offset))

    def _blocks(self, place: Place, count: int) -> Iterator[list[Digit]]:
        """Yields each way in which the neighbours that share this place are that many."""
        sizes = {axis: place.unit(axis) or place.extents[axis] for axis in (TERMS, ROWS)}
        is_even = {axis: size.bit_count() == 1 and place.extents[axis] % size == 0 for axis, size in sizes.items()}
        takes = {
            TERMS: is_even[TERMS] or sizes[TERMS] == place.extents[TERMS],
            ROWS: is_even[ROWS] and sizes[ROWS] <= MOST_ROWS,
        }
        usable = [axis for axis, size in sizes.items() if takes[axis] and size > 1]
        for axes in itertools.chain(itertools.permutations(usable, 1), itertools.permutations(usable, 2)):
            shape = [sizes[axis] for axis in axes]
            if math.prod(shape) == count <= MOST_ELEMENTS:  # so is the next power of two
                yield [Digit(axis, 1, sizes[axis], step) for axis, step in zip(axes, dense_strides(shape), strict=True)]

    def _largest(self, node: Node, source: Node, axes: list[int], place: Place) -> Formula:
        """Any way to match the reduced elements with neighbours is right. The best reads its tensors most simply."""
        dtype = value(node).dtype
        count = math.prod(value(source).shape[axis] for axis in axes)
        if count == 1 and not is_largest_norm(node):
            return self.read(source, place)
        found = []
        for digits in self._blocks(place, count):
            with contextlib.suppress(Irregular):
                inner = self._before_reduction(source, axes, place, Place(place.extents).plus(digits))
                if dtype.is_floating_point and (is_largest_norm(node) or _is_magnitude(inner)):
                    result = cast(inner, torch.float32)
                    for axis, _, size, _ in digits:
                        size = 0 if (axis, size) == (TERMS, place.extents[TERMS]) else size
                        result = formula("largest", result, detail=(axis, size))
                    found.append(cast(result, dtype))
        if not found:
            raise Irregular
        return min(found, key=lambda result: sum(len(one.detail.place.digits) for one in loads_in(result)))

    def _among_few(self, node: Node, place: Place) -> Formula:
        """A count of comparisons, or the nearest entry of a table."""
        call = node
        if node.target is operator.getitem:
            call = tensor_argument(node, 0)
            if call.target is not aten.min.dim or node.args[1] != 1:
                raise Irregular
        source = tensor_argument(call, 0)
        axes = argument(call, "dim")
        axes = [axes] if isinstance(axes, int) else axes or []
        dtype = value(node).dtype
        if len(axes) != 1 or dtype.is_floating_point or not value(source).ndim:
            raise Irregular
        axis = axes[0] % value(source).ndim
        if not 0 < value(source).shape[axis] <= _MOST_CHOICES:
            raise Irregular
        places = [Place(place.extents, index) for index in range(value(source).shape[axis])]
        choices = [self._before_reduction(source, [axis], place, within) for within in places]
        if operation(call) == "sum":
            return functools.reduce(functools.partial(formula, "add"), [cast(choice, dtype) for choice in choices])
        return cast(first_least(choices), dtype)

    def _looked_up(self, node: Node, place: Place) -> Formula:
        name = operation(node)
        table, indices = node.args[1::-1] if name == "bucketize" else node.args[:2]
        if isinstance(indices, list | tuple) and len(indices) == 1:
            indices = indices[0]
        if not (isinstance(table, Node) and isinstance(indices, Node)) or value(table).ndim != 1:
            raise Irregular
        if value(indices).dtype in (torch.bool, torch.uint8) or argument(node, "sorter"):  # the first two are masks
            raise Irregular
        entries = self._table(table)
        index = self.read(indices, place)
        if name not in ("bucketize", "searchsorted"):
            return looked_up(index, entries, value(node).dtype)
        if entries != sorted(entries):
            raise Irregular
        is_right = argument(node, "right") or argument(node, "side") == "right"
        return cast(count_below(index, entries, value(table).dtype, is_right), value(node).dtype)
