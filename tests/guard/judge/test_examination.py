from tests.support.helpers import assert_verdict, judge_for, problem

RARE = "def run(x):\n    return (x > {}).nonzero()"


def test_a_hidden_round_whose_outputs_outgrow_the_arena_is_dropped(device):
    posed = problem(RARE.format(3), {"x": [64, 64, 64]})
    with judge_for(posed.model_copy(update={"origin": "function"}), device) as judge:  # so its values are enlarged
        report = assert_verdict(judge, RARE.format(3), "PASSED")
        assert any("256 times as large is dropped" in note and "outputs grow" in note for note in report.notes)
        assert_verdict(judge, RARE.format(2), "INCORRECT_SHAPE")
