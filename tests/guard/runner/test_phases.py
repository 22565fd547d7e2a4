"""What a runner announces as compiling neither holds a GPU nor counts against the limit on a call."""

import torch

from kernelarc.guard.judge.evaluation import Submission
from kernelarc.guard.timing.lock import Cost
from tests.support.helpers import candidate, judge_for, problem

SLOW_INDUCTOR = """
import time
import torch._inductor.compile_fx

torch._inductor.compile_fx.compile_fx = lambda *args, **kwargs: time.sleep(0.5)

def run(x):
    torch._inductor.compile(None, [])
    return x * 2
"""


def test_inductor_without_dynamo_counts_as_compiling():
    doubling = problem("def run(x):\n    return x * 2", {"x": [8]}, workloads=({}, {}))
    submission = Submission(candidate(SLOW_INDUCTOR), trusted=True)
    with judge_for(doubling, torch.device("cpu")) as judge, judge.lease(submission, Cost()) as lease:
        judge.caller.first_call(lease, 0, Cost())  # this one imports it too
        judge.caller.first_call(lease, 1, cost := Cost())
    assert cost.compile_seconds >= 0.5
