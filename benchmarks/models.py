"""Whole models under `backend="kernelarc"`, in wall time beside `torch.compile`'s own modes, in one run.

Weights are random, from configs. Each contender has a process and cold caches of its own, so first calls compare.
With `--jobs`, so many compile side by side. They are then timed in turn, while the others are idle.
With `--search-jobs`, so many searches divide the cores and take turns on the card, apart from their budgets.

Usage: python benchmarks/models.py                                   all figures
       python benchmarks/models.py --figures 2 --models bert         no search, one model
       python benchmarks/models.py --figures 2 --models bert --layers 2 --rivals reduce-overhead      a smoke test

Figure 1 searches for `--budget` a model. Figure 2 does not search. Figure 3 gives BERT 200 batches of mixed sizes.
"""

import argparse
import json
import random
import statistics
import sys
import time
import warnings

from contenders import hand_in, median_of_turns, run_all, wait_for_turn

MODELS = ("bert", "vit", "resnet", "convnext", "whisper", "llama", "bert-fp32")
RIVALS = ("default", "reduce-overhead")
LABELS = {1: "kernelarc, searched", 2: "kernelarc", 3: "kernelarc"}  # ours, by figure
MIXED = "bert-mixed"
MIXED_BATCHES = 200
ROUNDS = 7
ROUND_SECONDS = 0.1


def padded_tokens(batch, length):
    import torch

    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    mask = torch.arange(length) < lengths
    return {"input_ids": torch.randint(1000, 30000, (batch, length)), "attention_mask": mask.long()}


