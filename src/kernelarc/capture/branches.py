"""Finds the sizes inside a shape bucket at which a function may take another branch than at the bucket's samples."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from kernelarc.capture.sizes import Sample
from kernelarc.capture.traces import Trace
from kernelarc.runtime.torch_compat import dynamo, frames

_MOST_POINTS = 1 << 16  # at which one guard is tried


def doubtful_samples(traces: Sequence[Trace]) -> Iterator[Sample]:
    """Yields, for each of Dynamo's guards on a timed sample's sizes, the first point of its bucket that fails it."""
    for timed in (trace for trace in traces if trace.sample.timed and trace.sample.bucket and trace.signature):
        sample = timed.sample
        group = [one for one in traces if (one.sample.example, one.sample.bucket) == (sample.example, sample.bucket)]
        [step] = timed.steps
        if any([one.graph.digest for one in trace.steps] != [step.graph.digest] for trace in group):
            continue
        symbols = _symbols(timed, group)
        found = [one.sample.sizes for one in group]
        for guard in step.size_guards:
            sizes = _first_failure(guard, symbols, sample) if guard.symbols <= symbols.keys() else None
            if sizes and sizes not in found:
                found.append(sizes)
                yield sample._replace(sizes=sizes, timed=False)


def _symbols(timed: Trace, group: Sequence[Trace]) -> dict[str, tuple[str, int]]:
    """Returns for each symbol the range that it follows, if any, and what it adds to that."""
    symbols: dict[str, tuple[str, int]] = {}
    for position, node in enumerate(timed.steps[0].graph.inputs):
        for axis, size in enumerate(dynamo.example_value(node).shape, 1):
            for name in ("", *timed.sample.bucket) if isinstance(size, torch.SymInt) else ():
                rests = {one.steps[0].layouts[position][axis][0] - one.sample.sizes.get(name, 0) for one in group}
                if len(rests) == 1:
                    symbols.setdefault(str(size), (name, rests.pop()))
    return symbols


def _first_failure(guard: frames.SizeGuard, symbols: dict[str, tuple[str, int]], sample: Sample) -> dict[str, int]:
    own = {symbol: symbols[symbol] for symbol in guard.symbols}
    names = sorted({name for name, _ in own.values() if name})
    ranges = [range(sample.bucket[name][0], sample.bucket[name][1] + 1) for name in names]
    stride = math.ceil((math.prod(map(len, ranges)) / _MOST_POINTS) ** (1 / max(len(ranges), 1)))
    for point in itertools.product(*(sizes[::stride] for sizes in ranges)):
        sizes = dict(zip(names, point, strict=True))
        if not guard.holds({symbol: sizes.get(name, 0) + rest for symbol, (name, rest) in own.items()}):
            return sample.sizes | sizes
    return {}
