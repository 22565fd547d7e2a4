"""Other runs of the reference, which show how far a right answer may lie from it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from kernelarc.guard.correctness.compare import Results
from kernelarc.guard.correctness.operands import mapped, operator_name, tensors_in
from kernelarc.guard.correctness.rerounding import Rerounded
from kernelarc.guard.correctness.traits import RANKING, Watch, is_wide_float
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Workload
from kernelarc.problem.reference import Reference
from kernelarc.problem.shapes import Traits
from kernelarc.runtime.torch_compat.core import TorchDispatchMode, pytree

_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDER[torch.complex64] = torch.complex128
_CONTRACTED = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}  # the positions of the two factors
_LOOKUPS = ("index", "index_select")  # they round nothing, and may take little of a large table
_TIMES_ITS_CALLS = 200  # rerounding makes about twenty calls of each


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_WIDER.get(value.dtype, value.dtype))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class Promoted(TorchDispatchMode):
    """Most references cast explicitly, so wider inputs alone would change nothing."""

    def __init__(self, kept_calls: int) -> None:
        super().__init__()
        self._kept_calls = kept_calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._kept_calls = self._kept_calls - 1
        if self._kept_calls >= 0:
            return func(*args, **kwargs)
        if func is torch.ops.aten.view.dtype and args[0].dtype == torch.float64:
            raise TypeError("it reads the bits of a float")
        if func.is_view or torch.Tag.inplace_view in func.tags or operator_name(func).startswith("_scaled_mm"):
            return func(*args, **kwargs)
        if func._schema.is_mutable:  # what was made before a quantisation stays narrow, and is written as it is
            target = kwargs.get("out", args[0])
            if is_wide_float(target):
                args = mapped(lambda item: item.to(target.dtype) if is_wide_float(item) else item, args)
            return func(*args, **kwargs)
        if operator_name(func) not in _LOOKUPS:
            args = mapped(widened, args)
        return mapped(widened, func(*args, **mapped(widened, kwargs)))


class _Reordered(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func)
        args = list(args)
        if name in _CONTRACTED and not func._schema.is_mutable and is_wide_float(args[_CONTRACTED[name][0]]):
            left, right = _CONTRACTED[name]
            args[left], args[right] = args[left].flip(-1), args[right].flip(-2)
        elif name in ("sum", "mean") and is_wide_float(args[0]):
            args[0] = args[0].flip(args[1] if len(args) > 1 and args[1] else list(range(args[0].ndim)))
        return func(*args, **kwargs or {})


class _Jittered(Watch):
    """Every choice is made on slightly other values. The values that it passes on are the true ones."""

    def __init__(self, inputs: list[Any], size: float) -> None:
        super().__init__(inputs)
        self._size = size

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = operator_name(func)
        position = next((index for index, arg in enumerate(args[:2]) if self.is_choice(name, arg)), None)
        if name == "threshold_backward" and self.is_choice(name, args[1]):  # its first operand is passed on
            position = 1
        if position is None or func._schema.is_mutable:
            return func(*args, **kwargs)
        true = args[position]
        finite = true.nan_to_num(0, 0, 0).double()
        spread = finite.abs() if name in RANKING else finite.square().mean().sqrt() * (finite != 0)
        moved = (true + self._size * spread * torch.randn_like(finite)).to(true.dtype)
        result = func(*args[:position], moved, *args[position + 1 :], **kwargs)
        if name in ("topk", "sort"):
            names = [argument.name for argument in func._schema.arguments]
            return true.gather((dict(zip(names, args, strict=False)) | kwargs).get("dim", -1), result[1]), result[1]
        if name in RANKING and any(map(is_wide_float, tensors_in(result))):
            exact = func(*args, **kwargs)
            return (exact[0], result[1]) if isinstance(result, tuple) else exact
        return result


class _Bounded(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, calls: int) -> None:
        super().__init__()
        self._calls_left = calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls_left -= 1
        if self._calls_left < 0:
            raise RuntimeError("it does not end on those values")
        return func(*args, **kwargs or {})


def bounded(traits: Traits) -> contextlib.AbstractContextManager[Any]:
    """A loop that runs until it converges may never end on other values."""
    return _Bounded(_TIMES_ITS_CALLS * traits.calls) if traits.reads_floats else contextlib.nullcontext()


def watch(
    reference: Reference, workload: Workload, inputs: list[Any], mode: Callable[[list[Any]], Watch] = Watch
) -> Traits:
    copies = reference.copies(workload, inputs)
    try:
        with (watching := mode(copies)):
            reference.call(workload, copies)
    except InputError:  # it does not run under a dispatch mode, so nothing is known
        return Traits(fragile=True)
    return watching.traits


def in_float64(reference: Reference, workload: Workload, inputs: list[Any], traits: Traits) -> Results | None:
    """Up to its last quantisation, the reference keeps its own roundings: they decide what is quantised."""
    kept = traits.last_quantisation and watch(reference, workload, inputs).last_quantisation
    try:
        copies = reference.copies(workload, inputs)
        copies = copies if kept else pytree.tree_map_only(torch.Tensor, widened, copies)
        with reference.taking_any_dtype(inputs), Promoted(kept or 0):
            outputs = reference.call(workload, copies)
    except InputError:
        return None
    return Results(outputs, copies)


def reordered(reference: Reference, workload: Workload, inputs: list[Any]) -> Results:
    copies = reference.copies(workload, inputs)
    try:
        with _Reordered():
            return Results(reference.call(workload, copies), copies)
    except InputError:
        return Results(*reference.run(workload, inputs))


def rerounded(reference: Reference, workload: Workload, inputs: list[Any], least_epsilon: float) -> Results | None:
    try:
        copies = reference.copies(workload, inputs)
        with Rerounded(least_epsilon):
            return Results(reference.call(workload, copies), copies)
    except InputError:
        return None


def jittered(reference: Reference, workload: Workload, inputs: list[Any], size: float) -> Results:
    copies = reference.copies(workload, inputs)
    with _Jittered(copies, size):
        return Results(reference.call(workload, copies), copies)
