"""All moves, in the order in which a recipe applies them. Kernel families are found in their folder."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path

from kernelarc import families
from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.passes import batching, convolution_forms, exact_fusion, host_overhead, inductor, layout, merge
from kernelarc.compiler.passes.compact_scatters import COMPACT_SCATTERS
from kernelarc.compiler.passes.convolution_chains import link_convolutions
from kernelarc.compiler.passes.counters import MERGE_COUNTERS
from kernelarc.compiler.passes.dependent_launch import DEPENDENT_LAUNCH
from kernelarc.compiler.passes.recompute import RECOMPUTE
from kernelarc.compiler.passes.roundings import compile_with_roundings
from kernelarc.compiler.passes.vectorize import VECTORIZE_LOOPS
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites import SITES, Site, use_choices
from kernelarc.compiler.sites.attention import AttentionSite
from kernelarc.compiler.sites.authored import use_authored_kernels
from kernelarc.compiler.sites.convolutions import ConvolutionSite
from kernelarc.compiler.sites.matmuls import MatmulSite
from kernelarc.device.target import Target
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.recipe import Knobs, Recipe

Step = type[Site] | Callable[[Program], None]  # between two moves

# Structure first, then kernels, then how the rest is run. A phase stands for the families that declare it.
# At a kind of site, those that the recipe has a choice for get their kernels. A function is part of every recipe.
_PIPELINE: tuple[Move | Phase | Step, ...] = (
    Phase.WHOLE,
    RECOMPUTE,
    host_overhead.NO_HOST_SYNC,
    Phase.DECODING,
    Phase.PREPARATION,
    VECTORIZE_LOOPS,
    convolution_forms.UNFOLDED_PRODUCT,
    convolution_forms.PATCH_PRODUCT,
    ConvolutionSite,
    Phase.CONVOLUTION,
    convolution_forms.DIRECT_CONVOLUTION,
    convolution_forms.CHANNELS_LAST,
    convolution_forms.CUDNN_SEARCH,
    link_convolutions,
    AttentionSite,
    Phase.ATTENTION,
    COMPACT_SCATTERS,
    Phase.TRAINING,
    merge.MERGE_PROJECTIONS,
    batching.BATCH_PRODUCTS,
    layout.LAYOUT,
    MatmulSite,
    Phase.THIN_MATMUL,
    Phase.FP32_MATMUL,
    Phase.MATMUL,
    Phase.OTHER,
    MERGE_COUNTERS,
    DEPENDENT_LAUNCH,
    host_overhead.HOIST_CONSTANTS,
    layout.IN_PLACE,
    inductor.INDUCTOR,
    compile_with_roundings,
    exact_fusion.EXACT_FUSION,
    host_overhead.CUDA_GRAPH,
    host_overhead.BRANCHES,
)
SITE_KINDS = [step for step in _PIPELINE if isinstance(step, type)]


def family_moves() -> list[Move]:
    """Returns each move that a file of `families` defines, by file name and then in the file's order."""
    found: list[Move] = []
    for file in pkgutil.iter_modules(families.__path__):
        module = importlib.import_module(f"{families.__name__}.{file.name}")
        found += [item for item in vars(module).values() if isinstance(item, Move) and item not in found]
    return found


def _use_choices(program: Program, choices: Knobs) -> bool:
    return SITES in apply_recipe(program, {SITES: choices})


def _all_moves() -> tuple[dict[str, Move], dict[str, list[Step]]]:
    """Returns the moves by name, and the steps that come just before each."""
    found = family_moves()
    moves: dict[str, Move] = {}
    steps: dict[str, list[Step]] = {}
    waiting: list[Step] = []
    for entry in _PIPELINE:
        if not isinstance(entry, Move | Phase):
            waiting.append(entry)
            continue
        for move in [entry] if isinstance(entry, Move) else [move for move in found if move.phase is entry]:
            if moves.setdefault(move.name, move) is not move:
                raise ValueError(f"two moves are named {move.name!r}")
            steps[move.name] = waiting
            waiting = []
    # It has no priors, so no agent searches it: its knobs come from tuning each site.
    sites = Move(SITES, "each site with a kernel and knobs of its own", _use_choices, priors=lambda _: [])
    return {SITES: sites} | moves, steps


MOVES, _STEPS_BEFORE = _all_moves()


def apply_recipe(program: Program, recipe: Recipe, until: type[Site] | None = None) -> set[str]:
    """Returns the moves that changed anything. It stops where sites of the kind `until` would get their kernels."""
    applied = {SITES} if SITES in recipe and use_authored_kernels(program, recipe[SITES]) else set()
    for name, move in MOVES.items():
        for step in _STEPS_BEFORE.get(name, ()):
            if step is until:
                return applied
            if not isinstance(step, type):
                step(program)
            elif SITES in recipe and use_choices(functools.partial(apply_to_site, step), program, step, recipe[SITES]):
                applied.add(SITES)
        if name in recipe and name != SITES and move.apply(program, recipe[name]):
            applied.add(name)
    return applied


def site_moves(kind: type[Site], target: Target) -> list[Move]:
    """Returns the moves that may take such a site on this device."""
    return [move for move in MOVES.values() if move.phase in kind.phases and move.runs_on(target)]


def apply_to_site(kind: type[Site], program: Program, recipe: Recipe) -> set[str]:
    """Applies those of the recipe's moves that take such a site, and returns the ones that changed anything."""
    moves = [move for move in site_moves(kind, program.target) if move.name in recipe]
    return {move.name for move in moves if move.apply(program, recipe[move.name])}


@functools.cache
def kernel_sources() -> str:
    """Returns a digest of the kernels, and of the families that turn knobs into their calls."""
    files = sorted(Path(families.__file__).parent.glob("*.py"))
    return content_hash(PACKAGE + "".join(file.read_text(encoding="utf-8") for file in files), 16)
