"""Inductor's kernels are launched past their autotuners, in the backend's graphs alone."""

from unittest import mock

import pytest
import torch
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from kernelarc.runtime.inductor.options import safe_options
from kernelarc.runtime.inductor.passes import AfterPatterns
from kernelarc.runtime.torch_compat import launchers
from tests.support.backend import Block, compiled, taken


@pytest.fixture
def amended(monkeypatch):
    monkeypatch.setattr(AsyncCompile, "wait", AsyncCompile.wait)
    monkeypatch.setattr(launchers, "HAS_OWN_SHORTCUT", False)
    launchers.skip_autotuners.__wrapped__(AfterPatterns)


def calls_of(options, is_static=True):
    """Returns how many of four launches went through the autotuner, and how many past it. One is profiled."""
    tuner = object.__new__(CachingAutotuner)
    tuner.run = mock.Mock()
    tuner.launchers = [mock.Mock(_is_static=is_static)]
    scope = {"kernel": tuner}
    with config.patch(options):
        AsyncCompile().wait(scope)
    for _ in range(3):
        scope["kernel"].run(1, 2, stream=3)
    with torch.autograd.profiler.profile():
        scope["kernel"].run(1, 2, stream=3)
    [launcher] = scope["kernel"].launchers
    assert tuner.run.call_args_list + launcher.call_args_list == [mock.call(1, 2, stream=3)] * 4
    return tuner.run.call_count, launcher.call_count


def test_only_our_static_kernels_skip_their_autotuners(amended):
    assert calls_of(safe_options()) == (2, 2)
    assert calls_of(safe_options(), is_static=False) == (4, 0)
    assert calls_of({}) == (4, 0)


@pytest.mark.gpu
@pytest.mark.skipif(launchers.HAS_OWN_SHORTCUT, reason="this torch's autotuner is quick")
@pytest.mark.parametrize("dynamic", [False, True])
def test_on_a_gpu_a_second_training_step_asks_no_autotuner(dynamic, monkeypatch):
    block = Block().cuda()
    fast = compiled(block, dynamic=dynamic)
    x = torch.randn(5, 8, device="cuda")
    with torch.enable_grad():
        fast(x).square().sum().backward()
        monkeypatch.setattr(CachingAutotuner, "run", None)
        found = torch.autograd.grad(fast(x).square().sum(), block.inner.weight)
        torch.testing.assert_close(found, torch.autograd.grad(block(x).square().sum(), block.inner.weight))
    assert taken(block) == [("Inductor", 2)]
