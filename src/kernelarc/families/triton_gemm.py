"""Products, and the pointwise calls after them, as one Triton kernel."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.epilogue import Epilogue, longest_epilogue
from kernelarc.compiler.ir import Code, Kernel, Program, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.products import Product, as_product, find_products, fixed_product_nodes
from kernelarc.device.target import Target
from kernelarc.kernels.gemm import configs
from kernelarc.kernels.gemm.triton_gemm import Config
from kernelarc.problem.recipe import Knobs

_MATMUL = Kernel("kernels.gemm.triton_gemm", "matmul")
_FURTHEST_TWIN = 32  # among the later products of the same input


def _epilogue_of(product: Product, later: Iterable[Node]) -> Epilogue | None:
    """A gated pair if there is one: two products of the same input that meet in a pointwise call."""
    for node in later:
        other = as_product(node) if node.users else None
        is_twin = other and other.a is product.a and other.sizes == product.sizes
        if other and is_twin and (pair := longest_epilogue((product, other))):
            return pair
    return longest_epilogue((product,))


def _use_triton(program: Program, knobs: Knobs) -> bool:
    changed = False
    nodes = fixed_product_nodes(program)
    by_input: dict[Node, collections.deque[Node]] = collections.defaultdict(collections.deque)
    queues = [by_input[product.a] for node in nodes if (product := as_product(node))]
    for node, queue in zip(nodes, queues, strict=True):
        queue.append(node)
    for node, later in zip(nodes, queues, strict=True):
        later.popleft()
        if not node.users:  # it was the second of a pair
            continue
        product = as_product(node)
        if not product or not (epilogue := _epilogue_of(product, itertools.islice(later, _FURTHEST_TWIN))):
            continue
        a = epilogue.products[0].a
        result = value(epilogue.last)
        count = len(epilogue.products)
        config = Config(**knobs)  # type: ignore[arg-type]
        config = config._replace(block_n=config.block_n // count)  # a pair shares the tile's width
        if not configs.fits(config, count, value(a).itemsize, result.itemsize, program.target.shared_memory):
            continue
        function = epilogue.carried(program)
        with program.before(epilogue.last):
            bs = [product.b(program) for product in epilogue.products]
            settings = Code(f"triton_gemm.{config!r}")
            call = program.call(_MATMUL, a, bs, epilogue.extras, function, result.dtype, settings, like=result)
        program.replace(epilogue.last, call)
        changed = True
    return changed


def _move(name: str, summary: str, schedules: list[str], runs_on: Callable[[Target], bool]) -> Move:
    def dtypes(programs: Sequence[Program]) -> set[torch.dtype]:
        return {value(product.a).dtype for program in programs for product in find_products(program)}

    def priors(programs: Sequence[Program]) -> list[Knobs]:
        names = configs.knob_values(dtypes(programs), schedules)
        usual = configs.usual_configs(dtypes(programs), schedules)
        return [{knob: getattr(config, knob) for knob in names} for config in usual]

    return Move(
        name,
        summary,
        _use_triton,
        slot="product",
        runs_on=runs_on,
        knobs=lambda programs: configs.knob_values(dtypes(programs), schedules),
        priors=priors,
        phase=Phase.MATMUL,
    )


TRITON_GEMM = _move(
    "triton_gemm",
    "a product or a gated pair with its pointwise epilogue as one Triton kernel, tiled or persistent",
    ["tiled", "persistent"],
    lambda target: target.capability >= 80,
)
TMA_GEMM = _move(
    "tma_gemm",
    "the persistent Triton kernel, fed by Hopper's tensor memory accelerator",
    ["tma"],
    lambda t: t.is_hopper,
)
