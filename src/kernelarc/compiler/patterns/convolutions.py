"""Finds convolutions, however they are spelt."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, operation, value
from kernelarc.compiler.patterns.products import SETTLED, Product
from kernelarc.compiler.program import Program

_NAMES = ("convolution", *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)))


@dataclass(frozen=True)
class Convolution:
    """Of a batch. Each list has an entry for every spatial axis."""

    input: Node
    weight: Node
    bias: Node | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    is_transposed: bool
    output_padding: list[int]
    groups: int

    @property
    def window(self) -> list[int]:
        return list(value(self.weight).shape[2:])

    @property
    def is_dense(self) -> bool:
        return self.groups == 1 and set(self.dilation) == {1}

    def as_product(self, node: Node) -> Product:
        """Returns it as the matcher of epilogues sees it. `node` is its call."""
        return Product(node, self.input, self.weight, self.bias, axis=1)

    def call(self, program: Program) -> Node:
        return program.call(aten.convolution.default, *vars(self).values())


def as_convolution(node: Node) -> Convolution | None:
    if operation(node) not in _NAMES or node.meta.get(SETTLED):
        return None
    source = argument(node, "input")
    weight = argument(node, "weight")
    if value(source).ndim != value(weight).ndim or not (value(source).numel() and value(node).is_floating_point()):
        return None
    window = value(weight).shape[2:]

    def each_axis(name: str) -> list[int]:
        given = argument(node, name) or [0]
        return list(given) * (len(window) // len(given))

    dilation = each_axis("dilation")
    padding = argument(node, "padding")
    if isinstance(padding, str):
        missing = [step * (size - 1) * (padding == "same") for step, size in zip(dilation, window, strict=True)]
        if any(count % 2 for count in missing):  # one side gets more
            return None
        padding = [count // 2 for count in missing]
    else:
        padding = each_axis("padding")
    return Convolution(
        source,
        weight,
        argument(node, "bias"),
        each_axis("stride"),
        padding,
        dilation,
        "transpose" in operation(node) or bool(argument(node, "transposed")),
        each_axis("output_padding"),
        argument(node, "groups"),
    )


def find_convolutions(program: Program) -> list[Convolution]:
    return [found for node in program.nodes if (found := as_convolution(node))]


def rewrite_convolutions(program: Program, rewrite: Callable[[Convolution, list[int]], Node | None]) -> bool:
    """`rewrite` is also given the shape of the result. It gives the node that takes its place, if any does."""
    changed = False
    for node in program.nodes:
        with program.before(node):
            result = (found := as_convolution(node)) and rewrite(found, list(value(node).shape))
        if result:
            program.replace(node, result)
            changed = True
    return changed
