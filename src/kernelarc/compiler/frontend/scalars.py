"""Keeps scalars that a trace cannot know on the device: a float that changes from call to call, and a test's result.

A checkpoint's scale is such a float. The plan gets it as a tensor, so the reference may only compute with it.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelarc.compiler.frontend.selections import Selection, select
from kernelarc.compiler.ir import Untraceable
from kernelarc.compiler.program import OnDevice
from kernelarc.runtime.torch_compat.core import pytree

VARIES = "a scalar or a size changes from call to call"
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_ARITHMETIC |= {"truediv": operator.truediv, "true_divide": operator.truediv}


def _refuse(*_: Any) -> NoReturn:
    raise Untraceable(VARIES)


def _computed(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Among numbers it is Python's arithmetic. Beside a tensor it is a kernel's, which takes the number as FP32."""
    tensor = next((side for side in (left, right) if isinstance(side, Tensor)), None)
    if tensor is None:
        like = next(side.tensor for side in (left, right) if type(side) is Varying)
        return Varying(
            operation(*(side.tensor if type(side) is Varying else like.new_full((), side) for side in (left, right)))
        )
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        _refuse()
    wide = torch.promote_types(tensor.dtype, torch.float32)
    left, right = (side.to(wide) if side is tensor else side.tensor.to(wide) for side in (left, right))
    return operation(left, right).to(tensor.dtype)


def _method(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(own: Any, other: Any) -> Any:
        return _computed(operation, other, own) if is_reflected else _computed(operation, own, other)

    return method


class Varying:
    """Stands for a float in a trace. It is no subclass, whose value C code could read unnoticed."""

    def __init__(self, tensor: Tensor | None = None) -> None:
        self.tensor = torch.empty((), dtype=torch.float64, device="meta") if tensor is None else tensor

    __class__ = float  # type: ignore[assignment]  # for `isinstance`
    __bool__ = __float__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse
    __add__ = __radd__ = _method(operator.add)
    __mul__ = __rmul__ = _method(operator.mul)
    __sub__ = _method(operator.sub)
    __rsub__ = _method(operator.sub, is_reflected=True)
    __truediv__ = _method(operator.truediv)
    __rtruediv__ = _method(operator.truediv, is_reflected=True)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = _ARITHMETIC.get(function.__name__.removeprefix("__").removesuffix("__"))
        return _computed(operation, *args) if operation and len(args) == 2 and not kwargs else _refuse()


pytree.register_pytree_node(
    Varying,
    lambda number: ([number.tensor], None),
    lambda tensors, _: Varying(*tensors),
    flatten_with_keys_fn=lambda number: ([(OnDevice(0), number.tensor)], None),
)


def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """Of such a float, or of a list of them."""
    if isinstance(data, list | tuple):
        return torch.stack([_as_tensor(item, dtype, device) for item in data])
    if type(data) is not Varying or torch.device(device or "cpu").type != data.tensor.device.type:
        _refuse()
    return data.tensor.to(dtype or torch.get_default_dtype(), copy=True)


def _begins_with_one(data: Any) -> bool:
    return _begins_with_one(data[0]) if isinstance(data, list | tuple) and data else type(data) is Varying


class OnTheDevice(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._selections: list[Selection] = []

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if error is None and not all(selection.is_intact for selection in self._selections):
            raise Untraceable("it writes to a tensor that an `if` may have replaced")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and _begins_with_one(args):
            return _as_tensor(*args, **kwargs)
        if function is Tensor.__bool__ and getattr(args[0], "constant", None) is None:
            with self:
                answer = select(args[0], _asking_frame(), self._selections)
            if answer is not None:
                return answer
        return function(*args, **kwargs)


def _asking_frame() -> Any:
    """Returns the frame that made the call which a mode now handles."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame
