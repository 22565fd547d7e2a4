"""Attention as a site."""

import pytest
import torch

from kernelarc.agents.site_search import PLAIN, SiteSearch
from kernelarc.compiler.sites import choice_text
from kernelarc.guard.runner import sites
from tests.compiler.test_moves import assert_equivalent
from tests.support.helpers import load, problem, space_of

CPU = torch.device("cpu")
INPUTS = {"q": [2, 4, 16, 8], "k": [2, 2, 16, 8], "v": [2, 2, 16, 8], "m": [16, 16]}
SDPA = choice_text({"sdpa": {"backend": "default"}})
FUTURE = "torch.ones(16, 16, dtype=torch.bool).triu(1)"


def chain(mask):
    return f"(q @ k.mT / 3).masked_fill({mask}, -torch.inf).softmax(-1) @ v"


def space_for(body):
    repeated = "k = k.repeat_interleave(2, 1); v = v.repeat_interleave(2, 1)"
    return space_of(problem(f"def run(q, k, v, m):\n    {repeated}; {body}", INPUTS), CPU)


@pytest.mark.parametrize(
    ("result", "label", "scores"),
    [
        ("(q @ k.mT).softmax(-1) @ v", "", 256),
        (chain(FUTURE), ", causal", 136),
        (chain("m > 2"), ", mask", 256),
        ("F.scaled_dot_product_attention(q, k, v, is_causal=True)", ", causal", 136),
        ("F.scaled_dot_product_attention(q, k, v, m > -2)", ", mask", 256),
        ("F.scaled_dot_product_attention(q, k, v, m)", ", mask", 256),
    ],
)
def test_a_call_or_a_chain_is_one_site_whose_drawn_mask_hides_nothing(result, label, scores, tmp_path):
    [(site, program)] = space_for(f"return {result}")[1].sites({}, 0)
    assert site.label == f"attention 2x4x16x16x8 float32{label}"
    assert site.flop == 4 * 2 * 4 * scores * 8
    assert site.is_tuned == (label != ", mask")
    assert sum(operand.shape == (2, 2, 16, 8) for operand in site.operands) == 2
    plain = load(SiteSearch(site, program).render(PLAIN), tmp_path).plan_0
    [found] = plain(*sites._draw(site.operands, CPU))
    assert found.isfinite().all() and found.all()


def test_each_attention_gets_its_own_kernel_and_a_constant_mask_stays_causal(tmp_path):
    first = f"future = {FUTURE}; q = 2 * ({chain('future')})"
    reference, space = space_for(f"{first}; return {chain('future')}, (q @ q.mT).softmax(-1) @ q")
    found = space.sites({}, 0)
    assert len(found) == 3
    started = iter(SiteSearch(*found[0]).start_next, None)
    assert [choice for choice, _ in started] == [PLAIN, SDPA, choice_text({"blocked_attention": {"block": 128}})]
    recipe = {"sites": {found[0][0].key: SDPA, found[2][0].key: PLAIN}, "blocked_attention": {"block": 16}}
    source = space.render(recipe).files["solution.py"].partition("def plan_0")[2]
    assert [source.count(text) for text in ("is_causal=True", "softmax(", "blocked.")] == [2, 1, 0]
    assert_equivalent(reference, space, recipe, tmp_path)
