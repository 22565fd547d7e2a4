"""The backend of `torch.compile`. Unless a test says otherwise, a stand-in takes Inductor's place."""

import argparse
import copy
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import kernelarc
from kernelarc.agents.site_search import PLAIN
from kernelarc.api.backend import known_plans, planning, routes
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.device.target import described_target
from kernelarc.runtime.guards import add_missing_guards
from kernelarc.store.kernel_table import KernelTable
from tests.support.backend import compiled, taken
from tests.support.planning import planned_for

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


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


class Heir(Block):
    pass


def judged(agent, candidates):
    return types.SimpleNamespace(name=agent, candidates=candidates)


@pytest.fixture
def searches(monkeypatch):
    """Each search ends at once with the traced graph, and has used its seconds."""
    seen = []
    clock = types.SimpleNamespace(monotonic=lambda: sum(settings.budget for _, settings in seen))

    def run_search(capture, problem, settings, folder):
        seen.append((problem, settings))
        source = planned_for(capture, problem).result().source
        shape = types.SimpleNamespace(choice="inductor", sites=(), times={"ours": 1e-3, "eager": 2e-3})
        return source, types.SimpleNamespace(shapes=[shape], agents=[judged("default", 1)])

    monkeypatch.setattr(planning, "run_search", run_search)
    monkeypatch.setattr(routes, "time", clock)
    return seen


def wrong(outputs):
    return [output * 1.001 for output in outputs]


def broken(outputs):
    raise RuntimeError("no such kernel")


