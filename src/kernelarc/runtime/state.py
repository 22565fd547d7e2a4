"""What a callable reads besides its arguments: a module's weights and settings, a closure, globals."""

import collections
import dis
import functools
import operator
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .bridge import Place, Weights, holder_of

MAX_VALUES = 200_000
MAX_DEPTH = 100
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training"}


class TooMuchState(ValueError):
    pass


def is_stand_in(value: Any) -> bool:
    """A kernel, of this copy of the runtime or of another; or what a copied module has in its place."""
    return hasattr(value if isinstance(value, functools.partial) else type(value), "stands_in")


def is_own(module_name: str | None) -> bool:
    """The user's own code, which another process or machine may not be able to import."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    if module.__name__.partition(".")[0] in ("torch", "triton", "kernelarc"):
        return False
    file = vars(module).get("__file__")
    if not (isinstance(file, str) and file.endswith(".py")) or file.startswith(_INSTALLED):
        return False
    depth = module.__name__.count(".") + file.endswith("__init__.py")
    return not any(map(_holds_packages, Path(file).parents[depth : depth + 1]))


@functools.cache
def _holds_packages(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


class State:
    """Tensors become the weights, which are read anew for every call. All else is watched for change."""

    def __init__(self, function: Any, *, is_forward: bool = False) -> None:
        """A module's `forward` runs inside its hooks, so those are then no part of it."""
        self._unhooked = function if is_forward else None
        self._seen: set[int] = set()
        self._tensors: list[tuple[str, Place, torch.Tensor]] = []
        self.pinned: dict[int, torch.Tensor] = {}  # held where they cannot be replaced, as in a tuple
        self.settings: list[tuple[str, Any, Any, Any]] = []
        self.containers: list[tuple[str, Any]] = []
        self._visit(function, "", 0)

        names: dict[int, str] = {}
        self.places: list[tuple[str, Place]] = []
        for wish, place, tensor in self._tensors:
            if id(tensor) in self.pinned:
                self.settings.append((wish, holder_of(*place[:2]), place[2], tensor))
                continue
            if id(tensor) not in names:
                names[id(tensor)] = wish if wish not in names.values() else f"{wish}#{len(names)}"
            self.places.append((names[id(tensor)], place))
        self.weights = Weights(self.places)
        self._is_tied = len(self.places) > len(names)
        self._holders, self._keys, self._values = ([setting[at] for setting in self.settings] for at in (1, 2, 3))
        self._sized = [container for _, container in self.containers]
        self._sizes = list(map(len, self._sized))
        self._versions = self._pinned_versions()
        del self._tensors

    def _pinned_versions(self) -> list[int]:
        return [tensor._version for tensor in self.pinned.values() if not tensor.is_inference()]

    def current_weights(self) -> dict[str, torch.Tensor] | None:
        """None if anything else has changed."""
        try:
            if (
                not all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._values))
                and self.change()
            ):
                return None
            weights = self.weights.read()
        except (LookupError, ValueError):
            return None
        if list(map(len, self._sized)) != self._sizes or (self.pinned and self._pinned_versions() != self._versions):
            return None
        is_untied = self._is_tied and any(holder[key] is not weights[name] for name, holder, key in self.weights.slots)
        return None if is_untied else weights

    def change(self) -> str | None:
        """The name of a setting or container that is no longer as it was."""
        for name, holder, key, value in self.settings:
            try:
                if not is_same(holder[key], value):
                    return name
            except (LookupError, ValueError):
                return name
        sizes = zip(self.containers, self._sizes, strict=True)
        return next((name for (name, container), size in sizes if len(container) != size), None)

    def _note(self, owner: Any, part: str, key: Any, path: str, depth: int) -> None:
        holder = holder_of(owner, part)
        if isinstance(value := holder[key], torch.Tensor):
            self._tensors.append((path, (owner, part, key), value))
        else:
            self.settings.append((path, holder, key, value))
            self._visit(value, path, depth + 1)
        if len(self.settings) + len(self._tensors) > MAX_VALUES:
            raise TooMuchState(
                f"the function reaches over {MAX_VALUES} values, through {path}: pass what it needs as arguments"
            )

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise TooMuchState(f"the function reaches values nested over {MAX_DEPTH} deep, through {path[:100]}")
        if isinstance(value, torch.Tensor):
            self.pinned[id(value)] = value
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                self._visit(item, _joined(path, index), depth + 1)
        elif isinstance(value, types.MethodType):
            self._visit(value.__self__, path, depth + 1)
            self._visit((value.__func__,), path, depth)
        elif isinstance(value, functools.partial):
            self._visit(value.func, path, depth + 1)
            self._visit(value.keywords, path, depth + 1)
            self._visit(value.args, path, depth + 1)
        elif is_stand_in(value):
            self._visit(value.original, path, depth + 1)
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            if type(value) in (dict, collections.OrderedDict, list):  # reading any other kind could run code
                self._visit_container(value, path, depth)
            elif isinstance(value, types.FunctionType):
                self._visit_function(value, depth)
            elif not isinstance(value, type | types.ModuleType) and hasattr(value, "__dict__"):
                self._visit_object(value, path, depth)

    def _visit_container(self, container: dict[Any, Any] | list[Any], path: str, depth: int) -> None:
        self.containers.append((path, container))
        for key in container if isinstance(container, dict) else range(len(container)):
            self._note(container, "", key, _joined(path, key), depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        if not is_own(function.__module__):
            return
        for index, name in enumerate(function.__code__.co_freevars):
            try:
                holder_of(function, "__closure__")[index]
            except ValueError:  # not yet assigned
                continue
            self._note(function, "__closure__", index, name, depth)
        if is_own(function.__globals__.get("__name__")):  # a library's decorator takes on the name of what it wraps
            for name in dict.fromkeys(_global_names(function.__code__)):
                if name in function.__globals__:
                    self._note(function, "__globals__", name, name, depth)
        self._visit(
            (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()), function.__name__, depth
        )

    def _visit_object(self, instance: Any, path: str, depth: int) -> None:
        is_module = isinstance(instance, torch.nn.Module)
        own_classes = [kind for kind in type(instance).__mro__ if is_own(kind.__module__)]
        if is_module:
            for part in ("_parameters", "_buffers", "_modules"):
                self._visit_container(getattr(instance, part), path, depth)
        if is_module and instance is not self._unhooked:
            self.containers += [(_joined(path, hooks), getattr(instance, hooks)) for hooks in _HOOKS]
        if is_module or own_classes or isinstance(instance, types.SimpleNamespace):
            for name, value in vars(instance).items():
                if name == "forward" and is_stand_in(value):
                    continue
                # A recurrent module makes its weak references anew whenever its weights are replaced.
                if not (is_module and (name in _BOOKKEEPING or name.startswith("_flat_weight"))):
                    self._note(instance, "__dict__", name, _joined(path, name), depth)
        for member in (member for kind in own_classes for member in vars(kind).values()):
            if isinstance(member, types.FunctionType):
                self._visit(member, path, depth + 1)


def is_same(first: Any, second: Any) -> bool:
    is_value = type(first) is type(second) and isinstance(first, int | float | str | slice | torch.device)
    return first is second or (is_value and bool(first == second))


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)
