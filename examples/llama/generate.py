"""Tokens a second under `generate()`: eager, optimised, and compiled with a static cache."""

import copy

import torch
from common import Setting, relative_error

import kernelarc


def main(arguments=None):
    setting = Setting(__doc__, arguments)
    prompt_length, new_tokens = (7, 12) if setting.tiny else (100, 128)
    model = setting.model()
    eager = copy.deepcopy(model)
    static = copy.deepcopy(model)
    text = torch.randint(3, setting.config.vocab_size, (1, prompt_length + new_tokens), device=setting.device)

    def dictate(so_far, scores):
        """Rounding can settle a near tie either way, and logits compare only after the same tokens."""
        return scores.scatter(1, text[:, so_far.shape[1], None], torch.inf)

    def logits(model, **options):
        made = model.generate(
            text[:, :prompt_length],
            max_new_tokens=new_tokens,
            do_sample=False,
            logits_processor=[dictate],
            output_logits=True,
            return_dict_in_generate=True,
            pad_token_id=0,
            **options,
        )
        return torch.stack(made.logits)

    result = kernelarc.optimize_model(model, logits, **setting.search)
    print(result)

    contenders = {
        "eager": lambda: logits(eager),
        "KernelArc": lambda: logits(model),
        # On a GPU, `generate` compiles the model for a static cache, with CUDA graphs.
        "static cache" if setting.tiny else "torch.compile": lambda: logits(static, cache_implementation="static"),
    }
    seconds = setting.seconds(contenders, rounds=5)
    expected = logits(eager)
    errors = {name: relative_error(call(), expected) for name, call in contenders.items()}
    print(f"On {setting.card}, {new_tokens} tokens after a prompt of {prompt_length}:")
    for name, taken in seconds.items():
        speed = f"{new_tokens / taken:7.1f} tokens/s, {seconds['eager'] / taken:.2f}x eager"
        print(f"{name:>14}: {speed}; logits off by {errors[name]:.2%}")
    return result, errors["KernelArc"]


if __name__ == "__main__":
    main()
