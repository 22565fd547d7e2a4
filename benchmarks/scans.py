"""The three scans of `kernelarc.ops` in device time, beside the same mathematics in plain PyTorch.

Usage: python benchmarks/scans.py
       python benchmarks/scans.py --length 8192 --compile      the chunked ones also under `torch.compile`
"""

import argparse
import functools

import torch
import torch.nn.functional as F

from kernelarc import ops
from kernelarc.bench.products import Timer
from kernelarc.ops import scans


def calls(batch, length):
    """Returns each function with its operator and its inputs, in the sizes of a layer of a mid-sized model."""

    def normal(*shape):
        return torch.randn(batch, length, *shape, dtype=torch.bfloat16, device="cuda")

    def decays(heads):
        return -F.softplus(normal(heads).float()) / 8

    query, key = (F.normalize(normal(32, 128), dim=-1) for _ in range(2))
    return [
        (ops.linear_scan, scans.LINEAR_SCAN, [normal(2560).sigmoid(), normal(2560)]),
        (ops.ssd_scan, scans.SSD_SCAN, [normal(80, 64), decays(80), normal(1, 128), normal(1, 128)]),
        (ops.gated_delta_rule, scans.GATED_DELTA_RULE, [query, key, normal(32, 128), decays(32), normal(32).sigmoid()]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    timer = Timer(head_start=5e-3)
    print(torch.cuda.get_device_name())
    for function, operator, inputs in calls(options.batch, options.length):
        contenders = {"kernelarc": function, "eager": operator.definition}
        if options.compile and function is not ops.linear_scan:
            contenders["torch.compile"] = torch.compile(operator.definition)
        times = timer.medians({name: functools.partial(one, *inputs) for name, one in contenders.items()}, 5)
        print(
            f"{function.__name__:18}", "   ".join(f"{name} {seconds * 1e6:8.0f} us" for name, seconds in times.items())
        )


if __name__ == "__main__":
    main()
