"""What `generate()` calls: it gives each call to our loop, or hands it back to the method that would have had it."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.generation.utils import GENERATION_MODES_MAPPING

from kernelarc.api.integrations import generation_counts
from kernelarc.api.integrations.transformers.loop import generate
from kernelarc.api.integrations.transformers.request import Request, Unsupported, read_request


class Decoder:
    """A loop for the `custom_generate` argument of `generate()`, in which the device never waits for the host."""

    def __call__(self, model: Any, input_ids: Tensor, inputs_tensor: Tensor | None = None, **arguments: Any) -> Any:
        try:
            request = self.read(model, input_ids, **arguments)
        except Unsupported as cause:
            reason = str(cause)
        else:
            generation_counts.count(model, generation_counts.TAKEN)
            return generate(model, request)
        generation_counts.count(model, reason)
        self.note_a_hand_back(reason)
        return self.ordinary(model, input_ids, inputs_tensor, **arguments)

    def read(self, model: Any, input_ids: Tensor, **arguments: Any) -> Request:
        return read_request(model, input_ids, **arguments)

    def note_a_hand_back(self, reason: str) -> None:
        warnings.warn(f"KernelArc hands this call to the ordinary loop of generate(): {reason}", stacklevel=5)

    def ordinary(self, model: Any, input_ids: Tensor, inputs_tensor: Tensor | None = None, **arguments: Any) -> Any:
        config = arguments["generation_config"]
        mode = config.get_generation_mode(arguments.get("assistant_model"))
        method = getattr(type(model), GENERATION_MODES_MAPPING[mode])
        if "inputs_tensor" in inspect.signature(method).parameters:
            arguments["inputs_tensor"] = inputs_tensor
        if is_optimised(model):  # Inductor would trace the module's own code, and pass its plans by
            config.disable_compile = True
        return method(model, input_ids, **arguments)


def is_optimised(model: Any) -> bool:
    return hasattr(type(vars(model).get("forward")), "stands_in")


decode = Decoder()


def _blind_to_our_loops(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def amended(*arguments: Any, **keywords: Any) -> Any:
        return method(*(None if isinstance(one, Decoder) else one for one in arguments), **keywords)

    return amended


# For a custom loop, `generate()` drops the streamer, the tokenizer and the assistant, and does not go to the Hub for
# the modes that live there. Ours needs to be treated as its own loops are. Calls without ours stay as they were.
for _name in ("_extract_generation_mode_kwargs", "_get_deprecated_gen_repo"):
    setattr(GenerationMixin, _name, _blind_to_our_loops(getattr(GenerationMixin, _name)))
