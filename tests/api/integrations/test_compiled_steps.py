"""`generate()` on the backend, in the ordinary loop and in ours. On a CPU, Inductor is left out."""

import pytest
import torch
import transformers as hf

import kernelarc
from kernelarc.api.backend import backend, planning, replays
from kernelarc.api.backend.routes import DEFAULT
from kernelarc.api.integrations.transformers import prefill
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.device.target import described_target
from tests.api.integrations.test_decode import same_caches
from tests.support.decoders import CONFIGS, decoder, prompts

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
OTHERS = [name for name in CONFIGS if name != "gemma3"]


@pytest.fixture
def device(request):
    if torch.cuda.is_available():
        return torch.device("cuda:0")
    request.getfixturevalue("inductor")
    return torch.device("cpu")


def static_cache():
    config = hf.CompileConfig(backend=backend)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def check(model, lengths, new_tokens, **options):
    inputs = prompts(*lengths, device=model.device)
    expected = model.generate(**inputs, max_new_tokens=new_tokens, **LOGITS)
    found = model.generate(**inputs, max_new_tokens=new_tokens, **LOGITS, **options)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-3, atol=1e-3)
    if "cache_implementation" not in options:
        same_caches(found.past_key_values, expected.past_key_values)


def routes_of(model):
    explanation = kernelarc.explain(model)
    routes = [route for graph in explanation.graphs for route in graph.routes]
    assert not explanation.eager_calls and all(route.kind == DEFAULT for route in routes), explanation
    return routes


@pytest.mark.parametrize("name", ["gemma3", *(pytest.param(name, marks=pytest.mark.gpu) for name in OTHERS)])
def test_our_loop_compiles_once_for_all_lengths(name, device):
    model = decoder(name, device)
    check(model, (3, 5), 8, custom_generate=kernelarc.decode)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(model, (300, 9), 4, custom_generate=kernelarc.decode)
        check(model, (1, 2), 4, custom_generate=kernelarc.decode)
    assert [route.calls for route in routes_of(model)] == [7 + 3 + 3]


def test_on_hopper_our_loop_s_step_has_our_kernels_for_every_matmul_and_attention():
    plans = []

    def plan_for_hopper(module, examples):
        graph = DynamoGraph(module, examples)

        def run(*inputs):
            plans.append(planning.default_plan(GraphCall(graph, inputs, is_open=True), described_target(90)))
            return module(*inputs)

        return run

    config = hf.CompileConfig(backend=plan_for_hopper, mode=None)
    model = decoder("mistral", dtype=torch.bfloat16)
    model.generate(**prompts(3), max_new_tokens=2, custom_generate=kernelarc.decode, compile_config=config)
    [plan] = plans
    assert {site.kernel for site in plan.sites} == {"thin_matmul"}
    source = plan.source.files["solution.py"]
    assert "append_and_attend" in source and "scaled_dot_product" not in source and "index_copy" not in source


def test_a_short_prompt_is_traced_once_for_all_lengths(device, monkeypatch):
    monkeypatch.setitem(prefill.SHORT, "cpu", prefill.SHORT["cuda"])
    model = decoder(device=device)
    graphs = []
    replayed = prefill._replayed
    monkeypatch.setattr(prefill, "_replayed", lambda *graph: graphs.append(graph) or replayed(*graph))
    for length in (3, 1, 64):
        check(model, (length,), 1, custom_generate=kernelarc.decode)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_on_a_gpu_our_loop_follows_new_weights_and_hooks(device):
    model = decoder(device=device)
    check(model, (4,), 6, custom_generate=kernelarc.decode)
    model.lm_head.weight.neg_()
    check(model, (4,), 6, custom_generate=kernelarc.decode)
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.flip(-1))
    check(model, (4,), 6, custom_generate=kernelarc.decode)


def test_the_ordinary_loop_compiles_twice_for_all_lengths(device):
    model = decoder(device=device)
    check(model, (3,), 4, **static_cache())
    check(model, (6,), 4, **static_cache())
    with torch.compiler.set_stance("fail_on_recompile"):
        check(model, (40,), 4, **static_cache())
        check(model, (1,), 4, **static_cache())
    assert [route.calls for route in routes_of(model)] == [3, 9]


def test_a_sliding_window_fills_in_the_ordinary_loop(device):
    model = decoder("mistral", device)
    check(model, (3, 5), 8, **static_cache())
    assert all(route.inputs != "any size" for route in routes_of(model))  # or each token would need a CUDA graph


@pytest.mark.gpu
def test_on_a_gpu_prompts_and_steps_are_replayed(device, monkeypatch):
    captured = []
    capture = replays._Replay
    monkeypatch.setattr(replays, "_Replay", lambda *arguments: captured.append(capture(*arguments)) or captured[-1])
    model = decoder(device=device)
    for lengths in [(9, 4), (9, 5), (12, 6), (40, 7), (33, 8), (50, 3)]:
        check(model, lengths, 6, custom_generate=kernelarc.decode)
    assert len(captured) == 3  # a step, and prompts that are padded to two lengths
    model.model.layers[0].mlp.down_proj.weight.neg_()
    check(model, (9, 2), 6, custom_generate=kernelarc.decode)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("loop", ["ours", "ordinary"])
def test_on_a_gpu_bf16_logits_are_as_accurate_as_eager_s(loop, name, device):
    model = decoder(name, device, torch.bfloat16)
    inputs = prompts(5, 11, device=device)
    options = {"custom_generate": kernelarc.decode} if loop == "ours" else static_cache()
    made = model.generate(**inputs, max_new_tokens=24, **options, **LOGITS)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 23), value=1)
    whole = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 24}
    eager = model(made.sequences[:, :-1], **whole).logits
    assert all("decoding_attention + thin_matmul" in route.recipe for route in routes_of(model))
    exact = model.float()(made.sequences[:, :-1], **whole).logits
    assert (torch.stack(made.logits, 1) - exact).norm() < 1.5 * (eager - exact).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [5, 16, 37])
def test_on_a_gpu_a_prompt_s_attention_is_pytorch_s(length, device):
    query, key, value = torch.randn(3, 2, length, 4, 64, device=device, dtype=torch.bfloat16).transpose(2, 3)
    mask = torch.ones(2, 1, length, length, dtype=torch.bool, device=device).tril()
    mask[1, :, :, :3] = False  # padding, whose own rows see nothing
    expected = torch.nn.functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask)
    torch.testing.assert_close(prefill._attention(query, key, value, mask).float(), expected, rtol=2e-2, atol=2e-2)
