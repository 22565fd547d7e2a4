"""A plan runs for the graph that it was made from and for no other, and only that graph leaves the campaign."""

import argparse
import base64
import functools
import math
import os
import random
import re
import types
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from transformers.utils import is_torchdynamo_compiling

import kernelarc
from kernelarc.api.default_plans import DefaultPlans
from kernelarc.capture import saved_copy
from kernelarc.capture.capture import Capture
from kernelarc.capture.serialize import serialize
from kernelarc.problem.model import Tolerance
from kernelarc.runtime import closed
from kernelarc.runtime.bridge import thawed
from kernelarc.runtime.kernel import Kernel
from kernelarc.runtime.plans import Plans
from kernelarc.runtime.torch_compat.settings import for_this_thread
from tests.support.backend import taken
from tests.support.planning import plan

pytestmark = pytest.mark.filterwarnings("ignore:KernelArc runs the original")
LIMIT = 2.0
SECRET = "made-up-value-of-a-token"
X = torch.linspace(-1, 2, 12).view(3, 4)


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


class Block(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.settings = argparse.Namespace(scale=1.0)

    def finish(self, x):
        return x + 1

    def forward(self, x):
        return self.finish(self.inner(x) * self.gain * self.settings.scale)


def test_a_kernel_follows_every_change_and_serves_again_once_it_is_undone():
    block = Block()
    kernel = plan(block, X).kernel()
    changes = [
        (Block, "gain", 3.0),
        (block.settings, "scale", 3.0),
        (Block, "finish", lambda self, x: x - 5),
        (nn.Linear, "forward", lambda self, x: x * 2),
    ]
    for count, change in enumerate(changes, 1):
        kernel(X)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*change)
            assert torch.equal(kernel(X), block(X)) and kernel.fallbacks == count
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(kernel(forward_ad.make_dual(X, X))).tangent is not None
    kernel(X[:2])
    explanation = kernelarc.explain(kernel)
    assert explanation.eager_calls == 6 and "the shape [2, 4], where an example has [3, 4]" in str(explanation)
    assert sum(route.calls for graph in explanation.graphs for route in graph.routes) == 4


def test_one_example_s_graph_never_takes_another_s_plan():
    settings = types.SimpleNamespace(rows=None)

    def mean(x):
        return x.sum(0) / (settings.rows or len(x))

    kernel = plan(mean, [(X,), (X[:2],)]).kernel()
    settings.rows = 3
    torch.testing.assert_close(kernel(X[:2]), mean(X[:2]))
    assert "x is cpu float32 [2, 4], and was cpu float32 [3, 4]" in str(kernelarc.explain(kernel))


def test_examples_that_look_alike_keep_their_own_graphs():
    kernel = plan(lambda x, act: act(x * 2) + 1, [(X, torch.sin), (X, torch.cos)]).kernel()
    for act in (torch.sin, torch.cos):
        torch.testing.assert_close(kernel(X, act), act(X * 2) + 1)
    assert not kernel.fallbacks


def test_a_tensor_given_twice_stands_for_two_tensors_too():
    kernel = plan(lambda a, b: a * 2 + (b if a is b else -b), (X, X)).kernel()
    torch.testing.assert_close((kernel(X, X), kernel(X, X.clone())), (X * 3, X))
    assert not kernel.fallbacks


def test_the_python_between_graphs_still_runs(capsys):
    def sometimes(x):
        x = x.sin() * 2 + 1
        print("a line of a log")
        return x if random.random() < 0.5 else x.cos() * 2 + 1

    random.seed(0)
    kernel = plan(sometimes, X).kernel()
    capsys.readouterr()
    skipped = [torch.allclose(kernel(X), X.sin() * 2 + 1) for _ in range(30)]
    assert 0 < sum(skipped) < capsys.readouterr().out.count("log") == 30


def test_a_number_that_crosses_a_graph_break_takes_no_trace_for_each_value():
    block = Block()

    def normalised(x):
        x = block(x)
        largest = x.abs().max().item()
        return x / largest if largest > random.random() * 1e-6 else x

    kernel = plan(normalised, X).kernel()
    for scale in range(1, 25):
        torch.testing.assert_close(kernel(X * scale), normalised(X * scale))
    assert not kernel.fallbacks


