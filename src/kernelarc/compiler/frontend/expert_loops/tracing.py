"""A reference with a loop over experts as a program."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.effects import is_unknown
from kernelarc.compiler.frontend import trace
from kernelarc.compiler.frontend.expert_loops.recorder import Tape, record
from kernelarc.compiler.frontend.expert_loops.replay import replay
from kernelarc.compiler.frontend.expert_loops.tape import COPIES, PRODUCTS, RESHAPES, Call, NotALoop
from kernelarc.compiler.ir import pinned, tensor_argument, updated, value
from kernelarc.compiler.patterns.grouped_products import LINEAR, OUTER, SORT
from kernelarc.compiler.program import Program
from kernelarc.device.target import Target
from kernelarc.problem.errors import one_line
from kernelarc.runtime.torch_compat.core import pytree


def _computes(call: Call) -> bool:
    """Whether a reshape or a cast makes a copy may depend on the size."""
    return not call.is_view and call.name not in (*RESHAPES, *COPIES)


def _require_the_same_for_few_rows(tape: Tape, trial: Tape) -> None:
    """With every other expert empty, no call may be new. Those of the loop must remain as often as its products do."""
    usual = collections.Counter(call.name for call in tape.calls if _computes(call))
    in_loop = collections.Counter(call.name for call in tape.calls if _computes(call) and call.is_ragged)
    few = collections.Counter(call.name for call in trial.calls if _computes(call))
    products = sum(in_loop[name] for name in PRODUCTS)
    skipped = sum(usual[name] - few[name] for name in PRODUCTS)
    share = max(1 - skipped / products, 0.5) if products else 0.5
    if few - usual or any(few[name] < int(share * count) for name, count in in_loop.items() if count > 1):
        raise NotALoop("it does something else for an expert with few rows")


def _kernel_call(program: Program, node: Node) -> Node | None:
    if node.target is torch.ops.kernelarc.sort_by_expert.default:
        return program.call(SORT, node.args[0], len(value(node)[1]), like=value(node))
    if node.target is torch.ops.kernelarc.grouped_linear.default:
        return program.call(LINEAR, *node.args[:4], like=value(node))
    if node.target is torch.ops.kernelarc.grouped_outer.default:
        return program.call(OUTER, *node.args[:4], like=value(node))
    return None


def call_kernels_directly(program: Program, kernel_call: Callable[[Program, Node], Node | None]) -> None:
    """A trace has their operators, whose operands' layouts it keeps as for any unknown call."""
    for node in filter(is_unknown, program.nodes):
        with program.before(node):
            call = kernel_call(program, node)
        if call is None:
            continue
        call.meta = node.meta
        node.replace_all_uses_with(call)
        node.graph.erase_node(node)
    if not any(map(is_unknown, program.nodes)):
        for node in program.nodes:
            if node.target is pinned and not node.args[2] and all(user.target is not updated for user in node.users):
                node.replace_all_uses_with(tensor_argument(node, 0))
    program.prune()


def trace_with_loops(function: Callable[..., Any], inputs: list[Any], target: Target, *, updates: bool) -> Program:
    """Returns a program without a graph, which says why, if the iterations cannot be joined."""
    try:
        with trace.quiet():
            tape = record(function, inputs, target.device)
            if not any(call.is_ragged or call.name == "bincount" for call in tape.calls):
                raise NotALoop("it selects no rows")
            _require_the_same_for_few_rows(tape, record(function, inputs, target.device, trial=True))
    except Exception as error:
        return Program(target, None, str(error) if isinstance(error, NotALoop) else one_line(error, 160))

    def in_one_pass(*given: Any) -> Any:
        return replay(tape, [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, torch.Tensor)])

    program = trace.trace(in_one_pass, inputs, target, updates=updates, varying=False)
    if program.graph is not None:
        call_kernels_directly(program, _kernel_call)
    return program
