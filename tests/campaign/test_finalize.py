"""Who gets a shape when the closing passes disagree. The times are made up."""

from types import SimpleNamespace as Stub

import pytest

from kernelarc.campaign.finalize import Closing
from kernelarc.campaign.libraries import _like
from kernelarc.guard.judge.judge import Measurement
from kernelarc.store.records import Evidence

RECIPES = {"eager": {}, "torch_compile": {"torch_compile": {}}}
EVEN = dict.fromkeys(("ours", *RECIPES), 100)


def by_name(times):
    return dict(zip(("ours", *RECIPES), times, strict=True))


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ([(5, 18, 7)], {"sdpa": {}}),
        ([(9, 18, 7), (7, 18, 7)], RECIPES["torch_compile"]),
        ([(9, 18, 7), (30, 18, 20), (18, 18, 7), (7, 18, 7)], RECIPES["torch_compile"]),  # one pass is disturbed
        ([(9, 18, 7), (30, 18, 20), (18, 18, 17)], {}),
        ([(9, 18, 7), (30, 18, 20), (18, 18, 7), (30, 18, 20), (18, 18, 7)], {}),  # it always comes to an end
    ],
)
def test_a_shape_goes_to_a_baseline_that_runs_it_faster(passes, expected):
    closing = closing_with({"sdpa": {}})
    measured = [Measurement(by_name(times), EVEN) for times in passes]
    assert [closing._yield_to_baselines([one]) for one in measured] == [True] * (len(passes) - 1) + [False]
    assert closing._choices == [expected]


@pytest.mark.parametrize(
    ("times", "wall_times", "expected"),
    [
        ((9, 18, 7), (100, 100, 190), RECIPES["torch_compile"]),
        ((9, 18, 7), (100, 100, 300), {"cuda_graph": {}}),
        ((9, 8, 7), (100, 150, 300), {}),
        ((9, 8, 7), (100, 900, 300), {"cuda_graph": {}}),
    ],
)
def test_a_baseline_that_mostly_waits_for_the_host_takes_no_shape_back(times, wall_times, expected):
    closing = closing_with({"cuda_graph": {}})
    closing._yield_to_baselines([Measurement(by_name(times), by_name(wall_times))])
    assert closing._choices == [expected]


@pytest.mark.parametrize(("choice", "published"), [({}, 9), (RECIPES["torch_compile"], 7), ({"sdpa": {}}, 5)])
def test_a_baseline_s_own_code_is_credited_with_no_gain_on_it(choice, published):
    assert closing_with(choice)._published({"ours": 5, "eager": 9, "torch_compile": 7}, [], 0)["ours"] == published


@pytest.mark.parametrize(("compiled", "expected"), [({0: 7}, {"library": {}}), ({0: 11}, {}), (None, {})])
def test_a_library_is_tried_where_eager_code_holds_a_shape_that_compiled_code_runs_faster(compiled, expected):
    times = {"eager": {0: 9}} | ({"torch_compile": compiled} if compiled else {})
    space = Stub(built_ahead=lambda recipe, _: {"library": {}} if recipe else recipe)
    assert _like(Stub(standings=Stub(baseline_times=times)), space, {}, 0) == expected


def test_a_candidate_replaces_a_baseline_that_its_safe_options_slow_down():
    sdpa = Stub(agent="library", recipe={"sdpa": {}}, evidence=Evidence(screened={0: 8}, complete=True))
    closing = closing_with(RECIPES["torch_compile"], [sdpa])
    for ours, is_changed in ((12, True), (8, False)):
        measured = Measurement({"ours": ours, "eager": 18, "torch_compile": 7}, EVEN)
        assert closing._yield_to_baselines([measured]) == is_changed
        assert closing._choices == [{"sdpa": {}}]


def closing_with(choice, attempts=()):
    standings = Stub(
        baselines={name: Stub(recipe=recipe) for name, recipe in RECIPES.items()},
        baseline_times=RECIPES,
        holders={0: Stub(recipe=choice)},
        overall=lambda ratios: ratios[0],
    )
    ledger = Stub(standings=standings, submission=id, tried={}, setup_id=1, store=Stub(attempts=lambda _: attempts))
    return Closing(Stub(shapes=[0], margin=0.02), ledger, None, False)
