"""A call that the runner makes again finds its inputs shaped as they were."""

from tests.support.helpers import assert_verdict, judge_for, problem

RESHAPING = "def run(x):\n    assert x.ndim == 1\n    return x.unsqueeze_(0) {}"


def test_a_reference_may_reshape_an_input_in_place(device):
    with judge_for(problem(RESHAPING.format("* 2"), {"x": [64]}), device) as judge:
        assert_verdict(judge, RESHAPING.format("+ x"), "PASSED")
        assert_verdict(judge, "def run(x):\n    return x[None] * 2", "INCORRECT_SHAPE")
