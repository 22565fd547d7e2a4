"""The recorded graphs as the variants of one problem: each graph, on inputs of one kind or over one shape bucket."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernelarc.capture import templates
from kernelarc.capture.recorder import Step
from kernelarc.capture.sizes import Sample
from kernelarc.capture.traces import Signature, Trace
from kernelarc.runtime.interface import Entry

_FEWEST_CALLS = 3  # of a graph that is worth a plan, if it is only a part
_MOST_VARIANTS = 64


class Variant(NamedTuple):
    steps: list[tuple[Sample, Step]]  # the timed one first
    layouts: list[Any]  # of its inputs, with the range of each size
    signature: Signature | None
    place: int  # among the graphs of its call

    @property
    def step(self) -> Step:
        return self.steps[0][1]

    @property
    def sample(self) -> Sample:
        return self.steps[0][0]

    @property
    def entry(self) -> Entry:
        """Its entry if the search leaves it out."""
        graph = self.step.graph
        digests = list(dict.fromkeys([graph.digest, graph.inference_digest]))
        names = [f"input {position}" for position in range(len(self.layouts))]
        return Entry(digests, names, self.layouts, self.step.autocast, None, [], self.step.gradients)

    @property
    def key(self) -> str:
        return repr([self.step.graph.digest, self.layouts, self.step.autocast])


def variants_of(traces: Sequence[Trace]) -> Iterator[Variant]:
    for timed in (trace for trace in traces if trace.sample.timed):
        bucket = (timed.sample.example, timed.sample.bucket)
        others = [one for one in traces if not one.sample.timed and (one.sample.example, one.sample.bucket) == bucket]
        is_same_throughout = all(_outline(other) == _outline(timed) for other in others)
        for place, step in enumerate(timed.steps):
            steps = [(trace.sample, trace.steps[place]) for trace in (timed, *others) if is_same_throughout]
            if steps and _follows_the_sizes(steps):
                yield Variant(steps, _hull([step.layouts for _, step in steps]), timed.signature, place)
            else:
                alone = timed.sample._replace(bucket={})
                yield Variant([(alone, step)], step.layouts, timed.signature, place)


def _outline(trace: Trace) -> Any:
    return [step.graph.digest for step in trace.steps], trace.signature and trace.signature.arguments


def _follows_the_sizes(steps: Sequence[tuple[Sample, Step]]) -> bool:
    """Whether its inputs differ only in their sizes, and each size that varies is that of an axis."""
    if any(step.weights != steps[0][1].weights for _, step in steps):  # a cache has a tensor for each size
        return False
    columns = list(zip(*(step.layouts for _, step in steps), strict=True))
    if any(len({(layout[0], len(layout)) for layout in column}) > 1 for column in columns):
        return False
    axes = {tuple(layout[axis][0] for layout in column) for column in columns for axis in range(1, len(column[0]))}
    varying = [name for name, (low, high) in steps[0][0].bucket.items() if low < high]
    return all(tuple(sample.sizes[name] for sample, _ in steps) in axes for name in varying)


def _hull(samples: Sequence[list[Any]]) -> list[Any]:
    hull = []
    for layouts in zip(*samples, strict=True):
        axes = zip(*(layout[1:] for layout in layouts), strict=True)
        hull.append([layouts[0][0], *([min(sizes)[0], max(sizes)[0]] for sizes in axes)])
    return hull


def have_the_functions_signature(traces: Sequence[Trace], variants: Sequence[Variant], trains: bool) -> bool:
    """Whether each call is one graph that can be searched, and its arguments tell which."""
    if not all(trace.signature for trace in traces):
        return False
    if any(variant.step.obstacle or variant.step.graph.trains != trains for variant in variants):
        return False
    return not any(itertools.starmap(_are_ambiguous, itertools.combinations(variants, 2)))


def _are_ambiguous(first: Variant, second: Variant) -> bool:
    def described(variant: Variant) -> tuple[Any, list[Any], Any]:
        assert variant.signature
        template = {"list": list(variant.signature.arguments.values())}
        values = variant.step.values
        look = templates.with_inputs(template, lambda position: (values[position].dtype, values[position].ndim))
        sizes = [size for position, _ in templates.paths_in(template) for size in variant.layouts[position][1:]]
        work = (variant.step.graph.digest, template, variant.signature.results, variant.step.weights)
        return repr(look), sizes, (work, variant.step.autocast)

    look, sizes, work = described(first)
    other_look, other_sizes, other_work = described(second)
    if look != other_look or work == other_work:
        return False
    return all(mine[0] <= theirs[1] and theirs[0] <= mine[1] for mine, theirs in zip(sizes, other_sizes, strict=True))


def worth_searching(variants: Sequence[Variant], trains: bool) -> list[Variant]:
    """Of the graphs that are only parts of their calls, returns the largest that one campaign can take, once each."""
    distinct = {variant.key: variant for variant in reversed(variants)}
    usable = [variant for variant in reversed(distinct.values()) if not variant.step.obstacle]
    usable = [variant for variant in usable if variant.step.graph.trains == trains]
    large = [variant for variant in usable if variant.step.graph.calls >= _FEWEST_CALLS] or usable
    largest = sorted(large, key=lambda variant: -variant.step.graph.calls)
    return [variant for variant in largest if variant.step.flags == largest[0].step.flags][:_MOST_VARIANTS]