def test_the_name_is_registered_and_cheap_to_import():
    text = """
import importlib.metadata, sys
[point] = importlib.metadata.entry_points(group="torch_dynamo_backends", name="kernelarc")
assert callable(point.load()) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", text], check=True)


def test_the_default_plan_runs_and_reads_the_weights_in_place(inductor):
    block = Block()
    fast = compiled(block, fullgraph=True)
    x = torch.randn(4, 8)
    first = fast(x)
    expected = block(x)
    block.load_state_dict(Block().state_dict())
    assert_close(fast(x), block(x))
    assert_close(first, expected)
    assert taken(fast) == [("default plan", 2)]
    assert all(options["triton.mix_order_reduction"] is False for options in inductor.options)
    assert "1 site of 4x8x8 float32" in str(kernelarc.explain(fast))


def negating_linears(module, *inputs):
    output = module.forward(*inputs)
    return -output if isinstance(module, nn.Linear) else output


CHANGES = {
    "a class attribute": lambda block: (Block, "gain", 3.0),
    "an attribute over a class default": lambda block: (block, "gain", 3.0),
    "a field of a settings object": lambda block: (block.settings, "scale", 3.0),
    "a method": lambda block: (Block, "finish", lambda self, x: x - 5),
    "a method over an inherited one": lambda block: (Heir, "finish", lambda self, x: x - 5),
    "a method on the instance": lambda block: (block, "finish", lambda x: x - 5),
    "a submodule's forward": lambda block: (block.inner, "forward", lambda x: x * 2),
    "a library's forward": lambda block: (nn.Linear, "forward", lambda self, x: x * 2),
    "a module's call": lambda block: (nn.Linear, "__call__", lambda self, x: x * 2),
    "a method of all modules": lambda block: (nn.Module, "_call_impl", negating_linears),
    "a function of torch": lambda block: (nn.functional, "linear", lambda x, weight, bias: x @ weight),
    "a method of tensors": lambda block: (torch.Tensor, "tanh", lambda x: x.sin()),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_is_followed(what, inductor, monkeypatch):
    block = Heir()
    fast = compiled(block)
    x = torch.randn(4, 8)
    before = fast(x)
    monkeypatch.setattr(*CHANGES[what](block))
    assert_close(fast(x), block(x))
    assert not torch.allclose(block(x), before)


class Helper:
    @staticmethod
    def first(x):
        return x.sin()

    def second(self, x):
        return x.cos()

    def third(self, x):
        return x.exp()


class Assistant(Helper):
    def third(self, x):
        return super().third(x) + 1


@pytest.mark.parametrize(("owner", "name"), [(Helper, "first"), (Assistant, "second"), (Helper, "third")])
def test_a_class_that_no_input_has_is_followed(owner, name, monkeypatch):
    def guarding(graph, inputs):
        add_missing_guards()
        return graph

    def function(x):
        return Assistant().third(Assistant().second(Helper.first(x)))

    fast = torch.compile(function, backend=guarding)
    x = torch.ones(4)
    before = fast(x)
    monkeypatch.setattr(owner, name, lambda *given: given[-1] * 5)
    assert_close(fast(x), function(x))
    assert not torch.allclose(function(x), before)


def test_a_hook_added_later_runs(inductor):
    block = Block()
    fast = compiled(block)
    x = torch.randn(4, 8)
    fast(x)
    block.inner.register_forward_hook(lambda module, inputs, output: -output)
    assert_close(fast(x), block(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_updates_are_made_once_and_the_random_state_is_kept(mode, inductor):
    def step(norm, cache, x):
        cache[1:3] += x[:2]
        return norm(x) + cache.sum()

    norms = [nn.BatchNorm1d(8), nn.BatchNorm1d(8)]
    with mode():
        caches = [torch.zeros(4, 8), torch.zeros(4, 8)]
        x = torch.randn(4, 8)
        state = torch.get_rng_state()
        fast = compiled(step)
        for _ in range(2):
            assert_close(fast(norms[0], caches[0], x), step(norms[1], caches[1], x))
    assert_close([caches[0], norms[0].state_dict()], [caches[1], norms[1].state_dict()])
    assert torch.equal(torch.get_rng_state(), state)
    assert taken(fast) == [("default plan", 2)]


def test_a_random_graph_draws_once(inductor):
    fast = compiled(lambda x: x.sin() + torch.rand_like(x))
    x = torch.zeros(8)
    torch.manual_seed(1)
    found = [fast(x), torch.rand(2)]
    torch.manual_seed(1)
    assert_close(found, [torch.rand(8), torch.rand(2)])
    assert taken(fast) == [("Inductor", 1)]


@pytest.mark.parametrize(
    ("scripts", "taker"), [([wrong], "Inductor"), ([broken], "Inductor"), ([wrong, wrong], "eager")]
)
def test_the_next_in_line_takes_over_with_one_warning(scripts, taker, inductor):
    def step(count, x):
        count += 1
        return x.sin() * count

    inductor.scripts = list(scripts)
    fast = compiled(step)
    count = torch.zeros(())
    x = torch.randn(64)
    with pytest.warns(UserWarning, match="the default plan (is wrong|failed)") as caught:
        for number in (1, 2, 3):
            assert_close(fast(count, x), x.sin() * number)
    assert sum("KernelArc" in str(warning.message) for warning in caught) == 1
    assert taken(fast) == [(taker, 3)]


def test_a_plan_that_fails_later_gives_way(inductor):
    is_broken = False
    inductor.scripts = [lambda outputs: broken(outputs) if is_broken else outputs]
    block = Block()
    fast = compiled(block)
    x = torch.randn(4, 8)
    fast(x)
    is_broken = True
    with pytest.warns(UserWarning, match="no such kernel"):
        assert_close([fast(x), fast(x)], [block(x)] * 2)
    assert taken(fast) == [("default plan", 1), ("Inductor", 1), ("eager", 1)]


def test_inductor_takes_a_graph_whose_check_has_no_room(inductor, monkeypatch):
    def no_room(tensor):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("kernelarc.api.backend.check.strided_copy", no_room)
    fast = compiled(lambda cache: cache.add_(1).sin())
    cache = torch.zeros(8)
    with pytest.warns(UserWarning, match="no room"):
        fast(cache)
    assert cache.tolist() == [1] * 8
    assert taken(fast) == [("Inductor", 1)]


def test_bad_inputs_raise_their_own_error_and_blame_no_plan(inductor):
    fast = compiled(nn.Sequential(nn.Embedding(4, 8), nn.Tanh()))
    for _ in range(2):
        with pytest.raises(IndexError):
            fast(torch.tensor([1, 9]))
        fast(torch.tensor([1, 2]))
    assert taken(fast) == [("default plan", 2)]


def test_inputs_that_overlap_only_later_run_eagerly_and_are_counted(inductor):
    def step(a, b):
        a.mul_(2)
        return b + 1

    fast = compiled(step)
    fast(torch.ones(4), torch.ones(4))
    whole = torch.ones(6)
    with pytest.warns(UserWarning, match="overlaps"):
        assert fast(whole[:4], whole[2:]).tolist() == [3, 3, 2, 2]
    assert kernelarc.explain(fast).eager_calls == 1


def test_tangents_and_negated_views_never_reach_compiled_code(inductor):
    def function(x):
        return x.sin() * 2

    fast = compiled(function)
    z = torch.randn(8, dtype=torch.complex64)
    fast(z.imag)
    with pytest.warns(UserWarning, match="negated"):
        assert_close(fast(z.conj().imag), function(z.conj().imag))
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="tangent"):
        dual = forward_ad.make_dual(z.imag, torch.ones(8))
        assert_close(forward_ad.unpack_dual(fast(dual)).tangent, 2 * z.imag.cos())
    assert [calls for kind, calls in taken(fast) if kind != "eager"] == [1]
    assert kernelarc.explain(fast).eager_calls == 2


def test_autocast_and_flags_get_plans_of_their_own(inductor):
    block = Block()
    fast = compiled(block)
    x = torch.randn(4, 8)
    fast(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fast(x), block(x))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        fast(x)
    assert taken(fast) == [("default plan", 1)] * 3


def test_a_mode_that_the_graph_leaves_changed_stays_so(inductor):
    def function(x):
        torch.set_grad_enabled(False)
        return x.sin() + 1

    with torch.enable_grad():
        compiled(function)(torch.ones(4))
        assert not torch.is_grad_enabled()


def test_unseen_sizes_get_the_default_plan_and_training_gets_inductor(inductor):
    block = Block()
    fast = compiled(block)
    for rows in (4, 5, 6, 7):
        x = torch.randn(rows, 8)
        assert_close(fast(x), block(x))
    with torch.enable_grad():
        assert fast(x).grad_fn
    assert taken(fast) == [("default plan", 1), ("default plan", 3), ("Inductor", 1)]
    assert len(inductor.options) == 3
    said = str(kernelarc.explain(fast))
    assert "'x' size mismatch at index 0. expected 4, actual 5" in said
    assert "default plan on any size, 3 calls" in said
    assert "it needs gradients" in said


@torch._dynamo.config.patch(recompile_limit=2)
def test_calls_past_the_recompile_limit_are_counted(inductor):
    fast = compiled(lambda x, name: x.sin() + len(name))
    counts = []
    for name in ("a", "bb", "a", "ccc", "ccc", "bb", "dddd", "a", "a"):
        fast(torch.ones(4), name)
        counts.append(kernelarc.explain(fast).eager_calls)
    assert counts == [0, 0, 0, 1, 2, 2, 3, 3, 3]
    with torch.enable_grad():
        fast(torch.ones(4), "a")
    assert "4 calls ran eagerly, past" in str(kernelarc.explain(fast))
    assert "name == 'bb'" in kernelarc.explain(fast).graphs[-1].miss


def test_torchs_own_recompile_limit_gives_way(inductor, monkeypatch):
    monkeypatch.setattr(torch._dynamo.config._config["recompile_limit"], "default", 2)
    fast = compiled(lambda x, name: x.sin() + len(name))
    for name in ("a", "bb", "ccc"):
        fast(torch.ones(4), name)
    assert taken(fast) == [("default plan", 1)] * 3


class Heads(nn.Module):
    def __init__(self, has_break):
        super().__init__()
        self.has_break = has_break
        self.parts = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))

    def forward(self, x):
        trunk, main, side, late, written = self.parts
        hidden = trunk(x).tanh()
        apart = side(x)
        if self.has_break:
            torch._dynamo.graph_break()
        first = main(hidden) * 2
        view = first[1:]
        first[2] += written(x)[0]
        return view, late(apart).sin(), late(hidden.detach()).cos(), x.shape[0]


@pytest.mark.parametrize("has_break", [False, True])
def test_only_the_outputs_that_are_used_give_gradients(has_break, monkeypatch):
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, inputs, _: aot_eager(graph, inputs))
    heads = Heads(has_break)
    x = torch.randn(4, 4)

    def gradients(model, used):
        heads.zero_grad()
        with torch.enable_grad():
            outputs = model(x)
            sum(outputs[at].sum() for at in used).backward()
        return [weight.grad for weight in heads.parameters()]

    fast = compiled(heads)
    for used in ([0], [1], [2], [0, 2], [0, 1, 2]):
        assert_close(gradients(fast, used), gradients(heads, used))
    heads.parts[3].weight.register_hook(lambda gradient: gradient * 2)
    assert not gradients(fast, [0])[6].any()


def test_overlap_is_seen_through_a_subclass(inductor):
    class Marked(torch.Tensor):
        pass

    def step(a, b):
        a.mul_(2)
        return b + 1

    fast = compiled(step)
    fast(torch.ones(4).as_subclass(Marked), torch.ones(4))
    whole = torch.ones(6)
    with pytest.warns(UserWarning, match="overlaps"):
        assert fast(whole[:4].clone().set_(whole[:4]).as_subclass(Marked), whole[2:]).tolist() == [3, 3, 2, 2]


def test_threads_share_one_plan(inductor):
    block = Block().requires_grad_(False)
    fast = compiled(block)
    inputs = torch.randn(16, 4, 8).unbind()
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(fast, inputs)), list(map(block, inputs)))
    assert {kind for kind, _ in taken(fast)} == {"default plan"}
    assert sum(calls for _, calls in taken(fast)) == 16


def test_explain_keeps_models_apart(inductor):
    first = compiled(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    second = compiled(nn.Sequential(nn.Linear(8, 4), nn.ReLU()))
    assert "No graphs" in str(kernelarc.explain(first))
    for model in (first, second, second):
        model(torch.ones(2, 8))
    assert [taken(first), taken(second)] == [[("default plan", 1)], [("default plan", 2)]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"budjet": "2m"}}, "no option 'budjet'"),
        ({"options": {"budget": "soon"}}, "budget is a time"),
        ({"options": {"budget": -1}}, "budget is a time"),
        ({"options": {"budget": True}}, "budget is a time"),
        ({"options": "2m"}, "takes a dict"),
        ({"mode": "fast"}, "mode is one of"),
    ],
)
def test_bad_options_get_one_message(settings, message):
    with pytest.raises(kernelarc.InputError, match=message):
        compiled(lambda x: x + 1, **settings)(torch.ones(2))


def test_a_search_is_remembered_for_its_graph_alone(inductor, searches, monkeypatch, tmp_path):
    monkeypatch.setenv("SOME_TOKEN", "made-up-value")
    block = Block()
    x = torch.randn(4, 8)

    def kinds(model, x=x, **settings):
        torch.compiler.reset()
        fast = compiled(model, **settings)
        assert_close(fast(x), model(x))
        return [kind for kind, _ in taken(fast)]

    assert kinds(block, options={"budget": "1m"}) == ["searched plan"]
    [(problem, settings)] = searches
    assert settings.budget == 60
    assert [spec.kind for spec in problem.workloads[0].inputs] == ["example", "weights"]

    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(8, 8)

        def forward(self, hidden):
            return (self.other(hidden) * 1.0 * 1.0).tanh() + hidden

    assert kinds(Renamed()) == kinds(block, options={"budget": 60}) == ["known plan"]
    edited = copy.deepcopy(block)
    edited.settings.scale = 2.0
    assert kinds(edited) == kinds(block, x[:2]) == ["default plan"]
    assert kinds(block, options={"budget": "2m"}) == ["searched plan"]

    [stored] = (tmp_path / "cache" / known_plans.FOLDER).glob("*.plan")
    assert not list((tmp_path / "cache" / "searches").glob("*/*"))
    assert "made-up-value" not in stored.read_text()
    assert os.getcwd() not in stored.read_text()
    stored.write_text(stored.read_text().replace("tanh", "sinh"))
    assert kinds(block) == ["default plan"]


def test_a_symbolic_graph_is_searched_at_its_first_sizes_only(inductor, searches):
    def function(x):
        return x.reshape(x.shape[0], 2, -1).sin().sum(1) + x.shape[0]

    fast = compiled(function, dynamic=True, options={"budget": "1m"})
    for rows in (5, 7, 5, 9):
        x = torch.randn(rows, 8)
        assert_close(fast(x), function(x))
    assert taken(fast) == [("searched plan", 2), ("default plan", 2)]


def test_graphs_share_the_budget(inductor, searches):
    class Broken(nn.Sequential):
        def forward(self, x):
            x = self[0](x).tanh()
            torch._dynamo.graph_break()
            x = x.sin() + 1
            torch._dynamo.graph_break()
            return self[1](x).tanh()

    model = Broken(nn.Linear(8, 8), nn.Linear(8, 24))
    fast = compiled(model, options={"budget": 90})
    x = torch.randn(4, 8)
    assert_close(fast(x), model(x))
    assert [settings.budget for _, settings in searches] == [30, 60]
    assert taken(fast) == [("searched plan", 1), ("default plan", 1), ("searched plan", 1)]
    assert "ends at a graph break" in str(kernelarc.explain(fast))


def test_a_search_that_never_judged_the_default_plan_leaves_it_and_is_forgotten(inductor, monkeypatch, tmp_path):
    summary = types.SimpleNamespace(agents=[judged("default", 0), judged("library", 1)])
    monkeypatch.setattr(planning, "run_search", lambda *_: (None, summary))
    fast = compiled(Block(), options={"budget": "1m"})
    with pytest.warns(UserWarning, match="too few to judge"):
        fast(torch.randn(4, 8))
    assert not list(tmp_path.rglob("*.plan"))
    assert taken(fast) == [("default plan", 1)]


def test_the_default_plan_for_hopper_takes_the_tables_kernels(monkeypatch):
    plans = []

    def planning_backend(module, inputs):
        plans.append(GraphCall(DynamoGraph(module, inputs), inputs))
        return module

    layers = nn.Sequential(nn.Linear(512, 512), nn.GELU()).bfloat16()
    torch.compile(layers, backend=planning_backend)(torch.zeros(512, 512, dtype=torch.bfloat16))
    cold = planning.default_plan(plans[0], described_target(90))
    monkeypatch.setattr(KernelTable, "times", lambda self, sites: {site: {PLAIN: 1e-5} for site in sites})
    warm = planning.default_plan(plans[0], described_target(90))
    assert "cuda_graph" in cold.recipe
    assert [(site.kernel, site.seconds) for site in cold.sites] == [("hopper_gemm", None)]
    assert [(site.kernel, site.seconds) for site in warm.sites] == [("library", 1e-5)]


def tiny(name):
    """A model, and a function from a batch size and a length to its inputs."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["vocab_size"] = 50

    def tokens(batch, length):
        mask = torch.arange(length) < torch.randint(2, length, (batch, 1))
        return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}

    if name == "bert":
        return transformers.BertModel(transformers.BertConfig(**sizes)), tokens
    if name == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=1)), tokens
    if name == "t5":
        config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
        model = transformers.T5ForConditionalGeneration(config)
        return model, lambda batch, length: tokens(batch, length) | {"decoder_input_ids": torch.randint(50, (batch, 3))}
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    return transformers.ResNetModel(config), lambda batch, size: {"pixel_values": torch.randn(batch, 3, 4 * size, 32)}


