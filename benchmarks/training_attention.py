"""`ops.flash_attention` with its gradients, beside PyTorch's kernels, in device time with a cold L2.

Each peer gets the mask in the form that suits it: SDPA as booleans, FlexAttention as blocks that are made beforehand,
and cuDNN as a flag, so only where one says it all. Ours has its summary made beforehand too, as layers share it.

Usage: python benchmarks/training_attention.py
"""

import functools
import sys
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from kernelarc.bench.products import Timer
from kernelarc.ops import flash

PEERS = ("cuDNN", "FlexAttention", "SDPA with the mask")
MASKS = {
    "none": lambda sample, head, query, key: key >= 0,
    "causal": lambda sample, head, query, key: key <= query,
    "padded": lambda sample, head, query, key: (key <= query) & (key < 2048 - 400 * sample),
    "packed": lambda sample, head, query, key: (key <= query) & (key // 700 == query // 700),
}


class Case(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    length: int
    size: int
    mask: str
    rate: float = 0.0


CASES = {
    "Llama-3.2-1B": Case(4, 32, 8, 2048, 64, "causal"),
    "Llama-3.2-1B, padded": Case(4, 32, 8, 2048, 64, "padded"),
    "Llama-3.2-1B, packed": Case(4, 32, 8, 2048, 64, "packed"),
    "Qwen2.5-1.5B": Case(4, 12, 2, 2048, 128, "causal"),
    "GPT-2, dropout": Case(8, 12, 12, 1024, 64, "causal", 0.1),
    "ViT-B": Case(64, 12, 12, 197, 64, "none"),
}


def contenders(case, query, key):
    """Returns functions of the queries, keys and values."""
    sizes = (case.batch, 1, case.length, case.length)
    seen = None if case.mask == "none" else create_mask(MASKS[case.mask], *sizes)
    summary = (None, None) if seen is None else flash.summarised(seen, query, key)

    def ours(*operands):
        seed = flash.random_seed(query) if case.rate else None
        return flash.attended(*operands, 0, *summary, seed, query.dtype, case.rate, False, None)

    def cudnn(*operands):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(*operands, None, case.rate, case.mask == "causal", enable_gqa=True)

    def masked(query, *others):
        others = [one.repeat_interleave(case.heads // case.key_heads, 1) for one in others]
        return scaled_dot_product_attention(query, *others, seen, case.rate)

    found = {"ours": ours, "SDPA with the mask": masked}
    if case.mask in ("none", "causal"):
        found["cuDNN"] = cudnn
    if not case.rate:
        blocks = create_block_mask(MASKS[case.mask], *sizes)
        flex = torch.compile(flex_attention, dynamic=False)
        found["FlexAttention"] = functools.partial(flex, block_mask=blocks, enable_gqa=True)
    return found


def both_passes(attend, gradient, *operands):
    out = attend(*operands)
    return out, *torch.autograd.grad(out, operands, gradient)


def operands_of(case):
    """Returns the output's gradient, and the queries, keys and values, as projections lay them out."""
    counts = (case.heads, case.heads, case.key_heads, case.key_heads)
    made = [torch.randn(case.batch, case.length, heads, case.size, device="cuda") for heads in counts]
    return [one.bfloat16().transpose(1, 2).requires_grad_() for one in made]


def main():
    if not torch.cuda.is_available():
        sys.exit("it needs a GPU")
    timer = Timer(head_start=6e-3)  # the host must have launched both passes before the device starts
    print(f"| both passes, us | ours | {' | '.join(PEERS)} |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        operands = operands_of(case)
        functions = contenders(case, *operands[1:3])
        calls = {label: functools.partial(both_passes, attend, *operands) for label, attend in functions.items()}
        if not case.rate:
            torch.testing.assert_close(calls["ours"](), calls["FlexAttention"](), atol=0.06, rtol=0.03)
        times = timer.medians(calls, 9)
        cells = [f"{times[label] * 1e6:.0f}" if label in times else "" for label in ("ours", *PEERS)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with torch.autograd.set_multithreading_enabled(False):  # the timer follows one thread's launches
        main()
