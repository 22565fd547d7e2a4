"""All moves, in the order in which a recipe applies them. Kernel families are found in their folder."""

import importlib
import pkgutil

from kernelarc import families
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.passes import batching, convolution_forms, exact_fusion, host_overhead, inductor, layout, merge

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


def all_moves() -> dict[str, Move]:
    found = family_moves()
    moves: dict[str, Move] = {}
    for step in _PIPELINE:
        for move in [step] if isinstance(step, Move) else [move for move in found if move.phase is step]:
            if moves.setdefault(move.name, move) is not move:
                raise ValueError(f"two moves are named {move.name!r}")
    return moves
