"""Whether a function is to be optimised with its backward pass, and the gradients that go into that."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from kernelarc.capture.traces import Trace
from kernelarc.capture.user_function import UserFunction
from kernelarc.problem.errors import InputError
from kernelarc.runtime.gradients import tensors_in

_LARGEST_GRADIENT = 0.25  # in root mean square


def may_train(user: UserFunction) -> bool:
    """A module's parameters need gradients even after `eval()`, which says that nobody will ask for them.

    A recorded call shows what the user's own loop does.
    """
    modes = [module.training for module in user.holdings.modules.values()]
    is_asked = user.is_recorded or any(tensor.requires_grad for tensor in user.tensors)
    return torch.is_grad_enabled() and (is_asked or any(modes) or not modes)


def require_gradients(traces: Sequence[Trace], is_asked: bool) -> None:
    steps = [step for trace in traces for step in trace.steps]
    if (is_asked or any(step.needs for step in steps)) and not any(any(step.gradients) for step in steps):
        raise InputError("no output depends on an input or weight that has requires_grad: use training=False")


def cotangents_for(reference: ModuleType, inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Random, and small as a mean loss makes them: a weight's gradient is a sum over all rows."""
    with torch.enable_grad():
        outputs = tensors_in({"output": reference.forward(*reference.needing_gradients(*inputs).values())})
    generator = torch.Generator().manual_seed(0)
    cotangents = {
        path: torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu").to(output)
        for path, output in outputs.items()
        if output.requires_grad
    }
    del outputs
    gradients = tensors_in({"": {k: v for k, v in reference.run(*inputs, cotangents).items() if k != "output"}})
    largest = max((float(found.abs().double().square().mean().sqrt()) for found in gradients.values()), default=0)
    scale = 2.0 ** math.floor(math.log2(_LARGEST_GRADIENT / largest)) if _LARGEST_GRADIENT < largest < math.inf else 1
    return {path: cotangent * scale for path, cotangent in cotangents.items()}
