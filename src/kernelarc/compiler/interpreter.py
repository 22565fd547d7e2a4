"""Runs a graph as it stands, so that it can be checked after any move. Kernels run through their operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelarc.compiler.ir import is_size
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.write_back import written_back
from kernelarc.compiler.symbolic import fix_sizes
from kernelarc.runtime.torch_compat.core import pytree


def run(program: Program, *inputs: Any) -> Any:
    """Takes the reference's inputs, updates them as it does, and returns its results. Their strides may differ."""
    program = program.copy()
    fix_sizes(program)
    program = written_back(program)
    values: dict[Node, Any] = {}
    for node in program.nodes[:-1]:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = pytree.key_get(inputs, node.meta["path"])
        elif is_size(node):
            values[node] = _size(*args)
        else:
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    for path, operator, arguments in program.reshapes:
        operator(pytree.key_get(inputs, path), *arguments)
    return map_arg(program.output.args[0], values.__getitem__)


def _size(text: Any, *tensors: Any) -> Any:
    names = {f"tensor_{index}": tensor for index, tensor in enumerate(tensors)}
    return eval(text.format(*names), {"torch": torch, **names})


def replay(inputs: Sequence[Node], calls: Sequence[Node], result: Node | list[Node]) -> Callable[..., Any]:
    """Returns a function from those inputs to the result. The calls may be erased afterwards."""
    recorded = [(call, call.target, call.args, call.kwargs) for call in calls]

    def function(*given: Any) -> Any:
        values = dict(zip(inputs, given, strict=True))
        for call, target, args, kwargs in recorded:
            args, kwargs = map_arg((args, kwargs), values.__getitem__)
            values[call] = target(*args, **kwargs)  # type: ignore[operator]
        return map_arg(result, values.__getitem__)

    return function
