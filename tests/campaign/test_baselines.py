"""`torch.compile` beside the search. The CPU stands in for a GPU, and an import that waits for a slow compiler."""

import time
from unittest import mock

import pytest

from kernelarc.agents.space import Space
from kernelarc.campaign.run import optimize
from kernelarc.campaign.settings import Settings
from kernelarc.guard.timing.lock import DeviceLock
from tests.support.helpers import candidate, problem, sleepy

REFERENCE = sleepy(5, "x * 2 if x[0] > -1e30 else x") + "run = torch.compiler.disable(run)"
TUNABLE = "KNOBS = {'TICKS': [20, 30]}\nTICKS = 20\n" + sleepy("TICKS")


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The baseline compiles until this file exists."""
    path = tmp_path / "compiled"
    waits = f"import os, time\nwhile not os.path.exists({str(path)!r}):\n    time.sleep(0.01)\n"
    monkeypatch.setattr(Space, "stock_compiled", lambda _: candidate(waits + REFERENCE))
    monkeypatch.setattr("kernelarc.campaign.baselines._LEAST_PATIENCE", 0.5)
    monkeypatch.setattr(Space, "spare_inductor_the_whole", lambda _: None)
    start = DeviceLock.__init__

    def as_on_a_gpu(lock, *arguments):
        start(lock, *arguments)
        lock.on_cpu = False

    monkeypatch.setattr(DeviceLock, "__init__", as_on_a_gpu)
    return path


def test_it_holds_up_no_search_is_absent_if_late_and_gets_another_try_under_a_larger_budget(compiled, tmp_path):
    posed = problem(REFERENCE, {"x": [8]})

    def run(**settings):
        def announce(event):
            if event.text.startswith("waiting for torch.compile") and settings["candidates"]:
                compiled.touch()

        observer = mock.Mock(announce=announce)
        return optimize(posed, tmp_path / "campaign", Settings(device="cpu", **settings), observer, time.monotonic())

    late = run(budget=1, candidates=0, start=candidate(TUNABLE))
    assert late.final and late.speedup["torch_compile"] is None
    assert any("torch_compile is rejected: it had not finished" in note for note in late.notes)

    # It can finish only once the search has ended.
    resumed = run(budget=600, candidates=1)
    assert resumed.candidates == 1 and resumed.final and resumed.speedup["torch_compile"]
    assert not any("torch_compile" in note for note in resumed.notes)


@pytest.mark.parametrize("runners", [1, 2])
def test_a_caller_that_promised_a_time_does_not_wait_for_it(runners, compiled, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelarc.guard.ipc.pool.MAX_RUNNERS", runners)
    settings = Settings(device="cpu", budget=600, candidates=1, start=candidate(TUNABLE), waits_for_baseline=False)
    summary = optimize(problem(REFERENCE, {"x": [8]}), tmp_path / "campaign", settings, mock.Mock(), time.monotonic())
    assert summary.candidates == 1 and summary.final and summary.speedup["torch_compile"] is None
    assert not any("torch_compile is rejected" in note for note in summary.notes)