def test_a_state_that_each_call_replaces_is_left_as_it_was_and_then_followed():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = torch.zeros(3, 4)

        def forward(self, x):
            self.hidden = (self.hidden * 0.5 + x).tanh()
            return self.hidden * 2

    kernel = plan(Recurrent(), X).kernel()
    twin = Recurrent()
    for _ in range(3):
        torch.testing.assert_close(kernel(X), twin(X))
    assert not kernel.fallbacks


def test_a_call_without_a_plan_gets_the_backend(monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda module, *_, **__: module.forward)
    block = Block()
    kernel = plan(block, X).kernel()
    kernel.compiler = DefaultPlans
    kernel(X[:2])
    assert kernel.fallbacks == 1  # since the stance is `force_eager`
    with torch.compiler.set_stance("default", force_backend=None), monkeypatch.context() as patch:
        patch.setattr("kernelarc.api.backend.planning.default_plan", lambda *_: 1 / 0)
        with pytest.warns(UserWarning, match="with Inductor"):
            torch.testing.assert_close(kernel(X[:2]), block(X[:2]))
        block.settings.scale = 2.0
        with pytest.warns(UserWarning, match="with Inductor"):
            torch.testing.assert_close(kernel(X), block(X))
    assert kernel.fallbacks == 1 and "Inductor on" in str(kernelarc.explain(kernel))


@torch.no_grad()
def clipped(x):
    return torch.stack([row.clamp(max=LIMIT) * math.pi for row in x if row.sum() > 0])


def test_a_function_that_dynamo_breaks_up_is_replaced_whole_while_its_digest_holds(monkeypatch):
    planned = plan(clipped, X, traced=False)
    kernel = planned.kernel()
    assert planned.reference.problem.input_names == ["x"] and kernel.interface.whole
    torch.testing.assert_close(kernel(x=X), clipped(X))
    assert not kernel.fallbacks
    assert closed.digest(planned.reference.module.SAVED["function"]) == kernel.interface.whole.digest  # for `load`
    monkeypatch.setitem(globals(), "LIMIT", 1.0)
    assert kernel(X).max() == math.pi and kernel.fallbacks == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * X,
        lambda x: x * random.random(),
        lambda x: os.getenv("A"),
        lambda x, seen=[]: seen,
        lambda x: Block.gain,
        lambda x: print(x),
        lambda x: __import__("os"),
        lambda x: x * torch.is_grad_enabled(),
        functools.lru_cache(lambda x: x),
        functools.partial(torch.add, X),
        Block(),
    ],
)
def test_a_function_that_reaches_anything_else_is_not_closed(function):
    with pytest.raises(closed.NotClosed):
        closed.digest(function)


def test_a_helper_class_is_part_of_the_digest(monkeypatch):
    class Scaler:
        largest = 6.0

        def __init__(self, block):
            self.block = block

        def scale(self, x):
            return x / self.largest / self.block

    def function(x):
        return Scaler(2).scale(x)

    before = closed.digest(function)
    for name, value in (("largest", 4.0), ("scale", lambda self, x: x)):
        with monkeypatch.context() as patch:
            patch.setattr(Scaler, name, value)
            assert closed.digest(function) != before
    assert closed.digest(function) == closed.digest(thawed(*serialize(function, "it"))) == before


def test_a_function_that_asks_whether_it_is_compiled_gives_its_eager_answer():
    def function(x):
        return x.sin() * 2 if torch.compiler.is_compiling() else x.sin().clamp(max=0.99) * 2

    kernel = plan(function, X).kernel()
    assert torch.equal(kernel(X), function(X)) and not kernel.fallbacks


def test_a_draw_that_nothing_reads_does_not_split_the_graph():
    def layers(x):
        for _ in range(2):
            x = x.sin() * 2 + 1
            torch.rand([])
        return x

    kernel = plan(layers, X).kernel()
    assert torch.equal(kernel(X), layers(X))
    assert taken(kernel) == [("searched plan", 1)]


def test_a_cached_property_need_not_have_been_read():
    class Cached(Block):
        @functools.cached_property
        def gain(self):
            return torch.arange(4.0) * self.settings.scale

    block = Cached()
    kernel = plan(block, X).kernel()
    del block.gain
    assert torch.equal(kernel(X), block(X)) and not kernel.fallbacks


def test_a_function_that_dynamo_reads_otherwise_is_refused(tmp_path):
    with pytest.raises(kernelarc.InputError, match="another answer under Dynamo"):
        Capture(lambda x: x.sin() + 9 * is_torchdynamo_compiling(), X).problem(tmp_path, Tolerance())


