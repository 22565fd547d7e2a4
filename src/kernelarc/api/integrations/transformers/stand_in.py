"""What `optimize_model` puts in the place of a model's `generate`, so that unchanged calls of it get our loop."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from kernelarc.api.integrations.transformers.entry import Decoder, decode
from kernelarc.api.integrations.transformers.request import Request, Unsupported, UnsupportedModel
from kernelarc.runtime.kernel import is_stand_in


def stand_ins_for(model: torch.nn.Module) -> list["Generate"]:
    """Returns one for each module that has the ordinary `generate`. None is in its module yet."""
    found = []
    for name, module in model.named_modules():
        is_replaced = "generate" in vars(module) and not is_stand_in(module.generate)
        if getattr(type(module), "generate", None) is GenerationMixin.generate and not is_replaced:
            found.append(Generate(name, module))
    return found


class Generate:
    """Is called as `generate` is. Unless it `uses_loop`, it only lets an optimised `forward` serve a static cache."""

    stands_in = True

    def __init__(self, name: str, model: Any) -> None:
        functools.update_wrapper(self, GenerationMixin.generate.__get__(model), updated=())
        self.name = name
        self.model = model
        self.uses_loop = False
        self.recorded = _Recorder()
        self._is_recording = False

    def install(self) -> None:
        vars(self.model)["generate"] = self

    def uninstall(self) -> None:
        vars(self.model).pop("generate", None)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Calls go to the ordinary loop meanwhile, uncompiled, so that those of `forward` can be seen."""
        self.install()
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False
            self.uninstall()

    def __call__(self, *args: Any, custom_generate: Any = None, **kwargs: Any) -> Any:
        if self._is_recording and custom_generate in (None, decode):
            custom_generate = self.recorded
        elif custom_generate is None:
            custom_generate = _Unasked() if self.uses_loop else _Ordinary()
        return GenerationMixin.generate(self.model, *args, custom_generate=custom_generate, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of a model has the ordinary method."""
        own = (GenerationMixin.generate, self.model)
        return functools.partial, own, (own[0], own[1:], {}, {"stands_in": True})


class _Unasked(Decoder):
    """For a caller who has not asked for our loop, and so needs no warning."""

    def read(self, model: Any, input_ids: Tensor, **arguments: Any) -> Request:
        request = super().read(model, input_ids, **arguments)
        if request.config.disable_compile:  # an optimised `forward` has plans for the ordinary loop's steps only
            raise Unsupported("it has disable_compile")
        return request

    def note_a_hand_back(self, reason: str) -> None:
        pass


class _Ordinary(Decoder):
    __call__ = Decoder.ordinary


class _Recorder(_Unasked):
    """Notes what our loop would make of each call."""

    def __init__(self) -> None:
        self.calls = 0
        self.taken = 0
        self.reason = ""  # for which it would hand one back
        self.suits_the_model = True

    def __call__(self, model: Any, input_ids: Tensor, inputs_tensor: Tensor | None = None, **arguments: Any) -> Any:
        self.calls += 1
        try:
            self.read(model, input_ids, **arguments)
            self.taken += 1
        except Unsupported as cause:
            self.reason = str(cause)
            self.suits_the_model = not isinstance(cause, UnsupportedModel)
        arguments["generation_config"].disable_compile = True
        return self.ordinary(model, input_ids, inputs_tensor, **arguments)
