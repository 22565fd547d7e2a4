"""Decoding under `backend="kernelarc"` and `kernelarc.decode`, in wall time beside `torch.compile`, in one run.

Models are in BF16, with random weights from configs. With `--jobs`, so many contenders compile side by side.

Usage: python benchmarks/decoding.py --jobs 12                     all cases
       python benchmarks/decoding.py --cases llama generate        one step, and one whole generation
       python benchmarks/decoding.py --cases llama --device cpu --layers 1 --shrink 16 --tokens 4      a smoke test

A step is one of 64 calls of the compiled model in a row, which end at the case's context. The host waits for none.
Its error is that of its logits against FP32, as a multiple of eager BF16's.
`generate` is 256 tokens after a prompt of 100, with the prefill.
`paged` is the device time of attention for 8 requests of 8,192 scattered keys, with a cold L2.
`pretrained` downloads a model, and compares the greedy text and the sampled tokens of `kernelarc.decode` with eager's.
"""

import argparse
import copy
import functools
import json
import sys
import time
import warnings
from typing import NamedTuple

from contenders import hand_in, median_of_turns, run_all, wait_for_turn


class Step(NamedTuple):
    model: str
    batch: int = 1
    context: int = 256


STEPS = {
    "llama": Step("Llama-3.2-1B"),
    "qwen3": Step("Qwen3-8B"),
    "qwen2.5": Step("Qwen2.5-1.5B"),
    "batch-8": Step("Llama-3.2-1B", batch=8),
    "context-4k": Step("Llama-3.2-1B", context=4096),
}
GENERATE = "generate"
PAGED = "paged"
PRETRAINED = "pretrained"
# With `--jobs 12`, the two copies of Qwen3 come after the others have left the card's memory.
CASES = ("llama", "qwen2.5", "batch-8", "context-4k", GENERATE, PAGED, "qwen3", PRETRAINED)
RIVAL = "torch.compile"
BACKEND = "kernelarc"
LOOP = "kernelarc.decode"
GREEDY = "greedy"
SAMPLED = "sampled"
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 50, "top_p": 0.9}
PROMPT = 100
ROUNDS = 7
QUESTIONS = ("Why is the sky blue?", "Write a short poem about a lighthouse.", "List three uses of copper.")
OPENING = "My favourite thing about the weekend is"
SAMPLED_ROWS = 8
RARE = 5  # expected draws. Tokens with fewer share one bin


def config_of(name, layers, shrink):
    import transformers as hf

    kind, vocabulary, hidden, inner, depth, heads, kv_heads, is_tied = {
        "Llama-3.2-1B": (hf.LlamaConfig, 128256, 2048, 8192, 16, 32, 8, True),
        "Qwen2.5-1.5B": (hf.Qwen2Config, 151936, 1536, 8960, 28, 12, 2, True),
        "Qwen3-8B": (hf.Qwen3Config, 151936, 4096, 12288, 36, 32, 8, False),
    }[name]
    return kind(
        vocab_size=vocabulary // shrink,
        hidden_size=hidden // shrink,
        intermediate_size=inner // shrink,
        num_hidden_layers=layers or depth,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=is_tied,
        max_position_embeddings=32768,
    )


def build(name, options):
    import torch
    import transformers as hf

    config = config_of(name, options.layers, options.shrink)
    with torch.device(options.device):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def compile_config(label):
    import transformers as hf

    config = hf.CompileConfig() if label == RIVAL else hf.CompileConfig(backend="kernelarc")
    config._compile_all_devices = True  # for a smoke test on a CPU
    return config


def timed(function, device):
    import torch

    torch.get_device_module(device).synchronize()
    began = time.perf_counter()
    function()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - began


def median_time(time_a_round):
    import torch

    with torch.compiler.set_stance("fail_on_recompile"):
        return median_of_turns(time_a_round, ROUNDS)


def explain(model, label):
    import kernelarc

    if label != RIVAL:
        print(kernelarc.explain(model), file=sys.stderr)


def in_fp32(model):
    """Widens one module at a time, since the other contenders hold much of the memory."""

    def widen(module, inputs):
        module.float()

    def narrow(module, inputs, output):
        module.bfloat16()

    for module in model.modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(widen)
            module.register_forward_hook(narrow)
    return model


