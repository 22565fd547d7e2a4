"""A kernel's call in a pass, as an operator of its own that Inductor's code calls with nothing but tensors.

Each distinct call is checked on its first real operands. A whole pass could not be: that would hold it several times.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from kernelarc.api.model_check import Checker
from kernelarc.api.whole_run import Outcome
from kernelarc.compiler.ir import Code, Kernel, Untraceable, value
from kernelarc.ops.operators import Generated, loaded
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.errors import one_line
from kernelarc.problem.model import Tolerance
from kernelarc.runtime.dispatch.tree import tensors_in
from kernelarc.runtime.inductor.jit import compiled
from kernelarc.runtime.torch_compat.core import OpOverload

_Function = Callable[..., Any]  # of a call's tensors
_LIBRARY = torch.library.Library("kernelarc_passes", "FRAGMENT")
_calls: dict[str, "KernelCall"] = {}  # by name


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    return all(
        size < 2 or own == other for size, own, other in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def _on_tensors(function: _Function, node: Node, constant: Callable[[Any], Any]) -> _Function:
    """Returns `function` with all arguments of `node` filled in but the tensors. As source, that takes no time."""
    parameters: list[str] = []
    scope: dict[str, Any] = {"function": function}

    def spelled(item: Any) -> str:
        if isinstance(item, Node):
            parameters.append(f"tensor_{len(parameters)}")
            return parameters[-1]
        if isinstance(item, list) or type(item) is tuple:
            listed = "".join(f"{spelled(one)}, " for one in item)
            return f"[{listed}]" if isinstance(item, list) else f"({listed})"
        name = f"constant_{len(scope)}"
        scope[name] = constant(item.value if isinstance(item, Code) else item)
        return name

    arguments = [*map(spelled, node.args), *(f"{key}={spelled(item)}" for key, item in node.kwargs.items())]
    result: _Function = eval(f"lambda {', '.join(parameters)}: function({', '.join(arguments)})", scope)
    return result


class _DefinitionRun:
    def __init__(self, definition: _Function, operands: Sequence[Tensor]) -> None:
        self._definition = definition
        self.weights = list(operands)
        self.device = operands[0].device

    def __call__(self, mode: contextlib.AbstractContextManager[Any] | None = None) -> Outcome:
        with mode or contextlib.nullcontext():
            return _outcome(self._definition(*self.weights))


def _outcome(results: Any) -> Outcome:
    return Outcome(tensors_in([results]), {}, 0.0, is_random=False)


class KernelCall:
    """All equal calls in this process. If the kernel is wrong or fails, Inductor compiles its definition instead."""

    def __init__(self, name: str, node: Node, operands: Sequence[Tensor]) -> None:
        kernel: Any = node.target
        self.label = f"{kernel.name}({', '.join(_described(one) for one in operands if one.ndim > 1)})"
        self.failure = ""
        self.on_failure: Callable[[str], None] = lambda _: None
        self._device = operands[0].device
        self._layouts = tensors_in([value(node)])
        self._is_single = isinstance(value(node), Tensor)
        self._definition = _on_tensors(functools.partial(_defined, kernel), node, lambda item: item)
        self._kernel = self._definition
        if operands[0].is_cuda or not kernel.needs_gpu:
            self._kernel = _on_tensors(
                kernel.function, node, lambda item: loaded(item) if isinstance(item, Generated) else item
            )
        self._run = self._first_run
        parameters = ", ".join(f"Tensor operand_{place}" for place in range(len(operands)))
        returned = "Tensor" if self._is_single else "Tensor[]"
        _LIBRARY.define(f"{name}({parameters}) -> {returned}", tags=[torch.Tag.needs_fixed_stride_order])
        _LIBRARY.impl(name, lambda *tensors: self._run(*tensors), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(
            f"{_LIBRARY.ns}::{name}", lambda *_: self._shaped(self._empty_results()), lib=_LIBRARY
        )
        self.operator: OpOverload = getattr(getattr(torch.ops, _LIBRARY.ns), name).default

    def _empty_results(self) -> list[Tensor]:
        return [
            torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device=self._device) for one in self._layouts
        ]

    def _shaped(self, results: list[Tensor]) -> Any:
        return results[0] if self._is_single else results

    def _laid_out(self, function: _Function) -> _Function:
        """Inductor's code takes the results' strides for granted, and that their memory is theirs alone."""

        def run(*operands: Tensor) -> Any:
            pairs = zip(self._empty_results(), tensors_in([function(*operands)]), strict=True)
            return self._shaped([room.copy_(result) for room, result in pairs])

        return run

    def _first_run(self, *operands: Tensor) -> Any:
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            try:
                self._run = self._checked(operands)
            except torch.OutOfMemoryError:
                self.failure = "there is no room to check it"
            except Exception as error:
                self.failure = f"it failed ({one_line(error)})"
            if self.failure:
                self._run = compiled(direct=True)(self._laid_out(self._definition))
                self.on_failure(f"{self.label} is not used, since {self.failure}")
        return self._run(*operands)

    def _checked(self, operands: Sequence[Tensor]) -> _Function:
        found = _outcome(self._kernel(*operands))
        definition = _DefinitionRun(self._definition, operands)
        if fault := Checker(definition, definition(), Tolerance(source="none"), None).fault(found):
            self.failure = f"it is wrong ({fault})"
        pairs = zip(found.returned, self._layouts, strict=True)
        is_as_promised = all(has_strides(result, layout.stride()) for result, layout in pairs)
        return self._kernel if is_as_promised else self._laid_out(self._kernel)


def _defined(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    return kernel.operator.plainly(kernel.function, args, kwargs)


def _described(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape))


def call_for(node: Node, operands: Sequence[Tensor]) -> KernelCall:
    """`operands` are fake. The name is a digest, so the code in Inductor's cache finds the same call in any process."""
    kernel: Any = node.target
    if kernel.overwrites or kernel.operator.writes:
        raise Untraceable(f"{kernel.name} writes to an operand")
    settings = map_aggregate((node.args, node.kwargs), lambda item: ... if isinstance(item, Node) else item)
    layouts = [(one.shape, one.stride(), one.dtype, one.device) for one in tensors_in([operands, value(node)])]
    name = f"{kernel.name}_{content_hash(repr([kernel, settings, layouts]), 16)}"
    if name not in _calls:
        _calls[name] = KernelCall(name, node, operands)
    return _calls[name]
