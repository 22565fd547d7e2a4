"""Brings a saved function's custom operators into the process that loads it. The function holds a copy of this code.

An operator keeps its name, by which plans call it. Registering a name again would redirect the handles that exist, so
an operator that the process has already is only compared with the saved one.
"""

import hashlib
import importlib
import io
import pickle
from typing import Any

import torch

from kernelarc.runtime.torch_compat.operators import custom_operators, kernels_of


def find(name: str) -> Any:
    namespace, _, operator = name.partition("::")
    return getattr(getattr(torch.ops, namespace), operator)


def imported(name: str, module: str) -> Any:
    importlib.import_module(module)
    return find(name)


def fingerprint(definition: Any) -> str:
    """Tells operators apart by their kernels' code, wherever that was compiled."""
    described = []
    for device, kernel in kernels_of(definition).items():
        if code := getattr(kernel, "__code__", None):
            constants = [value for value in code.co_consts if isinstance(value, int | float | str)]
            described.append(repr((device, code.co_code, code.co_names, constants)))
    return hashlib.sha256("".join(sorted(described)).encode()).hexdigest()


def defined(name: str, declaration: list[tuple[str, Any]], registrations: bytes, kernels: str) -> Any:
    """`registrations` are unpickled once the operator is declared, since a gradient may call the operator itself."""
    if present := custom_operators().get(name):
        earlier = getattr(present, "saved_registrations", None)
        is_same = registrations == earlier if earlier else kernels == fingerprint(present)
        if not is_same:
            raise ImportError(f"this process has another operator named {name} than the one that was optimised")
        return find(name)

    def no_kernel(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{name} has no kernel for this device")

    definition: Any = torch.library.custom_op(name, no_kernel, **dict(declaration))
    definition.saved_registrations = registrations
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda _, saved: saved[1]})
    for method, args, kwargs in unpickler(io.BytesIO(registrations)).load():
        getattr(definition, method)(*args, **kwargs)
    return find(name)


def first(value: Any, *needed: Any) -> Any:
    """Unpickling a call of this loads what the value needs."""
    return value
