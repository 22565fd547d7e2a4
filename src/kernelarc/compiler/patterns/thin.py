"""Finds thin matmuls: products of few rows that share an input, with their epilogues and the norm before them."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, is_symbolic, is_tensor, operation, tensor_argument, value
from kernelarc.compiler.patterns.epilogues import Epilogue, find_epilogues, fits_the_hopper_kernel, in_groups
from kernelarc.compiler.patterns.norms import RowNorm, norm_ending_at
from kernelarc.compiler.patterns.products import Product
from kernelarc.compiler.patterns.steps import RESHAPES
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import tuned
from kernelarc.kernels.thin.tilings import LONGEST_NORM, MOST_ROWS, suits


@dataclass(frozen=True)
class Prologue:
    """The products' input is `outer`, whose source is `skip + inner` if there is a `skip`."""

    normed: Node
    outer: RowNorm
    source: Node  # the first tensor that it reads
    skip: Node | None = None
    inner: RowNorm | None = None

    @property
    def inputs(self) -> list[Node]:
        found = [self.source, self.skip, *self.outer.vectors, *(self.inner.vectors if self.inner else ())]
        return [node for node in found if node]


@dataclass(frozen=True)
class ThinMatmul:
    """One launch, which takes the place of its first epilogue's last call."""

    epilogues: Sequence[Epilogue]
    prologue: Prologue | None = None
    before: frozenset[Node] = frozenset()  # the calls of its prologue
    kept: tuple[Node, ...] = ()  # those of them that later calls read too: the normed input, or the sum before it

    @property
    def products(self) -> list[Product]:
        return list({product.node: product for one in self.epilogues for product in one.products}.values())

    @property
    def place(self) -> Node:
        return self.epilogues[0].last

    @property
    def inside(self) -> frozenset[Node]:
        return self.before.union(*(epilogue.inside for epilogue in self.epilogues))

    @property
    def results(self) -> list[Node]:
        return [*(epilogue.last for epilogue in self.epilogues), *self.kept]


def _is_thin(product: Product) -> bool:
    """Rows that vary count only as a batch of single tokens. A prompt's length would soon outgrow the kernel."""
    m, n, k = product.sizes
    if is_symbolic(value(product.weight)) or not product.has_given_weight or tuned(m) > MOST_ROWS:
        return False
    tokens = value(product.a).shape[1:-1]
    if is_symbolic(m) and not (tokens and not is_symbolic(tokens) and math.prod(tokens) == 1):
        return False
    along_k, along_n = product.b_value.stride()
    return along_k == 1 and along_n % 8 == 0 and suits(n, k)


def _takes(epilogue: Epilogue) -> bool:
    return fits_the_hopper_kernel(epilogue) and all(map(_is_thin, epilogue.products))


def _keeps_rows(node: Node) -> bool:
    """Whether it has its operand's rows in their order, as the slice for the last token has if there is only one."""
    if not (node.all_input_nodes and is_tensor(node.args[0])):
        return False
    before = value(tensor_argument(node, 0)).shape
    if operation(node) in (*RESHAPES, "squeeze", "unsqueeze"):
        return before[-1:] == value(node).shape[-1:]
    if node.target is aten.select.int:
        length = before[argument(node, "dim")]
        return not is_symbolic(length) and length == 1
    return node.target is aten.slice.Tensor and _is_like(node.args[0], node)


def _prologues(a: Node) -> Iterator[Prologue]:
    """Yields the longest first."""
    normed = a
    while _keeps_rows(normed):
        normed = tensor_argument(normed, 0)
    outer = norm_ending_at(normed)
    if outer is None or value(a).shape[-1] > LONGEST_NORM:
        return
    total = outer.source
    if total.target is aten.add.Tensor and not total.kwargs and all(_is_like(one, total) for one in total.args):
        one = tensor_argument(total, 0)
        other = tensor_argument(total, 1)
        for skip, branch in ((one, other), (other, one)):
            if inner := norm_ending_at(branch):
                yield Prologue(normed, outer, inner.source, skip, inner)
        yield Prologue(normed, outer, other, one)
    yield Prologue(normed, outer, total)


def _is_like(operand: object, total: Node) -> bool:
    """Sizes are compared as text, since comparing symbols would add a guard."""
    if not (isinstance(operand, Node) and is_tensor(operand)):
        return False
    return value(operand).dtype == value(total).dtype and str(value(operand).shape) == str(value(total).shape)


def _calls_between(inputs: Collection[Node], result: Node) -> set[Node]:
    found: set[Node] = set()
    waiting = [result]
    while waiting:
        node = waiting.pop()
        if node not in found and node not in inputs and is_tensor(node):
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _with_prologue(bare: ThinMatmul, prologue: Prologue, taken: set[Node]) -> ThinMatmul | None:
    """Returns None if a call needs one of its values that the kernel does not give, or gives too late."""
    a = bare.products[0].a
    before = _calls_between(prologue.inputs, a)
    if not taken.isdisjoint(before):
        return None
    of_rows = {prologue.source, prologue.skip}  # the other calls prepare a vector, and anyone may share them
    for node in sorted(before):
        if not of_rows.isdisjoint(node.all_input_nodes):
            of_rows.add(node)
    products = {product.node for product in bare.products if a not in (product.weight, product.addend)}
    kept = []
    for node in sorted(before & of_rows, reverse=True):
        others = [user for user in node.users if user not in before and not (node is a and user in products)]
        if not others:
            continue
        is_given_back = node in (prologue.normed, prologue.outer.source)
        if not is_given_back or min(others) <= bare.place or not bare.inside.isdisjoint(others):
            return None
        kept.append(node)
    return replace(bare, prologue=prologue, before=frozenset(before), kept=tuple(kept))


def find_thin_matmuls(program: Program) -> list[ThinMatmul]:
    """No two share a call. The last comes first, so that no operand is replaced before it is used."""
    found = [ThinMatmul(group) for group in in_groups(find_epilogues(program, _takes))]
    taken = set[Node]().union(*(bare.inside for bare in found))
    for index, bare in enumerate(found):
        fused = (_with_prologue(bare, prologue, taken) for prologue in _prologues(bare.products[0].a))
        found[index] = next(filter(None, fused), bare)
        taken |= found[index].before
    return found
