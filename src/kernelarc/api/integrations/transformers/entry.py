"""What `generate()` calls: it gives each call to our loop, or hands it back to the method that would have had it."""

import functools
import inspect
import warnings
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.utils import GENERATION_MODES_MAPPING

from kernelarc.api.integrations import generation_counts
from kernelarc.api.integrations.transformers.loop import generate
from kernelarc.api.integrations.transformers.request import Unsupported, read_request
from kernelarc.problem.errors import InputError


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    inputs_tensor: Tensor | None = None,
    **arguments: Any,
) -> Any:
    """A loop for the `custom_generate` argument of `generate()`, in which the device never waits for the host."""
    try:
        request = read_request(model, input_ids, logits_processor, stopping_criteria, generation_config, arguments)
    except Unsupported as cause:
        reason = str(cause)
    else:
        generation_counts.count(model, generation_counts.TAKEN)
        return generate(model, request)
    ordinary = _ordinary_method(model, generation_config, arguments)
    generation_counts.count(model, reason)
    warnings.warn(f"KernelArc hands this call to the ordinary loop of generate(): {reason}", stacklevel=4)
    if "inputs_tensor" in inspect.signature(ordinary).parameters:
        arguments["inputs_tensor"] = inputs_tensor
    return ordinary(
        model,
        input_ids,
        logits_processor=logits_processor,
        stopping_criteria=stopping_criteria,
        generation_config=generation_config,
        **arguments,
    )


def _ordinary_method(model: Any, config: Any, arguments: dict[str, Any]) -> Any:
    mode = config.get_generation_mode(arguments.get("assistant_model"))
    method = getattr(type(model), GENERATION_MODES_MAPPING[mode], None)
    if method is None:
        name = mode.value.replace("_", " ")
        raise InputError(
            f"{name} is a custom loop of its own, from the Hub: leave custom_generate=kernelarc.decode out"
        )
    return method


def _pass_all_arguments() -> None:
    """Makes `generate()` give `decode` what it gives its own loops. Other custom loops are left as they are.

    It withholds the streamer, the tokenizer and the assistant from a custom loop, so a streamer would never end.
    """
    extract = GenerationMixin._extract_generation_mode_kwargs

    @functools.wraps(extract)
    def amended(self: Any, custom_generate: Any, *args: Any, **kwargs: Any) -> Any:
        return extract(self, None if custom_generate is decode else custom_generate, *args, **kwargs)

    GenerationMixin._extract_generation_mode_kwargs = amended


_pass_all_arguments()
