"""The default plan for Hopper of a decoding step, as `generate()` gives it to a backend."""

import re

import pytest
import torch
import transformers as hf

from kernelarc.api.backend import planning
from kernelarc.capture.graph import DynamoGraph, GraphCall
from kernelarc.device.target import described_target
from tests.support.decoders import CONFIGS, decoder, prompts


class Planned(BaseException):
    """Ends generation at its first step."""


def plan_of_a_step(model, batch):
    def backend(module, inputs):
        graph = DynamoGraph(module, inputs)

        def run(*given):
            raise Planned(planning.default_plan(GraphCall(graph, given), described_target(90)))

        return run

    config = hf.CompileConfig(backend=backend, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    with pytest.raises(Planned) as planned:
        model.generate(**prompts(*[3] * batch), max_new_tokens=3, cache_implementation="static", compile_config=config)
    return planned.value.args[0].source.files["solution.py"]


@pytest.mark.parametrize(("name", "batch"), list(zip(CONFIGS, [1, 8, 1, 2, 1], strict=True)))
def test_a_layer_is_five_launches_with_nothing_between_them(name, batch):
    model = decoder(name, dtype=torch.bfloat16)
    whole = plan_of_a_step(model, batch)
    assert " @ " not in whole  # not even for the rotary angles
    source = whole.partition("def plan_0(")[2].partition("PLANS")[0]
    calls = re.findall(r"plan_0_fused|thin\.linears|decoding\.[a-z_]+|aten\.\w+|F\.\w+|torch\.\w+\(|\.add_", source)
    layer = ["thin.linears", "decoding.append_and_attend", *["thin.linears"] * 3]
    layers = model.config.num_hidden_layers
    assert calls == ["plan_0_fused", *layer * layers, "thin.linears", "aten._foreach_add_"]
