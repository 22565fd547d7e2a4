"""Inductor's code without Dynamo's checks, which the shape gate has already made."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..dispatch.tree import maker, outline_of, share_memory, tensors_in
from ..torch_compat.core import count_dispatch_modes, is_any_autocast_enabled, pytree
from .options import compiling_with

Way = Callable[[list[torch.Tensor]], Any]  # from the tensors in the inputs to the result


class _Learner:
    """Sees in one call through Dynamo which inputs its graph takes, and where the graph's outputs go."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._options = options
        self._calls = list[tuple[Any, Any, Any]]()
        self._function = function

    def _backend(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        from ..torch_compat.inductor import inductor

        with compiling_with(self._options) as options:
            code = inductor.compile(graph, examples, options)

        def noted(*taken: Any) -> Any:
            self._calls.append((code, taken, made := code(*taken)))
            return made

        return noted

    def first_call(self, inputs: Sequence[Any]) -> tuple[Any, Way | None]:
        from ..torch_compat.inductor import dynamo

        # One tensor may come twice now, and two the next time.
        distinct = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, inputs)
        settings: Any = {"dynamic": False, "fullgraph": True, "disable": dynamo.config.disable}
        with torch.no_grad():
            result = torch.compile(self._function, backend=self._backend, **settings)(*distinct)
        calls = self._calls
        self._calls = []
        if not calls:  # compiling is switched off, for now
            return result, None
        [(code, taken, made)] = calls
        given = tensors_in(distinct)
        places = {id(tensor): place for place, tensor in enumerate([*given, *made])}
        order = [list(map(id, given)).index(id(tensor)) for tensor in taken]
        make = maker(outline_of(result, places))
        return result, lambda tensors: make([*tensors, *code(*[tensors[place] for place in order])])


def tensors_for_compiled_code(inputs: Sequence[Any], mutates: bool) -> list[torch.Tensor] | None:
    """None if the call must run eagerly: in a trace or a mode, or with updates to inputs that overlap."""
    if torch.compiler.is_dynamo_compiling():
        return None
    if is_any_autocast_enabled() or count_dispatch_modes():
        return None
    tensors = tensors_in(inputs)
    return None if mutates and share_memory(tensors) else tensors


def compiled_directly(*, mutates: bool = False, options: dict[str, Any] | None = None) -> Callable[..., Any]:
    """`torch.compile`, for a function that is called at one signature, on tensors that need no gradient."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        ways = dict[int, Way | None]()
        lock = threading.Lock()
        learner = _Learner(function, options or {})

        @functools.wraps(function)
        def call(*inputs: Any) -> Any:
            if not (tensors := tensors_for_compiled_code(inputs, mutates)):
                return function(*inputs)
            if not (way := ways.get(device := tensors[0].get_device())):
                with lock:
                    if not (way := ways.get(device)):
                        result, ways[device] = learner.first_call(inputs)
                        return result
            return way(tensors)

        return call

    return decorate
