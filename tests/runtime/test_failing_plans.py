"""A plan that cannot be loaded or built leaves its calls to the original."""

import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kernelarc.api.loading import Run, plans_of
from kernelarc.problem.candidate import Candidate
from kernelarc.runtime import closed
from kernelarc.runtime.interface import Interface, Whole
from kernelarc.runtime.kernel import Kernel
from tests.support.helpers import source
from tests.support.planning import plan

SOLUTION = """
    tries = []

    def plan(x):
        tries.append(1)
        {body}

    PLANS = {{(4,): plan}}

    def run(x):
        return PLANS.get(tuple(x.shape), reference.run)(x)
"""


def plans_that(body):
    return plans_of(Candidate(files={"solution.py": source(SOLUTION.format(body=body)), "reference.py": ""}))


def kernel_that(body, original, updates):
    whole = Whole(closed.digest(original), ["x"], {}, "", "")
    return Kernel(original, plans_that(body), Interface("cpu", {}, updates, whole=whole))


def warned(calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calls()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_update_before_the_failure_is_made_only_once(mode):
    kernel = kernel_that("x.add_(1); raise OSError('no compiler')", lambda x: x.add_(1), updates=True)
    with mode():
        whole = torch.zeros(3, 8)
        [message] = warned(lambda: [kernel(whole[1, 1::2]) for _ in range(3)])
    assert whole.sum() == 12 and whole[1, 1::2].tolist() == [3] * 4
    assert "no compiler" in message and kernel.fallbacks == 3 and len(kernel.plans.solution.tries) == 1


def test_a_late_error_after_an_update_is_raised_and_the_call_is_not_repeated():
    kernel = kernel_that("x.add_(1); assert len(tries) == 1", lambda x: x.add_(1), updates=True)
    x = torch.zeros(4)
    kernel(x)
    with pytest.raises(AssertionError):
        kernel(x)
    assert x.tolist() == [2] * 4


def test_bad_inputs_get_the_originals_error_and_do_not_condemn_the_plan():
    kernel = kernel_that("assert x.max() < 4; return x[x]", lambda x: x[x], updates=False)
    for _ in range(2):
        with pytest.raises(IndexError):
            kernel(torch.arange(4) + 1)
        assert kernel(torch.arange(4)).tolist() == [0, 1, 2, 3] and kernel.fallbacks == 0


def test_a_checkpoint_that_stops_early_is_no_failure():
    kernel = kernel_that("return x.sin() + 1", lambda x: x.sin() + 1, updates=False)
    x = torch.ones(4).requires_grad_()
    checkpoint(kernel, x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, x.cos()) and kernel.fallbacks == 0


def test_a_result_that_cannot_be_imported_runs_the_original():
    kernel = kernel_that("pass\n    raise OSError('no NVRTC')", lambda x: -x, updates=False)
    [message] = warned(lambda: torch.testing.assert_close(kernel(torch.ones(4)), -torch.ones(4)))
    assert "no NVRTC" in message and kernel.fallbacks == 1


def test_a_problems_run_falls_back_to_its_reference():
    run = Run(lambda x: -x, plans_that("raise OSError('no compiler')"))
    assert not warned(lambda: run(torch.ones(5)))
    assert len(warned(lambda: [torch.testing.assert_close(run(x=torch.ones(4)), -torch.ones(4)) for _ in "ab"])) == 1
    assert run.fallbacks == 2


@pytest.mark.parametrize("dynamic", [None, {"seq": (2, 9)}])
def test_without_a_compiler_a_library_s_calls_go_to_the_original(dynamic, monkeypatch):
    def function(x):
        return x.sin() * 3.25

    x = torch.randn(4, 3)
    planned = plan(function, x, dynamic=dynamic)
    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    kernel = planned.kernel({"inductor": {"ahead": True}})
    monkeypatch.setenv("CXX", "no such compiler")
    [message] = warned(lambda: [torch.testing.assert_close(kernel(x), function(x)) for _ in range(2)])
    assert "no C++ compiler" in message and kernel.fallbacks == 2
