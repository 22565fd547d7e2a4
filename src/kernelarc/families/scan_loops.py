"""The loops of scans, each as one launch: over time, over chunks, and over the rows of a triangular system."""

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, has_fixed_sizes, pinned, tensor_argument, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.passes.loops import drop_unread_buffers, forward_rows
from kernelarc.compiler.passes.recurrences import fuse_recurrences
from kernelarc.compiler.passes.vectorize import vectorize_loops
from kernelarc.compiler.patterns.substitution import substituted
from kernelarc.compiler.program import Program
from kernelarc.kernels.scan.substitution import MOST_ROWS
from kernelarc.ops import scan_operators
from kernelarc.problem.recipe import Knobs

_SUBSTITUTE = Kernel("kernels.scan.substitution", "substitute", scan_operators.SUBSTITUTE)


def _are_small_squares(node: Node) -> bool:
    matrices = value(node)
    if matrices.dtype != torch.float32 or matrices.ndim < 2 or not has_fixed_sizes(node):
        return False
    return 1 < matrices.shape[-1] == matrices.shape[-2] <= MOST_ROWS and matrices.numel() > 0


def _is_unit_lower_solve(node: Node) -> bool:
    if node.target is not aten.linalg_solve_triangular.default or not has_fixed_sizes(node):
        return False
    matrices = tensor_argument(node, 0)
    is_unit_lower = argument(node, "unitriangular") and argument(node, "left") and not argument(node, "upper")
    right = value(tensor_argument(node, 1))
    return is_unit_lower and _are_small_squares(matrices) and value(matrices).shape[:-1] == right.shape[:-1]


def _use_substitution(program: Program, _: Knobs) -> bool:
    changed = False
    for node in program.nodes:
        if _is_unit_lower_solve(node):
            with program.before(node):
                program.replace(node, program.call(_SUBSTITUTE, *node.args))
            changed = True
        elif node.target is pinned and _are_small_squares(node) and (last := substituted(node)):
            with program.before(node):
                last.replace_all_uses_with(program.call(_SUBSTITUTE, node.args[0]))
            changed = True
    if changed:
        drop_unread_buffers(program)
        program.prune()
    return changed


def _use_scans(program: Program, _: Knobs) -> bool:
    if program.graph is None:
        return False
    has_forwarded = forward_rows(program)
    if not fuse_recurrences(program):
        return has_forwarded
    vectorize_loops(program)
    return True


FORWARD_SUBSTITUTION = Move(
    "forward_substitution",
    "a loop over the rows of small triangular systems, or their solver, as one CUDA kernel",
    _use_substitution,
    runs_on=lambda target: target.has_bf16_cores,
    phase=Phase.PREPARATION,
    strategy="fusion",
)
RECURRENCES = Move(
    "recurrences",
    "a loop over time or over chunks as one Triton kernel, with its state in registers",
    _use_scans,
    runs_on=lambda target: target.has_bf16_cores,
    phase=Phase.PREPARATION,
    strategy="fusion",
)