def test_an_output_that_the_loss_ignores_gives_no_gradient():
    heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    with torch.enable_grad():
        kernel = plan(lambda x: [head(heads[0](x)) for head in heads[1:]], X, trains=True).kernel()
        heads[2].weight.register_hook(lambda gradient: gradient * 2)
        for used in (1, 2):
            heads.zero_grad()
            kernel(X)[used - 1].sum().backward()
            assert [head.weight.grad is not None for head in heads] == [True, used == 1, used == 2]
    assert not kernel.fallbacks


def test_an_ignored_output_with_an_infinite_derivative_spoils_no_gradient():
    def function(x):
        hidden = x.relu()
        return hidden * 2, (hidden * hidden.log()).sum()

    x = X.clone().requires_grad_()
    with torch.enable_grad():
        kernel = plan(function, (X.abs() + 1).requires_grad_(), trains=True).kernel()
        gradients = [torch.autograd.grad(one(x.abs() * (X > 0))[0].sum(), x) for one in (kernel, function)]
    torch.testing.assert_close(*gradients)
    assert not kernel.fallbacks


def test_explain_counts_a_graph_that_the_search_left_out_and_a_kernel_that_nothing_beat():
    def function(x):
        x = x.sin() * 2 + 1
        print()
        return x.cos()

    kernel = plan(function, X).kernel()
    kernel(X)
    assert taken(kernel) == [("searched plan", 1), ("eager", 1)]
    unbeaten = Kernel(function, Plans(None), kernel.interface)
    unbeaten(X)
    assert kernelarc.explain(unbeaten).eager_calls == 1


def test_a_trace_leaves_the_settings_of_other_threads_alone():
    seen = []

    def read():
        seen.append(torch._dynamo.config.automatic_dynamic_shapes)

    with for_this_thread(torch._dynamo.config, {"automatic_dynamic_shapes": False}):
        read()
        with ThreadPoolExecutor() as threads:
            threads.submit(read).result()
        with torch._dynamo.config.patch(automatic_dynamic_shapes=True):
            read()
        read()
    read()
    assert seen == [False, True, True, False, True]


@pytest.mark.parametrize("key", [SECRET, "someone@example.com", ("tenant", SECRET)])
def test_a_key_that_holds_a_weight_is_not_shared(key, tmp_path):
    scales = {key: torch.ones(4), "layers.0.shift": torch.ones(4)}
    holder = nn.Linear(4, 4)
    holder.scales = {key: torch.ones(4)}

    def function(x):
        return holder(x) * scales[key] + scales["layers.0.shift"] * holder.scales[key]

    capture = Capture(function, X)
    problem = capture.problem(tmp_path, Tolerance())
    shared = problem.reference + problem.model_dump_json() + repr(capture.interface)
    assert "layers.0.shift" in shared
    assert not re.search("made.up|example.com", shared)


def readable(text):
    blobs = [part for part in text.split('"""') if part.startswith("\ne")]
    return text + "".join(zlib.decompress(base64.b64decode(blob)).decode("latin-1") for blob in blobs)


def test_only_what_the_graph_uses_is_shared_and_the_environment_is_never_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "made-up-value-of-a-variable")
    settings = types.SimpleNamespace(scale=2.0, token=SECRET, copy=dict(os.environ), read=os.environ["SOME_TOKEN"])
    environment = os.environ

    def function(x, mode, token):
        return x * (1.0 if environment.get("PLAIN") or mode == "plain" else settings.scale)

    capture = Capture(function, (X, "scaled", SECRET))
    problem = capture.problem(tmp_path, Tolerance(), lambda *_: settings.scale > 0, is_saved=True)
    start = capture.candidate(lambda x, mode, token: x * settings.scale)
    shared = readable(problem.reference) + readable(start.files[start.entry]) + problem.model_dump_json()
    assert "scaled" in shared and "made-up-value" not in shared + repr(capture.interface)
    assert "variable" not in readable(f'"""\n{capture.saved["text"]}"""')
    loaded = saved_copy.load(capture.saved, problem, "cpu")
    monkeypatch.setenv("PLAIN", "1")
    assert torch.equal(loaded(X, "scaled", ""), X)


def test_calls_under_vmap_run_between_the_plans():
    def function(x):
        return torch.vmap(lambda row: row.sin() * row.sum())(x.cos()).tanh()

    kernel = plan(function, X).kernel()
    torch.testing.assert_close(kernel(X + 1), function(X + 1))
    assert not kernel.fallbacks
