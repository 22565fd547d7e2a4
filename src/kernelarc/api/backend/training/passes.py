"""Compiles a graph that trains. Inductor derives its two passes and compiles each whole, but our moves come first.

So dropout, autocast, checkpoints, what is saved and when it is freed all stay as they are under `torch.compile`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from kernelarc.agents.pipeline import MOVES
from kernelarc.agents.space import describe
from kernelarc.api.backend.options import Options
from kernelarc.api.backend.routes import Code
from kernelarc.api.backend.training.kernel_calls import KernelCall, call_for, require_callable
from kernelarc.api.backend.training.lean_operators import use_lean_twins
from kernelarc.api.backend.training.pass_graphs import graph_of, program_of
from kernelarc.api.backend.training.step_replays import StepReplays, may_capture, release_all
from kernelarc.compiler.ir import Kernel, Untraceable
from kernelarc.compiler.move import Move
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import DependsOnSize
from kernelarc.device.target import Target, present_target
from kernelarc.families import builds
from kernelarc.kernels.cuda.hopper import multiprocessors
from kernelarc.problem.errors import one_line
from kernelarc.problem.recipe import Knobs, Recipe
from kernelarc.runtime.dispatch.tree import tensors_in
from kernelarc.runtime.inductor.options import safe_options
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.aot import saving
from kernelarc.runtime.torch_compat.core import OpOverload
from kernelarc.runtime.torch_compat.inductor import inductor
from kernelarc.runtime.torch_compat.training import Handover, compile_by_pass, without_modes, wrap_calls

# Each of these has been measured to gain on Inductor in whole steps.
PASS_MOVES = (
    "rotate_heads",
    "compact_scatters",
    "hopper_backward",
    "hopper_training",
    "hopper_gemm",
    "norm_kernels",
    "merge_casts",
    "merge_counters",
)


@dataclass
class Pass:
    name: str
    recipe: str = ""  # in words
    why: str = ""  # it has none
    calls: list[KernelCall] = field(default_factory=list)


def _moves_for(target: Target) -> list[Move]:
    return [move for name, move in MOVES.items() if name in PASS_MOVES and move.runs_on(target)]


def rewrite(program: Program) -> Recipe:
    """Applies the moves for passes at their first priors, and returns those that changed anything."""
    sizes = program.sizes
    recipe: Recipe = {}
    with sizes.in_use() if sizes else contextlib.nullcontext():
        for move in _moves_for(program.target):
            _, priors = move.options([program], strict=True)
            if priors and (_apply_for_any_size if sizes else _apply)(move, priors[0], program):
                recipe[move.name] = priors[0]
    if sizes and sizes.guards:  # Dynamo has its guards by the time that the backward pass is compiled
        raise Untraceable("its moves would hold only for some of its sizes")
    return recipe


def _apply(move: Move, knobs: Knobs, program: Program) -> bool:
    is_changed = move.apply(program, knobs)
    for node in program.nodes:
        if isinstance(node.target, Kernel):
            require_callable(node)
    return is_changed


def _apply_for_any_size(move: Move, knobs: Knobs, program: Program) -> bool:
    trial = program.copy()
    with contextlib.suppress(DependsOnSize, TypeError):  # it needs a size as a plain number, or as a key
        if _apply(move, knobs, trial):
            program.continue_from(trial)
            return True
    return False


def _target_of(inputs: Sequence[Any]) -> Target | None:
    """Returns the one device of these inputs, if a move runs on it."""
    devices = {tensor.device for tensor in tensors_in(inputs) if tensor.ndim}
    if len(devices) != 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        return None
    target = present_target(device)
    return target if target.is_gpu and _moves_for(target) else None


def _compiled(given: Handover) -> Any:
    use_lean_twins(given.module)
    return given.compile()


class Passes:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.compiled: list[Pass] = []
        self.replays: StepReplays | None = None

    def compile(self, module: GraphModule, inputs: list[Any], options: Options, trains: bool) -> Code:
        """A graph that does not train, or that no move could run on, goes to Inductor as it is."""
        target = _target_of(inputs) if trains else None
        settings = safe_options(options.inductor)
        if target and may_capture(target.device) and options.cuda_graphs:
            release_all()
            self.replays = StepReplays(target.device)
        with saving(options.saved_share):
            if target is None:
                code: Code = inductor.compile(module, inputs, settings)
            else:
                code = compile_by_pass(module, inputs, settings, functools.partial(self._compile_pass, target))
        return code

    def _compile_pass(self, target: Target, given: Handover) -> Any:
        if given.gets_cuda_graphs:
            self.replays = None
        code = self._with_kernels(target, given)
        if self.replays:
            wrap_calls(code, functools.partial(self.replays.around, given))
        return code

    def _with_kernels(self, target: Target, given: Handover) -> Any:
        name = "backward" if given.is_backward else "forward"
        original = given.module.graph
        try:
            with without_modes(), torch.no_grad(), torch.autocast(target.device.type, enabled=False):
                recipe, calls = self._rewrite(target, given)
            code = _compiled(given)
        except Untraceable as cause:
            why = str(cause)
        except dynamo.SIGNALS:
            raise
        except Exception as error:
            why = f"the moves failed ({one_line(error)})"
            self._warn(f"in its {name} pass, {why}")
        else:
            self.compiled.append(Pass(name, recipe, calls=calls))
            return code
        self.compiled.append(Pass(name, why=why))
        given.module.graph = original
        return _compiled(given)

    def _rewrite(self, target: Target, given: Handover) -> tuple[str, list[KernelCall]]:
        module, inputs, _ = given
        program = program_of(module, inputs, target, given.is_backward)
        recipe = rewrite(program)
        if not recipe:
            raise Untraceable("no move applies to it")
        if target.is_present and target.is_hopper:  # while Inductor compiles the rest
            builds.start(program, multiprocessors(target.device.index))
        calls: list[KernelCall] = []

        def as_operator(node: Node) -> OpOverload:
            calls.append(call_for(node, target.device))
            calls[-1].on_failure = self._warn
            return calls[-1].operator

        module.graph = graph_of(program, module, inputs, as_operator)
        return describe(recipe), calls
