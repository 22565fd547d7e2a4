import torch

from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import operation
from kernelarc.compiler.passes.counters import MERGE_COUNTERS
from kernelarc.device.target import described_target


def step(cache, first, second, third, fourth):
    places = []
    for counter in (first, second):
        places.append(torch.arange(1) + counter)
        counter.add_(1)
        cache.index_copy_(0, places[-1], cache[:1] + 1)
    third.add_(1)
    fourth.add_(2)
    return places, cache[0] * third


def inputs():
    return [torch.zeros(8), *map(torch.tensor, range(2, 6))]


def test_only_counters_that_nothing_reads_afterwards_advance_together():
    program = trace(step, inputs(), described_target(90), updates=True, varying=False)
    assert MERGE_COUNTERS.apply(program, {})
    program.graph.lint()
    names = [operation(node) for node in program.nodes]
    assert (names.count("_foreach_add_"), names.count("add_")) == (1, 2)
    mine = inputs()
    theirs = inputs()
    torch.testing.assert_close((run(program, *mine), mine), (step(*theirs), theirs))
