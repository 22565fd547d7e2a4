import types

import pytest
import torch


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


@pytest.fixture
def graphs(monkeypatch):
    """Those that Inductor would get. AOTAutograd alone compiles them."""
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    seen = []

    def compile_graph(graph, inputs, *_):
        seen.append(graph)
        return aot_eager(graph, inputs)

    monkeypatch.setattr(torch._inductor, "compile", compile_graph)
    monkeypatch.setattr("kernelarc.api.backend.training.passes.compile_by_pass", compile_graph)  # on a GPU
    return seen
