"""Whether a function is to be optimised with its backward pass, and the gradients that go into that."""

import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from kernelarc.problem.errors import InputError
from kernelarc.runtime.gradients import tensors_in
from kernelarc.runtime.state import State

_LARGEST_GRADIENT = 0.25  # in root mean square


def needs_of(examples: Sequence[Mapping[str, Any]]) -> list[str]:
    return sorted({path for inputs in examples for path, tensor in tensors_in(inputs).items() if tensor.requires_grad})


def seems_to_train(state: State, examples: Sequence[Mapping[str, Any]]) -> bool:
    """A module's parameters need gradients even after `eval()`, which says that nobody will ask for them."""
    modes = [value for _, _, key, value in state.settings if key == "training"]
    has_parameters = any(weight.requires_grad for weight in state.weights.read().values())
    return torch.is_grad_enabled() and bool(needs_of(examples) or (has_parameters and (any(modes) or not modes)))


def cotangents_for(reference: ModuleType, inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Random, and small as a mean loss makes them: a weight's gradient is a sum over all rows."""
    with torch.enable_grad():
        outputs = tensors_in({"output": reference.forward(*reference.needing_gradients(*inputs).values())})
    generator = torch.Generator().manual_seed(0)
    cotangents = {
        path: torch.randn(output.shape, generator=generator, dtype=torch.float32).to(output)
        for path, output in outputs.items()
        if output.requires_grad
    }
    if not cotangents:
        raise InputError("no output depends on anything that needs a gradient: use training=False")
    del outputs
    gradients = tensors_in({"": {k: v for k, v in reference.run(*inputs, cotangents).items() if k != "output"}})
    largest = max((float(found.abs().double().square().mean().sqrt()) for found in gradients.values()), default=0)
    scale = 2.0 ** math.floor(math.log2(_LARGEST_GRADIENT / largest)) if _LARGEST_GRADIENT < largest < math.inf else 1
    return {path: cotangent * scale for path, cotangent in cotangents.items()}