def measure_step(case, label, options):
    import torch
    import transformers as hf

    model = build(case.model, options)
    steps = min(64, options.tokens)
    start = case.context - steps
    text = torch.randint(model.config.vocab_size, (case.batch, case.context), device=options.device)
    positions = torch.arange(case.context, device=options.device).expand_as(text)
    cache = hf.StaticCache(model.config, case.context)
    model(text[:, :start], past_key_values=cache, logits_to_keep=1)

    def set_length(length):
        for layer in cache.layers:
            layer.cumulative_length.fill_(length)

    def inputs_at(length):
        """Returns what `generate()` would give the model."""
        set_length(length)
        so_far = text[:, : length + 1]
        others = {"attention_mask": torch.ones_like(so_far), "position_ids": positions[:, : length + 1]}
        return model.prepare_inputs_for_generation(
            so_far, next_sequence_length=1, past_key_values=cache, use_cache=True, logits_to_keep=1, **others
        )

    calls = [inputs_at(length) for length in range(start, case.context)]

    def logits_of(forward):
        set_length(start)
        return torch.cat([forward(**inputs).logits.float() for inputs in calls], 1)

    def seconds_of(forward):
        def run():
            for inputs in calls:
                forward(**inputs)

        set_length(start)
        return timed(run, options.device) / steps

    eager = logits_of(model)
    compiled = model.get_compiled_call(compile_config(label))
    first = seconds_of(compiled) * steps
    found = logits_of(compiled)
    seconds = median_time(lambda: seconds_of(compiled))
    figures = {"seconds": seconds, "eager": seconds_of(model), "first": first}
    explain(model, label)
    exact = in_fp32(model)(text, use_cache=False, logits_to_keep=steps).logits
    torch.cuda.empty_cache()
    return figures | {"error": ((found - exact).norm() / (eager - exact).norm()).item()}


def measure_generation(label, options):
    import torch

    import kernelarc

    model = build("Llama-3.2-1B", options)
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT), device=options.device)
    if label == LOOP:
        settings = {"custom_generate": kernelarc.decode}
    else:
        settings = {"cache_implementation": "static", "compile_config": compile_config(label)}

    def generate(**settings):
        ends = {"eos_token_id": model.config.vocab_size, "pad_token_id": 0}  # it looks for an end that never comes
        model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=options.tokens, **ends, **settings
        )

    model(prompt, logits_to_keep=1)  # so that no first call pays for loading the libraries
    first = timed(lambda: generate(**settings), options.device)
    for _ in range(2):  # CUDA graphs are recorded in later calls
        generate(**settings)
        generate(**settings, **SAMPLING)
    seconds = median_time(lambda: timed(lambda: generate(**settings), options.device))
    sampled = median_time(lambda: timed(lambda: generate(**settings, **SAMPLING), options.device))
    explain(model, label)
    return {"seconds": seconds / options.tokens, "sampled": sampled / options.tokens, "first": first}


