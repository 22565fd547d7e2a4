"""`torch.compile` of a module's function, for one shape."""

import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .options import apart_or_eagerly, safe_settings

_numbers = itertools.count()


def private_copy(module: ModuleType) -> Any:
    spec = importlib.util.spec_from_file_location(f"{module.__name__}_copy{next(_numbers)}", module.__file__)
    assert spec and spec.loader
    copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


def _in_a_frame_of_its_own(copy: Any) -> Callable[..., Any]:
    """The code of a decorator, such as `torch.no_grad()`, is the same in every copy."""
    function: Callable[..., Any] = copy.run
    if getattr(function, "__globals__", None) is vars(copy):
        return function

    def run(*inputs: Any) -> Any:
        return function(*inputs)

    run.__code__ = run.__code__.replace(co_name=f"run_{next(_numbers)}")
    return run


def compiled_copy(
    module: ModuleType, *, entry: str = "run", once: bool = False, mutates: bool = False, **settings: Any
) -> Callable[..., Any]:
    """Compiles `module.run` from a private copy of the module, on the first call.

    Dynamo keeps at most eight variants of a code object and then runs eagerly, and it caches modules by
    name. A copy has its own code objects and its own name.

    Dynamo bakes in the numbers that a function reads back from its tensors. With `once`, a later call with other
    numbers runs eagerly, and does not compile again. One that `mutates` an input goes to the module's own `entry`
    where inputs overlap.
    """

    @functools.cache
    def compiled() -> list[Any]:
        """What makes the next call comes first."""
        from ..torch_compat.inductor import dynamo

        copy = private_copy(module)
        own_way = getattr(copy, "compiled_run", None)  # of a reference whose `run` is more than the computation
        run = _in_a_frame_of_its_own(copy)
        safe = safe_settings(settings)
        function = own_way(**safe) if own_way else torch.compile(run, **safe)
        return [function, dynamo.run(run)] if once else [function]

    def call(*inputs: Any) -> Any:
        ways = compiled()
        result = ways[0](*inputs)
        del ways[:-1]
        return result

    return apart_or_eagerly(call, getattr(module, entry)) if mutates else call
