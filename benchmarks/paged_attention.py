"""Device times of paged attention, with shuffled pages and a cold L2.

    python benchmarks/paged_attention.py [CASE ...]

A CASE may be the start of several names: `few` gives the batches with few keys, named by requests, queries and keys.
The bandwidth counts each listed key once, and is also given as a share of the card's peak. The FLOP count only the keys
that a query sees. The write is the time to fill the output with zeros.
"""

import argparse
import functools
import itertools
import random
from typing import NamedTuple

import torch

from kernelarc import ops
from kernelarc.bench.products import Timer


class Case(NamedTuple):
    requests: list[tuple[int, int]]  # the queries and the keys of each
    heads: int
    is_latent: bool = True  # with 512 + 64 columns. Otherwise there are 4 KV heads of 128


def ragged(requests, queries, keys):
    """The queries and the keys are each cut at random places."""
    rng = random.Random(requests)

    def cut(total):
        places = sorted(rng.randint(0, total) for _ in range(requests - 1))
        return [end - start for start, end in itertools.pairwise([0, *places, total])]

    return Case(list(zip(cut(queries), cut(keys), strict=True)), 32, is_latent=False)


FEW_KEYS = [
    (1, 34, 34),
    (4, 200, 30),
    (8, 700, 60),
    (6, 1100, 40),
    (12, 1500, 90),
    (20, 2200, 120),
    (30, 3000, 140),
    (40, 6000, 100),
    (64, 16384, 140),
    (1, 4000, 140),
    (1, 900, 140),
    (1, 100, 100),
    (1, 250, 250),
]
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
    **{"few-{}-{}-{}".format(*totals): ragged(*totals) for totals in FEW_KEYS},
    "few-skewed": Case([(2, 2)] * 10 + [(200, 200)] + [(2, 2)] * 10, 32, is_latent=False),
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


def measure(case, timer):
    with torch.device("cuda"):
        call = functools.partial(ops.latent_attention if case.is_latent else ops.paged_prefill, *operands(case))
    seconds = timer.medians({"ours": call, "write": call()[0].zero_})
    return f"{describe(case, seconds['ours'])}   the write: {seconds['write'] * 1e6:.1f} us"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    starts = parser.parse_args().cases or [""]
    for start in starts:
        if not any(name.startswith(start) for name in CASES):
            parser.error(f"there is no case {start!r}")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    timer = Timer(head_start=2e-3)
    for name, case in CASES.items():
        if name.startswith(tuple(starts)):
            print(f"{name:20}{measure(case, timer)}", flush=True)


if __name__ == "__main__":
    main()
