"""One call of the user's code, watched: what it asks of torch, and what it does with its arguments."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from kernelarc.capture import objects
from kernelarc.capture.calls import Arguments, is_constant
from kernelarc.runtime.binder import signature_of
from kernelarc.runtime.gradients import tensors_in
from kernelarc.runtime.objects import holder
from kernelarc.runtime.torch_compat.core import pytree


class Observation(NamedTuple):
    returned: Any
    uses: dict[str, objects.Use]  # by argument with state
    work: str  # equal for two calls that do the same to their arguments and weights


class _Listener(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names
        self._held: list[Any] = []  # so that no id is used twice
        self.read: set[int] = set()
        self.work = hashlib.sha256()

    def _described(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return repr(value)
        self.read.add(id(value))
        return self._names.get(id(value), f"another, {id(value)}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = list(map(self._described, pytree.tree_leaves((args, kwargs))))
        result = func(*args, **kwargs or {})
        for tensor in (leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            self._names.setdefault(id(tensor), str(len(self._held)))
            self._held.append(tensor)
        self.work.update(repr((getattr(func, "__name__", ""), operands, list(kwargs or ()))).encode())
        return result


def by_parameter(function: Callable[..., Any], arguments: Arguments) -> dict[str, Any]:
    return dict(signature_of(function).bind(*arguments[0], **arguments[1]).arguments)


def observe(
    function: Callable[..., Any], arguments: Arguments, weights: dict[str, torch.Tensor], call: Any = None
) -> Observation:
    """`call` takes the place of `function`, where that would run hooks."""
    given = by_parameter(function, arguments)
    stateful = {name: value for name, value in given.items() if objects.is_stateful(value) and not is_constant(value)}
    before = {name: objects.parts(name, value) for name, value in stateful.items()}
    named = [(name, value) for name, value in given.items() if name not in stateful] + [("the weights", weights)]
    for name, parts in before.items():
        named += [(f"{name} {objects.role(path)}", value) for path, value in parts.items() if holder(value) is None]
    names = {id(tensor): path for name, value in named for path, tensor in tensors_in({name: value}).items()}
    with _Listener(names) as listener:
        returned = (call or function)(*arguments[0], **arguments[1])
    uses = {name: objects.use_of(name, stateful[name], before[name], listener.read) for name in stateful}
    return Observation(returned, uses, listener.work.hexdigest())