def measure_paged(options):
    import torch
    import torch.nn.functional as F
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from kernelarc import ops
    from kernelarc.bench.products import Timer

    requests = 8
    keys = 8192 // options.shrink
    with torch.device(options.device):
        q = torch.randn(requests, 32, 128, dtype=torch.bfloat16)
        caches = torch.randn(2, requests * keys, 1, 4, 128, dtype=torch.bfloat16)
        pages = torch.randperm(requests * keys, dtype=torch.int32)
        offsets = torch.arange(requests + 1, dtype=torch.int32) * keys
    rows = [cache[pages].view(requests, keys, 4, 128).transpose(1, 2) for cache in caches]
    paged = functools.partial(ops.paged_prefill, q, *caches, None, offsets, pages)
    dense = functools.partial(F.scaled_dot_product_attention, q[:, :, None], *rows, enable_gqa=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
        torch.testing.assert_close(paged()[0], dense()[:, :, 0], atol=2e-3, rtol=2e-2)
        wait_for_turn()
        return Timer(on_gpu=q.is_cuda).medians({"seconds": paged, "dense": dense})


def greedy_agreement(model, tokenizer, tokens):
    """Returns how many tokens are eager's, and at each first difference eager's margin, in BF16's last places."""
    import torch

    import kernelarc

    agreeing = 0
    margins = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
        start = inputs["input_ids"].shape[1]
        settings = {**inputs, "max_new_tokens": tokens, "do_sample": False}
        expected = model.generate(**settings, return_dict_in_generate=True, output_logits=True)
        found = model.generate(**settings, custom_generate=kernelarc.decode)
        for logits, token, other in zip(expected.logits, expected.sequences[0, start:], found[0, start:], strict=False):
            if token != other:
                last_place = torch.finfo(torch.bfloat16).eps * 2 ** logits.max().abs().log2().floor()
                margins.append(((logits[0, token] - logits[0, other]) / last_place).item())
                break
            agreeing += 1
    return agreeing, margins


def p_value(tokens, chances):
    """Of a chi-squared test that each token was drawn from its row of `chances`."""
    import torch

    expected = chances.double().sum(0)
    observed = tokens.bincount(minlength=len(expected)).double()
    is_rare = expected < RARE

    def binned(numbers):
        return torch.cat([numbers[~is_rare], numbers[is_rare].sum()[None]])

    statistic = ((binned(observed) - binned(expected)).square() / binned(expected).clamp(min=1)).sum()
    return torch.special.gammaincc((~is_rare).sum() / 2, statistic / 2).item()


def chances_of(logits):
    """By the ordinary loop's own rules."""
    import transformers as hf

    logits = hf.TemperatureLogitsWarper(SAMPLING["temperature"])(None, logits.float())
    logits = hf.TopKLogitsWarper(SAMPLING["top_k"])(None, logits)
    return hf.TopPLogitsWarper(SAMPLING["top_p"])(None, logits).softmax(-1)


def sampling_figures(model, tokenizer, draws):
    """Tests the second sampled token, which is the first of a compiled step.

    One last place of a BF16 logit can move a chance by a fifth. So the draws are tested against the step's own logits,
    and those are compared with FP32's. Eager's chances get both tests too.
    """
    import torch

    import kernelarc

    inputs = tokenizer(OPENING, return_tensors="pt").to(model.device)
    settings = {**inputs, **SAMPLING, "max_new_tokens": 2, "num_return_sequences": SAMPLED_ROWS}
    settings |= {"custom_generate": kernelarc.decode, "return_dict_in_generate": True, "output_logits": True}
    calls = [model.generate(**settings) for _ in range(draws // SAMPLED_ROWS)]
    made = torch.cat([call.sequences for call in calls])
    contexts, places = made[:, :-1].unique(dim=0, return_inverse=True)
    ours = torch.cat([chances_of(call.logits[1]) for call in calls])
    eager = chances_of(model(contexts).logits[:, -1])[places]
    exact = chances_of(copy.deepcopy(model).float()(contexts).logits[:, -1])[places]
    return {
        "p_values": [p_value(made[:, -1], chances) for chances in (ours, eager)],
        "distances": [(chances - exact).abs().sum(-1).mean().item() / 2 for chances in (ours, eager)],
    }


def measure_pretrained(label, options):
    import torch
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(options.pretrained)
    model = hf.AutoModelForCausalLM.from_pretrained(options.pretrained, dtype=torch.bfloat16).to(options.device)
    if label == GREEDY:
        agreeing, margins = greedy_agreement(model, tokenizer, min(64, options.tokens))
        figures = {"agreeing": agreeing, "margins": margins}
    else:
        figures = sampling_figures(model, tokenizer, options.draws)
    explain(model, LOOP)
    return figures


def measure(name, label, options):
    import torch

    warnings.filterwarnings("error", "KernelArc runs")  # a fallback would be measured in our name
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if name == PRETRAINED:
        return measure_pretrained(label, options)
    if name == PAGED:
        return measure_paged(options)
    if name == GENERATE:
        return measure_generation(label, options)
    return measure_step(STEPS[name], label, options)


def describe(found):
    if "p_values" in found:
        tests = "p = {:.3f} by its own logits, {:.3f} by eager's".format(*found["p_values"])
        return tests + "; total variation from FP32 {:.1%}, eager's {:.1%}".format(*found["distances"])
    if "margins" in found:
        margins = ", ".join(f"{margin:g}" for margin in found["margins"]) or "none"
        return f"{found['agreeing']} tokens are eager's; margins where texts part, in last places: {margins}"
    if "dense" in found:
        return f"{found['seconds'] * 1e6:7.1f} us   dense cuDNN {found['dense'] * 1e6:.1f} us"
    times = f"{found['seconds'] * 1e3:7.3f} ms   warm-up {found['first']:5.1f} s"
    if "sampled" in found:
        return f"{times}   {1 / found['seconds']:.0f} tokens/s, sampled {1 / found['sampled']:.0f}"
    return f"{times}   eager {found['eager'] * 1e3:7.3f} ms   error {found['error']:.2f}x eager's"


def labels_of(name):
    return {PRETRAINED: [GREEDY, SAMPLED], PAGED: [BACKEND], GENERATE: [RIVAL, BACKEND, LOOP]}.get(
        name, [RIVAL, BACKEND]
    )


def compare(options):
    """Returns whether every contender ran."""
    contenders = {(name, label): label for name in options.cases for label in labels_of(name)}
    results = run_all(contenders, options.jobs, describe)
    for (name, label), found in results.items():
        rival = results.get((name, RIVAL))
        if label != RIVAL and found and rival:
            print(f"{name:11} {label:20} {rival['seconds'] / found['seconds']:.2f}x as fast as {RIVAL}")
    return all(results.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--draws", type=int, default=2000, help="for the test of sampling")
    parser.add_argument("--layers", type=int, help="fewer, for a smoke test")
    parser.add_argument("--shrink", type=int, default=1, help="divides the widths, for a smoke test")
    parser.add_argument("--tokens", type=int, default=256, help="fewer, for a smoke test")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        hand_in(measure(*json.loads(options.measure), options))
    elif not compare(options):
        sys.exit(1)


if __name__ == "__main__":
    main()
