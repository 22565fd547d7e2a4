"""Products and their epilogues as one library call."""

from collections.abc import Sequence
from typing import Any

from kernelarc.compiler.ir import Code, Kernel, aten, has_fixed_sizes, set_knob, value
from kernelarc.compiler.move import KnobValues, Move, Phase, each_alone
from kernelarc.compiler.patterns.epilogues import Epilogue, find_epilogues, fits_a_library
from kernelarc.compiler.patterns.products import find_products
from kernelarc.compiler.patterns.stages import Stages
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.program import Program
from kernelarc.device import cublaslt_search
from kernelarc.ops.products import LIBRARY_MATMUL
from kernelarc.problem.recipe import Knobs
from kernelarc.runtime.cuda import cublaslt

_MATMUL = Kernel("runtime.cuda.cublaslt", "matmul", LIBRARY_MATMUL)
_BY_PROMISE = ("cluster", "tile", "custom", "swizzle", "split_k", "stages", "id")


def _for_cublaslt(program: Program) -> list[tuple[Epilogue, Stages]]:
    found = find_epilogues(program, lambda one: fits_a_library(one) and all(map(has_fixed_sizes, one.inside)))
    return [(epilogue, stages) for epilogue in found if (stages := epilogue.stages)]


def _described(stages: Stages) -> cublaslt.Product:
    product = stages.first.product
    m, n, k = product.sizes
    a = value(product.a).reshape(m, k)
    return cublaslt.Product(
        m,
        n,
        k,
        a.dtype,
        cublaslt.layout(a) or (False, k),
        cublaslt.layout(product.b_value) or (False, n),
        stages.first.bias is not None,
        stages.residual is not None,
        stages.activation,
    )


def _algorithms(program: Program, stages: Stages) -> list[cublaslt.Algorithm]:
    if not program.target.is_present:
        return []
    return cublaslt_search.algorithms(_described(stages), program.target.device.index)


def _cublaslt_knobs(programs: Sequence[Program]) -> KnobValues:
    counts = [len(_algorithms(program, stages)) for program in programs for _, stages in _for_cublaslt(program)]
    return {"algorithm": range(max([1, *counts]))}


def _use_cublaslt(program: Program, knobs: Knobs) -> bool:
    """`algorithm` is a rank in each product's own list, and is written out as that product's configuration."""
    sites = _for_cublaslt(program)
    for epilogue, stages in sites:
        product = stages.first.product
        like = value(product.node).new_empty(value(product.node).shape)
        with program.before(epilogue.last):
            given = {
                "bias": stages.first.bias and stages.first.bias.vector(program),
                "residual": stages.residual and shaped(program, stages.residual.unpermuted(program), like.shape),
                "activation": stages.activation,
            }
            options: dict[str, Any] = {name: item for name, item in given.items() if item}
            if found := _algorithms(program, stages):
                chosen = found[int(str(knobs["algorithm"])) % len(found)]
                platform = cublaslt.platform(program.target.device.index)
                options |= {"algorithm": chosen, "tuned_on": Code("TUNED_ON", platform)}
                program.definitions["TUNED_ON"] = repr(platform)
            call = program.call(_MATMUL, product.a, product.b(program), like=like, **options)
            result = epilogue.restored(program, call)
        if found:
            call.meta["cublaslt"] = _described(stages), chosen
        program.replace(epilogue.last, result)
    program.prune()
    return bool(sites)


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
            set_knob(node, "algorithm", varied)
            changed = True
    return changed


def _is_one_addition(epilogue: Epilogue) -> bool:
    stages = epilogue.stages
    if not (stages and fits_a_library(epilogue)) or stages.activation or stages.first.product.addend:
        return False
    return (stages.first.bias is None) != (stages.residual is None)


def _use_addmm(program: Program, _: Knobs) -> bool:
    found = find_epilogues(program, _is_one_addition)
    for epilogue in found:
        stages = epilogue.stages
        assert stages
        product = stages.first.product
        m, n, k = product.sizes
        like = value(product.node).new_empty(m, n)
        with program.before(epilogue.last):
            bias = stages.first.bias and stages.first.bias.vector(program)
            residual = stages.residual and shaped(program, stages.residual.unpermuted(program), [m, n])
            rows = shaped(program, product.a, [m, k])
            summed = program.call(aten.addmm.default, bias or residual, rows, product.b(program), like=like)
            result = epilogue.restored(program, summed)
        program.replace(epilogue.last, result)
    program.prune()
    return bool(found)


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
