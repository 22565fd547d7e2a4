"""`kernelarc.decode` beside the ordinary loop. The step runs uncompiled here: test_compiled_steps.py compiles it."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import transformers as hf

import kernelarc
from kernelarc.api.integrations.transformers import choice, prefill, reports, workspace
from tests.support.decoders import CONFIGS, VOCABULARY, WINDOW, decoder, prompts

pytestmark = pytest.mark.filterwarnings("error:KernelArc hands")
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9}


@pytest.fixture(autouse=True)
def host_runs_ahead(monkeypatch):
    monkeypatch.setitem(reports.STEPS_AHEAD, "cpu", reports.STEPS_AHEAD["cuda"])


@pytest.fixture
def device(kernel_device):
    return kernel_device


@pytest.fixture
def llama(device):
    return decoder(device=device)


class Streamer:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens)

    def end(self):
        self.events.append(torch.tensor(-1))


def ours(model, **options):
    return model.generate(**options, custom_generate=kernelarc.decode, disable_compile=True)


def ordinary(model, **options):
    return model.generate(**options, disable_compile=True)


def both(model, **options):
    """Returns the ordinary result and ours, having compared their tokens, streams and random states."""
    results = []
    seen = []
    for loop in (ordinary, ours):
        torch.manual_seed(1)
        streamer = Streamer()
        results.append(loop(model, **copy.deepcopy(options), streamer=streamer))
        sequences = getattr(results[-1], "sequences", results[-1])
        seen.append([sequences, torch.rand(4, device=model.device), *streamer.events])
    torch.testing.assert_close(seen[1], seen[0], rtol=0, atol=0)
    return results


def same_caches(found, expected):
    assert type(found) is type(expected) and found.get_seq_length() == expected.get_seq_length()
    for layer, other in zip(found.layers, expected.layers, strict=True):
        torch.testing.assert_close((layer.keys, layer.values), (other.keys, other.values), rtol=1e-4, atol=1e-4)


def tokens_that_end_every_row(model, **options):
    torch.manual_seed(1)
    made = ordinary(model, **options)[:, options["input_ids"].shape[1] :]
    return [int(made[0, 1]), int(made[1, 4])]


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("lengths", "cache"), [((5,), None), ((3, WINDOW + 4), None), ((3, WINDOW + 4), "static")])
def test_tokens_logits_and_cache_are_the_ordinary_ones(name, lengths, cache, device):
    options = {"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
    model = decoder(name, device)
    expected, found = both(model, **prompts(*lengths, device=device), **options, cache_implementation=cache)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    same_caches(found.past_key_values, expected.past_key_values)


@pytest.mark.parametrize(
    ("rule", "uses_kernels"),
    [({}, False), (SAMPLED, False), ({}, True), pytest.param(SAMPLED, True, marks=pytest.mark.gpu)],
)
def test_rows_end_one_by_one_and_steps_in_vain_leave_no_trace(rule, uses_kernels, llama, device, monkeypatch):
    monkeypatch.setattr(choice, "has_kernels", lambda logits: uses_kernels)
    options = {**prompts(4, 6, device=device), **rule, "max_new_tokens": 12}
    ends = tokens_that_end_every_row(llama, **options)
    expected, found = both(llama, **options, eos_token_id=ends, pad_token_id=1, return_dict_in_generate=True)
    assert found.sequences.shape[1] <= 6 + 5 and 1 in found.sequences[:, -1]
    same_caches(found.past_key_values, expected.past_key_values)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_length": 9},
        {"max_new_tokens": 8, "repetition_penalty": 1.7, **SAMPLED},
        {"max_new_tokens": 8, "do_sample": True, "top_k": 0, "num_return_sequences": 3},
        {"max_new_tokens": 8, "min_new_tokens": 4, "eos_token_id": list(range(8, VOCABULARY + 4))},
        {"max_new_tokens": 10**12, "eos_token_id": list(range(VOCABULARY // 2))},
        {"max_new_tokens": 4, "prefill_chunk_size": 4},
    ],
)
def test_an_option_that_it_takes(options, llama, device):
    both(llama, **prompts(6, 2, device=device), **options)


def test_embeddings_in_the_place_of_tokens(llama, device):
    given = prompts(6, 2, device=device)
    embeddings = llama.get_input_embeddings()(given.pop("input_ids")).detach()
    _, found = both(llama, **given, inputs_embeds=embeddings, max_new_tokens=5, repetition_penalty=1.5)
    assert found.shape == (2, 5)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
@pytest.mark.parametrize("kind", [hf.DynamicCache, hf.StaticCache])
def test_a_conversation_goes_on_from_the_caller_s_cache(name, kind, device):
    model = decoder(name, device)
    made = []
    for loop in (ordinary, ours):
        cache = kind(config=model.config, **({"max_cache_len": 30} if kind is hf.StaticCache else {}))
        text = prompts(3, device=device)["input_ids"]
        for _ in range(3):
            text = torch.cat([text, text[:, :2]], 1)
            text = loop(model, input_ids=text, attention_mask=text * 0 + 1, past_key_values=cache, max_new_tokens=4)
        made.append((text, cache))
    assert torch.equal(made[1][0], made[0][0])
    same_caches(made[1][1], made[0][1])


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("lengths", [(1,), (32,), (33, 2)])
def test_a_short_prompt_is_padded_at_its_end(lengths, cache, device, monkeypatch):
    monkeypatch.setitem(prefill.SHORT, "cpu", prefill.SHORT["cuda"])
    model = decoder("gemma3", device)
    options = {**prompts(*lengths, device=device), "max_new_tokens": 3, "return_dict_in_generate": True}
    with torch.compiler.set_stance("force_eager"):
        found = model.generate(**options, cache_implementation=cache, custom_generate=kernelarc.decode)
    expected = ordinary(model, **options, cache_implementation=cache)
    assert torch.equal(found.sequences, expected.sequences)
    same_caches(found.past_key_values, expected.past_key_values)


def test_a_hook_gets_the_prompt_without_padding(llama, device, monkeypatch):
    def steer_the_last_token(module, inputs, output):
        return torch.cat([output[:, :-1], -output[:, -1:]], 1)

    monkeypatch.setitem(prefill.SHORT, "cpu", prefill.SHORT["cuda"])
    llama.model.norm.register_forward_hook(steer_the_last_token)
    options = {**prompts(5, device=device), "max_new_tokens": 1}
    assert torch.equal(llama.generate(**options, custom_generate=kernelarc.decode), ordinary(llama, **options))


def test_a_window_that_only_the_cache_enforces(device):
    both(decoder(device=device, sliding_window=WINDOW), **prompts(5, device=device), max_new_tokens=16)


def test_the_cache_grows_while_it_decodes(llama, device, monkeypatch):
    monkeypatch.setattr(workspace, "_GRANULE", 4)
    monkeypatch.setattr(workspace, "_HEADROOM", 2)
    expected, found = both(llama, **prompts(5, 3, device=device), max_new_tokens=14, return_dict_in_generate=True)
    same_caches(found.past_key_values, expected.past_key_values)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("length", [5, 7])
def test_a_static_cache_that_is_too_small_is_named(name, length):
    model = decoder(name)
    with pytest.raises(kernelarc.InputError, match="holds 6 tokens, and 7 are needed"):
        ours(model, **prompts(length), past_key_values=hf.StaticCache(model.config, 6), max_new_tokens=9)


def test_no_step_runs_in_vain_past_the_last_position(device):
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_positions=8, n_embd=16, n_layer=1, n_head=1, pad_token_id=0)
    model = hf.GPT2LMHeadModel(config).to(device).eval()
    both(model, **prompts(8, device=device), max_new_tokens=9, eos_token_id=list(range(VOCABULARY)))


def test_a_nan_of_one_call_does_not_reach_the_next(device):
    model = decoder(device=device)
    with torch.no_grad():
        model.get_input_embeddings().weight[1] = torch.nan
    with pytest.raises(RuntimeError, match="the logits hold NaN"):
        ours(model, input_ids=torch.ones(1, 9, dtype=torch.int64, device=device), max_new_tokens=4, **SAMPLED)
    ours(model, input_ids=torch.ones(1, 9, dtype=torch.int64, device=device), max_new_tokens=4)
    both(model, **prompts(3, device=device), max_new_tokens=2)


def test_a_result_is_the_caller_s_and_a_model_can_be_freed():
    model = decoder()
    with torch.inference_mode():
        first = ours(model, **prompts(4), max_new_tokens=3)
    kept = first.clone()
    ours(model, **prompts(5), max_new_tokens=3)
    assert torch.equal(first, kept)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_threads_share_a_model(llama, device):
    calls = [{**prompts(length, device=device), "max_new_tokens": 12} for length in (3, 4, 5)]
    found = {}

    def run(number):
        found[number] = ours(llama, **calls[number])

    threads = [threading.Thread(target=run, args=(number,)) for number in range(len(calls))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(found, {number: ordinary(llama, **call) for number, call in enumerate(calls)})


def letters():
    import tokenizers

    vocabulary = {chr(32 + number): number for number in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"assistant_model": decoder}, "assisted generation"),
        ({"no_repeat_ngram_size": 1}, "NoRepeatNGramLogitsProcessor"),
        ({"do_sample": True, "min_p": 0.2}, "MinPLogitsWarper"),
        ({"do_sample": True, "temperature": 0.5, "logits_processor": [hf.TopPLogitsWarper(0.5)]}, "TemperatureLogits"),
        ({"stop_strings": ["a", "b"], "tokenizer": letters}, "StopStringCriteria"),
        ({"output_scores": True, "return_dict_in_generate": True}, "output_scores"),
        ({"use_cache": False}, "use_cache=False"),
    ],
)
def test_another_option_goes_to_the_ordinary_loop_and_is_counted(options, reason):
    model = decoder()
    options = {name: value() if callable(value) else value for name, value in options.items()}
    options |= {**prompts(5), "max_new_tokens": 6}
    streamers = [None, None] if "num_beams" in options else [Streamer(), Streamer()]
    torch.manual_seed(1)
    expected = ordinary(model, **options, streamer=streamers[0])
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match=reason):
        found = ours(model, **options, streamer=streamers[1])
    assert torch.equal(found[0], expected[0])
    if streamers[0]:
        torch.testing.assert_close(streamers[1].events, streamers[0].events)
    explanation = kernelarc.explain(model)
    assert explanation.decoded == 0 and list(explanation.handed_back.values()) == [1] and reason in repr(explanation)
