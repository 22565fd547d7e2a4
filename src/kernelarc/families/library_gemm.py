"""Products and their epilogues as one library call."""

from collections.abc import Sequence

from kernelarc.compiler.ir import Code, Kernel, Program, aten, set_code, value
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.patterns.products import (
    Folded,
    Product,
    as_product,
    find_products,
    fixed_product_nodes,
    fold,
    product_nodes,
)
from kernelarc.device import cublaslt_search
from kernelarc.problem.recipe import Knobs
from kernelarc.runtime.cuda import cublaslt

_MATMUL = Kernel("runtime.cuda.cublaslt", "matmul")
_BY_PROMISE = ("cluster", "tile", "custom", "swizzle", "split_k", "stages", "id")


def _described(product: Product, folded: Folded) -> cublaslt.Product:
    m, n, k = product.sizes
    a = value(product.a).reshape(m, k)
    return cublaslt.Product(
        m,
        n,
        k,
        a.dtype,
        cublaslt.layout(a) or (False, k),
        cublaslt.layout(product.b_value) or (False, n),
        folded.bias is not None,
        folded.residual is not None,
        folded.activation,
    )


def _algorithms(program: Program, product: Product, folded: Folded) -> list[cublaslt.Algorithm]:
    if not program.target.is_present:
        return []
    return cublaslt_search.algorithms(_described(product, folded), program.target.device.index)


def _cublaslt_knobs(programs: Sequence[Program]) -> KnobValues:
    counts = [
        len(_algorithms(program, product, folded))
        for program in programs
        for product in find_products(program)
        if (folded := fold(product, addends=2, activation=True))
    ]
    return {"algorithm": range(max([1, *counts]))}


def _use_cublaslt(program: Program, knobs: Knobs) -> bool:
    """`algorithm` is a rank in each product's own list, and is written out as that product's configuration."""
    changed = False
    for node in fixed_product_nodes(program):
        product = as_product(node)
        if not product or not (folded := fold(product, addends=2, activation=True)):
            continue
        options: dict[str, object] = {name: item for name, item in vars(folded).items() if name != "last" and item}
        if found := _algorithms(program, product, folded):
            chosen = found[int(str(knobs["algorithm"])) % len(found)]
            options |= {"algorithm": Code(f"cublaslt.{chosen!r}"), "tuned_on": Code("TUNED_ON")}
            program.definitions["TUNED_ON"] = repr(cublaslt.platform(program.target.device.index))
        with program.before(folded.last):
            call = program.call(_MATMUL, product.a, product.b(program), like=value(folded.last), **options)
        if found:
            call.meta["cublaslt"] = _described(product, folded), chosen
        program.replace(folded.last, call)
        changed = True
    return changed


def _expert_knobs(programs: Sequence[Program]) -> KnobValues:
    """Each is a rank among the values that the library offers for that field, with 0 for the one it has."""
    counts = dict.fromkeys(cublaslt_search.FIELDS, 1)
    if programs[0].target.is_present and any(map(find_products, programs)):
        dtypes = {value(product.a).dtype for program in programs for product in find_products(program)}
        sizes = [cublaslt_search.field_sizes(dtype, programs[0].target.device.index) for dtype in dtypes]
        counts = {field: max(size[field] for size in sizes) for field in counts}
    return {field: range(count) for field, count in counts.items()}


def _vary(program: Program, knobs: Knobs) -> bool:
    changed = False
    ranks = {field: int(str(rank)) for field, rank in knobs.items()}
    for node in (node for node in program.nodes if "cublaslt" in node.meta):
        product, start = node.meta["cublaslt"]
        if (varied := cublaslt_search.varied(product, program.target.device.index, start, ranks)) != start:
            set_code(node, "algorithm", f"cublaslt.{varied!r}")
            changed = True
    return changed


def _use_addmm(program: Program, _: Knobs) -> bool:
    changed = False
    for node in product_nodes(program):
        product = as_product(node)
        if not product or not (folded := fold(product, addends=1, activation=False)) or folded.last is node:
            continue
        m, n, k = product.sizes
        result = value(folded.last)
        with program.before(folded.last):
            addend = folded.bias or program.call(aten.reshape.default, folded.residual, [m, n])
            rows = program.call(aten.reshape.default, product.a, [m, k])
            summed = program.call(aten.addmm.default, addend, rows, product.b(program), like=result.new_empty(m, n))
            shaped = program.call(aten.reshape.default, summed, list(result.shape))
        program.replace(folded.last, shaped)
        changed = True
    return changed


CUBLASLT = Move(
    "cublaslt",
    "a product with its bias, residual and activation as one cuBLASLt call, with a chosen algorithm",
    _use_cublaslt,
    slot="product",
    runs_on=lambda target: target.is_gpu,
    knobs=_cublaslt_knobs,
    priors=lambda programs: [{"algorithm": rank} for rank in _cublaslt_knobs(programs)["algorithm"][:2]],
    phase=Phase.MATMUL,
)
CUBLASLT_EXPERT = Move(
    "cublaslt_expert",
    "any other configuration that cuBLASLt accepts: algorithm, tile, stages, split-K, swizzle, cluster",
    _vary,
    needs="cublaslt",
    runs_on=lambda target: target.is_gpu,
    knobs=_expert_knobs,
    priors=lambda _: each_alone(dict.fromkeys(_BY_PROMISE, (0, 1)))[1:],
    phase=Phase.MATMUL,
)
ADDMM = Move(
    "addmm", "a product and the addition after it as `torch.addmm`", _use_addmm, slot="product", phase=Phase.MATMUL
)
