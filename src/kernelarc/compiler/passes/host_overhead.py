"""Less work for the host: no synchronisation, no recomputed constants, one launch."""

import torch
from torch.fx import Node

from kernelarc.compiler.codegen.plan import has_branches
from kernelarc.compiler.effects import may_alias, waits_for_others
from kernelarc.compiler.ir import aten, is_tensor, operation, returned_nodes, tensor_argument, value
from kernelarc.compiler.move import Move
from kernelarc.compiler.patterns.constants import constant_nodes
from kernelarc.compiler.program import Program, Role
from kernelarc.compiler.schedule.fixed_runs import with_fixed_runs
from kernelarc.compiler.schedule.segments import body
from kernelarc.compiler.symbolic import fix_sizes
from kernelarc.problem.recipe import Knobs

_BULKY_BYTES = 128 << 20  # from the average call
_COPIED_SHARE = 1 / 8  # of the weights, where inputs fill the device
_READS_BACK = ("item", "_local_scalar_dense")
_TAKE_TENSORS = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def _widen(program: Program, node: Node) -> None:
    """Computes in FP32, as beside a Python number. A 0-d tensor would first be rounded to 16 bits."""
    with program.before(node):
        wide = program.cast(tensor_argument(node, 0), torch.float32)
        result = program.call(node.target, wide, node.args[1], like=value(wide), **node.kwargs)
        result = program.cast(result, value(node).dtype)
    program.replace(node, result)


def _keep_scalars_on_device(program: Program, _: Knobs) -> bool:
    changed = False
    for node in program.nodes:
        if operation(node) not in _READS_BACK:
            continue
        # Beside a float tensor with axes, a 0-d tensor promotes as a Python number does.
        takers = [
            user.args[0] if user.target in _TAKE_TENSORS and user.args[1] is node else None for user in node.users
        ]
        if all(is_tensor(taker) and value(taker).ndim and value(taker).is_floating_point() for taker in takers):  # type: ignore[arg-type]
            with program.before(node):
                scalar = program.call(aten.reshape.default, tensor_argument(node, 0), [])
            for user in [user for user in node.users if value(user).itemsize < 4]:
                _widen(program, user)
            program.replace(node, scalar)
            changed = True
    return changed


def _hoist(program: Program, _: Knobs) -> bool:
    found = constant_nodes(program)
    for node in found:
        node.meta["hoisted"] = True
    return bool(found)


def _is_mostly_weights(program: Program) -> bool:
    """A graph reads weights in place, but needs room for a copy of its other inputs and of its outputs."""
    if program.graph is None or program.state:
        return False
    inputs = [node for node in program.nodes if node.op == "placeholder" and is_tensor(node)]
    weights = {node for node in inputs if program.role(node) is Role.WEIGHT}
    copied = [node for node in (*inputs, *returned_nodes(program.output)) if is_tensor(node) and node not in weights]
    return sum(value(node).nbytes for node in copied) < _COPIED_SHARE * sum(value(node).nbytes for node in weights)


def _is_bulky(program: Program) -> bool:
    """Then the host is ahead of the device anyway, and a graph would keep all those temporaries for good."""
    made = [value(node).nbytes for node in body(program) if is_tensor(node) and not may_alias(node)]
    if program.fills_the_device and not _is_mostly_weights(program):
        return True
    return sum(made) > _BULKY_BYTES * len(made)


def _capture(program: Program, _: Knobs) -> bool:
    fix_sizes(program)
    is_one_call = program.graph is not None or program.entry == "run"  # autograd cannot follow a replay
    waits = any(map(waits_for_others, program.nodes)) or program.depends_on_data
    program.captured = is_one_call and not (waits or program.varies_on_the_host or _is_bulky(program))
    if program.captured and program.is_bucketed:  # a graph is for one size
        program.captured = program.graph is not None and bool(with_fixed_runs(program)[1])
    return program.captured


def _branch(program: Program, _: Knobs) -> bool:
    program.is_branched = program.captured and has_branches(program)
    return program.is_branched


NO_HOST_SYNC = Move("no_host_sync", "a scalar stays on the device, in place of `.item()`", _keep_scalars_on_device)
HOIST_CONSTANTS = Move(
    "hoist_constants", "masks, tables and host-made tensors are built once, not on every call", _hoist
)
CUDA_GRAPH = Move(
    "cuda_graph", "all launches replayed as one CUDA graph", _capture, runs_on=lambda target: target.is_gpu
)
BRANCHES = Move(
    "branches",
    "calls that do not depend on each other run side by side in the CUDA graph",
    _branch,
    needs="cuda_graph",
    runs_on=lambda target: target.is_gpu,
)
