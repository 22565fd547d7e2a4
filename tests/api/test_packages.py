"""`result.export`: a package that stands in for a module or a function, wherever that runs."""

import copy
import functools
import importlib
import inspect
import itertools
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import kernelarc
from tests.support.planning import plan

pytestmark = pytest.mark.filterwarnings("ignore:KernelArc runs the original")
_numbers = itertools.count()
ALONE = """
import sys
sys.modules["kernelarc"] = sys.modules["cloudpickle"] = sys.modules["pydantic"] = None
import torch, shipped
torch.compiler.set_stance("force_eager")
layer, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), torch.randn(11, 8)
expected = torch.autograd.grad(layer(x).sum(), layer[0].weight)
y = shipped.apply(layer)(x)
assert "Plan" in y.grad_fn.name() and shipped.fallbacks() == 0
torch.testing.assert_close(torch.autograd.grad(y.sum(), layer[0].weight), expected)
"""


class Gated(nn.Module):
    def __init__(self, slope=0.5):
        super().__init__()
        self.gate = nn.Linear(8, 8)
        self.up = nn.Linear(8, 8)
        self.slope = slope

    def forward(self, x, scale=1.0):
        y = self.gate(x).sigmoid() * self.up(x) * self.slope * scale
        return y.T.max(0), {"y": y.T, "none": None}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def export(result):
        folder = result.export(tmp_path / f"shipped_{next(_numbers)}")
        importlib.invalidate_caches()
        return importlib.import_module(folder.name)

    with torch.no_grad():
        yield export


@functools.cache
def gated_result(device):
    planned = plan(Gated().to(device).eval(), (torch.randn(5, 8, device=device), 2.0), dynamic={"rows": (2, 40)})
    return planned.result({"merge_projections": {}})


def pair(package, device):
    original = Gated().to(device).eval()
    return package.apply(copy.deepcopy(original)), original


def test_it_needs_no_kernelarc(tmp_path):
    plan(nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(11, 8), trains=True).result().export(
        tmp_path / "shipped"
    )
    finished = subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_a_module_stays_what_it_was_and_falls_back_with_one_warning(imported, device):
    package = imported(gated_result(device))
    x = torch.randn(50, 8, device=device)
    module, original = pair(package, device)
    assert type(module) is Gated and list(module.state_dict()) == list(original.state_dict())
    assert inspect.signature(module.forward) == inspect.signature(original.forward)
    module.load_state_dict(state := Gated().state_dict()), original.load_state_dict(state)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows, fallbacks in ((7, 0), (50, 1), (41, 2), (40, 2)):
            torch.testing.assert_close(module(x[:rows], scale=2.0), original(x[:rows], 2.0))
            assert package.fallbacks() == fallbacks
        assert module.to("meta")(x[:7].to("meta"), 2.0)[1]["y"].is_meta and package.fallbacks() == 3
    assert len(caught) == 1
    module = package.apply(copy.deepcopy(original))
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        package.apply(copy.deepcopy(twin))(x[:7], 2.0)
        assert package.fallbacks() == 3
        twin.slope = 0
        assert not twin(x[:7], 2.0)[1]["y"].any() and module(x[:7], 2.0)[1]["y"].any()
    package.undo(module)
    assert "forward" not in vars(module)


def test_it_serves_only_what_it_was_made_for(imported, monkeypatch):
    package = imported(gated_result(torch.device("cpu")))
    x = torch.randn(7, 8)
    module = package.apply(Gated(slope=0.25))
    with pytest.warns(UserWarning, match="settings or arguments differ"):
        module(x, 2.0)
    torch.testing.assert_close(module.eval()(x, 2.0), Gated.forward(module, x, 2.0))
    assert package.fallbacks() == 2
    module.slope = 0.5
    torch.testing.assert_close(module(x, 2.0), Gated.forward(module, x, 2.0))
    assert package.fallbacks() == 2
    monkeypatch.setattr(Gated, "forward", lambda self, x, scale=1.0: x)
    assert package.apply(Gated().eval())(x, 2.0) is x


def test_another_compiler_traces_the_original(imported, device):
    package = imported(gated_result(device))
    module, original = pair(package, device)
    x = torch.randn(5, 8, device=device)
    compiled = torch.compile(lambda x: module(x + 1, scale=2.0)[1]["y"], fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), original(x + 1, 2.0)[1]["y"])
    assert "sigmoid" in str(torch.export.export(module, (x, 2.0)).graph)


def test_a_function_in_several_threads(imported):
    def blend(x, dtype):
        return (x.exp() + x.sum(-1, keepdim=True)).to(dtype)

    result = plan(blend, (torch.randn(5, 8), torch.float64), dynamic={"rows": (1, 30)}).result()
    faster = (package := imported(result)).apply(blend)
    inputs = [torch.randn(rows, 8) for rows in range(1, 41)]
    with (
        torch.compiler.set_stance("default", force_backend=lambda graph, *_, **__: graph),
        ThreadPoolExecutor(4) as pool,
    ):
        found = list(pool.map(lambda x: faster(x, torch.float64), inputs))
    torch.testing.assert_close(found, [blend(x, torch.float64) for x in inputs])
    assert package.fallbacks() == 10


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [{"inductor": {}}, {"cuda_graph": {}}])
def test_on_another_stream_and_under_capture(imported, recipe):
    x = torch.randn(5, 8, device="cuda")
    package = imported(plan(Gated().cuda().eval(), (x, 2.0)).result(recipe))
    module, original = pair(package, "cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.testing.assert_close(module(x, 2.0), original(x, 2.0))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = module(x, 2.0)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, original(x, 2.0))
    assert not package.fallbacks()


def test_what_a_module_s_call_adds_runs_once(imported):
    module = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    x = torch.randn(3, 8)
    package = imported(plan(module, x).result())
    module.register_forward_hook(lambda _, inputs, output: output + 1)
    hooked = imported(plan(module, x).result())
    expected = module(x)
    with torch.compiler.set_stance("force_eager"):
        for one in (package, hooked):
            torch.testing.assert_close(one.apply(module)(x), expected)
    assert (package.fallbacks(), hooked.fallbacks()) == (0, 1)


def test_it_replaces_an_earlier_export_and_nothing_else(tmp_path):
    result = gated_result(torch.device("cpu"))
    folder = result.export(str(tmp_path / "mes modèles" / "fast"))
    (folder / "NOTES").write_text("mine"), (folder / "plans_0/added.py").write_text("")
    result.export(folder)
    assert (folder / "NOTES").read_text() == "mine" and (folder / "plans_0/added.py").exists()
    assert [path.name for path in folder.parent.iterdir()] == ["fast"]
    (folder / "__init__.py").write_text("mine")
    for path, words in (
        (folder, "edited since"),
        (tmp_path / "a-b", "imported"),
        (folder / "NOTES/x", "write"),
    ):
        with pytest.raises(kernelarc.InputError, match=words):
            result.export(path)
    assert (folder / "__init__.py").read_text() == "mine"
