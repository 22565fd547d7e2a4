"""Fixtures and helpers for tests of the backend."""

import types

import pytest
import torch

import kernelarc
from kernelarc.api.backend import backend


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def inductor(monkeypatch):
    """Runs each graph as it is. The next compilations get the `scripts`, each a function of the right outputs."""
    seen = types.SimpleNamespace(options=[], scripts=[])

    def compile_fx(graph, inputs, config_patches=None, **_):
        seen.options.append(config_patches)
        script = seen.scripts.pop(0) if seen.scripts else lambda outputs: outputs
        return lambda *given: script(graph(*given))

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    return seen


def compiled(function, **settings):
    return torch.compile(function, backend=backend, **settings)


def taken(model):
    """Each route's kind, with its calls."""
    return [(route.kind, route.calls) for graph in kernelarc.explain(model).graphs for route in graph.routes]
