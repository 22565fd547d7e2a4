"""Products, and the pointwise calls after them, as one Triton kernel."""

from collections.abc import Callable, Sequence

import torch

from kernelarc.compiler.codegen import epilogue as triton_epilogue
from kernelarc.compiler.ir import Kernel, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.epilogues import Epilogue, find_epilogues
from kernelarc.compiler.patterns.products import find_products
from kernelarc.compiler.program import Program
from kernelarc.device.target import Target
from kernelarc.kernels.gemm import configs
from kernelarc.kernels.gemm.triton_gemm import Config
from kernelarc.ops.products import MATMUL_WITH_EPILOGUE
from kernelarc.problem.recipe import Knobs

_MATMUL = Kernel("kernels.gemm.triton_gemm", "matmul", MATMUL_WITH_EPILOGUE)


def _use_triton(program: Program, knobs: Knobs) -> bool:
    def config_for(epilogue: Epilogue) -> Config:
        config = Config(**knobs)  # type: ignore[arg-type]
        return config._replace(block_n=config.block_n // len(epilogue.products))  # a pair shares the tile's width

    def takes(epilogue: Epilogue) -> bool:
        sizes = len(epilogue.products), value(epilogue.products[0].a).itemsize, value(epilogue.last).itemsize
        fits = configs.fits(config_for(epilogue), *sizes, program.target.shared_memory)
        return fits and triton_epilogue.takes(epilogue)

    found = find_epilogues(program, takes)
    for epilogue in found:
        first = epilogue.products[0]
        like = value(epilogue.last).new_empty(value(first.node).shape)
        function = triton_epilogue.carried(program, epilogue)
        with program.before(epilogue.last):
            bs = [product.b(program) for product in epilogue.products]
            extras = triton_epilogue.extras(program, epilogue)
            call = program.call(_MATMUL, first.a, bs, extras, function, like.dtype, config_for(epilogue), like=like)
            result = epilogue.restored(program, call)
        program.replace(epilogue.last, result)
    program.prune()
    return bool(found)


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
