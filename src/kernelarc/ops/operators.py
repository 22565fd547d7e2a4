"""A kernel as a `torch.library` operator, whose fake and gradient come from its definition in plain PyTorch."""

import functools
import inspect
import linecache
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelarc.ops.dispatch import needs_gradient
from kernelarc.runtime.torch_compat.core import pytree

_NAMESPACE = "kernelarc"
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    float: "float",
    float | None: "float?",
    float | Tensor | None: "float?",  # a tensor goes among the others
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
}


@dataclass(frozen=True)
class Generated:
    """A function that a move has written for a kernel, such as a Triton epilogue, and the same in plain PyTorch."""

    source: str
    name: str
    plain: Callable[..., Any] = field(repr=False, compare=False)


class _Launch(NamedTuple):
    """A kernel's function, and how it may be called."""

    function: Callable[..., Any]
    needs_gpu: bool
    overwrites: bool  # its first argument, which it returns


@dataclass(frozen=True)
class _Other:
    """Stands for one of the tensors that have no place of their own in a schema."""

    index: int


class _Settings(NamedTuple):
    """All of a call that a schema cannot hold."""

    launch: _Launch
    typed: list[str]  # the arguments that it gave in their places in the schema
    rest: dict[str, Any]


class Operator:
    """`torch.ops.kernelarc.NAME`: one computation, which several kernels may implement.

    The definition's tensors, numbers and strings make the schema. `others` holds the tensors in its remaining
    arguments, and `settings` names the kernel and the rest of its call.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Any],
        *,
        fake: Callable[..., Any] | None = None,
        usual: Callable[..., Any] | None = None,
        writes: tuple[str, ...] = (),
    ) -> None:
        """`definition` is annotated, and lays its results out as the kernels do. It needs a `fake` if it reads data.

        `usual` serves a call that names no kernel. Both take the definition's arguments, in its order.
        `writes` names the tensors that it updates in place. Autograd then follows the definition, not the kernel.
        """
        if hasattr(getattr(torch.ops, _NAMESPACE), name):  # torch would redirect the first to the second
            raise ValueError(f"there is an operator named {name!r} already: give this one another name")
        self.name = name
        self.definition = definition
        self.writes = writes
        self._fake = fake
        self._usual = usual
        self._settings: dict[str, _Settings] = {}
        hints = typing.get_type_hints(definition)
        if "return" not in hints:
            raise TypeError(f"the definition of {name!r} needs a return annotation, such as `-> Tensor`")
        self._defaults = {key: one.default for key, one in inspect.signature(definition).parameters.items()}
        self._types = {key: _SCHEMA_TYPES[hints[key]] for key in self._defaults if hints.get(key) in _SCHEMA_TYPES}
        # A list of tensors slows each call that autograd follows, so a schema has one only if it must.
        self._has_others = any(key not in self._types or hints[key] == float | Tensor | None for key in self._defaults)
        kinds = self._types | {key: f"Tensor(a{index}!)" for index, key in enumerate(writes)}
        parameters = [f"{kind} {key}" for key, kind in kinds.items()]
        if self._has_others:
            parameters.append("Tensor[] others")
        schema = f'({", ".join(parameters)}, str settings="") -> {_returned(hints["return"])}'
        self._registered = torch.library.custom_op(
            f"{_NAMESPACE}::{name}", self._run, mutates_args=writes, schema=schema
        )
        self._registered.register_fake(self._run_fake)
        if not writes:
            self._registered.register_autograd(self.backward, setup_context=self.remember)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls it with no kernel named, on those of the definition's arguments that have a place in the schema."""
        arguments = {**self._defaults, **dict(zip(self._defaults, args, strict=False)), **kwargs}
        values = [arguments[name] for name in self._types]
        return self._registered(*values, []) if self._has_others else self._registered(*values)

    def through(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], **ways: bool) -> Any:
        """Calls it with a kernel's own arguments. Those that the definition lacks are knobs."""
        launch = _Launch(function, **ways)
        rest = dict(inspect.signature(launch.function).bind(*args, **kwargs).arguments)
        if self.writes and needs_gradient(*(leaf for leaf in pytree.tree_leaves(rest) if isinstance(leaf, Tensor))):
            return self._as_defined(rest)
        typed = {name: rest.pop(name) for name in self._types if name in rest and self._has_place(name, rest[name])}
        others: list[Tensor] = []

        def set_aside(tensor: Tensor) -> _Other:
            others.append(tensor)
            return _Other(len(others) - 1)

        for name in rest:
            count = len(others)
            rest[name] = pytree.tree_map_only(Tensor, set_aside, rest[name])
            if len(others) > count and name not in self._defaults:
                raise TypeError(f"the definition of {self.name!r} lacks its kernel's tensor {name!r}")
        key = f"{launch.function.__module__}.{launch.function.__name__}{(*launch[1:], list(typed), rest)!r}"
        self._settings.setdefault(key, _Settings(launch, list(typed), rest))
        values = [typed.get(name, self._default(name)) for name in self._types]
        return self._registered(*values, others, key) if self._has_others else self._registered(*values, key)

    def plainly(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs the definition on a kernel's own arguments."""
        return self._as_defined(inspect.signature(function).bind(*args, **kwargs).arguments)

    def _has_place(self, name: str, given: Any) -> bool:
        return not isinstance(given, Tensor) or self._types[name].startswith("Tensor")

    def _default(self, name: str) -> Any:
        default = self._defaults[name]
        return None if default is inspect.Parameter.empty else default

    def _unpacked(self, inputs: Sequence[Any]) -> tuple[_Launch | None, dict[str, Any]]:
        """Returns the kernel that a call names, and its arguments. The dispatcher leaves trailing defaults out."""
        given = dict(zip(self._types, inputs, strict=False))
        tail = inputs[len(self._types) :]
        if not (tail and isinstance(tail[-1], str) and tail[-1]):
            return None, given
        launch, typed, rest = self._settings[tail[-1]]
        rest = pytree.tree_map_only(_Other, lambda other: tail[0][other.index], rest)
        return launch, {name: given[name] for name in typed} | rest

    def is_given_only(self, inputs: Sequence[Any], *names: str) -> bool:
        """Whether a call names no kernel, and leaves all arguments but these at their defaults."""
        launch, arguments = self._unpacked(inputs)
        rest = {name: given for name, given in arguments.items() if name not in names}
        has_tensors = any(isinstance(given, Tensor) for given in rest.values())
        return not (launch or has_tensors) and rest.items() <= self._defaults.items()

    def _in_order(self, arguments: dict[str, Any]) -> list[Any]:
        return [arguments.get(name, default) for name, default in self._defaults.items()]

    def _as_defined(self, arguments: dict[str, Any]) -> Any:
        known = {name: given for name, given in arguments.items() if name in self._defaults}
        return self.definition(**pytree.tree_map_only(Generated, lambda function: function.plain, known))

    def _run(self, *inputs: Any) -> Any:
        launch, arguments = self._unpacked(inputs)
        if launch is None:
            return self._usual(*self._in_order(arguments)) if self._usual else self._as_defined(arguments)
        first = next(leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor))
        if launch.needs_gpu and not first.is_cuda:
            return self._as_defined(arguments)
        signature = inspect.signature(launch.function)
        arguments = pytree.tree_map_only(Generated, loaded, arguments)
        if launch.overwrites:
            name = next(iter(signature.parameters))
            arguments[name] = arguments[name].clone()
        call = inspect.BoundArguments(signature, arguments)
        return launch.function(*call.args, **call.kwargs)

    def _run_fake(self, *inputs: Any) -> Any:
        arguments = self._unpacked(inputs)[1]
        return self._fake(*self._in_order(arguments)) if self._fake else self._as_defined(arguments)

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Saves what `backward` needs. An operator with a quicker gradient overrides both."""
        leaves, ctx.structure = pytree.tree_flatten(inputs)
        ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))

    def backward(self, ctx: Any, *cotangents: Any) -> Any:
        """Differentiates the definition."""
        is_differentiated_again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Through views, since one tensor may be several of the arguments.
            pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
            leaves = [constant if tensor is None else tensor.view_as(tensor) for tensor, constant in pairs]
            inputs = pytree.tree_unflatten(leaves, ctx.structure)
            results = pytree.tree_leaves(self._as_defined(self._unpacked(inputs)[1]))
        wanted = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        carried = [pair for pair in zip(results, pytree.tree_leaves(cotangents), strict=True) if pair[0].requires_grad]
        outputs, weights = zip(*carried, strict=True)
        found = torch.autograd.grad(outputs, wanted, weights, create_graph=is_differentiated_again, allow_unused=True)
        gradients = dict(zip(map(id, wanted), found, strict=True))
        return pytree.tree_map(lambda leaf: gradients.get(id(leaf)), inputs[: len(ctx.needs_input_grad)])


def _returned(annotation: Any) -> str:
    if typing.get_origin(annotation) is tuple:
        return f"({', '.join('Tensor' for _ in typing.get_args(annotation))})"
    return "Tensor" if annotation is Tensor else "Tensor[]"


@functools.cache
def loaded(function: Generated) -> Any:
    """Triton reads a function's source, which `linecache` has in the place of a file."""
    path = f"<{function.name} {hash(function.source):x}>"
    linecache.cache[path] = (len(function.source), None, function.source.splitlines(keepends=True), path)
    names = {"__name__": __name__}
    exec(compile(function.source, path, "exec"), names)
    return names[function.name]
