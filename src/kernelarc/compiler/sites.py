"""Sites: the parts of a graph that one kernel could run. Each can be rewritten, and run, as a program of its own."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import Program, aten, is_tensor, operation, returned_nodes, value
from kernelarc.compiler.patterns.epilogues import (
    Epilogue,
    find_epilogues,
    fits_a_library,
    fits_the_hopper_kernel,
    in_groups,
)
from kernelarc.compiler.patterns.products import SETTLED, Product, as_product
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.recipe import Knobs, Recipe
from kernelarc.runtime.torch_compat.core import pytree

SITES = "sites"  # the move. Its knobs are the keys of sites, and their values are recipes, as JSON
_UNNAMED = ("to", "reshape", "flatten", "contiguous", "permute", "slice", "chunk", "split", "split_with_sizes", "")


class Operand(NamedTuple):
    """Enough to draw an input of a site."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    deviation: float


@dataclass(frozen=True, eq=False)
class Site:
    """Matmuls of one input with their epilogue, at one place in a graph."""

    calls: Sequence[Node]  # each after those that it reads
    results: Sequence[Node]
    products: Sequence[Product]

    @functools.cached_property
    def inputs(self) -> list[Node]:
        read = (operand for call in self.calls for operand in call.all_input_nodes)
        return [operand for operand in dict.fromkeys(read) if operand not in self.calls]

    @functools.cached_property
    def operands(self) -> list[Operand]:
        """The left operand is scaled so that the products are near 1, where an activation and a bias both show."""
        first = self.products[0]
        found = []
        for node in self.inputs:
            tensor = value(node)
            deviation = first.sizes[2] ** -0.5 if node is first.a else 1.0
            dtype = str(tensor.dtype).removeprefix("torch.")
            found.append(Operand(dtype, tuple(tensor.shape), tuple(tensor.stride()), deviation))
        return found

    @functools.cached_property
    def key(self) -> str:
        """The same for equal sites, in any graph: it is of calls, sizes, strides and dtypes, and of no name."""
        numbers: dict[Node, Any] = {node: f"%{number}" for number, node in enumerate([*self.inputs, *self.calls])}
        calls = [(str(call.target), map_arg((call.args, call.kwargs), numbers.__getitem__)) for call in self.calls]
        layouts = [operand[:3] for operand in self.operands]
        return content_hash(json.dumps([layouts, calls, [numbers[node] for node in self.results]], default=str), 12)

    @property
    def label(self) -> str:
        """Such as `1024x(512+512)x64 bfloat16, silu, mul`: M, N and K, and the epilogue."""
        m, _, k = self.products[0].sizes
        widths = "+".join(str(product.sizes[1]) for product in self.products)
        n = f"({widths})" if len(self.products) > 1 else widths
        steps = [operation(call) for call in self.calls if not as_product(call) and operation(call) not in _UNNAMED]
        if any(product.addend for product in self.products):
            steps.insert(0, "add")
        return ", ".join([f"{m}x{n}x{k} {self.operands[0].dtype}", *steps])

    @property
    def flop(self) -> int:
        return sum(2 * m * n * k for m, n, k in (product.sizes for product in self.products))

    @property
    def moved_bytes(self) -> int:
        return sum(value(node).nbytes for node in (*self.inputs, *self.results))

    def alone(self, within: Program) -> Program:
        """Returns the site as a program that takes its inputs, and returns a tuple of its results."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        for position, node in enumerate(self.inputs):
            copies[node] = graph.placeholder(f"input_{position}")
            copies[node].meta = {"val": value(node), "path": (pytree.SequenceKey(position),)}
        for call in self.calls:
            copies[call] = graph.node_copy(call, copies.__getitem__)
            copies[call].meta = {"val": call.meta["val"]}
        graph.output(tuple(copies[node] for node in self.results))
        return Program(within.target, graph, contiguous_outputs=(True,) * len(self.results))


def _site(products: Sequence[Product], inside: set[Node], results: list[Node], order: dict[Node, int]) -> Site:
    # A weight's transpose may come after the place of the site, which therefore makes its own.
    weights = {product.weight for product in products if product.has_given_weight}
    transposes = {weight for weight in weights if weight.op != "placeholder"}
    return Site(sorted(inside | transposes, key=order.__getitem__), results, products)


def _is_a_site(epilogue: Epilogue) -> bool:
    return not epilogue.steps or fits_the_hopper_kernel(epilogue) or fits_a_library(epilogue)


def _fused_site(group: Sequence[Epilogue], order: dict[Node, int]) -> Site:
    products = {product.node: product for epilogue in group for product in epilogue.products}
    inside = set[Node]().union(*(epilogue.inside for epilogue in group))
    # A kernel reads its other operands from before they are widened.
    read = {operand for call in inside for operand in call.all_input_nodes} - inside
    casts = {node for node in read if node.target is aten.to.dtype and value(node).itemsize == 4}
    casts -= {operand for call in products for operand in call.all_input_nodes}
    casts = {node for node in casts if value(node.all_input_nodes[0]).dtype == value(group[0].last).dtype}
    return _site(list(products.values()), inside | casts, [epilogue.last for epilogue in group], order)


def find_sites(program: Program) -> list[Site]:
    """Returns the sites in the order in which they run. A program for a range of sizes has none."""
    if program.is_bucketed:
        return []
    order = {node: position for position, node in enumerate(program.nodes)}
    sites = [_fused_site(group, order) for group in in_groups(find_epilogues(program, _is_a_site))]
    return sorted(filter(_can_run_alone, sites), key=lambda site: order[site.results[0]])


def _can_run_alone(site: Site) -> bool:
    if not all(is_tensor(node) and value(node).is_floating_point() for node in site.inputs):
        return False
    return all(type(size) is int for node in site.inputs for size in (*value(node).shape, *value(node).stride()))


def choice_text(choice: Recipe) -> str:
    return json.dumps(choice, sort_keys=True, separators=(",", ":"))


def use_choices(rewrite: Callable[[Program, Recipe], set[str]], program: Program, choices: Knobs) -> bool:
    """Gives each site that has a choice that kernel, and keeps later moves from taking it. `rewrite` applies one.

    An empty choice is the plain library call.
    """
    chosen = [site for site in find_sites(program) if site.key in choices]
    rewritten: dict[str, Program | None] = {}
    for site in chosen:
        if site.key not in rewritten:
            alone = site.alone(program)
            rewritten[site.key] = alone if rewrite(alone, json.loads(str(choices[site.key]))) else None
    for site in reversed(chosen):  # so that no input has been replaced before it is used
        if kernel := rewritten[site.key]:
            results = _inline(program, kernel, site.inputs, site.results[0])
            for old, new in zip(site.results, results, strict=True):
                program.replace(old, new)
        else:
            for product in site.products:
                product.node.meta[SETTLED] = True
    program.prune()
    return bool(chosen)


def _inline(program: Program, kernel: Program, inputs: Sequence[Node], before: Node) -> list[Node]:
    """Copies the calls of `kernel` into `program`, and returns its results there."""
    *nodes, output = kernel.nodes
    copies = dict(zip(nodes, inputs, strict=False))
    with program.before(before):
        for node in nodes[len(inputs) :]:
            copies[node] = before.graph.node_copy(node, copies.__getitem__)
            copies[node].meta[SETTLED] = True
    program.files |= kernel.files
    program.definitions |= kernel.definitions
    return [copies[node] for node in returned_nodes(output)]
