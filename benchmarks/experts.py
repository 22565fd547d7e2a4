"""A mixture-of-experts layer of Transformers under `backend="kernelarc"`, beside `torch.compile` and bare products.

Weights are random. Times are wall time in a loop, on inputs that differ from call to call, so that decoding reads
its weights from memory. "Bare" is the layer's two `grouped_mm` calls alone, on rows that are already sorted.

Usage: python benchmarks/experts.py                                     Qwen3-30B-A3B's layer, at 4,096, 16 and 1 tokens
       python benchmarks/experts.py --model mixtral --tokens 4096
       python benchmarks/experts.py --experts batched_mm --tokens 1     as Transformers decodes
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

INPUTS = 8
ROUNDS = 7


def build(name, experts, device, shrink=1):
    if name == "mixtral":
        config = mixtral.MixtralConfig(hidden_size=4096 // shrink, intermediate_size=14336 // shrink)
        kind = mixtral.MixtralSparseMoeBlock
    else:
        config = qwen.Qwen3MoeConfig(
            hidden_size=2048 // shrink, moe_intermediate_size=768 // shrink, norm_topk_prob=True
        )
        kind = qwen.Qwen3MoeSparseMoeBlock
    config._experts_implementation = experts
    with torch.device(device):
        layer = kind(config).to(torch.bfloat16).eval()
    for weights in layer.parameters():
        weights.normal_(std=0.02)
    return layer


def bare_products(layer, inputs):
    """Returns a function of one of the inputs."""
    experts = layer.experts
    prepared = {}
    for x in inputs:
        keys, order = layer.gate(x[0])[2].flatten().sort()
        ends = torch.searchsorted(keys, torch.arange(experts.num_experts, device=x.device), right=True, out_int32=True)
        rows = x[0, order // layer.gate.top_k]
        prepared[id(x)] = (rows, rows[:, :1].repeat(1, experts.down_proj.shape[2]), ends)

    def run(x):
        rows, gated, ends = prepared[id(x)]
        F.grouped_mm(rows, experts.gate_up_proj.mT, offs=ends)
        F.grouped_mm(gated, experts.down_proj.mT, offs=ends)

    return run


def microseconds(function, inputs):
    device = torch.get_device_module(inputs[0].device)
    rounds = []
    for _ in range(ROUNDS):
        device.synchronize()
        began = time.perf_counter()
        for x in inputs:
            function(x)
        device.synchronize()
        rounds.append((time.perf_counter() - began) / len(inputs) * 1e6)
    return statistics.median(rounds)


def contenders(layer, inputs, rivals):
    """Returns them warm."""
    torch.compiler.reset()
    found = {"kernelarc": torch.compile(layer, backend="kernelarc", dynamic=False)}
    found |= {mode: torch.compile(layer, mode=mode, dynamic=False) for mode in rivals}
    found |= {"eager": layer, "bare": bare_products(layer, inputs)}
    for function in found.values():
        for x in inputs:
            function(x)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=("qwen3", "mixtral"), default="qwen3")
    parser.add_argument("--experts", choices=("grouped_mm", "batched_mm"), default="grouped_mm")
    parser.add_argument("--tokens", nargs="+", type=int, default=(4096, 16, 1))
    parser.add_argument("--rivals", nargs="*", choices=("default", "reduce-overhead"), default=("default",))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the widths, for a smoke test")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    layer = build(options.model, options.experts, options.device, options.shrink)
    for tokens in options.tokens:
        like = layer.gate.weight
        inputs = [like.new_empty(1, tokens, like.shape[1]).normal_() for _ in range(INPUTS)]
        functions = contenders(layer, inputs, options.rivals)
        expected = layer(inputs[0]).float()
        error = (functions["kernelarc"](inputs[0]) - expected).norm() / expected.norm()
        times = ", ".join(f"{name} {microseconds(function, inputs):.0f}" for name, function in functions.items())
        print(f"{tokens} tokens, in us: {times}; error {error:.1e}", flush=True)


if __name__ == "__main__":
    main()
