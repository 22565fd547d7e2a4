"""`kernelarc.optimize` and `kernelarc.load`. Only the first test runs a campaign: the others take its steps apart."""

import collections
import copy
import dataclasses
import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kernelarc
from kernelarc.capture.capture import Capture
from kernelarc.problem import examples
from kernelarc.problem.model import Tolerance
from kernelarc.store.folder import read_campaign
from tests.support import helpers
from tests.support.planning import plan

pytestmark = pytest.mark.filterwarnings("ignore:KernelArc runs the original")
GAIN = 2.0
Pair = collections.namedtuple("Pair", "total largest")

SCRIPT = """
import json
import torch, kernelarc
from helper import activation

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 8)

    def forward(self, ids, scale=1.0):
        x = self.embed(ids)
        for _ in range(60):  # a traced plan leaves this out, and so wins on any machine
            torch.ones(256, 256).exp()
        return {"y": self.out(activation(x)) * scale}

torch.manual_seed(0)
net, ids = Net().to(DEVICE), torch.randint(50, (4, 6)).to(DEVICE)
random_state = torch.get_rng_state()
result = kernelarc.optimize(net, {"ids": ids, "scale": 0.5}, candidates=2, budget="10m", atol=1e-4)
assert torch.equal(random_state, torch.get_rng_state()) and min(result.peak_memory.values()) >= 50 * 16 * 4
gradients = (torch.autograd.grad(call(ids, 0.5)["y"].square().sum(), net.embed.weight) for call in (result.kernel, net))
torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
with torch.no_grad():
    torch.save((ids, net(ids, 0.5)), "expected.pt")
    net.out.weight.mul_(3)
    torch.testing.assert_close(result.kernel(ids, 0.5), net(ids, 0.5), atol=1e-3, rtol=1e-3)
print(json.dumps([str(result.folder), result.speedup, result.kernel.fallbacks]))
"""
LATER = """
import sys, torch, kernelarc
kernel, (ids, expected) = kernelarc.load(sys.argv[1]), torch.load(sys.argv[2])
with torch.no_grad():
    torch.testing.assert_close(kernel(ids, scale=0.5), expected, atol=1e-3, rtol=1e-3)
    assert kernel.fallbacks == 0
torch.testing.assert_close(kernel(ids[:2], scale=0.5)["y"], expected["y"][:2], atol=1e-3, rtol=1e-3)
assert kernel.fallbacks == 1
"""


