"""A campaign's result as a callable that stands in for the user's function."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .by_graph import ByGraph
from .interface import Interface
from .plans import Plans
from .tally import Compiler, Tally
from .torch_compat import frames
from .whole import WholeFunction, signature_of


class Runner(Protocol):
    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


def is_stand_in(value: Any) -> bool:
    """Whether it is a kernel, of this copy of the runtime or of another, or what a copied module has in its place."""
    return hasattr(value if isinstance(value, functools.partial) else type(value), "stands_in")


class Kernel:
    """Is called as the original is, and gives what the original would give now."""

    stands_in = True

    def __init__(
        self,
        original: Callable[..., Any],
        plans: Plans,
        interface: Interface,
        parent: Tally | None = None,
        compiler: Compiler | None = None,
    ) -> None:
        functools.update_wrapper(self, original, updated=())
        self.__signature__ = signature_of(original)
        if isinstance(original, torch.nn.Module):  # `torch.export` reads it
            self.__code__ = getattr(type(original).forward, "__code__", None)
        self.original = original
        self.plans = plans
        self.interface = interface
        self.compiler = compiler
        self.tally = Tally(parent)
        self.unbeaten_calls = 0  # of the original, if the search found nothing faster
        self.runners: dict[bool, Runner] = {}  # by whether it is its module's `forward`
        plans.updates = interface.updates

    @property
    def fallbacks(self) -> int:
        """The calls that ran eagerly, wholly or in part, for want of a plan."""
        return self.tally.fallbacks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_installed = self._is_installed()
        is_traced = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
        if is_traced:
            return self._own_code(is_installed)(*args, **kwargs)
        if not (self.plans.solution or self.plans.unusable):
            self.unbeaten_calls += 1
            return self._own_code(is_installed)(*args, **kwargs)
        if obstacle := self.plans.unusable or frames.obstacle_to_tracing():
            self.tally.count(obstacle)
            return self._own_code(is_installed)(*args, **kwargs)
        runner = self.runners.get(is_installed)
        if runner is None:
            runner = self.runners.setdefault(is_installed, self.new_runner(self._own_code(is_installed)))
        return runner.serve(args, kwargs)

    def new_runner(self, function: Callable[..., Any]) -> Runner:
        if self.interface.whole:
            return WholeFunction(function, self.plans, self.interface, self.tally)
        name = getattr(self.original, "__name__", type(self.original).__name__)
        return ByGraph(function, name, self.plans, self.interface, self.tally, self.compiler)

    def __reduce__(self) -> Any:
        """A copy of a model, for a moving average or a file, runs its own code."""
        if self._is_installed():
            own = (type(self.original).forward, self.original)  # type: ignore[attr-defined]
            return functools.partial, own, (own[0], own[1:], {}, {"stands_in": True})
        return functools.partial, (self.original,)

    def _is_installed(self) -> bool:
        return isinstance(self.original, torch.nn.Module) and self.original.__dict__.get("forward") is self

    def _own_code(self, is_installed: bool) -> Callable[..., Any]:
        return forward_of(self.original) if is_installed else self.original


def forward_of(module: Any) -> Callable[..., Any]:
    """Returns the `forward` of its class, as that is at each call."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    return forward
