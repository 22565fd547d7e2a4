"""Tiny language models, and prompts for them."""

import torch
import transformers as hf

VOCABULARY = 96
WINDOW = 8
CONFIGS = {
    "llama": (hf.LlamaConfig, {"tie_word_embeddings": False}),
    "qwen2": (hf.Qwen2Config, {}),
    "qwen3": (hf.Qwen3Config, {}),
    "mistral": (hf.MistralConfig, {"sliding_window": WINDOW}),
    "gemma3": (
        hf.Gemma3TextConfig,
        {
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"],
            "tie_word_embeddings": False,
        },
    ),
}


def decoder(name="llama", device="cpu", dtype=torch.float32, **settings):
    """Its weights are large enough for each token to depend on all of its context."""
    kind, own = CONFIGS[name]
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    layers = len(own.get("layer_types", "1"))
    config = kind(**sizes | tokens | own | settings, head_dim=64, num_hidden_layers=layers, initializer_range=0.1)
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def prompts(*lengths, device="cpu"):
    """Returns one prompt of each length, padded on the left."""
    generator = torch.Generator().manual_seed(sum(lengths))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, VOCABULARY, mask.shape, generator=generator) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}