def python(*arguments, cwd):
    finished = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_a_script_s_module_is_optimised_and_loads_where_the_script_is_not(device, tmp_path, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # a minute of C++, for both passes
    (home := tmp_path / "mes modèles").mkdir()
    (home / "helper.py").write_text("import torch\nSLOPE = 0.1\ndef activation(x):\n    return x.relu() + SLOPE * x")
    (home / "main.py").write_text(f"DEVICE = {str(device)!r}\n{SCRIPT}")
    folder, speedup, fallbacks = json.loads(python("main.py", cwd=home))
    assert speedup["eager"] > 1 and speedup["torch_compile"] and fallbacks == 0
    with read_campaign(Path(folder), writes=True) as store:
        store.save_setting("device", None)  # as `kernelarc optimize FOLDER` leaves it
    python("-c", LATER, folder, home / "expected.pt", cwd=tmp_path)
    done = helpers.kernelarc("export", folder, "--format", "package", "-o", tmp_path / "fast")
    assert done.returncode == 0 and (tmp_path / "fast/plans_0/solution.py").is_file(), done.stderr


@pytest.fixture
def planned():
    """A kernel whose plans are the traced function, with one move that always applies."""

    def make(function, example_inputs, **options):
        kernel = (steps := plan(function, example_inputs, **options)).kernel()
        kernel.reference = steps.reference
        return kernel

    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield make


def assert_agrees(kernel, *args, planned=True, **kwargs):
    before = kernel.fallbacks
    found = kernel(*args, **kwargs)
    expected = kernel.original(*args, **kwargs)
    assert type(found) is type(expected) and kernel.fallbacks == before + (not planned)
    torch.testing.assert_close(*(vars(item) if dataclasses.is_dataclass(item) else item for item in (found, expected)))


def test_every_kind_of_argument(planned):
    def function(x, /, nest, *rest, mask=None, dtype=torch.float32, unused=3, **more):
        total = x.sum(-1, dtype=dtype) + nest["a"][0] * nest["b"] + sum(rest) + sum(more.values()) + unused
        return total if mask is None else total * mask

    def square(x, scale=1, *, mask=None, dtype=None):
        return (x * scale).sum(-1, dtype=dtype) * (1 if mask is None else mask)

    x, row, mask = torch.randn(6, 4).T, torch.randn(4), torch.tensor([True, False, True, True])
    kernel = planned(function, (x, {"a": [row], "b": 2}, row, torch.arange(4)))
    assert_agrees(kernel, x, {"a": [row], "b": 2}, row, torch.arange(4))
    assert_agrees(kernel, x, {"a": [row], "b": 2}, row, torch.arange(4), extra=row, planned=False)
    assert_agrees(kernel, x, {"a": [row], "b": 3}, row, torch.arange(4), planned=False)
    assert_agrees(kernel, x.contiguous(), {"a": [row], "b": 2}, row, torch.arange(4), planned=False)

    kernel = planned(square, [{"x": x, "dtype": torch.float64}, {"x": x, "mask": mask, "dtype": torch.float64}])
    assert_agrees(kernel, x, dtype=torch.float64)
    assert_agrees(kernel, x, 1, mask=mask, dtype=torch.float64)
    for changed in ({}, {"dtype": torch.float64, "scale": 1.0}, {"dtype": torch.float16}):
        assert_agrees(kernel, x, **changed, planned=False)
    with pytest.raises(TypeError, match="unexpected keyword"):
        kernel(x, other=1)


def test_a_list_is_one_example_or_several(planned):
    a = torch.randn(3)
    b = torch.randn(5)
    assert_agrees(planned(lambda x, y: x[:, None] * y, [a, b]), a, b)
    kernel = planned(lambda x: x.exp() + 1, [a, b])
    assert_agrees(kernel, a)
    assert_agrees(kernel, b)
    assert_agrees(planned(torch.softmax, (a, 0)), a, 0)


@dataclasses.dataclass
class Report:
    mean: torch.Tensor
    parts: dict


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Pair(x.sum(), x.amax(0)),
        lambda x: (x + 1).max(0),
        lambda x: Report(x.mean(), {"rows": [x * 2, None]}),
        lambda x: (x * 2,),
        lambda x: {"output": x * 2, "more": (x + 1, [x - 1])},
    ],
)
def test_what_it_returns_keeps_its_type(planned, function):
    assert_agrees(planned(function, x := torch.randn(3, 4)), x)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(4, 4)
        self.second = torch.nn.Linear(4, 4)
        self.second.weight, self.shift, self.power, self.table = self.first.weight, torch.randn(4), 2, None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        return self.second(self.first(x) ** self.power) * GAIN + self.shift + self.table


def test_it_follows_weights_and_notices_every_other_change(planned):
    x = torch.randn(3, 4)
    module = Tied()
    kernel = planned(module, x)
    module.first.weight.mul_(2)
    module.shift, module.second.bias = torch.randn(4), torch.nn.Parameter(torch.randn(4))
    assert_agrees(kernel, x)
    for owner, name, value in (
        (module, "power", 3),
        (module, "first", torch.nn.Identity()),
        (sys.modules[__name__], "GAIN", 3.0),
    ):
        before = getattr(owner, name)
        setattr(owner, name, value)
        assert_agrees(kernel, x, planned=False)
        setattr(owner, name, before)
        assert_agrees(kernel, x)
    with module.first.register_forward_hook(lambda _, inputs, output: output + 1):
        assert_agrees(kernel, x, planned=False)
    with torch.autocast("cpu"):
        assert_agrees(kernel, x, planned=False)
    with torch.enable_grad():
        kernel(x).sum().backward()
    assert module.first.weight.grad is not None
    module.second.weight = torch.nn.Parameter(torch.randn(4, 4))
    assert_agrees(kernel, x, planned=False)
    expected = module(x[:2])
    module.forward = kernel
    assert torch.equal(module(x[:2]), expected)


