"""All moves, in the order in which a recipe applies them. Kernel families are found in their folder."""

import functools
import importlib
import pkgutil
from pathlib import Path

from kernelarc import families
from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.ir import Program
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.passes import batching, convolution_forms, exact_fusion, host_overhead, inductor, layout, merge
from kernelarc.compiler.sites import SITES, use_choices
from kernelarc.device.target import Target
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.recipe import Recipe


def site_moves(target: Target) -> list[Move]:
    """Returns the moves that may take a site on this device."""
    return [move for move in MOVES.values() if move.phase in (Phase.FP32_MATMUL, Phase.MATMUL) and move.runs_on(target)]


def apply_to_site(program: Program, recipe: Recipe) -> set[str]:
    """Applies those of the recipe's moves that take sites, and returns the ones that changed anything."""
    moves = [move for move in site_moves(program.target) if move.name in recipe]
    return {move.name for move in moves if move.apply(program, recipe[move.name])}


# It has no priors, so no agent searches it: its knobs come from tuning each site.
_SITES = Move(
    SITES,
    "each matmul with a kernel and knobs of its own",
    functools.partial(use_choices, apply_to_site),
    priors=lambda _: [],
)
# Structure first, then kernels, then how the rest is run. A phase stands for the families that declare it.
_PIPELINE = (
    Phase.WHOLE,
    host_overhead.NO_HOST_SYNC,
    convolution_forms.PATCH_PRODUCT,
    Phase.CONVOLUTION,
    convolution_forms.DIRECT_CONVOLUTION,
    convolution_forms.CHANNELS_LAST,
    convolution_forms.CUDNN_SEARCH,
    Phase.ATTENTION,
    Phase.TRAINING,
    merge.MERGE_PROJECTIONS,
    batching.BATCH_PRODUCTS,
    layout.LAYOUT,
    _SITES,
    Phase.FP32_MATMUL,
    Phase.MATMUL,
    Phase.OTHER,
    host_overhead.HOIST_CONSTANTS,
    layout.IN_PLACE,
    inductor.INDUCTOR,
    exact_fusion.EXACT_FUSION,
    host_overhead.CUDA_GRAPH,
    host_overhead.BRANCHES,
)


def family_moves() -> list[Move]:
    """Returns each move that a file of `families` defines, by file name and then in the file's order."""
    found: list[Move] = []
    for file in pkgutil.iter_modules(families.__path__):
        module = importlib.import_module(f"{families.__name__}.{file.name}")
        found += [item for item in vars(module).values() if isinstance(item, Move) and item not in found]
    return found


def _all_moves() -> dict[str, Move]:
    found = family_moves()
    moves: dict[str, Move] = {}
    for step in _PIPELINE:
        for move in [step] if isinstance(step, Move) else [move for move in found if move.phase is step]:
            if moves.setdefault(move.name, move) is not move:
                raise ValueError(f"two moves are named {move.name!r}")
    return moves


MOVES = _all_moves()


@functools.cache
def kernel_sources() -> str:
    """Returns a digest of the kernels, and of the families that turn knobs into their calls."""
    files = sorted(Path(families.__file__).parent.glob("*.py"))
    return content_hash(PACKAGE + "".join(file.read_text(encoding="utf-8") for file in files), 16)
