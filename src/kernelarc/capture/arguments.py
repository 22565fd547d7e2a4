"""The user's examples: as calls, as copies, and as pytrees that can travel to another process."""

import copy
import enum
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelarc.problem.errors import InputError
from kernelarc.problem.examples import MAX_DEPTH, first_unusual
from kernelarc.runtime.dispatch.tree import strided_copy
from kernelarc.runtime.whole import signature_of

MAX_EXAMPLES = 64
MAX_PARTS = 20_000
_CONSTANTS = (torch.dtype, torch.device, torch.memory_format, enum.Enum, slice)
_OPAQUE = (torch.Tensor, torch.nn.Module, type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Calls(list[Call]):
    """Examples that were recorded, and so have both kinds of argument."""


def is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or inspect.isroutine(value)


def as_call(example: Any) -> Call:
    if isinstance(example, Mapping):
        return Call((), dict(example))
    return Call(tuple(example) if isinstance(example, list | tuple) else (example,), {})


def read_examples(function: Callable[..., Any], given: Any) -> list[Call]:
    """A list is several examples, unless it makes sense only as the arguments of one."""
    signature = signature_of(function)

    def mismatch(example: Any) -> str:
        args, kwargs = as_call(example)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            return str(error)
        return ""

    is_several = isinstance(given, list) and (
        all(isinstance(item, tuple | Mapping) for item in given) or (mismatch(given) and not any(map(mismatch, given)))
    )
    examples = given if is_several else [given]
    if not 0 < len(examples) <= MAX_EXAMPLES:
        raise InputError(f"example_inputs holds {len(examples)} examples, and there must be 1 to {MAX_EXAMPLES}")
    for index, example in enumerate(examples):
        if cause := mismatch(example):
            raise InputError(f"example {index} does not fit the function: {cause}")
    return list(map(as_call, examples))


def _parts_of(value: Any) -> list[tuple[str, Any]]:
    """Returns each part of a container or an object, after the source that gets it, such as `[0]` or `.keys`."""
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    attributes = {} if isinstance(value, _OPAQUE) else getattr(value, "__dict__", {})
    return [(f".{name}", item) for name, item in attributes.items()]


def located(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor in an argument after its path, also those in an object such as a KV cache."""
    seen: set[int] = set()

    def walk(part: Any, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(part, torch.Tensor):
            yield path, part
        elif id(part) not in seen and (parts := _parts_of(part)):
            if depth > MAX_DEPTH + 2:  # a call and its arguments are two more
                raise InputError(f"an argument holds a pytree more than {MAX_DEPTH} deep")
            if not isinstance(part, tuple):
                seen.add(id(part))
            if len(seen) > MAX_PARTS:
                raise InputError(f"an argument has over {MAX_PARTS} parts")
            for step, item in parts:
                yield from walk(item, path + step, depth + 1)

    return walk(value, "", 0)


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in located(value)]


def copied(value: Any, change: Callable[[torch.Tensor], Any], *, keeps_aliases: bool = True) -> Any:
    """Returns a copy of each container and object, with `change` of each tensor."""
    made: dict[int, Any] = {}

    def walk(part: Any) -> Any:
        if id(part) in made:
            return made[id(part)]
        if isinstance(part, torch.Tensor):
            return made.setdefault(id(part), change(part)) if keeps_aliases else change(part)
        if isinstance(part, tuple):
            return getattr(type(part), "_make", type(part))(list(map(walk, part)))
        if not (isinstance(part, list | dict) or _parts_of(part)):
            return part
        twin = made[id(part)] = copy.copy(part)
        holder: Any = twin if isinstance(twin, list | dict) else vars(twin)
        for key in range(len(holder)) if isinstance(holder, list) else list(holder):
            holder[key] = walk(holder[key])
        return twin

    return walk(value)


def fresh(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy with the same strides, which needs a gradient if this one does."""
    if first_unusual(tensor):
        return tensor
    with torch.inference_mode(False):
        made = strided_copy(tensor.detach()).requires_grad_(tensor.requires_grad)
        return torch.nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else made


def has_aliases(call: Call) -> bool:
    tensors = tensors_of(call)
    return len(set(map(id, tensors))) < len(tensors)


def by_name(signature: inspect.Signature, call: Call, names: Sequence[str]) -> dict[str, Any]:
    bound = signature.bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return {name: bound.arguments[name] for name in names}


def as_pytrees(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each object as a dict of its tensors by path, and None where a tensor comes a second time."""
    seen: set[int] = set()

    def once(tensor: torch.Tensor) -> torch.Tensor | None:
        is_repeated = id(tensor) in seen
        seen.add(id(tensor))
        return None if is_repeated else tensor

    def plain(value: Any) -> Any:
        if is_constant(value):
            return repr(value)
        return copied(dict(located(value)) if first_unusual(value) else value, once, keeps_aliases=False)

    return {name: plain(value) for name, value in arguments.items()}


def device_of(*trees: Any) -> torch.device:
    devices = {tensor.device for tree in trees for tensor in tensors_of(tree)}
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices))) or "no device"
        raise InputError(f"the examples and weights must all be on the CPU or on one GPU, and are on {found}")
    return devices.pop()


def passing(signature: inspect.Signature, expressions: Mapping[str, str]) -> str:
    """Returns the arguments of a call as source, from an expression for each parameter that is given."""
    words = []
    by_position = True
    for name, parameter in signature.parameters.items():
        if name not in expressions:
            by_position = False
        elif parameter.kind == parameter.VAR_POSITIONAL:
            words.append(f"*{expressions[name]}")
        elif parameter.kind == parameter.VAR_KEYWORD:
            words.append(f"**{expressions[name]}")
        elif by_position and parameter.kind != parameter.KEYWORD_ONLY:
            words.append(expressions[name])
        else:
            words.append(f"{name}={expressions[name]}")
    return ", ".join(words)
