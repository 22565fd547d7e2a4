import pytest
import torch

from kernelarc.runtime.dispatch.buckets import Bucket, WarmUp
from kernelarc.runtime.dispatch.gate import Dispatcher, signature


def bucket(plan, low, high):
    return Bucket(plan, [(low, high)], [(0, 2, 0)], lambda n: (("cpu", torch.float32, (n,)),), [(low,), (high,)], 0)


def plan_for(dispatcher, x):
    return dispatcher.plan(signature(x), x)


def test_a_tuned_shape_comes_before_its_bucket_and_all_else_has_no_plan():
    dispatcher = Dispatcher({signature(torch.ones(4)): "tuned"}, [bucket("low", 2, 8), bucket(None, 9, 20)], WarmUp())
    for _ in range(2):  # the second time from memory
        found = [plan_for(dispatcher, torch.ones(size)) for size in (1, 2, 4, 8, 9, 21)]
        assert found == [None, "low", "tuned", "low", None, None]
        others = [torch.ones(3).double(), torch.ones(6)[::2], torch.ones(3, 1), torch.ones(3, requires_grad=True)]
        assert not any(plan_for(dispatcher, x) for x in others)


def test_related_buckets_warm_up_once_and_again_after_a_failure():
    calls = []
    warm_up = WarmUp()
    warm_up.is_on = True

    def plan(x):
        calls.append((len(x), warm_up.may_compile()))
        if len(calls) == 1:
            raise torch.OutOfMemoryError

    dispatcher = Dispatcher({}, [bucket(plan, 2, 8), bucket(plan, 9, 20)], warm_up)
    with pytest.raises(torch.OutOfMemoryError):
        plan_for(dispatcher, torch.ones(5))
    assert [plan_for(dispatcher, torch.ones(size)) for size in (5, 11)] == [plan, plan]
    assert calls == [(size, True) for size in (2, 2, 8, 9, 20)] and not warm_up.may_compile()
