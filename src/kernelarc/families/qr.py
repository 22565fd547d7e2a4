"""QR factorisations as calls of the Householder kernels."""

import torch

from kernelarc.compiler.ir import Kernel, argument, aten, tensor_argument, value
from kernelarc.compiler.move import Move, each_alone
from kernelarc.compiler.program import Program
from kernelarc.kernels.qr.tuning import KNOBS, LOSSY
from kernelarc.ops.factorisations import GEQRF, QR
from kernelarc.problem.recipe import Knobs

_KERNELS = {
    aten.geqrf.default: Kernel("kernels.qr.householder", "exact_geqrf", GEQRF),
    aten.linalg_qr.default: Kernel("kernels.qr.householder", "exact_qr", QR),
}


def _use_householder(program: Program, knobs: Knobs) -> bool:
    changed = False
    for node in program.nodes:
        if node.target not in _KERNELS or value(matrices := tensor_argument(node, 0)).dtype != torch.float32:
            continue
        mode = {"mode": argument(node, "mode")} if node.target is aten.linalg_qr.default else {}
        with program.before(node):
            call = program.call(_KERNELS[node.target], matrices, like=value(node), **mode, **knobs)
        node.replace_all_uses_with(call)  # the results are laid out as PyTorch's
        node.graph.erase_node(node)
        changed = True
    return changed


HOUSEHOLDER_QR = Move(
    "householder_qr",
    "`geqrf` and `linalg.qr` in FP32 as the batched Householder kernels",
    _use_householder,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: KNOBS,
    lossy=LOSSY,
    priors=lambda _: each_alone(KNOBS),  # the knobs hardly interact
)
