"""CUDA graphs of both passes. On a CPU, a stand-in runs the pass again, and leaves its results where they were."""

import copy
import gc
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernelarc
from kernelarc.api.backend import replays
from kernelarc.api.backend.training import pass_captures, passes, step_replays
from kernelarc.device.target import described_target
from kernelarc.runtime.torch_compat import pools
from tests.support.backend import compiled

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


def borrowed(tensor):
    storage = tensor.untyped_storage()
    alias = pools.borrowed(storage.data_ptr(), storage.nbytes(), tensor.device)
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


class Rerun:
    """Like a CUDA graph, it knows only addresses."""

    def __init__(self, pool):
        self._pool = pool

    def of(self, run, *inputs):
        self._run = run
        self._inputs = list(map(borrowed, inputs))
        before = [tensor.clone() for tensor in inputs]
        with torch.random.fork_rng([]):
            results = run(*inputs)
        torch._foreach_copy_(self._inputs, before)
        given = set(map(pass_captures.memory_of, inputs))
        self._made = {at: one.clone() for at, one in enumerate(results) if one is not None}
        self._made = {at: one for at, one in self._made.items() if pass_captures.memory_of(results[at]) not in given}
        return [borrowed(self._made[at]) if at in self._made else one for at, one in enumerate(results)]

    def launch(self, stream):
        results = self._run(*self._inputs)
        for at, own in self._made.items():
            own.copy_(results[at])


@pytest.fixture
def launches(device, monkeypatch):
    """Counts the replays. However fast the host is, they are made and kept."""
    recording = replays.Recording
    if device.type == "cpu":
        recording = Rerun

        def compile_fx_inner(graph, *_, **__):
            return Uncompiled(graph)

        monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", compile_fx_inner)
        monkeypatch.setattr(passes, "present_target", lambda _: described_target(90))
        monkeypatch.setattr(passes, "may_capture", lambda _: True)
        monkeypatch.setattr(pass_captures, "is_on_a_gpu", lambda _: True)
        monkeypatch.setattr(step_replays, "Pool", lambda _: types.SimpleNamespace(bytes=1))
        monkeypatch.setattr(step_replays, "_wait_for", lambda _: None)
        monkeypatch.setattr(step_replays, "_is_elsewhere", lambda _: False)
        for module in (step_replays, pass_captures):
            monkeypatch.setattr(module, "current_raw_stream", lambda _: 0)
    for limit in ("_FEWEST_NODES", "_HOST_SHARE", "_LEAST_GAIN"):
        monkeypatch.setattr(step_replays, limit, 0)
    monkeypatch.setattr(step_replays, "_room", lambda _: 1 << 30)
    seen = []

    class Counted(recording):
        def launch(self, stream):
            seen.append(stream)
            super().launch(stream)

    monkeypatch.setattr(pass_captures, "Recording", Counted)
    with torch.enable_grad():
        yield seen


class Uncompiled:
    mutated_input_idxs = ()

    def __init__(self, graph):
        self._boxed_call = True
        self.current_callable = lambda inputs: graph.forward(*inputs)

    def __call__(self, inputs):
        return self.current_callable(inputs)


def network(device):
    layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.25), nn.Linear(16, 8)]
    return nn.Sequential(*layers).to(device)


def train(call, model, schedule, device):
    """Each entry of the schedule is a number of forward passes, which come before their backward passes."""
    torch.manual_seed(1)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    found = []
    for count in schedule:
        inputs = [torch.randn(12, 8, device=device, requires_grad=True) for _ in range(count)]
        outputs = list(map(call, inputs))
        for output in outputs:
            output.square().sum().backward()
        optimiser.step()  # gradients accumulate
        found += [*outputs, *(x.grad for x in inputs)]
    return [*found, *model.parameters(), *model.buffers()]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_replays_give_what_plain_calls_give(checkpoints, launches, device):
    model = network(device)
    twin = copy.deepcopy(model)
    schedule = [1, 1, 1, 1, 3, 1]

    def trained(model, **options):
        torch.compiler.reset()
        fast = compiled(model, options=options)
        call = (lambda x: checkpoint(fast, x, use_reentrant=False)) if checkpoints else fast
        return train(call, model, schedule, device)

    expected = trained(twin, cuda_graphs=False)
    assert not launches
    assert_close(trained(model), expected)
    assert ("CUDA graphs replay its passes" in str(kernelarc.explain(model))) != checkpoints
    # A forward pass is not replayed over what an earlier one has saved.
    assert len(launches) == (0 if checkpoints else 8)


def test_other_weights_are_not_replayed_until_the_first_have_gone(launches, device):
    first, second = network(device), network(device)
    twin = copy.deepcopy(second)
    train(compiled(first), first, [1, 1, 1], device)
    assert len(launches) == 2
    expected = train(compiled(twin), twin, [1, 1], device)
    assert len(launches) == 2
    del first
    gc.collect()
    assert_close(train(compiled(second), second, [1, 1], device), expected)
    assert len(launches) == 6


@torch.library.custom_op("kernelarc_tests::doubled_in_a_pass", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "limit", "cause"),
    [
        (lambda x, y: x.sin() * doubled(y), None, "it calls kernelarc_tests.doubled_in_a_pass"),
        (lambda x, y: (x.sin() * y)[1:], None, "it returns a part of a tensor"),
        (lambda x, y: x.sin() * y, "_HOST_SHARE", "the host keeps up"),
        (lambda x, y: x.sin() * y, "_MEMORY_SHARE", "they would hold too much memory"),
        (lambda x, y: x.sin() * y, "_LEAST_GAIN", "they were no faster"),
    ],
)
def test_explain_says_why_there_are_none(function, limit, cause, launches, device, monkeypatch):
    if limit == "_MEMORY_SHARE":
        monkeypatch.setattr(step_replays, "_room", lambda _: 0)
    elif limit:
        monkeypatch.setattr(step_replays, limit, 1e9)
    fast = compiled(function)
    x = torch.randn(4, 4, device=device, requires_grad=True)
    y = torch.randn(4, 4, device=device)
    for _ in range(5):
        assert_close(*(torch.autograd.grad(call(x, y).sum(), x) for call in (fast, function)))
    assert f"no CUDA graphs, since {cause}" in str(kernelarc.explain(fast))
    assert len(launches) == (4 if limit == "_LEAST_GAIN" else 0)
