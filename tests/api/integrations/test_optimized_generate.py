"""`generate()` after `optimize_model`. No campaign runs."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import kernelarc
from kernelarc.api.integrations.transformers import loop
from tests.api.test_whole_models import faster, searches
from tests.support.decoders import decoder, prompts

__all__ = ["faster", "searches"]
pytestmark = pytest.mark.usefixtures("searches", "faster")


@pytest.fixture
def no_search(monkeypatch):
    monkeypatch.setattr("kernelarc.api.model._Campaigns._search", lambda *arguments: None)


def run_with(**options):
    def run(model):
        settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**prompts(4), **settings, **options).logits

    return run


def test_unchanged_calls_get_our_loop_until_it_is_undone(no_search):
    model = decoder()
    options = {**prompts(6, 3), "max_new_tokens": 5}
    expected = model.generate(**options)
    beams = model.generate(**options, num_beams=2)
    result = kernelarc.optimize_model(model, run_with())
    assert result.loops == {"generate": "uses kernelarc.decode"}, str(result)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(copied.generate(**options), expected)
    assert torch.equal(model.generate(**options), expected)
    assert torch.equal(model.generate(**options, num_beams=2), beams)
    explanation = kernelarc.explain(model)
    assert explanation.decoded == 1 and explanation.handed_back == {"it asks for beam search": 1}
    result.undo()
    assert not {"forward", "generate"} & vars(model).keys()
    result.apply()
    model.generate(**options)
    assert kernelarc.explain(model).decoded == 2


def test_a_loop_that_changes_the_result_is_undone(no_search, monkeypatch):
    step = loop.decoding_step
    monkeypatch.setattr(loop, "decoding_step", lambda *arguments: step(*arguments) * 1.5)
    model = decoder()
    expected = run_with()(model)
    result = kernelarc.optimize_model(model, run_with())
    assert result.loops["generate"].startswith("undone, since with kernelarc.decode")
    torch.testing.assert_close(run_with()(model), expected)


def test_plans_serve_a_static_cache_in_the_ordinary_loop(inductor, monkeypatch):
    """`generate()` would give the model to Inductor, which passes the plans by."""
    model = decoder()
    config = hf.CompileConfig()
    config._compile_all_devices = True
    run = run_with(cache_implementation="static", compile_config=config, no_repeat_ngram_size=2)
    result = kernelarc.optimize_model(model, run)
    assert "but not in `run`, where it processes logits with NoRepeat" in result.loops["generate"]
    monkeypatch.setattr(model, "get_compiled_call", None)
    run(model)
    assert result.spots[0].kernels and not result.fallbacks
    with torch.compiler.set_stance("default"):
        logits = run_with(cache_implementation="static")(model)  # the plans have the prompt, and our loop the steps
    explanation = kernelarc.explain(model)
    assert explanation.decoded == 1 and not explanation.eager_calls and "decoding_step" in repr(explanation)
    result.undo()
    torch.testing.assert_close(logits, run_with()(model), rtol=1e-4, atol=1e-4)
