"""The backend of `torch.compile`. Unless a test says otherwise, a stand-in takes Inductor's place."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernelarc
from kernelarc.agents.site_search import PLAIN
from kernelarc.api.backend import planning
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.device.target import described_target
from kernelarc.store.kernel_table import KernelTable
from tests.support.backend import Block, compiled, taken

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


def test_naming_the_backend_amends_dynamo_and_imports_nothing_else():
    text = """
import importlib.metadata, sys
import torch._dynamo
before = set(sys.modules)
[point] = importlib.metadata.entry_points(group="torch_dynamo_backends", name="kernelarc")
assert callable(point.load())
assert all(name.startswith("kernelarc") for name in set(sys.modules) - before), set(sys.modules) - before
assert "kernelarc.api.backend.compiling" not in sys.modules
assert sys.modules["kernelarc.runtime.torch_compat.amendments"].install.cache_info().currsize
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


def test_explain_finds_the_layers_that_were_compiled_one_by_one(inductor):
    model = nn.Sequential(compiled(Block()), compiled(Block()))
    model(torch.ones(2, 8))
    assert taken(model) == [("default plan", 2)]
