"""What the three examples share: a Llama with random weights, their options, and a stopwatch."""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_ONE_BILLION = (128256, 2048, 8192, 16, 32, 8)
_TINY = (96, 48, 80, 2, 4, 2)


class Setting:
    def __init__(self, description, arguments=None):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--tiny", action="store_true", help="a small FP32 model, on the CPU")
        parser.add_argument("--budget", default="3m")
        parser.add_argument("--candidates", type=int)
        options = parser.parse_args(arguments)
        if not (options.tiny or torch.cuda.is_available()):
            parser.error("this needs an NVIDIA GPU, or --tiny")
        self.tiny = options.tiny
        self.search = {"budget": options.budget, "candidates": options.candidates}
        self.device, self.dtype = ("cpu", torch.float32) if self.tiny else ("cuda", torch.bfloat16)
        self.card = "the CPU" if self.tiny else torch.cuda.get_device_name()
        sizes = dict(zip(_FIELDS.split(), _TINY if self.tiny else _ONE_BILLION, strict=True))
        self.config = LlamaConfig(
            **sizes, max_position_embeddings=8192, tie_word_embeddings=True, attn_implementation="sdpa"
        )
        torch.manual_seed(0)

    def model(self):
        with torch.device(self.device):
            return AutoModelForCausalLM.from_config(self.config, dtype=self.dtype).eval()

    def block(self):
        return LlamaDecoderLayer(self.config, layer_idx=0).to(self.device, self.dtype)

    def block_inputs(self, batch, length):
        x = torch.randn(batch, length, self.config.hidden_size, device=self.device, dtype=self.dtype)
        rotary = LlamaRotaryEmbedding(self.config).to(self.device)
        return {"hidden_states": x, "position_embeddings": rotary(x, torch.arange(length, device=self.device)[None])}

    def seconds(self, calls, rounds):
        """The median wall time of each, taken in turns after three rounds of warming up."""
        times = {name: [] for name in calls}
        for _ in range(3 + rounds):
            for name, call in calls.items():
                began = self._now()
                call()
                times[name].append(self._now() - began)
        return {name: statistics.median(found[3:]) for name, found in times.items()}

    def _now(self):
        if not self.tiny:
            torch.cuda.synchronize()
        return time.perf_counter()


def relative_error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())