def test_closures_methods_and_partials_follow_their_tensors(planned):
    x, weight, module, constants = torch.randn(3, 80), torch.randn(80, 80), torch.nn.Linear(80, 2), (torch.ones(80),)

    def project(x):
        return module(x @ weight + constants[0])

    kernels = [planned(project, x), planned(module.forward, x), planned(functools.partial(torch.mm, mat2=weight), x)]
    weight.mul_(2), module.bias.add_(1)
    for kernel in kernels:
        assert_agrees(kernel, x)
    weight = torch.randn(80, 80)
    assert_agrees(kernels[0], x)
    constants[0].mul_(2)
    assert_agrees(kernels[0], x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(8, 4, 2),
        lambda: torch.nn.TransformerEncoderLayer(8, 2, 16).eval(),
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(3, 2, 3)),
    ],
)
def test_torch_s_own_modules(planned, make):
    kernel = planned(module := make(), x := torch.randn(5, 3, 8))
    module.load_state_dict(make().state_dict())
    assert_agrees(kernel, x)


def test_capturing_changes_nothing_and_the_kernel_updates_what_the_original_would(planned):
    x = torch.randn(8, 4)
    norm = torch.nn.BatchNorm1d(4)
    twin = torch.nn.BatchNorm1d(4)
    kernel = planned(norm, x)
    assert not norm.running_mean.any()
    torch.testing.assert_close((kernel(x), norm.state_dict()), (twin(x), twin.state_dict()))
    assert kernel.fallbacks == 0


class Part:
    def __init__(self):
        self.rows = None
        self.steps = torch.zeros(())


class Memory:
    """As the caches of language models are: one part for each layer, filled in on first use."""

    def __init__(self):
        self.parts = [Part() for _ in range(3)]
        self.decay = 0.5

    def add(self, row, layer):
        part = self.parts[layer]
        if part.rows is None:
            part.rows = row[:0]
            part.dtype = row.dtype
        part.rows = torch.cat([part.rows * self.decay, row.to(part.dtype)])
        return part.rows * part.steps.add_(1)


def test_an_argument_with_state_is_made_anew_for_the_guard_and_updated_by_the_kernel(planned):
    def step(x, memory=None):
        return (x if memory is None else memory.add(x, 1)).sum(0).exp()

    x, empty, used = torch.randn(1, 4), Memory(), Memory()
    used.add(x, 1), used.add(x, 1), used.add(x, 0)
    kernel = planned(
        step,
        [(x, empty), (x, copy.deepcopy(used)), (x,)],
        dynamic={"n": (1, 9)},
        axes={"memory['.parts[1].rows']": {0: "n"}},
    )
    assert empty.parts[1].rows is None and not empty.parts[1].steps
    inputs = kernel.reference.draw(workload := kernel.reference.problem.workloads[1])
    torch.testing.assert_close(*(kernel.reference.run(workload, inputs)[0][0] for _ in range(2)))
    mine = Memory()
    theirs = Memory()
    for row in torch.randn(6, 1, 4):
        torch.testing.assert_close(kernel(row, mine), step(row, theirs))
        torch.testing.assert_close(
            (mine.parts[1].rows, mine.parts[1].steps), (theirs.parts[1].rows, theirs.parts[1].steps)
        )
    assert_agrees(kernel, x)
    assert not kernel.fallbacks and mine.parts[1].dtype == x.dtype and mine.parts[0].rows is None
    mine.decay = theirs.decay = 0.25
    torch.testing.assert_close(kernel(x, mine), step(x, theirs))
    assert kernel.fallbacks == 1


def test_a_start_may_take_an_argument_with_state():
    def step(x, memory=None):
        return (x if memory is None else memory.add(x, 1)).sum(0).exp()

    x = torch.randn(1, 4)
    used = Memory()
    used.add(x, 1)
    steps = plan(step, [(x, Memory()), (x, used), (x,)])
    start = steps.capture.candidate(step)
    exec(start.files[start.entry], namespace := {})
    for workload in steps.reference.problem.workloads:
        inputs = steps.reference.draw(workload)
        twins = copy.deepcopy(inputs)
        torch.testing.assert_close((namespace["run"](*inputs), inputs), (steps.reference.function(*twins), twins))


def test_the_same_function_makes_the_same_problem(tmp_path):
    x = torch.randn(3, 4)
    module = Tied()
    first, second = (Capture(module, x).problem(tmp_path, Tolerance(), None, None) for _ in range(2))
    assert first == second and "weights['first.weight']" in first.reference


