"""The decoding loop: a prefill, and then one compiled step and one choice for each token."""

import contextlib
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.masking_utils import create_masks_for_generate

from kernelarc.api.backend import backend
from kernelarc.api.integrations.transformers import workspace
from kernelarc.api.integrations.transformers.choice import Chooser
from kernelarc.api.integrations.transformers.prefill import prefill
from kernelarc.api.integrations.transformers.reports import Reports
from kernelarc.api.integrations.transformers.request import Request


def generate(model: Any, request: Request) -> Any:
    """Returns what the ordinary loop would."""
    device = request.input_ids.device
    request.require_room(request.prompt_length)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        sequences, logits = _Generation(model, request).run()
    if request.streamer is not None:
        request.streamer.end()
    if not request.config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(sequences=sequences, logits=logits or None, past_key_values=request.cache)


def decoding_step(
    model: Any,
    tokens: Tensor,
    positions: Tensor,
    is_token: Tensor,
    cache: Any,
    has_window: bool,
    options: dict[str, Any],
) -> Tensor:
    for layer in cache.layers:  # from which Dynamo learns that these sizes are one symbol
        if not layer.keys.shape[2] == layer.values.shape[2] == is_token.shape[1]:
            raise ValueError("the layers of a cache differ in length")
    mask = is_token
    if has_window:  # some models leave their window to the cache, and ours keeps every token
        like = cache.layers[0].keys.new_empty((len(tokens), 1, 0))
        mask = create_masks_for_generate(model.config, like, is_token, cache, positions)
    outputs = model(input_ids=tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, **options)
    logits: Tensor = outputs.logits[:, -1]
    return logits


def _compiled_step(model: Any, config: Any) -> Callable[..., Tensor]:
    step = types.MethodType(decoding_step, model)  # by which `explain` knows whose graphs these are
    if config.disable_compile:
        return step
    settings = config.compile_config.to_dict() if config.compile_config else {"backend": backend}
    compiled: Callable[..., Tensor] = torch.compile(step, **settings)
    return compiled


class _Generation:
    def __init__(self, model: Any, request: Request) -> None:
        self._model = model
        self._request = request
        self._start = request.prompt_length
        self._first_column = self._start - request.input_ids.shape[1]
        self._last_length = self._start + request.new_tokens - 1  # of the cache
        self._reports = Reports(len(request.input_ids), request.input_ids.device, request.streamer)
        self._choose = Chooser(request.rule, self._reports.ring)
        self._keeps_logits = request.config.return_dict_in_generate and request.config.output_logits
        self._logits: list[Tensor] = []

    def run(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the sequences, and each token's logits if they are wanted."""
        request = self._request
        with contextlib.closing(self._reports) as reports:
            self._prefill()
            with self._model._optimize_model_for_decode():
                self._decode()
            reports.read()
        end = self._start + reports.count
        if request.returns_cache and self._handed_over < end - 1:
            self._space.append_to(request.cache, self._handed_over, end - 1)
        sequences = self._space.progress.sequences[:, self._first_column : end]
        sequences = sequences.clone(memory_format=torch.contiguous_format)
        workspace.keep(self._model, self._space)
        return sequences, tuple(self._logits[: reports.count])

    def _prefill(self) -> None:
        request = self._request
        inputs = request.inputs
        with self._reports.step(self._start):
            logits, cached, is_in_cache = prefill(self._model, request)
            self._handed_over = self._start if is_in_cache else 0  # the columns that the caller's cache has
            capacity = workspace.capacity_for(self._start, self._last_length)
            self._space = workspace.take(self._model, workspace.layout_of(cached), capacity)
            self._space.load(cached, request.input_ids, inputs["attention_mask"], inputs["position_ids"])
            self._append(logits, self._start)

    def _decode(self) -> None:
        request = self._request
        reports = self._reports
        step = _compiled_step(self._model, request.config)
        has_window = any(request.cache.is_sliding)
        options = request.step_options
        positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        safe_length = min(request.cache_room, positions or math.inf)
        if not request.returns_cache:
            request.cache.layers.clear()  # `generate()` would hold their memory until it returns
        for length in range(self._start + 1, self._last_length + 1):
            if length > min(safe_length, self._space.capacity):  # a step that may fail or cost must not run in vain
                reports.read()
                if not reports.has_ended:
                    self._make_room(length)
            if reports.has_ended:
                return
            space = self._space
            progress = space.progress
            with reports.step(length):
                logits = step(progress.tokens, progress.positions, space.is_token, space.cache, has_window, options)
                self._append(logits, length)

    def _make_room(self, length: int) -> None:
        self._request.require_room(length)
        if length > self._space.capacity:
            self._space = self._space.grown(workspace.capacity_for(length, self._last_length))

    def _append(self, logits: Tensor, column: int) -> None:
        if self._keeps_logits:
            self._logits.append(logits.to(torch.float32, copy=True))
        self._choose(logits, self._space.progress, self._first_column, column)
