"""Sees which gradients a backward pass is asked for. Autograd tells that to no hook."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

_Edges = Sequence[tuple[Any, int]]
_MARK = "_kernelarc_checks"  # on the function, since each plan carries its own copy of this module


def _edges(ends: Sequence[Any]) -> _Edges:
    """Takes tensors or `GradientEdge`s, and leaves out tensors that no step has made."""
    steps = (end.grad_fn if isinstance(end, torch.Tensor) else end.node for end in ends)
    return [(step, end.output_nr) for step, end in zip(steps, ends, strict=True) if step is not None]


def check_requested_gradients(check: Callable[[_Edges, _Edges], None]) -> None:
    """From now on, `check` gets the roots and the `inputs` of each backward pass that has any. The first stays."""
    original = torch.autograd._engine_run_backward
    if hasattr(original, _MARK):
        return

    @torch.compiler.disable
    def run_check(roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        check(_edges(roots), _edges(inputs))

    @functools.wraps(original)
    def run(roots: Any, gradients: Any, retains: Any, creates: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if inputs:
            run_check(roots, inputs)
        return original(roots, gradients, retains, creates, inputs, *args, **kwargs)

    checked = torch.compiler.disable(run, recursive=False)  # a compiled function may call `backward`
    setattr(checked, _MARK, True)
    vars(torch.autograd)["_engine_run_backward"] = checked
