"""Training under `backend="kernelarc"`: a loss and its backward pass in wall time, beside `torch.compile`, in one run.

Weights are random, from configs. Each contender has a process and cold caches of its own. Liger's kernels are a second
peer if `liger-kernel` is installed. LoRA needs `peft` and `accelerate`.

Usage: python benchmarks/training.py                              all cases
       python benchmarks/training.py llama --layers 2             a smoke test
       python benchmarks/training.py --tiny --device cpu          the same code, on tiny models

`llama` is Llama-3.2-1B at 4 x 2048, `gpt2` has dropout and autocast at 8 x 1024, `qwen-lora` is Qwen2.5-1.5B under the
Trainer, and `resnet` and `vit` are ResNet-50 and ViT-B. Each `-accuracy` case has the error of every gradient, and the
loss over 200 steps. All contenders of a case must fit on the card at once, or `--jobs` must divide them.
"""

import argparse
import contextlib
import copy
import importlib.util
import json
import statistics
import sys
import tempfile
import time
import warnings

import torch
import transformers as hf
from contenders import hand_in, median_of_turns, run_all, wait_for_turn

import kernelarc

MODELS = ("llama", "gpt2", "qwen-lora", "resnet", "vit")
CASES = (*MODELS, *(f"{model}-accuracy" for model in MODELS))
BATCHES = {"llama": (4, 2048), "gpt2": (8, 1024), "qwen": (4, 2048), "resnet": (64,), "vit": (64,)}
OURS = "kernelarc"
RIVALS = ("compiled", "liger", "eager")
WITH_LIGER = ("llama", "qwen-lora")
WARM_UP = 5  # steps. Our backend decides on CUDA graphs in the first four
ROUNDS = 11
TINY_CLASSES = 67
ALL_NOISE = 10  # a relative error which means that the true gradient is zero, as that of the keys' bias is


def language_config(family, options):
    if family == "gpt2":
        sizes = {"vocab_size": TINY_CLASSES, "n_embd": 16, "n_head": 2} if options.tiny else {}
        return hf.GPT2Config(n_layer=options.layers or 12, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    real = (128256, 2048, 8192, 32, 8) if family == "llama" else (151936, 1536, 8960, 12, 2)
    sizes = dict(zip(names, (TINY_CLASSES, 16, 32, 2, 1) if options.tiny else real, strict=True))
    config, layers = (hf.LlamaConfig, 16) if family == "llama" else (hf.Qwen2Config, 28)
    return config(num_hidden_layers=options.layers or layers, tie_word_embeddings=True, use_cache=False, **sizes)


def vision_model(family, options):
    task = {"num_labels": 1000, "problem_type": "single_label_classification"}
    if family == "resnet":
        sizes = {"embedding_size": 4, "hidden_sizes": [8]} if options.tiny else {"hidden_sizes": [256, 512, 1024, 2048]}
        depths = [options.layers] * len(sizes["hidden_sizes"]) if options.layers else [3, 4, 6, 3]
        return hf.ResNetForImageClassification(hf.ResNetConfig(depths=depths, **task, **sizes))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "image_size": 32}
    config = hf.ViTConfig(num_hidden_layers=options.layers or 12, **task, **sizes if options.tiny else {})
    return hf.ViTForImageClassification(config)


def build(name, options):
    """Returns a model that is ready to train. GPT-2 stays in FP32, for autocast."""
    family = name.partition("-")[0]
    torch.manual_seed(0)
    with torch.device(options.device):
        if family in ("resnet", "vit"):
            return vision_model(family, options).bfloat16().train()
        model = hf.AutoModelForCausalLM.from_config(language_config(family, options))
    model.loss_type = "ForCausalLM"  # without it, GPT-2 logs a warning that ends the graph before the loss
    return (model if family == "gpt2" else model.bfloat16()).train()


def batch_for(name, model, options):
    sizes = BATCHES[name.partition("-")[0]]
    if len(sizes) == 1:
        count, side = (2, 32) if options.tiny else (sizes[0], 224)
        images = torch.randn(count, 3, side, side, dtype=torch.bfloat16, device=options.device)
        return {"pixel_values": images, "labels": torch.randint(1000, (count,), device=options.device)}
    count, length = (2, 12) if options.tiny else sizes
    count = 2 if name in ("llama-accuracy", "qwen-lora-accuracy") else count  # so that the contenders fit side by side
    # Some tokens are much likelier than others, which a model can learn.
    tokens = (model.config.vocab_size ** torch.rand(count, length, device=options.device)).long() - 1
    return {"input_ids": tokens, "labels": tokens.clone()}