def test_a_generator_a_check_and_a_start(planned, tmp_path):
    weight = torch.randn(4)
    kernel = planned(
        lambda x, scale=2: Pair(x.sum() * scale, (x * weight).amax()),
        [(torch.randn(3, 4),), (torch.randn(5, 4),)],
        make_inputs=lambda index: torch.full((3 + 2 * index, len(weight)), 7.0),
        check=lambda inputs, found, expected: f"{len(inputs['x'])} rows, {found.total:g}, {expected.total:g}",
    )
    reference = kernel.reference
    x, weights = reference.draw(reference.problem.workloads[1])
    results = {"returned value": reference.function(x, weights)}
    assert reference.checker({"x": x}, results, results) == "5 rows, 280, 280"

    capture = Capture(lambda x: x * weight, x)
    capture.problem(tmp_path, Tolerance())
    start = capture.candidate(lambda x: weight * x + 1)
    exec(start.files[start.entry], namespace := {})
    assert namespace["run"](x, {"weight": torch.ones(4)}).unique().tolist() == [8]


@pytest.mark.parametrize("seed", range(20))
def test_fresh_values_keep_layout_signs_and_structure(seed):
    torch.manual_seed(seed)
    dtype = (torch.float32, torch.bfloat16, torch.float64, torch.complex64)[seed % 4]
    whole = torch.randn(*torch.randint(2, 6, (3,)).tolist(), dtype=dtype).permute(*torch.randperm(3))
    values = whole[seed % 2 :: 2, :, 1:].unsqueeze(1).expand(-1, 2 + seed % 3, -1, -1)
    kept = [
        torch.randint(9, (5,)),
        whole.real > 0,
        torch.full((3, 3), -torch.inf).triu(1),
        torch.arange(4.0),
        whole[:0],
    ]
    layout = json.loads(json.dumps(examples.lay_out((values, {0: kept, "n": 1.5}), saved := {})))
    assert torch.equal(examples.rebuild(layout, saved.get)[0], values)
    fresh, rest = examples.rebuild(layout, saved.get, varied=True)
    assert fresh.stride() == values.stride() and not torch.equal(fresh, values)
    assert ((fresh / values).real - 0.75).abs().max() < 0.26
    assert all(map(torch.equal, rest[0], kept)) and rest["n"] == 1.5


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


X = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "inputs", "options", "words"),
    [
        (3, X, {}, "function or a module, not a int"),
        (lambda x, y: x, X, {}, "example 0 does not fit.*'y'"),
        (lambda x: x, [], {}, "0 examples"),
        (lambda x: x[9], X, {}, "fails on example 0: IndexError"),
        (lambda x: x, (3,), {}, "on no device"),
        (lambda x: x, X, {"max_extra_memory": "a lot"}, "max_extra_memory is a size"),
        (lambda x: x * 2, X.to_sparse(), {}, "sparse"),
        (lambda x: x, (functools.reduce(lambda nest, _: [nest], range(40), X),), {}, "16 deep"),
        (lambda x: print(x), X, {}, "no graph that can be optimised"),
        (Counting(), X, {}, "changes its own state on every call.*calls"),
        (lambda x: x + 1, X, {"check": lambda *_, lines=(line for line in ""): 1}, "check cannot be copied.*generator"),
        (lambda x: print(x + 1) or x * 2, X, {"start": torch.sin}, "needs a function that is one graph"),
        (lambda x: x, X, {"budget": "soon"}, "budget is a time"),
        (lambda x: x, X, {"objective": "speed"}, "objective is one of"),
        (lambda x: x, X, {"atol": -1}, "atol is a number"),
        (lambda x: x, [(X,), (X,)], {"make_inputs": lambda: X}, "number of the example"),
        (torch.nn.Dropout(), torch.randn(64), {}, "is random"),
    ],
)
def test_what_cannot_be_optimised_is_named(function, inputs, options, words, tmp_path):
    with pytest.raises(kernelarc.InputError, match=words):
        kernelarc.optimize(function, inputs, out=tmp_path / "campaign", **options)


def test_a_missing_campaign_is_named(tmp_path):
    with pytest.raises(kernelarc.InputError, match=str(tmp_path)):
        kernelarc.load(tmp_path)
