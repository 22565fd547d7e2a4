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
from torch.fx.node import map_aggregate, map_arg

from kernelarc.api.backend.training.lean_operators import lean_operator
from kernelarc.api.model_check import Checker
from kernelarc.api.whole_run import Outcome
from kernelarc.compiler.forms import is_for_one_size
from kernelarc.compiler.ir import Code, Kernel, Untraceable, has_fixed_sizes, is_symbolic, is_tensor, value
from kernelarc.compiler.symbolic import DependsOnSize
from kernelarc.ops.dispatch import HALVES
from kernelarc.ops.operators import Generated, loaded
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.errors import one_line
from kernelarc.problem.model import Tolerance
from kernelarc.runtime.dispatch.tree import tensors_in
from kernelarc.runtime.inductor.jit import compiled
from kernelarc.runtime.torch_compat.core import OpOverload

_Function = Callable[..., Any]  # of a call's tensors
_calls: dict[str, "KernelCall"] = {}  # by name


def operands_of(args: Any, kwargs: Any) -> list[Node]:
    """Returns the nodes among these arguments in order, and each as often as it comes."""
    found: list[Node] = []
    map_arg((args, kwargs), found.append)
    return found


def has_strides(tensor: Tensor, strides: Sequence[Any]) -> bool:
    """But for axes of one element. It asks no question of a symbol."""
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(str(size) == "1" or str(own) == str(other) for size, own, other in axes)


def require_callable(node: Node) -> None:
    """Raises Untraceable unless this call of a kernel can be an operator."""
    kernel: Any = node.target
    if kernel.overwrites or kernel.operator.writes:
        raise Untraceable(f"{kernel.name} writes to an operand")
    if not all(map(is_tensor, node.all_input_nodes)) or (is_for_one_size(node) and not has_fixed_sizes(node)):
        raise DependsOnSize
    _allocators(node)


def _allocators(node: Node) -> list[Callable[[Sequence[Tensor], torch.device], Tensor]]:
    """Returns for each result a function that makes room for it. A size that varies is read from an operand."""
    shapes = [value(operand).shape for operand in operands_of(node.args, node.kwargs)]
    places = {str(size): (place, axis) for place, shape in enumerate(shapes) for axis, size in enumerate(shape)}

    def allocator(like: Tensor) -> Callable[[Sequence[Tensor], torch.device], Tensor]:
        if not is_symbolic(like):
            return lambda _, device: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        sizes: Any = [places.get(str(size)) if is_symbolic(size) else int(size) for size in like.shape]
        if None in sizes or not like.is_contiguous():
            raise DependsOnSize

        def allocate(operands: Sequence[Tensor], device: torch.device) -> Tensor:
            shape = [size if isinstance(size, int) else operands[size[0]].shape[size[1]] for size in sizes]
            return torch.empty(shape, dtype=like.dtype, device=device)

        return allocate

    return list(map(allocator, tensors_in([value(node)])))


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


def _shape_in_words(tensor: Tensor) -> str:
    return "x".join("(any)" if is_symbolic(size) else str(size) for size in tensor.shape)


def _as_loaded(item: Any) -> Any:
    return loaded(item) if isinstance(item, Generated) else item


def _defined(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    return kernel.operator.plainly(kernel.function, args, kwargs)


def _outcome(results: Any) -> Outcome:
    return Outcome(tensors_in([results]), {}, 0.0, is_random=False)


def _narrow_widened(found: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> None:
    """An FP32 result that holds only 16-bit numbers on both sides has their last place. No bit is lost by this."""
    for place, pair in enumerate(zip(found, expected, strict=True)):
        if dtype in HALVES and all(one.dtype == torch.float32 and one.to(dtype).eq(one).all() for one in pair):
            found[place], expected[place] = (one.to(dtype) for one in pair)


class _DefinitionRun:
    def __init__(self, definition: _Function, operands: Sequence[Tensor]) -> None:
        self._definition = definition
        self.weights = list(operands)
        self.device = operands[0].device

    def __call__(self, mode: contextlib.AbstractContextManager[Any] | None = None) -> Outcome:
        with mode or contextlib.nullcontext():
            return _outcome(self._definition(*self.weights))


class KernelCall:
    """All equal calls in this process. If the kernel is wrong or fails, Inductor compiles its definition instead."""

    def __init__(self, name: str, node: Node, device: torch.device) -> None:
        kernel: Any = node.target
        operands = list(map(value, operands_of(node.args, node.kwargs)))
        shapes = [_shape_in_words(operand) for operand in operands if operand.ndim > 1]
        self.label = f"{kernel.name}({', '.join(shapes)})"
        self.failure = ""
        self.on_failure: Callable[[str], None] = lambda _: None
        self._device = device
        self._allocators = _allocators(node)
        self._is_single = is_tensor(node)
        self._moving = {
            place: {axis: str(size) for axis, size in enumerate(operand.shape) if is_symbolic(size)}
            for place, operand in enumerate(operands)
        }
        self._definition = _on_tensors(functools.partial(_defined, kernel), node, lambda item: item)
        is_launched = device.type == "cuda" or not kernel.needs_gpu
        self._kernel = _on_tensors(kernel.function, node, _as_loaded) if is_launched else self._definition
        self._run: _Function = self._first_run
        self.operator = self._registered(name, len(operands))

    def _registered(self, name: str, count: int) -> OpOverload:
        parameters = ", ".join(f"Tensor operand_{place}" for place in range(count))
        schema = f"({parameters}) -> {'Tensor' if self._is_single else 'Tensor[]'}"

        def fake(*operands: Tensor) -> Any:
            return self._shaped(self._rooms(operands))

        tags = [torch.Tag.needs_fixed_stride_order]
        return lean_operator(name, schema, tags, lambda *operands: self._run(*operands), fake)

    def _rooms(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return [allocate(operands, self._device) for allocate in self._allocators]

    def _shaped(self, results: list[Tensor]) -> Any:
        return results[0] if self._is_single else results

    def _laid_out(self, function: _Function) -> _Function:
        """Inductor's code takes the results' strides for granted, and that their memory is theirs alone."""

        def run(*operands: Tensor) -> Any:
            pairs = zip(self._rooms(operands), tensors_in([function(*operands)]), strict=True)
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
            self._run = compiled(direct=True, moving=self._moving)(self._laid_out(self._definition))
            self.on_failure(f"{self.label} is not used, since {self.failure}")
        return self._run(*operands)

    def _checked(self, operands: Sequence[Tensor]) -> _Function:
        found = _outcome(self._kernel(*operands))
        strides = [room.stride() for room in self._rooms(operands)]
        is_as_promised = all(map(has_strides, found.returned, strides))
        definition = _DefinitionRun(self._definition, operands)
        expected = definition()
        _narrow_widened(found.returned, expected.returned, operands[0].dtype)
        if fault := Checker(definition, expected, Tolerance(source="none"), None).fault(found):
            self.failure = f"it is wrong ({fault})"
        return self._kernel if is_as_promised else self._laid_out(self._kernel)


def call_for(node: Node, device: torch.device) -> KernelCall:
    """Its name is a digest, so the code in Inductor's cache finds the same call in any process."""

    def described(item: Any) -> Any:
        tensors = tensors_in([value(item)]) if isinstance(item, Node) else ()
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors] or item

    kernel: Any = node.target
    digest = content_hash(repr([kernel, device, map_aggregate((node, node.args, node.kwargs), described)]), 16)
    name = f"{kernel.name}_{digest}"
    if name not in _calls:
        _calls[name] = KernelCall(name, node, device)
    return _calls[name]
