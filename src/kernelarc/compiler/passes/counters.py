"""Counters on the device, such as the length of each layer's cache, without a launch for each."""

import operator

import torch
from torch.fx import Node

from kernelarc.compiler.effects import written_by
from kernelarc.compiler.ir import STATE, Kernel, aten, is_tensor, operation, sole_user, tensor_argument, updated, value
from kernelarc.compiler.move import Move
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.segments import AS_IT_IS
from kernelarc.problem.recipe import Knobs


def _is_counter(node: object) -> bool:
    if not (isinstance(node, Node) and is_tensor(node) and node.op == "placeholder" and node.meta.get(STATE)):
        return False
    return value(node).ndim == 0 and value(node).dtype != torch.bool


def _is_one_zero(node: object) -> bool:
    return isinstance(node, Node) and node.target is aten.arange.default and node.args == (1,)


def _read_in_place(program: Program, node: Node) -> bool:
    """`arange(1) + counter` is the counter itself, which a kernel can read where it lies."""
    if node.target is not aten.add.Tensor or node.kwargs or not any(map(_is_one_zero, node.args)):
        return False
    counter = next(filter(_is_counter, node.all_input_nodes), None)
    is_only_read = all(isinstance(user.target, Kernel) and node not in written_by(user) for user in node.users)
    if counter is None or not is_only_read or value(counter).dtype != value(node).dtype:
        return False
    with program.before(node):
        program.replace(node, program.call(aten.unsqueeze.default, counter, 0))
    return True


def _is_last_step(node: Node) -> bool:
    """Whether it adds an integer to a counter that nothing reads afterwards."""
    if operation(node) != "add_" or node.kwargs or len(node.args) != 2:
        return False
    version = sole_user(node)
    is_unread = version is not None and version.target is updated and not version.users
    return is_unread and _is_counter(node.args[0]) and type(node.args[1]) is int


def _advance_together(program: Program, steps: list[Node]) -> None:
    counters = [tensor_argument(step, 0) for step in steps]
    with program.before(program.output):
        write = program.call(aten._foreach_add_.Scalar, counters, steps[0].args[1])
    write.meta[AS_IT_IS] = True  # Inductor would give each counter a kernel
    for step in steps:
        [version] = step.users
        program.output.prepend(version)
        version.replace_input_with(step, write)
        program.erase(step)


def _is_copied_back(node: Node) -> bool:
    """Whether it adds 1 to an integer input, as AOTAutograd writes a batch norm's count of batches."""
    write = sole_user(node)
    if node.target is not aten.add.Tensor or node.kwargs or write is None or write.users:
        return False
    is_update = write.target is aten.copy_.default and write.args == (node.args[0], node)
    is_count = tensor_argument(node, 0).op == "placeholder" and value(node).dtype == torch.int64
    return is_update and is_count and node.args[1:] == (1,)


def _add_together(program: Program, steps: list[Node]) -> None:
    with program.before(min(user for step in steps for user in step.users)):
        sums = program.call(aten._foreach_add.Scalar, [step.args[0] for step in steps], 1)
        results = [program.call(operator.getitem, sums, place) for place in range(len(steps))]
    for step, result in zip(steps, results, strict=True):
        program.replace(step, result)


def _merge(program: Program, _: Knobs) -> bool:
    alike: dict[object, list[Node]] = {}
    for step in filter(_is_last_step, program.nodes):
        alike.setdefault((step.args[1], value(step).dtype), []).append(step)
    kernels = [node for node in program.nodes if isinstance(node.target, Kernel)]
    # Even a single launch would come between two kernels.
    groups = [steps for steps in alike.values() if len(steps) > 1 or (kernels and steps[0] < kernels[-1])]
    for steps in groups:
        _advance_together(program, steps)
    if len(copied := list(filter(_is_copied_back, program.nodes))) > 1:
        _add_together(program, copied)
        groups.append(copied)
    sums = [node for node in program.nodes if node.target is aten.add.Tensor]
    read = [node for node in sums if _read_in_place(program, node)]
    return bool(groups or read)


MERGE_COUNTERS = Move(
    "merge_counters",
    "counters on the device are read where they lie, and advance in one launch at the end",
    _merge,
    runs_on=lambda target: target.is_gpu,
)
