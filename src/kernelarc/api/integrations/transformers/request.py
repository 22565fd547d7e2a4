"""Reads a call of `generate()`. Our loop takes it only if every part of it is known to mean the same there."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor
from transformers import cache_utils
from transformers.generation.configuration_utils import GenerationMode

from kernelarc.problem.errors import InputError

_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_OUTPUTS = ("output_scores", "output_attentions", "output_hidden_states")
_INPUTS = (
    "attention_mask",
    "position_ids",
    "past_key_values",
    "inputs_embeds",
    "use_cache",
    "logits_to_keep",
    "tokenizer",
)
# Our loop does their work, so it would miss what a model's own version does besides.
_METHODS = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_OTHER_LAYERS = ("attention_chunk_size", "cross_attention_layers")  # settings of a config, for which we have no cache
_ATTENTIONS = ("sdpa", "eager")  # which take any mask
_CACHES = (hf.DynamicCache, hf.StaticCache)
_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)
_WARPERS = (hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper)  # in the order that they apply


class Unsupported(Exception):
    """Says why the ordinary loop must take a call."""


class UnsupportedModel(Unsupported):
    """Says why the ordinary loop must take every call of a model."""


@dataclass
class Rule:
    """How a token is chosen."""

    is_sampled: bool
    ends: Tensor  # the end-of-sequence tokens
    padding: int  # what follows one
    penalties: list[Any] = dataclasses.field(default_factory=list)  # logits processors, which come first
    bans: list[tuple[Tensor, int]] = dataclasses.field(default_factory=list)  # tokens, and until which length
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass
class Request:
    input_ids: Tensor
    inputs: dict[str, Any]  # the model's other arguments
    config: Any
    rule: Rule
    streamer: Any
    new_tokens: int  # at most
    cache_room: float  # the tokens that the given cache can hold

    @property
    def cache(self) -> Any:
        return self.inputs["past_key_values"]

    @property
    def prompt_length(self) -> int:
        """With what the cache holds already, and with embeddings that were given in the place of tokens."""
        return int(self.inputs["attention_mask"].shape[1])

    @property
    def cached_length(self) -> int:
        return int(self.cache.get_seq_length())

    @property
    def step_options(self) -> dict[str, Any]:
        """The model's arguments that are the same in every call."""
        options = {"use_cache": True, "return_dict": True}
        return options | {"logits_to_keep": 1} if "logits_to_keep" in self.inputs else options

    @property
    def returns_cache(self) -> bool:
        return bool(self.config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False))

    def require_room(self, length: int) -> None:
        if length > self.cache_room:
            raise InputError(
                f"the StaticCache holds {self.cache_room} tokens, and {length} are needed: give it a larger "
                "max_cache_len, or leave past_key_values out"
            )


def read_request(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **inputs: Any
) -> Request:
    """Takes the arguments that `generate()` gives its loops. Raises Unsupported."""
    config = generation_config
    _check_model(model)
    streamer = inputs.pop("streamer", None)
    if inputs.pop("synced_gpus", False):
        raise Unsupported("it has synced_gpus")
    _check_config(config, inputs.get("assistant_model"))
    if input_ids.device != model.device:
        raise Unsupported("its input_ids are not on the model's device")
    _check_cache(inputs.get("past_key_values"))
    _check_inputs(input_ids, inputs)
    max_length, ends = _read_criteria(stopping_criteria, input_ids)
    padding = int(config._pad_token_tensor) if len(ends) else 0
    rule = Rule(bool(config.do_sample), ends, padding)
    _read_processors(logits_processor, rule)
    new_tokens = max(1, max_length - input_ids.shape[1])
    return Request(input_ids, inputs, config, rule, streamer, new_tokens, _room_of(inputs["past_key_values"], model))


def _room_of(cache: Any, model: Any) -> float:
    """A sliding layer never runs out, unless it is shorter than its window."""
    window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None)
    static = [layer for layer in cache.layers if isinstance(layer, cache_utils.StaticLayer)]
    limited = [layer for layer in static if not (layer.is_sliding and layer.max_cache_len == window)]
    return min((layer.max_cache_len for layer in limited), default=math.inf)


def _check_config(config: Any, assistant: Any) -> None:
    mode = config.get_generation_mode(assistant)
    if mode not in _MODES:
        raise Unsupported(f"it asks for {mode.value.replace('_', ' ')}")
    if config.is_assistant:
        raise Unsupported("the model is an assistant")
    if not config.use_cache:
        raise Unsupported("it has use_cache=False")
    for name in _OUTPUTS:
        if getattr(config, name):
            raise Unsupported(f"it has {name}")


