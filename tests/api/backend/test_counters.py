import torch

import kernelarc
from tests.support.backend import compiled


class State:
    def __init__(self):
        self.seen = 5
        self.total = torch.zeros(4)


def served(function):
    """What each graph's routes serve."""
    return [route.inputs for graph in kernelarc.explain(function).graphs for route in graph.routes]


def test_a_counter_that_no_tensor_depends_on_is_no_size(inductor):
    def step(x, state):
        state.seen += 2
        state.total.add_(x)
        return x.sin() + state.total, state.seen * 3

    function = compiled(step)
    state = State()
    x = torch.randn(4)
    for calls in range(1, 5):
        torch.testing.assert_close(function(x, state), (x.sin() + calls * x, 3 * (5 + 2 * calls)))
    assert state.seen == 13 and served(function) == ["inputs (4, 4)"] * 2


def test_an_integer_that_a_tensor_depends_on_stays_in_the_graph(inductor):
    def step(x, start, counter):
        return x[start + 1 :].sin() * 2, start + counter, counter + 1, len(x) + 1

    function = compiled(step, dynamic=True)
    for start in range(2, 6):
        x = torch.randn(start + 9)
        torch.testing.assert_close(function(x, start, 40 + start), step(x, start, 40 + start))
    assert served(function) == ["any size"]
