"""Attention's [queries, keys] tensors as expressions, of which a kernel can compute any tile on its own."""

import operator
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, operation, tensor_argument, value

NARROW = (torch.bfloat16, torch.float16)
STATISTICS = ("sum", "peak", "share")
MATMULS = ("matmul", "transposed_matmul")


class Operand(NamedTuple):
    """A tensor in memory, as a batch of matrices. Along an axis shorter than `batch`, each matrix is repeated."""

    node: Node
    batch: tuple[int, ...]
    is_transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = (1, 1, *value(self.node).shape)[-2:]
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def dtype(self) -> torch.dtype:
        return value(self.node).dtype


@dataclass(frozen=True, eq=False)
class Tile:
    """One step. Arithmetic is FP32, and its result is rounded to `dtype`, as the reference's is.

    | `step` | `arguments` | gives |
    |---|---|---|
    | a key of `POINTWISE` | tiles and numbers | [queries, keys] |
    | "load" | an operand | what broadcasts to that |
    | "product" | two operands | `first @ second.mT` |
    | "band" | two numbers | whether `first <= key - query <= second` |
    | "sum" | a tile | [queries, 1] |
    | "peak", "share" | a softmax's scores | a row's largest, and the weight that it gets |
    | "matmul", "transposed_matmul" | a tile and an operand | `first @ second`, `first.mT @ second` |
    """

    step: str
    arguments: tuple[Any, ...]
    dtype: torch.dtype

    @property
    def tiles(self) -> list["Tile"]:
        return [argument for argument in self.arguments if isinstance(argument, Tile)]


class Pointwise(NamedTuple):
    triton: str
    plain: Callable[..., Any]


POINTWISE = {
    "constant": Pointwise("tl.full((1, 1), {0}, tl.float32)", lambda x: x),
    "cast": Pointwise("{0}", lambda x: x),
    "add": Pointwise("{0} + {1}", operator.add),
    "sub": Pointwise("{0} - {1}", operator.sub),
    "mul": Pointwise("{0} * {1}", operator.mul),
    "div": Pointwise("{0} / {1}", operator.truediv),
    "neg": Pointwise("-{0}", operator.neg),
    "exp": Pointwise("tl.exp({0})", torch.exp),
    "tanh": Pointwise("tanh({0})", torch.tanh),
    "where": Pointwise("tl.where({0}, {1}, {2})", torch.where),
    "softmax": Pointwise("tl.exp({0} - {1}) * {2}", lambda scores, peak, share: (scores - peak).exp() * share),
    "not": Pointwise("{0} == 0", torch.logical_not),
    "and": Pointwise("{0} & {1}", operator.and_),
    "or": Pointwise("{0} | {1}", operator.or_),
    "eq": Pointwise("{0} == {1}", operator.eq),
    "ne": Pointwise("{0} != {1}", operator.ne),
    "lt": Pointwise("{0} < {1}", operator.lt),
    "le": Pointwise("{0} <= {1}", operator.le),
    "gt": Pointwise("{0} > {1}", operator.gt),
    "ge": Pointwise("{0} >= {1}", operator.ge),
}


def steps_of(results: Iterable[Tile], stored: Container[Tile] = ()) -> list[Tile]:
    """Returns each after those that it reads. Statistics and `stored` tiles are taken as given."""
    found: dict[Tile, None] = {}

    def visit(tile: Tile) -> None:
        if tile not in found:
            if tile.step not in STATISTICS and tile not in stored:
                for earlier in tile.tiles:
                    visit(earlier)
            found[tile] = None

    for result in results:
        visit(result)
    return list(found)


def swept_by(result: Tile) -> Tile:
    """Returns the [queries, keys] tile that a result sums, multiplies, or is."""
    return result.tiles[0] if result.step in (*STATISTICS, *MATMULS) else result


def exact_dtype(tile: Tile) -> torch.dtype:
    """Returns the 16-bit type that it was cast up from, or else its own."""
    if tile.step == "load":
        stored: torch.dtype = tile.arguments[0].dtype
        return stored if stored in NARROW else tile.dtype
    is_cast_up = tile.step == "cast" and tile.dtype == torch.float32 and exact_dtype(tile.tiles[0]) in NARROW
    return exact_dtype(tile.tiles[0]) if is_cast_up else tile.dtype


def device_of(node: Node) -> Any:
    """Only the calls of the trace say where they are. Those that were added later stay where their operands are."""
    while not (found := node.meta.get("device") or node.kwargs.get("device")) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return found


def is_cast(node: Node) -> bool:
    if operation(node) not in ("to", "_to_copy"):
        return False
    return node.target is aten.to.dtype or device_of(node) == device_of(tensor_argument(node, 0))


def is_transposition(node: Node) -> bool:
    if node.target is not aten.permute.default or value(node).ndim < 2:
        return False
    rank = value(node).ndim
    return [axis % rank for axis in argument(node, "dims")] == [*range(rank - 2), rank - 1, rank - 2]


def read_operand(node: Node, batch: tuple[int, ...], is_transposed: bool) -> Operand:
    """Looks through the copies, casts up and repeats of heads that a kernel does not need."""
    while operation(node) and isinstance(node.args[0] if node.args else None, Node):
        name = operation(node)
        source = tensor_argument(node, 0)
        before = value(source)
        after = value(node)
        keeps_matrices = before.ndim >= 2 and before.shape[-2:] == after.shape[-2:]
        is_cast_up = is_cast(node) and before.dtype in (*NARROW, after.dtype) and after.dtype == torch.float32
        repeats = name == "expand" or node.target is aten.repeat_interleave.self_int
        if is_transposition(node):
            is_transposed = not is_transposed
        elif name in ("reshape", "flatten") and keeps_matrices and after.shape[:-2] == batch:
            batch = tuple(before.shape[:-2])
        elif not (name in ("contiguous", "clone") or is_cast_up or (repeats and keeps_matrices)):
            break
        node = source
    return Operand(node, batch, is_transposed)
