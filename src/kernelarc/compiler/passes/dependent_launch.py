"""Programmatic dependent launch: a kernel starts while earlier ones run, and waits for them only when it must.

A kernel's function takes part by having the parameter `early`. Such a kernel lets the next one start at once, so any
number of earlier kernels may still be running when it starts. It waits for them before it writes anything, which
keeps it off memory that the allocator has taken back from them. Before that it reads only what it `preloads`.
"""

import functools
import inspect

from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import STATE, Kernel, set_knob, tensor_argument
from kernelarc.compiler.move import KnobValues, Move, each_alone
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.arrangement import is_view
from kernelarc.problem.recipe import Knobs

_KNOBS: KnobValues = {"ahead": [0, 64, 128]}


@functools.cache
def _parameters(kernel: Kernel) -> set[str]:
    return set(inspect.signature(kernel.function).parameters)


def _is_never_written(node: Node) -> bool:
    while is_view(node) and node.all_input_nodes:
        node = tensor_argument(node, 0)
    return node.op == "placeholder" and not node.meta.get(STATE)


def _sources(call: Node) -> list[Node]:
    assert isinstance(call.target, Kernel)
    found: list[Node] = []
    map_arg([call.args[position] for position in call.target.preloads], found.append)
    return found


def _start_early(program: Program, knobs: Knobs) -> bool:
    """The caller's kernels may still be writing an input, so a call that preloads must follow an ordinary launch."""
    changed = False
    follows_a_launch: set[Node] = set()  # by data flow, so that no later reordering undoes it
    for node in program.nodes:
        if not follows_a_launch.isdisjoint(node.all_input_nodes):
            follows_a_launch.add(node)
        if not (isinstance(node.target, Kernel) and "early" in _parameters(node.target)):
            continue
        if node.target.preloads and not (node in follows_a_launch and all(map(_is_never_written, _sources(node)))):
            follows_a_launch.add(node)
            continue
        set_knob(node, "early", True)
        if knobs["ahead"] and "ahead" in _parameters(node.target):
            set_knob(node, "ahead", knobs["ahead"])
        changed = True
    return changed


DEPENDENT_LAUNCH = Move(
    "dependent_launch",
    "a kernel starts, and loads its weights, while the one before it ends",
    _start_early,
    needs="thin_matmul",
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: _KNOBS,
    priors=lambda _: each_alone(_KNOBS),
)
