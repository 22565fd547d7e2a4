"""PyTorch's own definitions of its operators in terms of simpler ones, from which Inductor starts too."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

importlib.import_module("torch._refs.linalg")  # which registers its own


def is_composite(operator: Any) -> bool:
    """Whether eager PyTorch itself runs it as calls of other operators."""
    keys = torch._C.DispatchKey
    has_kernel = operator.has_kernel_for_dispatch_key
    return bool(has_kernel(keys.CompositeImplicitAutograd) and not (has_kernel(keys.CPU) or has_kernel(keys.CUDA)))


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    return operator.decompose if is_composite(operator) else decomposition_table.get(operator)