@pytest.mark.parametrize("name", ["bert", "llama", "t5", "resnet"])
def test_models_of_transformers_never_run_eagerly(name, inductor):
    model, make_inputs = tiny(name)
    fast = compiled(model.eval())
    for _ in range(2):  # with other values and other padding
        inputs = make_inputs(2, 6)
        assert_close(fast(**inputs)[0], model(**inputs)[0])
    assert set(taken(fast)) == {("default plan", 2)}  # some versions of Dynamo break T5 up
    assert any(graph.function.startswith(type(model).__name__) for graph in kernelarc.explain(fast).graphs)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_on_a_gpu_outputs_are_the_callers_on_any_stream(mode):
    model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512), nn.LayerNorm(512)).cuda().half()
    fast = compiled(model, mode=mode)
    inputs = [torch.randn(rows, 512, device="cuda").half() for rows in (256, 256, 300, 300, 300, 300)]
    outputs = list(map(fast, inputs))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        outputs.append(fast(inputs[0]))
    torch.cuda.synchronize()
    assert_close(outputs, list(map(model, [*inputs, inputs[0]])), atol=1e-2, rtol=1e-2)
    assert taken(fast)[0][0] == "default plan"
    assert kernelarc.explain(fast).eager_calls == 0


@pytest.mark.gpu
def test_on_a_gpu_training_is_right():
    block = Block().cuda()
    x = torch.randn(4, 8, device="cuda")
    with torch.enable_grad():
        found = torch.autograd.grad(compiled(block)(x).sum(), block.inner.weight)
        assert_close(found, torch.autograd.grad(block(x).sum(), block.inner.weight))
    assert taken(block) == [("Inductor", 1)]


@pytest.mark.gpu
def test_on_a_gpu_a_search_is_remembered():
    block = nn.Sequential(*(Block() for _ in range(8))).cuda()
    x = torch.randn(4, 8, device="cuda")
    for kind, options in [("searched plan", {"budget": "40s"}), ("known plan", None)]:
        torch.compiler.reset()
        assert_close(compiled(block, options=options)(x), block(x))
        assert taken(block) == [(kind, 1)]