def backend_options(options):
    return {"budget": options.budget, "fused_loss": True if options.tiny else None}


def contender(label, model, options):
    if label == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)
    if label == OURS:
        return torch.compile(model, backend=OURS, options=backend_options(options))
    return torch.compile(model) if label == "compiled" else model


def loss_and_backward(name, model, call, batch, is_exact=False):
    model.zero_grad()
    kind = batch["labels"].device.type
    with torch.autocast(kind, torch.bfloat16, enabled=name.startswith(("gpt2", "qwen")) and not is_exact):
        loss = call(**batch).loss
    loss.backward()
    return loss.detach()


def now(options):
    torch.get_device_module(options.device).synchronize()
    return time.perf_counter()


def peak_bytes(options):
    """Returns the most since it was last asked. The pools of CUDA graphs count whole, also where they are free."""
    if options.device == "cpu":
        return 0
    pools = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    peak = torch.cuda.max_memory_allocated() + sum(one["total_size"] - one["allocated_size"] for one in pools)
    torch.cuda.reset_peak_memory_stats()
    return peak


def eager_calls(label, model):
    if label != OURS:
        return 0
    explanation = kernelarc.explain(model)
    print(explanation, file=sys.stderr)
    assert explanation.graphs
    return explanation.eager_calls


def speed(name, label, options):
    model = build(name, options)
    batch = batch_for(name, model, options)
    call = contender(label, model, options)

    def timed():
        began = now(options)
        loss_and_backward(name, model, call, batch)
        return now(options) - began

    first, *_ = [timed() for _ in range(WARM_UP)]
    peak_bytes(options)
    seconds = median_of_turns(timed, ROUNDS)
    return {"seconds": seconds, "first": first, "peak": peak_bytes(options), "eager calls": eager_calls(label, model)}


class StepTimer(hf.TrainerCallback):
    """Times each step of a Trainer but for its optimiser."""

    def __init__(self, options):
        self.options = options
        self.seconds = []

    def on_step_begin(self, *_, **__):
        if len(self.seconds) == WARM_UP:
            peak_bytes(self.options)
        if len(self.seconds) >= WARM_UP:
            wait_for_turn()
        self.began = now(self.options)

    def on_pre_optimizer_step(self, *_, **__):
        self.seconds.append(now(self.options) - self.began)


def with_lora(model, **settings):
    import peft

    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_dropout=0.05, target_modules="all-linear", **settings)
    return peft.get_peft_model(model, lora)


def speed_under_the_trainer(name, label, options):
    kernelarc.register_with_accelerate()
    model = build(name, options)
    batch = batch_for(name, model, options)
    rows = [{key: tensor[row].cpu() for key, tensor in batch.items()} for row in range(len(batch["labels"]))]
    timer = StepTimer(options)
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=len(rows),
            max_steps=WARM_UP + ROUNDS,
            bf16=True,
            use_cpu=options.device == "cpu",
            torch_compile_backend={OURS: OURS, "compiled": "inductor"}.get(label),
            use_liger_kernel=label == "liger",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = hf.Trainer(with_lora(model), arguments, train_dataset=rows, callbacks=[timer])
        if label == OURS:
            trainer.accelerator.state.dynamo_plugin.options = backend_options(options)
        trainer.train()
    seconds = statistics.median(timer.seconds[WARM_UP:])
    eager = eager_calls(label, trainer.model)
    return {"seconds": seconds, "first": timer.seconds[0], "peak": peak_bytes(options), "eager calls": eager}


