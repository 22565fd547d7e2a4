"""What a reference does with its floats, seen at dispatch level in one run."""

import re
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelarc.guard.correctness.operands import operator_name, tensors_in
from kernelarc.guard.ipc.packing import tensors
from kernelarc.problem.shapes import Traits
from kernelarc.runtime.torch_compat.core import TorchDispatchMode

RANKING = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "max_pool2d_with_indices"}
THRESHOLDING = {"gt", "ge", "lt", "le", "sign", "sgn", "round", "floor", "ceil", "trunc", "bucketize", "searchsorted"}
THRESHOLDING |= {"threshold", "threshold_backward", "hardshrink", "hardtanh_backward", "remainder", "fmod", "frac"}
# Outside their domain these assert on a GPU, which would end the judge.
_ASSERTING = {"binary_cross_entropy", "multinomial", "bernoulli", "poisson", "masked_scatter", "_assert_async"}
_INDICES = (torch.int32, torch.int64)
_ANY_INTEGERS = {"_to_copy", "copy", "cat", "stack", "sum", "mean", "cumsum", "amax", "amin", "sort", "topk", "argmax"}
_SOFTMAX = re.compile("softmax|attention|transformer|logsumexp|^exp2?$")


def is_wide_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1


def _storages(found: list[torch.Tensor]) -> set[StorageWeakRef]:
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in found if tensor.layout == torch.strided}


class Watch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self._given = _storages([t for t in tensors(inputs) if t.is_floating_point() or t.dtype == torch.bool])
        self._derived: set[StorageWeakRef] = set()
        self._calls = 0
        self._found = Traits()._asdict()

    @property
    def traits(self) -> Traits:
        return Traits(**self._found)._replace(calls=self._calls)

    def is_choice(self, name: str, operand: Any) -> bool:
        """A threshold on an input is exact, while a ranking of one can have ties."""
        if not (name in RANKING or name in THRESHOLDING) or not is_wide_float(operand):
            return False
        storage = _storages([operand])
        return bool(storage & self._derived or (name in RANKING and storage & self._given))

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(func, args, kwargs or {})
        operands = tensors_in((args, kwargs))
        results = tensors_in(result)
        name = operator_name(func)
        self._calls += 1
        self._note_any(func, name, operands, results)
        read = _storages(operands)
        if not (read.isdisjoint(self._given) and read.isdisjoint(self._derived)):
            self._note_derived(name, operands, results)
            self._derived |= _storages(results) - self._given
        return result

    def _note_any(self, func: Any, name: str, operands: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        has_integers = any(not (t.is_floating_point() or t.is_complex() or t.dtype == torch.bool) for t in operands)
        self._found["makes_indices"] |= _truncates(name, operands, results)
        self._found["looks_up"] |= has_integers and not _takes_any_integers(func, name)

    def _note_derived(self, name: str, operands: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        found = self._found
        narrows = any(t.itemsize == 1 and t.dtype != torch.bool for t in results) and operands[0].itemsize > 1
        if narrows or (name == "round" and any(map(is_wide_float, operands))):
            found["last_quantisation"] = self._calls
        found["selects"] |= any(self.is_choice(name, operand) for operand in operands[:2])
        found["fragile"] |= _truncates(name, operands, results) or name in _ASSERTING
        found["coarsest"] = max([found["coarsest"], *(torch.finfo(t.dtype).eps for t in results if is_wide_float(t))])
        found["reads_floats"] |= name in ("_local_scalar_dense", "equal", "allclose")
        found["has_softmax"] |= bool(_SOFTMAX.search(name))


def _truncates(name: str, operands: list[torch.Tensor], results: list[torch.Tensor]) -> bool:
    return name in ("_to_copy", "copy") and any(map(is_wide_float, operands)) and results[0].dtype in _INDICES


def _takes_any_integers(func: Any, name: str) -> bool:
    if "shift" in name or name == "pow":
        return False
    return name in _ANY_INTEGERS or getattr(func, "is_view", False) or torch.Tag.pointwise in getattr(func, "tags", ())
