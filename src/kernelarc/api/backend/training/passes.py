"""Compiles a graph that trains. Inductor derives its two passes and compiles each whole, but our moves come first.

So dropout, autocast, checkpoints, what is saved and when it is freed all stay as they are under `torch.compile`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from kernelarc.agents.pipeline import MOVES, apply_recipe
from kernelarc.agents.space import describe
from kernelarc.api.backend.options import Options
from kernelarc.api.backend.routes import Code
from kernelarc.api.backend.training.kernel_calls import KernelCall, call_for
from kernelarc.api.backend.training.pass_graphs import graph_of, program_of
from kernelarc.compiler.ir import Untraceable
from kernelarc.compiler.program import Program
from kernelarc.device.target import Target, present_target
from kernelarc.families import builds
from kernelarc.kernels.cuda.hopper import multiprocessors
from kernelarc.problem.errors import one_line
from kernelarc.problem.recipe import Recipe
from kernelarc.runtime.dispatch.tree import tensors_in
from kernelarc.runtime.inductor.options import safe_options
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.core import OpOverload
from kernelarc.runtime.torch_compat.inductor import inductor
from kernelarc.runtime.torch_compat.training import compile_with_edits, without_modes

# Each of these has been measured to gain on Inductor in whole steps.
PASS_MOVES = (
    "hopper_backward",
    "hopper_training",
    "hopper_gemm",
)


@dataclass
class Pass:
    name: str
    recipe: str = ""  # in words
    why: str = ""  # it has none
    calls: list[KernelCall] = field(default_factory=list)


def rewrite(program: Program) -> Recipe:
    """Applies the moves for passes at their first priors, and returns those that changed anything."""
    moves = [MOVES[name] for name in PASS_MOVES if MOVES[name].runs_on(program.target)]
    recipe = {move.name: priors[0] for move in moves if (priors := move.options([program], strict=True)[1])}
    return {name: recipe[name] for name in apply_recipe(program, recipe)}


def _target_of(inputs: Sequence[Any]) -> Target | None:
    """Returns the one device of these inputs, if a move runs on it."""
    devices = {tensor.device for tensor in tensors_in(inputs) if tensor.ndim}
    if len(devices) != 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        return None
    target = present_target(device)
    return target if target.is_gpu and any(MOVES[name].runs_on(target) for name in PASS_MOVES) else None


class Passes:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.compiled: list[Pass] = []

    def compile(self, module: GraphModule, inputs: list[Any], options: Options, trains: bool) -> Code:
        target = _target_of(inputs) if trains else None
        settings = safe_options(options.inductor)
        if target is None:
            return inductor.compile(module, inputs, settings)
        return compile_with_edits(module, inputs, settings, functools.partial(self._edit, target))

    def _edit(self, target: Target, module: GraphModule, inputs: Sequence[Any], is_backward: bool) -> None:
        name = "backward" if is_backward else "forward"
        try:
            with without_modes(), torch.no_grad(), torch.autocast(target.device.type, enabled=False):
                self.compiled.append(
                    self._rewritten(name, program_of(module, inputs, target, is_backward), module, inputs)
                )
        except Untraceable as cause:
            self.compiled.append(Pass(name, why=str(cause)))
        except dynamo.SIGNALS:
            raise
        except Exception as error:
            self.compiled.append(Pass(name, why=f"the moves failed ({one_line(error)})"))
            self._warn(f"the moves failed on its {name} pass ({one_line(error)})")

    def _rewritten(self, name: str, program: Program, module: GraphModule, inputs: Sequence[Any]) -> Pass:
        recipe = rewrite(program)
        if not recipe:
            raise Untraceable("no move applies to it")
        if program.target.is_present and program.target.is_hopper:  # while Inductor compiles the rest
            builds.start(program, multiprocessors(program.target.device.index))
        calls: list[KernelCall] = []

        def as_operator(node: Node, operands: list[Tensor]) -> OpOverload:
            calls.append(call_for(node, operands))
            calls[-1].on_failure = self._warn
            return calls[-1].operator

        module.graph = graph_of(program, module, inputs, as_operator)
        return Pass(name, describe(recipe), calls=calls)
