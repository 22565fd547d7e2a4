"""What counts against a campaign's budget."""

import fcntl
import threading
import time

import pytest
import torch

from kernelarc.campaign.budget import Budget
from kernelarc.guard.timing.lock import Cost, DeviceLock

HELD = 0.2


@pytest.mark.parametrize("mode", [fcntl.LOCK_SH, fcntl.LOCK_EX])
@pytest.mark.parametrize("is_own", [True, False])
def test_only_waiting_for_another_campaign_stops_the_clock(mode, is_own, monkeypatch):
    monkeypatch.setenv("KERNELARC_CPU_LOCK", "test_budget")
    budget = Budget(60, time.monotonic())
    lock = DeviceLock(torch.device("cpu"), budget.waiting)
    holder = lock if is_own else DeviceLock(torch.device("cpu"))
    threading.Timer(HELD, holder.acquire(mode, 0).close).start()
    with lock.turn(Cost(), timing=True):
        if is_own:
            assert budget.waited == 0 and budget.spent >= HELD
        else:
            assert budget.waited > budget.spent


def test_pauses_that_overlap_count_once(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("kernelarc.campaign.budget.time.monotonic", lambda: now[0])
    budget = Budget(60, 0)
    now[0] += 1
    with budget.aside():
        now[0] += 2
        with budget.waiting():
            now[0] += 4
    with budget.waiting():
        now[0] += 8
    assert (budget.spent, budget.spending(0).baseline_compile_seconds, budget.waited) == (1, 2, 12)
    assert budget.now() == 3  # deadlines pass while it compiles, but not while it waits
