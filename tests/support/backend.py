"""Helpers for tests of the backend."""

import argparse

import torch
from torch import nn

import kernelarc
from kernelarc.api.backend import backend


class Block(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.settings = argparse.Namespace(scale=1.0, token="made-up-value")
        self.inner = nn.Linear(8, 8)

    def finish(self, x):
        return x.tanh()

    def forward(self, x):
        return self.finish(self.inner(x) * self.gain * self.settings.scale) + x


def compiled(function, **settings):
    return torch.compile(function, backend=backend, **settings)


def taken(model):
    """Each route's kind, with its calls."""
    return [(route.kind, route.calls) for graph in kernelarc.explain(model).graphs for route in graph.routes]
