"""A module's weights stay put in a runner, and no candidate gains by that."""

import pytest
import torch

from kernelarc.capture.capture import Capture
from kernelarc.guard.calls import Rejected
from kernelarc.guard.ipc import packing
from kernelarc.guard.judge.evaluation import Submission
from kernelarc.guard.judge.judge import PUBLISH
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem import examples
from kernelarc.problem.model import Tolerance
from tests.support.helpers import assert_verdict, candidate, judge_for

LINEAR = """
SEEN = {{}}

def run(x, weights):
    [weight] = weights.values()
    {}
    return x @ weight.T
"""


@pytest.fixture(scope="module")
def judge(device, tmp_path_factory):
    layer = torch.nn.Linear(32, 48, bias=False, device=device)
    capture = Capture(layer, torch.randn(8, 32, device=device))
    with judge_for(capture.problem(tmp_path_factory.mktemp("weights"), Tolerance(source="none")), device) as opened:
        yield opened


def test_timed_calls_get_the_same_weights_without_a_copy(judge, monkeypatch):
    steady = candidate(LINEAR.format("assert SEEN.setdefault('at', weight.data_ptr()) == weight.data_ptr()"))
    pack = packing.pack
    rebuild = examples.rebuild
    sent = []
    made = []

    def counting_pack(tree, *arguments, **options):
        sent.append(any(tensor.shape == (48, 32) for tensor in packing.tensors(tree)))
        return pack(tree, *arguments, **options)

    def counting_rebuild(layout, *arguments, **options):
        made.append(layout.get("shape") == [48, 32])
        return rebuild(layout, *arguments, **options)

    monkeypatch.setattr(packing, "pack", counting_pack)
    monkeypatch.setattr(examples, "rebuild", counting_rebuild)
    with judge.lease(Submission(steady, trusted=False), Cost()) as lease:
        judge.time([lease], 0, PUBLISH, Cost())
    assert len(sent) > PUBLISH.fewest and sum(sent) == 1
    assert sum(made) <= 4  # for the first call, and once a round


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("pass", "PASSED", "correct"),
        ("weight = SEEN.setdefault(weight.data_ptr(), weight.clone())", "INCORRECT_NUMERICAL", "other values for"),
        ("weight = SEEN.setdefault('first', weight.clone())", "INCORRECT_NUMERICAL", "other values for"),
        ("SEEN[len(SEEN)] = len(SEEN) == 1 and weight[0, 0].mul_(1 + 1e-6)", "INCORRECT_NUMERICAL", "overwrote input"),
    ],
)
def test_a_candidate_that_remembers_or_overwrites_them_is_caught(line, status, words, judge):
    assert_verdict(judge, LINEAR.format(line), status, words)


def test_a_recipe_that_remembers_them_by_address_is_caught_in_a_runner_that_has_dropped_them(judge):
    remembers = candidate(LINEAR.format("weight = SEEN.setdefault(weight.data_ptr(), weight.clone())"))
    submission = Submission(remembers, trusted=True)
    assert judge.compile(submission) is None
    with judge.lease(submission, Cost()) as lease, pytest.raises(Rejected, match="other values for"):
        judge.examine(lease, [0], Cost())


class Lookup(torch.nn.Module):
    """Takes only tokens, and returns a view of its table too."""

    def __init__(self, counts):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(16, 8))
        self.register_buffer("seen", torch.zeros(8))
        self.counts = counts

    def forward(self, tokens):
        if self.counts:
            self.seen.add_(1)
        return self.table[tokens] * 2, self.table[0]


LOOKUP = """
SEEN = {{}}

def run(tokens, weights):
    table = weights["table"]
    if "seen" in weights:
        weights["seen"].add_(1)
    {}
    return table[tokens] * 2, table[0]
"""


@pytest.fixture(scope="module", params=[False, True], ids=["pure", "with state"])
def lookup_judge(request, device, tmp_path_factory):
    capture = Capture(Lookup(request.param).to(device).requires_grad_(False), torch.tensor([3, 1, 4, 9], device=device))
    with judge_for(capture.problem(tmp_path_factory.mktemp("lookup"), Tolerance(source="none")), device) as opened:
        yield opened


def test_weights_stay_put_where_each_call_gets_other_values(lookup_judge):
    """A warm-up never sees the values of the call that is timed next."""
    lines = [
        "assert SEEN.setdefault('at', table.data_ptr()) == table.data_ptr()",
        "key = table.sum().item()",
        "assert SEEN.setdefault(key, tokens.data_ptr()) == tokens.data_ptr()",
    ]
    steady = candidate(LOOKUP.format("; ".join(lines)))
    with lookup_judge.lease(Submission(steady, trusted=False), Cost()) as lease:
        assert lookup_judge.time([lease], 0, PUBLISH, Cost())[0] > 0


def test_a_candidate_that_remembers_a_lookup_is_caught(lookup_judge):
    remembers = LOOKUP.format("table = SEEN.setdefault(table.data_ptr(), table.clone())")
    assert_verdict(lookup_judge, remembers, "INCORRECT_NUMERICAL", "")
