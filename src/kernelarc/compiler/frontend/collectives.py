"""Traces the collectives of `torch.distributed` as their functional operators, which name their group by a string."""

import inspect
from typing import Any

import torch.distributed
from torch.overrides import TorchFunctionMode

from kernelarc.compiler.ir import Untraceable
from kernelarc.runtime.torch_compat.tracing import functional_collectives


class AsOperators(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not str(getattr(func, "__module__", "")).startswith("torch.distributed"):
            return func(*args, **kwargs or {})
        remapped, reductions = functional_collectives()
        arguments = dict(inspect.signature(func).bind(*args, **kwargs or {}).arguments)
        if func not in remapped:
            raise Untraceable(f"it calls {func.__name__}, which has no functional form")
        if arguments.get("async_op"):
            raise Untraceable(f"it calls {func.__name__} with `async_op`")
        if "op" in arguments:
            arguments["op"] = reductions[arguments["op"]]
        arguments["group"] = arguments.get("group") or torch.distributed.group.WORLD
        remapped[func](**arguments)
        return None
