"""Matmuls of one input with their epilogue, as a site."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from kernelarc.compiler.ir import aten, value
from kernelarc.compiler.move import Phase
from kernelarc.compiler.patterns.epilogues import (
    Epilogue,
    find_epilogues,
    fits_a_library,
    fits_the_hopper_kernel,
    in_groups,
)
from kernelarc.compiler.patterns.fp32_stages import fits_the_fp32_kernels
from kernelarc.compiler.patterns.products import Product, Traits, as_product, is_given
from kernelarc.compiler.patterns.thin import ThinMatmul, find_thin_matmuls
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites.site import Site, dtype_name, step_names
from kernelarc.compiler.symbolic import tuned


@dataclass(frozen=True, eq=False)
class MatmulSite(Site):
    phases = (Phase.THIN_MATMUL, Phase.FP32_MATMUL, Phase.MATMUL)
    takes_any_size = True

    products: Sequence[Product]
    norm: frozenset[Node] = frozenset()  # the calls that normalise a thin matmul's input

    @classmethod
    def find(cls, program: Program) -> list["MatmulSite"]:
        order = {node: position for position, node in enumerate(program.nodes)}
        thin = find_thin_matmuls(program) if program.target.is_hopper else []
        taken = set[Node]().union(*(one.inside for one in thin))
        traits = Traits.BATCHED if program.target.has_bf16_cores else Traits.PLAIN  # no other kernel takes a batch
        others = find_epilogues(
            program, lambda epilogue: taken.isdisjoint(epilogue.inside) and _is_a_site(epilogue), traits=traits
        )
        return [*(_thin_site(one, order) for one in thin), *(_fused_site(group, order) for group in in_groups(others))]

    @property
    def roots(self) -> list[Node]:
        return [product.node for product in self.products]

    @property
    def label(self) -> str:
        """Such as `1024x(512+512)x64 bfloat16, silu, mul`: any batch, M, N and K, and the epilogue."""
        m, _, k = map(tuned, self.products[0].sizes)
        widths = "+".join(str(tuned(product.sizes[1])) for product in self.products)
        n = f"({widths})" if len(self.products) > 1 else widths
        steps = step_names(
            call for call in self.calls if not as_product(call, Traits.BATCHED) and call not in self.norm
        )
        if any(product.addend for product in self.products):
            steps.insert(0, "add")
        if self.norm:
            steps.insert(0, "normed")
        batch = "".join(f"{tuned(size)}x" for size in self.products[0].batch)
        return ", ".join([f"{batch}{m}x{n}x{k} {dtype_name(self.roots[0])}", *steps])

    @property
    def dtype(self) -> str:
        """That of its results, to which an FP32 product may be rounded."""
        return dtype_name(self.results[0])

    @property
    def flop(self) -> int:
        return sum(product.flop for product in self.products)

    def distribution(self, node: Node) -> tuple[float, float]:
        first = self.products[0]
        rows = [first.a, first.prologues[0].source]
        small = [product.weight_source for product in self.products] if self.norm else rows
        return (tuned(first.sizes[2]) ** -0.5 if node in small else 1.0), 0.0


def _site(products: Sequence[Product], inside: set[Node], results: list[Node], order: dict[Node, int]) -> MatmulSite:
    # A weight's transpose may come after the place of the site, which therefore makes its own.
    weights = {product.weight for product in products if product.has_given_weight}
    transposes = {weight for weight in weights if not is_given(weight)}
    return MatmulSite(sorted(inside | transposes, key=order.__getitem__), results, products)


def _is_a_site(epilogue: Epilogue) -> bool:
    if value(epilogue.products[0].node).itemsize == 4:
        return fits_the_fp32_kernels(epilogue)
    is_fused = not epilogue.steps or fits_the_hopper_kernel(epilogue) or fits_a_library(epilogue)
    return is_fused and not epilogue.products[0].batch


def _fused_site(group: Sequence[Epilogue], order: dict[Node, int]) -> MatmulSite:
    products = {product.node: product for epilogue in group for product in epilogue.products}
    inside = set[Node]().union(*(epilogue.inside for epilogue in group))
    # A kernel reads its other operands from before they are widened.
    read = {operand for call in inside for operand in call.all_input_nodes} - inside
    casts = {node for node in read if node.target is aten.to.dtype and value(node).itemsize == 4}
    casts -= {operand for call in products for operand in call.all_input_nodes}
    casts = {node for node in casts if value(node.all_input_nodes[0]).dtype == value(group[0].last).dtype}
    results = [epilogue.last for epilogue in group]
    return _site(list(products.values()), inside | casts | _prologues(products.values()), results, order)


def _prologues(products: Iterable[Product]) -> set[Node]:
    """The FP32 kernels read an operand from before it is cast up."""
    wide = (product for product in products if value(product.node).itemsize == 4)
    return {step for product in wide for prologue in product.prologues for step in prologue.steps}


def _thin_site(thin: ThinMatmul, order: dict[Node, int]) -> MatmulSite:
    """It has the norm before the products, so that a kernel which fuses that is timed fairly."""
    calls = {*_fused_site(thin.epilogues, order).calls, *thin.before}
    return MatmulSite(sorted(calls, key=order.__getitem__), thin.results, thin.products, thin.before)
