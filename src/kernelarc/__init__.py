"""KernelArc makes GPU code faster by itself. The names below and the `kernelarc` command are its public surface."""

import importlib
from typing import TYPE_CHECKING, Any

from kernelarc.problem.errors import InputError, MachineError

if TYPE_CHECKING:
    from kernelarc import ops
    from kernelarc.api.explaining import explain
    from kernelarc.api.integrations.accelerate import register_with_accelerate
    from kernelarc.api.integrations.transformers import decode as decode  # not in `__all__`: it needs transformers
    from kernelarc.api.loading import load
    from kernelarc.api.model import optimize_model
    from kernelarc.api.search import optimize

__all__ = [
    "InputError",
    "MachineError",
    "explain",
    "load",
    "ops",
    "optimize",
    "optimize_model",
    "register_with_accelerate",
]
__version__ = "0.1.0"
_HOMES = {
    "decode": "api.integrations.transformers",
    "explain": "api.explaining",
    "load": "api.loading",
    "optimize": "api.search",
    "optimize_model": "api.model",
    "register_with_accelerate": "api.integrations.accelerate",
}


def __getattr__(name: str) -> Any:
    """These import torch, which most commands can do without."""
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
