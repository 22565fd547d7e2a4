"""KernelArc's own kernels, for authors to build on. A result that imports this needs KernelArc to run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelarc.agents.space import standalone
from kernelarc.compiler.frontend.trace import like, trace
from kernelarc.compiler.ir import Untraceable
from kernelarc.device.target import Target, present_target
from kernelarc.families.row_kernels import ROW_KERNELS
from kernelarc.kernels.gemm.hopper import Tiling, matmul, projections
from kernelarc.problem.candidate import content_hash
from kernelarc.runtime.imports.isolated import import_apart
from kernelarc.runtime.imports.unpacking import unpacked

__all__ = ["Tiling", "matmul", "projections", "row_kernel"]

Function = Callable[..., Any]


def _generated(function: Function, tensors: tuple[Tensor, ...], target: Target) -> Function:
    if not ROW_KERNELS.runs_on(target):
        return function
    program = trace(function, [like(tensor, "meta") for tensor in tensors], target, updates=False, varying=False)
    if program.graph is None:
        raise Untraceable(f"a row kernel's function must trace, and this does not: {program.untraced_because}")
    if program.state or not ROW_KERNELS.apply(program, {"everywhere": True}):
        return function
    plan = standalone(program)
    module = f"rows_plan_{content_hash(plan.id)}"
    files = {f"{module}.py" if path == plan.entry else path: text for path, text in plan.files.items()}
    generated: Function = getattr(import_apart(unpacked(files), module), plan.function)
    return generated


def row_kernel(function: Function) -> Function:
    """Runs a PyTorch function as generated row kernels. It takes tensors by position, and numbers by keyword.

    It is generated once for each kind of call. Whatever the generator cannot take runs as it is written.
    """
    plans: dict[Any, Function] = {}

    @functools.wraps(function)
    def run(*tensors: Tensor, **numbers: Any) -> Any:
        if not (tensors and all(isinstance(tensor, torch.Tensor) for tensor in tensors)):
            raise TypeError(
                f"{function.__name__} is a row kernel: give it tensors by position, and all else by keyword"
            )
        key = (*((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors), *numbers.items())
        if key not in plans:
            plans[key] = _generated(functools.partial(function, **numbers), tensors, present_target(tensors[0].device))
        return plans[key](*tensors)

    return run