def build(name, layers, batch):
    """Returns a model, and the inputs of each call. `layers` and `batch` are None for the real sizes."""
    import torch
    import transformers as hf

    depth = {"num_hidden_layers": layers} if layers else {}
    images = {"pixel_values": torch.randn(batch or 32, 3, 224, 224)}
    if name == MIXED:
        chance = random.Random(0)
        sizes = [(chance.randint(2, batch or 32), chance.randint(16, 256)) for _ in range(MIXED_BATCHES)]
        return hf.BertModel(hf.BertConfig(**depth)), [padded_tokens(*size) for size in sizes]
    if name in ("bert", "bert-fp32"):
        return hf.BertModel(hf.BertConfig(**depth)), [padded_tokens(batch or 32, 128)]
    if name == "vit":
        return hf.ViTModel(hf.ViTConfig(**depth)), [images]
    stages = {"depths": [layers] * 4} if layers else {}
    if name == "resnet":
        return hf.ResNetModel(hf.ResNetConfig(**stages)), [images]
    if name == "convnext":
        return hf.ConvNextModel(hf.ConvNextConfig(**stages)), [images]
    if name == "whisper":  # the encoder of whisper-small
        config = hf.WhisperConfig(
            d_model=768, encoder_layers=layers or 12, encoder_attention_heads=12, encoder_ffn_dim=3072, decoder_layers=0
        )
        return hf.WhisperModel(config).encoder, [{"input_features": torch.randn(batch or 8, 80, 3000)}]
    config = hf.LlamaConfig(  # Llama-3.2-1B
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers or 16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    prompt = {"input_ids": torch.randint(config.vocab_size, (batch or 1, 2048)), "logits_to_keep": 1}
    return hf.LlamaForCausalLM(config), [prompt]


def measure(name, settings, options):
    """Returns the figures of one contender. `settings` go to `torch.compile`."""
    import torch

    import kernelarc

    def timed(function, repeats=1):
        torch.get_device_module(options.device).synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            for inputs in calls:
                function(**inputs)
        torch.get_device_module(options.device).synchronize()
        return (time.perf_counter() - began) / repeats / len(calls)

    warnings.filterwarnings("error", "KernelArc runs")  # a fallback would be measured in our name
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    dtype = torch.bfloat16 if name == "llama" else torch.float16
    if name == "bert-fp32":
        dtype = torch.float32
    with torch.device(options.device):
        model, calls = build(name, options.layers, options.batch)
    model = model.eval().to(dtype)
    for inputs in calls:
        inputs |= {
            key: one.to(dtype) for key, one in inputs.items() if torch.is_tensor(one) and one.is_floating_point()
        }
    compiled = torch.compile(model, **settings)
    timed(model)  # so that no first call pays for loading the libraries
    first = timed(compiled) * len(calls)
    timed(compiled, 3)  # CUDA graphs are recorded in later calls
    wait_for_turn()
    eager = timed(model, 1 if name == MIXED else 10)
    with torch.compiler.set_stance("fail_on_recompile"):
        repeats = max(1, int(ROUND_SECONDS / timed(compiled) / len(calls)))
        seconds = median_of_turns(lambda: timed(compiled, repeats), ROUNDS)
    expected = model(**calls[-1])[0].float()
    error = (compiled(**calls[-1])[0].float() - expected).norm() / expected.norm()
    if settings.get("backend"):
        print(kernelarc.explain(compiled), file=sys.stderr)
    return {"seconds": seconds, "first": first, "eager": eager, "error": error.item()}


def describe(found):
    times = f"{found['seconds'] * 1e3:8.3f} ms   eager {found['eager'] * 1e3:8.3f} ms"
    return f"{times}   warm-up {found['first']:6.1f} s   error {found['error']:.1e}"


def report(figure, speedups):
    listed = ", ".join(f"{name} {speedup:.2f}x" for name, speedup in speedups.items())
    half = [speedup for name, speedup in speedups.items() if name != "bert-fp32"]
    mean = f"; in 16 bits, geometric mean {statistics.geometric_mean(half):.2f}x" if len(half) > 1 else ""
    print(f"Figure {figure}: {listed}{mean}")


def contenders_for(options):
    ours = {
        1: {"backend": "kernelarc", "options": {"budget": options.budget}},
        2: {"backend": "kernelarc"},
    }
    settings = {LABELS[figure]: ours[figure] for figure in ours if figure in options.figures}
    if settings:
        settings |= {mode: {"mode": mode} for mode in options.rivals}
    contenders = {(name, label): settings[label] for name in options.models for label in settings}
    if 3 in options.figures:
        contenders[MIXED, LABELS[3]] = {"backend": "kernelarc", "dynamic": True}
        contenders[MIXED, "default"] = {"dynamic": True}
    return contenders


def compare(options):
    """Returns whether every contender ran."""
    contenders = contenders_for(options)
    # A search keeps many cores and the card busy, which would slow the others' first calls.
    searches = {key: contenders.pop(key) for key in list(contenders) if key[1] == LABELS[1]}
    results = run_all(contenders, options.jobs, describe)
    results |= run_all(searches, options.search_jobs, describe, divides_cores=True)

    def ratios(figure, measure):
        """Ours over the best rival's, for each model on which all ran."""
        found = {}
        for name in [MIXED] if figure == 3 else options.models:
            ours = results[name, LABELS[figure]]
            rivals = [results[name, mode] for mode in RIVALS if (name, mode) in results]
            if ours and all(rivals):
                found[name] = ours[measure] / min(rival[measure] for rival in rivals)
        return found

    for figure in sorted(options.figures):
        report(figure, {name: 1 / ratio for name, ratio in ratios(figure, "seconds").items()})
    if 2 in options.figures:
        listed = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios(2, "first").items())
        print(f"First call, over Inductor's: {listed}")
    return all(results.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--figures", nargs="+", type=int, choices=list(LABELS), default=list(LABELS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--budget", default="2m")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--search-jobs", type=int, default=1)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, help="fewer, for a smoke test")
    parser.add_argument("--batch", type=int, help="a smaller one, for a smoke test")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        hand_in(measure(*json.loads(options.measure), options))
    elif not compare(options):
        sys.exit(1)


if __name__ == "__main__":
    main()
