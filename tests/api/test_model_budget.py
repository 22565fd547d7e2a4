import time
from unittest import mock

import pytest

from kernelarc.api.model_budget import ModelBudget
from kernelarc.campaign.run import optimize
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.summary import current_setup
from kernelarc.store.folder import read_campaign
from tests.support.helpers import problem


def settings_for(budget, spent=0.0, run=0.01, is_cpu=False, share=1.0, trace=2.0):
    return ModelBudget(Settings(budget=budget), time.monotonic() - spent, run, is_cpu).for_campaign(share, trace)


def seconds_for(*arguments, **keywords):
    return pytest.approx(settings_for(*arguments, **keywords).budget, abs=1)


def test_time_is_kept_back_for_checking_the_whole_run():
    assert seconds_for(200, spent=10) == 170
    assert seconds_for(200, spent=10, run=3) == 118


def test_a_campaign_pays_for_an_overrun_before_it_and_gains_from_an_early_end():
    assert seconds_for(200, share=0.5) == 90
    assert seconds_for(200, spent=120) == 60
    assert seconds_for(200, spent=30) == 150
    assert seconds_for(200, spent=300) == 0


def test_no_campaign_starts_with_less_time_than_its_trace_took():
    assert settings_for(200, spent=160, trace=30).budget == 0
    assert seconds_for(200, spent=160, trace=10) == 20


def test_on_a_cpu_time_is_kept_back_for_the_baseline_and_for_libraries():
    assert seconds_for(200, is_cpu=True) == 140
    assert seconds_for(400, is_cpu=True, trace=8) == 290
    settings = settings_for(200, is_cpu=True)
    assert settings.builds_libraries and not settings.is_hurried


@pytest.mark.parametrize(("budget", "is_cpu"), [(100, True), (40, False)])
def test_a_short_campaign_gets_all_its_time_and_compiles_nothing_apart_from_it(budget, is_cpu):
    settings = settings_for(budget, is_cpu=is_cpu)
    assert settings.is_hurried and not settings.builds_libraries
    assert settings.budget == pytest.approx(0.9 * budget, abs=1)


def test_a_hurried_campaign_has_no_compiled_baseline_and_its_default_plan_is_a_library(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # a library takes many seconds to build
    posed = problem("def run(x):\n    return (x * 2).tanh() + 1", {"x": [8]})
    settings = Settings(device="cpu", candidates=1, is_hurried=True)
    summary = optimize(posed, tmp_path / "campaign", settings, mock.Mock(), time.monotonic())
    assert summary.speedup["torch_compile"] is None
    with read_campaign(tmp_path / "campaign") as store:
        [default] = [attempt for attempt in store.attempts(current_setup(store)) if attempt.agent == "default"]
    assert default.recipe["inductor"]["ahead"]
