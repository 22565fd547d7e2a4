"""Inductor's code for a function of tensors, compiled and called without Dynamo."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.tree import maker, outline_of, tensors_in
from ..torch_compat.core import is_compiling_forbidden, is_dry_run, pytree
from .options import compiling_with

# For each tensor whose shape varies, by its position: the axes that do, each with a name for its size.
Moving = Mapping[int, Mapping[int, str]]
_Size = int | str  # a number, or the name of one
_Shortcut = Callable[[list[Tensor]], Any]  # from the tensors in the inputs to the result
_REMEMBERED = 1 << 13  # layouts of calls


class _Layout(NamedTuple):
    shape: tuple[_Size, ...]
    strides: tuple[tuple[_Size, ...], ...]  # each is the product of these


def _layout_of(tensor: Tensor, names: Mapping[int, str], values: dict[str, int]) -> _Layout:
    """Returns what the tensor has in common with its like at other sizes. Adds its named sizes to `values`."""

    def named(number: int, name: str) -> _Size:
        if number < 2:  # compiled code takes a symbol to be neither empty nor broadcast
            return number
        while values.setdefault(name, number) != number:
            name += "'"
        return name

    sizes = tensor.shape
    shape = tuple([named(size, names[axis]) if axis in names else size for axis, size in enumerate(sizes)])
    strides = [tuple([size or 1 for size in shape[axis + 1 :]]) for axis in range(len(shape))]
    if not tensor.is_contiguous():
        dense: tuple[_Size, ...] = ()
        elements = 1
        for stride, axis in sorted((stride, axis) for axis, stride in enumerate(tensor.stride()) if sizes[axis] > 1):
            if stride == elements:
                strides[axis] = dense
                dense += (shape[axis],)
                elements *= sizes[axis]
            else:
                strides[axis] = (named(stride, f"stride {len(values)}"),)
    return _Layout(shape, tuple(strides))


class _Compilation:
    """For inputs of these layouts. One without a layout is taken to be always as it is now."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        layouts: Sequence[_Layout | None],
        values: Mapping[str, int],
        options: Mapping[str, Any],
    ) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        from ..torch_compat import shapes
        from ..torch_compat.inductor import FakeTensorMode, enable_python_dispatcher, inductor

        # One tensor may come twice now, and two the next time.
        distinct = pytree.tree_map_only(Tensor, Tensor.detach, inputs)
        tensors = tensors_in(distinct)
        nested = maker(outline_of(distinct, {id(tensor): at for at, tensor in enumerate(tensors)}))

        def flat(*given: Tensor) -> list[Tensor]:
            return tensors_in([function(*nested(list(given)))])

        sizes = ShapeEnv()
        symbols = {name: shapes.new_size(sizes, f"size_{at}", values[name]) for at, name in enumerate(values)}
        with FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True), enable_python_dispatcher():
            fakes = [_fake(tensor, layout, symbols) for tensor, layout in zip(tensors, layouts, strict=True)]
            result = function(*nested(fakes))
        made = tensors_in([result])
        places = {id(tensor): at for at, tensor in enumerate(made, len(fakes))}
        places |= {id(tensor): at for at, tensor in enumerate(fakes)}
        self._make = maker(outline_of(result, places))
        graph = _calling(flat, len(symbols), len(fakes), len(made))
        with compiling_with(options) as own:
            self._code = inductor.compile(graph, [*symbols.values(), *fakes], own)
        self.holds = shapes.guards_of(sizes, list(symbols.values()))

    def run(self, values: Sequence[int], tensors: list[Tensor]) -> Any:
        return self._make([*tensors, *self._code(*values, *tensors)])


def _fake(tensor: Tensor, layout: _Layout | None, symbols: Mapping[Any, Any]) -> Tensor:
    if layout is None:
        shape = list(tensor.shape)
        strides = list(tensor.stride())
    else:
        shape = [symbols.get(size, size) for size in layout.shape]
        strides = [math.prod(symbols.get(size, size) for size in factors) for factors in layout.strides]
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)


def _calling(function: Callable[..., list[Tensor]], sizes: int, tensors: int, results: int) -> torch.fx.GraphModule:
    """Returns a graph of one call, which AOTAutograd traces through. Inductor's cache finds guards by the sizes."""
    graph = torch.fx.Graph()
    inputs = [graph.placeholder(f"input_{at}") for at in range(sizes + tensors)]
    call = graph.call_function(function, tuple(inputs[sizes:]))
    graph.output(tuple(graph.call_function(operator.getitem, (call, at)) for at in range(results)))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def _place_of(tensor: Tensor) -> int:
    """Returns the GPU's number, or minus the number of threads: a CPU kernel has room for only so many."""
    return -torch.get_num_threads() if tensor.is_cpu else tensor.get_device()


class Direct:
    """It compiles again for other strides, and for sizes that the guards of its code so far do not allow."""

    def __init__(self, function: Callable[..., Any], moving: Moving | None, options: Mapping[str, Any]) -> None:
        """The caller vouches for dtypes, for all that is no tensor, and for the sizes that are not `moving`."""
        self._function = function
        self._moving = moving
        self._options = options
        self._shortcuts: dict[Hashable, _Shortcut] = {}
        self._compilations: dict[Hashable, list[_Compilation]] = {}  # by place and layouts

    def __call__(self, inputs: Sequence[Any], tensors: list[Tensor]) -> Any:
        """`tensors` are those in `inputs`."""
        shapes = [tensors[at].shape for at in self._moving or ()]
        key = (_place_of(tensors[0]), *map(Tensor.stride, tensors), *shapes)
        shortcut = self._shortcuts.get(key)
        if shortcut is None:
            shortcut = self._find(inputs, tensors)
            if shortcut is None or is_dry_run():
                return self._function(*inputs)
            if len(self._shortcuts) >= _REMEMBERED:
                self._shortcuts.clear()
            self._shortcuts[key] = shortcut
        return shortcut(tensors)

    def _layouts(self, tensors: list[Tensor], values: dict[str, int]) -> list[_Layout | None]:
        if self._moving is None:
            return [None] * len(tensors)
        return [
            _layout_of(tensor, self._moving.get(at, {}), values)
            if at in self._moving or not tensor.is_contiguous()
            else None
            for at, tensor in enumerate(tensors)
        ]

    def _find(self, inputs: Sequence[Any], tensors: list[Tensor]) -> _Shortcut | None:
        """Returns None if compiling is switched off."""
        values: dict[str, int] = {}
        layouts = self._layouts(tensors, values)
        key = (_place_of(tensors[0]), *(map(Tensor.stride, tensors) if self._moving is None else layouts))
        numbers = tuple(values.values())
        known = self._compilations.setdefault(key, [])

        def fitting() -> _Compilation | None:
            return next((one for one in known if one.holds(numbers)), None)

        if (found := fitting()) is None:
            from ..torch_compat import workers
            from ..torch_compat.inductor import as_a_compiler, compile_lock, dynamo

            if dynamo.config.disable:
                return None
            if is_compiling_forbidden():
                raise RuntimeError("a first call compiles, so it cannot be captured in a CUDA graph")
            with compile_lock, as_a_compiler(), torch.inference_mode(False), torch.no_grad():
                if (found := fitting()) is None:  # or another thread was quicker
                    build = dynamo.disable(functools.partial(_Compilation, self._function))
                    with workers.without_waiting() if is_dry_run() else contextlib.nullcontext():
                        found = build(inputs, layouts, values, self._options)
                    known.append(found)
        return functools.partial(found.run, numbers)
