"""The notes of a result. The times are made up."""

from types import SimpleNamespace as Stub

from kernelarc.campaign.summary import _idle_baselines
from kernelarc.store.records import ShapeResult


def test_a_baseline_that_leaves_the_device_idle_gets_a_second_ratio():
    times = {"ours": 2.0, "eager": 100.0, "torch_compile": 50.0}
    profiled = ShapeResult(choice="", times=times, wall_times=times, busy_times={"eager": 12.0, "torch_compile": 45.0})
    other = ShapeResult(choice="", times=times, wall_times=times)
    [note] = _idle_baselines(Stub(shapes=[profiled, other], is_reference=False))
    assert note.startswith("eager")
    assert note.endswith("6.00x")
    assert _idle_baselines(Stub(shapes=[other], is_reference=False)) == []
    assert _idle_baselines(Stub(shapes=[profiled], is_reference=True)) == []
