"""Helpers for tests of the backend."""

import torch

import kernelarc
from kernelarc.api.backend import backend


def compiled(function, **settings):
    return torch.compile(function, backend=backend, **settings)


def taken(model):
    """Each route's kind, with its calls."""
    return [(route.kind, route.calls) for graph in kernelarc.explain(model).graphs for route in graph.routes]