def _check_model(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise UnsupportedModel("the model has an encoder")
    for name in _METHODS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(hf.GenerationMixin, name):
            raise UnsupportedModel(f"the model has its own {name}")
    for name in _OTHER_LAYERS:
        if getattr(model.config.get_text_config(decoder=True), name, None):
            raise UnsupportedModel(f"the model has {name}")
    quantizer = getattr(model, "hf_quantizer", None)
    if not model._can_compile_fullgraph or (quantizer and not quantizer.is_compileable):
        raise UnsupportedModel("the model does not support a static cache under torch.compile")
    if model.config._attn_implementation not in _ATTENTIONS:
        raise UnsupportedModel(f"the model's attention is {model.config._attn_implementation}, not sdpa or eager")
    is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
    if is_spread or model.device.type not in ("cpu", "cuda"):
        raise UnsupportedModel("the model is not all on the CPU or on one GPU")


def _check_cache(cache: Any) -> None:
    if type(cache) not in _CACHES:
        raise Unsupported(f"its cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Unsupported("its cache is offloaded")
    for layer in cache.layers:
        if type(layer) not in _LAYERS:
            raise Unsupported(f"its cache has a {type(layer).__name__}")


def _check_inputs(input_ids: Tensor, inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        if name not in _INPUTS and value is not None:
            raise Unsupported(f"it gives the model {name}")
    for name in ("attention_mask", "position_ids"):
        if not isinstance(inputs.get(name), Tensor) or inputs[name].ndim != 2:
            raise Unsupported(f"it has no {name} of two dimensions")
    if not isinstance(inputs.get("logits_to_keep", 0), int):
        raise Unsupported("its logits_to_keep is not a number")
    prompt = input_ids if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    cached = int(inputs["past_key_values"].get_seq_length())
    length = inputs["attention_mask"].shape[1]
    if length <= cached or prompt.shape[1] not in (length, length - cached):
        raise Unsupported("its attention_mask is not as long as the cached and the new tokens")


def _read_criteria(criteria: Any, input_ids: Tensor) -> tuple[int, Tensor]:
    """Returns the greatest length, and the tokens that end a sequence."""
    lengths = []
    ends = [torch.empty(0, dtype=torch.int64, device=input_ids.device)]
    for criterion in criteria:
        if type(criterion) is hf.MaxLengthCriteria:
            lengths.append(criterion.max_length)
        elif type(criterion) is hf.EosTokenCriteria:
            ends.append(criterion.eos_token_id.to(ends[0]).flatten())
        else:
            raise Unsupported(f"it stops by {_name_of(criterion)}")
    return min(lengths), torch.cat(ends)


def _read_processors(processors: Any, rule: Rule) -> None:
    to_come = _WARPERS if rule.is_sampled else ()
    for processor in processors:
        kind = type(processor)
        if kind is hf.MinLengthLogitsProcessor:
            _read_ban(processor.eos_token_id, processor.min_length, rule)
        elif kind is hf.MinNewTokensLengthLogitsProcessor:
            _read_ban(processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens, rule)
        elif kind is hf.RepetitionPenaltyLogitsProcessor and not _has_warpers(rule):
            rule.penalties.append(processor)
        elif kind in to_come:
            to_come = to_come[to_come.index(kind) + 1 :]
            _read_warper(processor, rule)
        else:
            raise Unsupported(f"it processes logits with {_name_of(processor)}")


def _has_warpers(rule: Rule) -> bool:
    return rule.temperature != 1 or rule.top_k != 0 or rule.top_p != 1


def _read_ban(tokens: Tensor, until: int, rule: Rule) -> None:
    if _has_warpers(rule):
        raise Unsupported("it sets a least length after temperature, top-k or top-p")
    rule.bans.append((tokens.to(rule.ends), until))


def _read_warper(warper: Any, rule: Rule) -> None:
    if type(warper) is hf.TemperatureLogitsWarper:
        rule.temperature = warper.temperature
    elif warper.filter_value != -math.inf or warper.min_tokens_to_keep != 1:
        raise Unsupported(f"its {_name_of(warper)} has a filter_value or a min_tokens_to_keep")
    elif type(warper) is hf.TopKLogitsWarper:
        rule.top_k = warper.top_k
    else:
        rule.top_p = warper.top_p


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)
