import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import kernelarc

pytestmark = pytest.mark.usefixtures("inductor")


def compiled(model):
    return torch.compile(model, backend="kernelarc")


def explained(fast, calls=3):
    for _ in range(calls):
        fast(torch.randn(2, 3, 8))
    return kernelarc.explain(fast)


class Shift(nn.Module):
    def forward(self, x):
        return x + 1


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = Shift()
        self.lstm = nn.LSTM(8, 8)

    def forward(self, x):
        x = self.shift(x)
        x, _ = self.lstm(x)
        return self.shift(x)


def branches_in_a_loop(x):
    for _ in range(2):
        if x.sum() > 0:
            x = x * 2
    return x


def test_each_model_counts_its_own_calls_without_a_graph():
    first = compiled(nn.LSTM(8, 8))
    for calls, fast in enumerate([first, compiled(nn.LSTM(8, 8)), compiled(nn.GRU(8, 8)), copy.deepcopy(first)], 2):
        explanation = explained(fast, calls)
        assert explanation.eager_calls == calls
        assert f"{calls} calls ran eagerly, with no graph: Attempted to wrap RNN" in str(explanation)


def test_a_frame_that_dynamo_gives_up_is_counted_with_its_line():
    explanation = explained(compiled(branches_in_a_loop))
    line = branches_in_a_loop.__code__.co_firstlineno + 2
    assert explanation.without_graph == {f"Data-dependent branching (test_eager_code.py:{line})": 3}


def test_code_between_graphs_is_named_once():
    explanation = explained(compiled(Tagger()))
    line = Tagger.forward.__code__.co_firstlineno + 2
    assert explanation.graphs
    assert explanation.eager_calls == 0
    assert explanation.untraced == (f"Attempted to wrap RNN, GRU, or LSTM (test_eager_code.py:{line})",)
    assert "runs eagerly, outside the graphs: Attempted" in str(explanation)


def test_a_module_that_dynamo_gives_up_leaves_other_modules_compiled():
    explained(compiled(nn.LSTM(8, 8)))
    explanation = explained(compiled(nn.Linear(8, 8)))
    assert len(explanation.graphs) == 1
    assert explanation.eager_calls == 0
    assert not explanation.untraced


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (lambda: torch.compiler.set_stance("force_eager"), "stance is force_eager"),
        (lambda: FlopCounterMode(display=False), "dispatch mode"),
    ],
)
def test_calls_while_dynamo_is_off_are_counted(block, cause):
    fast = compiled(lambda x: x + 1)
    with block():
        explanation = explained(fast)
    assert explanation.eager_calls == 3
    assert cause in str(explanation)


def test_a_call_that_raises_is_not_counted_and_one_in_a_handler_is():
    fast = compiled(nn.LSTM(8, 8))
    with contextlib.suppress(RuntimeError):
        fast(torch.randn(2, 3, 5))
    try:
        raise KeyError
    except KeyError:
        assert explained(fast).eager_calls == 3


def test_other_backends_are_left_alone():
    explanation = explained(torch.compile(Tagger(), backend="eager"))
    assert "No graphs" in str(explanation)
