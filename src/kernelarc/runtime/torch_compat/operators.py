"""Reads back what `torch.library.custom_op` has registered. A saved function may hold a copy of this code."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

_UNUSED_KEY = "TESTING_ONLY_GenericWrapper"  # no tensor has it
_PINS: list[torch.library.Library] = []


def custom_operators() -> dict[str, Any]:
    """Their present definitions, by names such as `library::operator`."""
    return dict(torch._library.custom_ops.OPDEFS)


def keep_handles_alive() -> None:
    """Call this before importing code that may register an operator again.

    Torch frees an operator that loses its last kernel, and the handles that exist then read freed memory.
    """
    for name in custom_operators():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, _UNUSED_KEY):
            namespace, _, operator = name.partition("::")
            _PINS.append(torch.library.Library(namespace, "FRAGMENT"))
            _PINS[-1].impl(operator, torch.library.fallthrough_kernel, _UNUSED_KEY)


def name_of(handle: Any) -> str | None:
    """The name of the operator that any of torch's three kinds of handle stands for."""
    if isinstance(handle, torch.library.CustomOpDef):
        return handle._qualname
    if isinstance(handle, torch._ops.OpOverload):
        return str(handle.name())
    return handle._qualified_op_name if is_packet(handle) else None


def is_packet(value: Any) -> bool:
    return isinstance(value, torch._ops.OpOverloadPacket)


def is_namespace(value: Any) -> bool:
    return isinstance(value, torch._ops._OpNamespace)


def home_of(definition: Any) -> tuple[str, str]:
    """The module and the qualified name of the function that was decorated."""
    return getattr(definition._init_fn, "__module__", ""), getattr(definition._init_fn, "__qualname__", "")


def declaration_of(definition: Any) -> dict[str, Any]:
    """Keyword arguments of `custom_op`."""
    arguments = definition._opoverload._schema.arguments
    mutated = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    return {"schema": definition._schema, "mutates_args": mutated, "tags": list(definition._tags)}


def kernels_of(definition: Any) -> dict[str | None, Callable[..., Any]]:
    """The user's functions by device type. Torch keeps each only in a wrapper's closure."""
    wrappers = definition._backend_fns.items()
    return {device: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"] for device, wrapper in wrappers}


def registrations_of(definition: Any) -> list[tuple[str, tuple[Any, ...], dict[str, Any]]]:
    """The calls of the definition's methods that complete it, each with its arguments."""
    calls: list[Any] = [("register_kernel", both, {}) for both in kernels_of(definition).items()]
    calls += [("register_torch_dispatch", both, {}) for both in definition._torch_dispatch_fns.items()]
    if definition._abstract_fn:
        calls.append(("register_fake", (definition._abstract_fn,), {}))
    if definition._backward_fn:
        calls.append(("register_autograd", (definition._backward_fn,), {"setup_context": definition._setup_context_fn}))
    if definition._vmap_fn:
        calls.append(("register_vmap", (definition._vmap_fn,), {}))
    casts = getattr(definition, "_autocast_dtype", None)
    if casts is None:  # torch 2.11 has an attribute for each device type
        casts = {device: getattr(definition, f"_autocast_{device}_dtype") for device in ("cpu", "cuda")}
    return calls + [("register_autocast", (device, dtype), {}) for device, dtype in casts.items() if dtype]
