import time

import pytest

from kernelarc.api.model_budget import ModelBudget


def seconds_for(budget, spent=0.0, run=0.01, is_cpu=False, share=1.0, waiting=0.0, trace=2.0):
    found = ModelBudget(budget, time.monotonic() - spent, run, is_cpu).for_campaign(share, waiting, trace)
    return pytest.approx(found, abs=1)


def test_time_is_kept_back_for_checking_the_whole_run():
    assert seconds_for(200, spent=10) == 170
    assert seconds_for(200, spent=10, run=3) == 118


def test_a_campaign_pays_for_an_overrun_before_it_and_gains_from_an_early_end():
    assert seconds_for(200, share=0.5, waiting=0.5) == 90
    assert seconds_for(200, spent=120, share=0.5) == 60
    assert seconds_for(200, spent=30, share=0.5) == 150
    assert seconds_for(200, spent=300, share=0.5) == 45


def test_on_a_cpu_time_is_kept_back_for_compiling_unless_nothing_could_be_judged():
    assert seconds_for(200, is_cpu=True) == 140
    assert seconds_for(200, is_cpu=True, trace=8) == 110
    assert seconds_for(80, is_cpu=True) == 50
    assert seconds_for(40, is_cpu=True) == 36


def test_time_is_kept_back_for_compiling_a_decoding_step():
    budget = ModelBudget(200, time.monotonic(), 0.01, False)
    budget.keep_back_for_decoding()
    assert budget.for_campaign(1.0, 0.0, 2.0) == pytest.approx(135, abs=1)
