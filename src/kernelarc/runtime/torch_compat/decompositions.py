"""PyTorch's own definitions of its operators in terms of simpler ones, from which Inductor starts too."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

importlib.import_module("torch._refs.linalg")  # which registers its own


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose  # type: ignore[no-any-return]
    return decomposition_table.get(operator)
