"""Fusion by Inductor, of whatever other moves have left as ATen calls."""

import math
import re
from collections.abc import Sequence

from torch.fx import Node

from kernelarc.compiler.ir import is_tensor, operation, tensor_argument, value
from kernelarc.compiler.move import KnobValues, Move
from kernelarc.compiler.patterns.products import find_products
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.segments import compilable_runs
from kernelarc.problem.recipe import Knob, Knobs
from kernelarc.runtime.inductor.aoti import has_tools
from kernelarc.runtime.inductor.persistent_reduction import WHOLE_ROWS, is_looped

PARTS = "parts"
DIRECT = "direct"
AHEAD = "ahead"
ROUNDED = "emulate_precision_casts"
_ANY_SIZE = 1 << 20  # a size that varies may give many rows, and never a fixed width
_REDUCTIONS = re.compile(r"softmax|norm|^(sum|mean|var|std|var_mean|amax|amin|max|min|logsumexp|cross_entropy_loss)$")


def _reduces_long_rows(node: Node) -> bool:
    if not (_REDUCTIONS.search(operation(node)) and is_tensor(node.args[0])):
        return False
    shape = value(tensor_argument(node, 0)).shape
    fixed = [size if isinstance(size, int) else _ANY_SIZE for size in shape]
    return any(is_looped(math.prod(fixed[:axis]), math.prod(fixed[axis:])) for axis in range(len(shape)))


def _needs_a_warm_up(program: Program) -> bool:
    return program.is_bucketed and not program.has_guards


def _knobs(programs: Sequence[Program]) -> KnobValues:
    """Whether it gets only the parts that trace, how its code is called, and Inductor's own options by their names.

    Not `triton.multi_kernel`: in torch 2.11, what it compiles fails when another process loads it from the cache.
    """
    untraced = any(program.graph is None for program in programs)
    tensors = [value(node) for program in programs for node in program.nodes if is_tensor(node)]
    knobs: dict[str, list[Knob]] = {PARTS: [True, False]} if any(program.has_parts for program in programs) else {}
    if any(program.graph is not None and not _needs_a_warm_up(program) for program in programs):
        knobs[DIRECT] = [False, True]
    if programs[0].target.is_gpu:
        # On a CPU, each build would hold up all timing for ten seconds.
        if tensors and programs[0].target.is_present and has_tools("cuda"):
            knobs[AHEAD] = [False, True]
        knobs["coordinate_descent_tuning"] = [False, True]
        knobs["max_autotune_pointwise"] = [False, True]
        if any(_reduces_long_rows(node) for program in programs for node in program.nodes):
            knobs[WHOLE_ROWS] = [False, 8, 16, 32, 64]
        if untraced or any(map(find_products, programs)):
            knobs["max_autotune_gemm"] = [False, True]
    if untraced or any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors):
        knobs[ROUNDED] = [False, True]
    return knobs


def _priors(programs: Sequence[Program]) -> list[Knobs]:
    defaults: Knobs = {name: values[0] for name, values in _knobs(programs).items()}
    tuned = [defaults | {"coordinate_descent_tuning": True}] if programs[0].target.is_gpu else []
    tuned[:0] = [defaults | {WHOLE_ROWS: elements} for elements in (16, 32)] * (WHOLE_ROWS in defaults)
    # Where a tolerance rests on the reference's roundings, nothing else can pass.
    rounded = [defaults | {ROUNDED: True}] if ROUNDED in defaults else []
    whole = [defaults | {PARTS: False}] if PARTS in defaults else []
    # Without Dynamo's checks the same code is never slower, so joins start from that. Only a library serves a bucket.
    ways = (AHEAD, DIRECT) if any(map(_needs_a_warm_up, programs)) else (DIRECT, AHEAD)
    unchecked = [defaults | {way: True} for way in ways if way in defaults]
    if WHOLE_ROWS in defaults and unchecked:
        unchecked.insert(0, unchecked[0] | {WHOLE_ROWS: 16})
    return [*unchecked, defaults, *tuned, *rounded, *whole]


def _compile(program: Program, knobs: Knobs) -> bool:
    is_left_to_its_parts = program.has_parts and knobs.get(PARTS)
    if is_left_to_its_parts or (program.graph is not None and not compilable_runs(program)):
        return False
    program.compile_options = {name: on for name, on in knobs.items() if on and name not in (PARTS, DIRECT, AHEAD)}
    program.is_direct, program.is_ahead = bool(knobs.get(DIRECT)), bool(knobs.get(AHEAD))
    return True


INDUCTOR = Move(
    "inductor",
    "pointwise calls and reductions fused by Inductor, with its tuning options",
    _compile,
    slot="pointwise",
    knobs=_knobs,
    priors=_priors,
)