def gradients_of(model):
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def exact_gradients(name, model, batch):
    exact = copy.deepcopy(model).float()
    if "input_ids" in batch:
        exact.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        floats = {key: value.float() for key, value in batch.items() if value.is_floating_point()}
        loss_and_backward(name, exact, exact, batch | floats, is_exact=True)
    return [gradient.cpu() for gradient in gradients_of(exact)]


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def accuracy(name, label, options):
    """Returns each gradient's relative error against FP32, and the loss of each step. Dropout is off."""
    model = build(name, options)
    # An adapter begins with zeros, which give its other half no gradient.
    model = without_dropout(with_lora(model, init_lora_weights=False) if "lora" in name else model)
    batch = batch_for(name, model, options)
    exact = exact_gradients(name, model, batch)
    torch.cuda.empty_cache()
    call = contender(label, model, options)
    loss_and_backward(name, model, call, batch)
    pairs = ((found, right.to(found.device)) for found, right in zip(gradients_of(model), exact, strict=True))
    errors = [float((found - right).norm() / right.norm()) for found, right in pairs]
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2 if options.tiny else 1e-4)
    losses = []
    for _ in range(options.steps):
        losses.append(float(loss_and_backward(name, model, call, batch_for(name, model, options))))
        optimiser.step()
    return {"errors": errors, "losses": losses, "eager calls": eager_calls(label, model)}


def measure(name, label, options):
    if name.endswith("accuracy"):
        return accuracy(name, label, options)
    return (speed_under_the_trainer if name.endswith("lora") else speed)(name, label, options)


def describe(found):
    if "losses" in found:
        error = statistics.median(found["errors"])
        return f"loss {found['losses'][0]:.4f} to {found['losses'][-1]:.4f}   median error {error:.1e}"
    return f"{found['seconds'] * 1e3:8.2f} ms   peak {found['peak'] / 1e9:5.2f} GB   first step {found['first']:5.1f} s"


def beside_eager(found, eager):
    """Returns the ratio of each gradient's error to eager's, and the mean distance between the losses."""
    pairs = zip(found["errors"], eager["errors"], strict=True)
    ratios = [mine / theirs for mine, theirs in pairs if theirs < ALL_NOISE]
    return ratios, statistics.mean(abs(a - b) for a, b in zip(found["losses"], eager["losses"], strict=True))


def verdict(results):
    """Takes one model's figures by contender."""
    ours = results[OURS]
    parts = []
    if "losses" in ours:
        for label in (OURS, "compiled"):
            ratios, gap = beside_eager(results[label], results["eager"])
            errors = f"{statistics.median(ratios):.2f}x eager's in the median and at most {max(ratios):.2f}x"
            parts.append(f"{label}'s errors are {errors}, and its loss is {gap:.1e} away")
    else:
        parts += [
            f"{one['seconds'] / ours['seconds']:.2f}x {label}" for label, one in results.items() if one is not ours
        ]
        with contextlib.suppress(ZeroDivisionError):  # on a CPU
            parts.append(f"{ours['peak'] / results['compiled']['peak']:.2f} times the compiled peak memory")
    return "; ".join([*parts, f"{ours['eager calls']} eager calls"])


def compare(options):
    """Returns whether every contender ran."""
    has_liger = options.device != "cpu" and importlib.util.find_spec("liger_kernel")
    cases = {
        name: [OURS, *(rival for rival in options.rivals if rival != "liger" or (has_liger and name in WITH_LIGER))]
        for name in options.cases
    }
    found = run_all({(name, label): label for name in cases for label in cases[name]}, options.jobs, describe)
    for name, labels in cases.items():
        results = {label: found[name, label] for label in labels}
        print(f"{name}: {verdict(results) if all(results.values()) else 'failed'}")
    return all(found.values())


def read_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=CASES, help=", ".join(CASES))
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    parser.add_argument("--budget", help="for a search, such as 2m; by default there is none")
    parser.add_argument("--jobs", type=int, default=1, help="contenders that compile side by side, if they fit")
    parser.add_argument("--steps", type=int, default=200, help="of the accuracy cases")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--layers", type=int, help="fewer, for a smoke test")
    parser.add_argument("--tiny", action="store_true", help="one narrow layer, and a small batch")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    if "compiled" not in options.rivals or ("eager" not in options.rivals and set(options.cases) - set(MODELS)):
        parser.error("--rivals needs compiled, and for accuracy also eager")
    options.layers = options.layers or (1 if options.tiny else None)
    return options


def main():
    options = read_options()
    if options.measure:
        warnings.filterwarnings("error", "KernelArc runs .* eagerly")  # a fallback would be measured in our name
        hand_in(measure(*json.loads(options.measure), options))
    elif not compare(options):
        sys.exit(1)


if __name__ == "__main__":
    main()
