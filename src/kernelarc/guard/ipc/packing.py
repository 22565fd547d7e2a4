"""Nested values as JSON, with their tensors as raw bytes in an arena."""

from collections.abc import Callable
from typing import Any

import torch

from kernelarc.guard.fault import Fault
from kernelarc.runtime.torch_compat.core import pytree
from kernelarc.runtime.torch_compat.measuring import TensorBase

ALIGNMENT = 256
MAX_DEPTH = 32


class Unpackable(Exception):
    """A value that cannot travel as plain bytes."""


class TooLarge(Unpackable):
    pass


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def leaves(value: Any, path: str) -> dict[str, Any]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, item in items for name, leaf in leaves(item, f"{path}[{key!r}]").items()}
    return {path: value}


def settled(value: Any) -> Any:
    """In plain containers: a subclass of one could put its work off until it is read."""
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(settled, value))
    return value


def span(shape: Any, strides: Any) -> int:
    """The number of elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Every byte from the tensor's first element to its last."""
    return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,)).view(torch.uint8)


def packed_size(tree: Any) -> int:
    return sum(max(raw_bytes(tensor).numel(), tensor.nbytes) + ALIGNMENT for tensor in tensors(tree))


def dense_size(tree: Any) -> int:
    """As it is packed without its strides."""
    return sum(tensor.nbytes + ALIGNMENT for tensor in tensors(tree))


def pack(tree: Any, arena: torch.Tensor, *, keep_strides: bool, start: int = 0) -> Any:
    used = start

    def visit(value: Any, depth: int) -> Any:
        nonlocal used
        if depth > MAX_DEPTH:
            raise Unpackable(f"a value nested more than {MAX_DEPTH} deep")
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            # Not its own `detach`, which a candidate can replace with one that does the work.
            value = TensorBase.detach(value).resolve_conj().resolve_neg()
            value = value if keep_strides else value.contiguous()
            raw = raw_bytes(value)
            start = used
            if start + raw.numel() > arena.numel():
                raise TooLarge(f"a {value.dtype} tensor of shape {list(value.shape)}, larger than any expected")
            if (place := arena[start : start + raw.numel()]).data_ptr() != raw.data_ptr():
                place.copy_(raw)
            used += -(-raw.numel() // ALIGNMENT) * ALIGNMENT
            return {"tensor": [str(value.dtype).removeprefix("torch."), value.shape, value.stride(), start]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [visit(item, depth + 1) for item in value]}
        if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
            return {"dict": [[key, visit(item, depth + 1)] for key, item in value.items()]}
        if value is None or isinstance(value, bool | int | float | str):
            return {"value": value}
        raise Unpackable(f"a {type(value).__name__}, which is not a plain tensor, number, list, tuple or dict")

    return visit(tree, 0)


def in_place(raw: torch.Tensor) -> torch.Tensor:
    """For `unpack`: the same memory, as a storage of its own, so that no two tensors seem to alias."""
    return raw.new_empty(0).set_(raw.untyped_storage()[raw.storage_offset() : raw.storage_offset() + raw.numel()])


def unpack(packed: Any, arena: torch.Tensor, copy: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`copy` takes each tensor's bytes out of the arena. Raises Unpackable on a false description."""

    def visit(node: Any) -> Any:
        match node:
            case {"tensor": [name, shape, strides, start]} if isinstance(dtype := getattr(torch, name), torch.dtype):
                raw = copy(arena.narrow(0, start, span(shape, strides) * dtype.itemsize))
                # Not a view of the bytes: to Dynamo and autograd it must look like any other tensor.
                offset = raw.storage_offset() // dtype.itemsize
                return raw.new_empty(0, dtype=dtype).set_(raw.untyped_storage(), offset, shape, strides)
            case {"list": items}:
                return [visit(item) for item in items]
            case {"tuple": items}:
                return tuple(visit(item) for item in items)
            case {"dict": items}:
                return {key: visit(item) for key, item in items}
        return node["value"]

    try:
        return visit(packed)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise Unpackable(f"a false description of its tensors ({error})") from error


def by_name(returned: Any, names: list[str]) -> dict[str, Any]:
    """Outputs come by position, by name, or alone."""
    if isinstance(returned, dict) and set(names) <= set(returned):
        return {name: returned[name] for name in names}
    if isinstance(returned, list | tuple) and len(returned) == len(names):
        return dict(zip(names, returned, strict=True))
    if len(names) == 1:
        return {names[0]: returned}
    if not names and returned is None:
        return {}
    found = f"{len(returned)} values" if isinstance(returned, dict | list | tuple) else "one value"
    raise Fault("INCORRECT_SHAPE", f"it returned {found}, but the outputs are: {', '.join(names)}")
