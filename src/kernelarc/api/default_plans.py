"""Gives the backend the calls that a search has no plan for, so that they get the default plan."""

from collections.abc import Callable
from typing import Any

import torch

from kernelarc.api.backend import backend, subjects
from kernelarc.runtime.torch_compat import amendments


class DefaultPlans:
    def __init__(self, function: Callable[..., Any], why: str) -> None:
        self.why = why  # its first call had no searched plan
        self.compiled = torch.compile(function, backend=backend)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        """Returns the result, and whether compiled code made all of it that Dynamo could trace."""
        compiled, eager = self._counts()
        with amendments.standing_in():
            returned = self.compiled(*args, **kwargs)
        compiled_after, eager_after = self._counts()
        return returned, compiled_after > compiled and eager_after == eager

    def _counts(self) -> tuple[int, int]:
        from kernelarc.api.backend.routes import EAGER  # which imports the search, and that imports this

        found = subjects.subjects_of(self.compiled)
        routes = [route for subject in found for graph in subject.graphs for route in graph.routes]
        compiled = sum(route.calls for route in routes if route.kind != EAGER)
        return compiled, sum(route.calls for route in routes) - compiled + sum(one.past_limit for one in found)
