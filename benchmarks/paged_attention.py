"""Device times of paged attention, with shuffled pages and a cold L2.

    python benchmarks/paged_attention.py [CASE ...]

The bandwidth counts each listed key once, and is also given as a share of the card's peak. The FLOP count only the keys
that a query sees.
"""

import argparse
import functools
import itertools
from typing import NamedTuple

import torch

from kernelarc import ops
from kernelarc.bench.products import Timer


class Case(NamedTuple):
    requests: list[tuple[int, int]]  # the queries and the keys of each
    heads: int
    is_latent: bool = True  # with 512 + 64 columns. Otherwise there are 4 KV heads of 128


CASES = {
    "latent-long": Case([(1, 16384)] * 64, 16),
    "latent-one": Case([(1, 262144)], 16),
    "latent-long-skewed": Case([(1, 524288)] + [(1, 1000 + 230 * place) for place in range(63)], 16),
    "latent-skewed": Case([(1, 131072)] + [(1, 500)] * 63, 16),
    "latent-short": Case([(1, 450)] * 16, 16),
    "latent-128-heads": Case([(1, 4096)] * 64, 128),
    "latent-prefill": Case([(2048, 2048)] * 4, 16),
    "latent-chunk": Case([(32, 32768)], 16),
    "grouped-prefill": Case([(2048, 2048)] * 4, 32, is_latent=False),
    "grouped-chunk": Case([(64, 32768)], 32, is_latent=False),
    "grouped-skewed": Case([(32, 200)] * 30 + [(64, 32768)], 32, is_latent=False),
    "grouped-few": Case([(100, 100)], 32, is_latent=False),
}


def offsets(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


def operands(case):
    """The arguments of the case's function, on the default device."""
    queries, keys = zip(*case.requests, strict=True)
    if case.is_latent:
        shapes = [(sum(queries), case.heads, size) for size in (512, 64)] + [(sum(keys), 1, size) for size in (512, 64)]
    else:
        shapes = [(sum(queries), case.heads, 128)] + 2 * [(sum(keys), 1, 4, 128)]
    floats = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    pages = torch.randperm(sum(keys), dtype=torch.int32)
    return [*floats, None if set(queries) == {1} else offsets(queries), offsets(keys), pages, 0.07]


def peak_bandwidth():
    """In bytes a second. Memory moves data twice a cycle, and its clock is given in kHz."""
    card = torch.cuda.get_device_properties()
    return 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8


def describe(case, seconds):
    pairs = sum(sum(range(max(keys - queries, 0) + 1, keys + 1)) for queries, keys in case.requests)
    flop = 2 * pairs * case.heads * (576 + 512 if case.is_latent else 2 * 128)
    moved = 2 * sum(keys for _, keys in case.requests) * (576 if case.is_latent else 2 * 4 * 128)
    bandwidth = f"{moved / seconds / 1e12:6.2f} TB/s {moved / seconds / peak_bandwidth():4.0%}"
    return f"{seconds * 1e6:8.1f} us {bandwidth} {flop / seconds / 1e12:6.0f} TFLOP/s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    timer = Timer(head_start=2e-3)
    for name in names:
        case = CASES[name]
        with torch.device("cuda"):
            call = functools.partial(ops.latent_attention if case.is_latent else ops.paged_prefill, *operands(case))
        print(f"{name:20}{describe(case, timer.medians({name: call})[name])}", flush=True)


if __name__ == "__main__":
    main()
