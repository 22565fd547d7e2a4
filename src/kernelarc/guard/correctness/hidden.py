"""Hidden rounds: inputs that are still valid for the problem, but that its generator never draws."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelarc.guard.correctness.inputs import Inputs, is_two_valued
from kernelarc.guard.correctness.ragged import ragged_rounds
from kernelarc.guard.correctness.traits import is_wide_float
from kernelarc.problem.examples import distinct_part
from kernelarc.problem.reference import clone
from kernelarc.problem.shapes import Traits

_MAX_SIGN_ROUNDS = 4
_FACTORS = (2**-8, 2**3, 2**8, 2**16)  # to meet an epsilon, a clamp, an exponential's overflow and FP16's
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# Words in a name or description that promise more than the values show.
_ORDERED = re.compile(r"ptr|cu_|cumul|offset|len|count|size|shape|start|end|split|sorted|bound|grid|num_")
_POSITIVE = re.compile(r"var|std|sigma|prob|softmax|scale|temperature|freq|delta|decay|\bdt\b|positive|negative")


def hidden_rounds(source: Inputs, workload: int, traits: Traits) -> Iterator[tuple[str, list[Any]]]:
    """Each round's name, which completes "with ...", and its inputs."""
    words = {spec.name: f"{spec.name} {spec.description}".lower() for spec in source.problem.workloads[workload].inputs}
    repeated = source.habit(workload).repeated
    is_large = workload in source.large
    usual = source.fresh(workload)

    def about(path: str) -> str:
        return f"{path.lower()} {words[path.partition('[')[0]]}"

    def copy() -> list[Any]:
        return source.editable(workload) if is_large else clone(usual)

    is_example = source.problem.origin == "function"
    one_signed = [
        path for path, tensor in source.named(usual).items() if _has_one_sign_by_chance(tensor, about(path), is_example)
    ]
    inputs = copy()
    changed = [
        path
        for path, tensor in source.named(inputs).items()
        if path in repeated or _is_additive_mask(tensor)
        if _vary(distinct_part(tensor), path.lower(), about(path), traits.fragile)
    ]
    if changed:
        yield f"other values for {', '.join(changed)}"[:200], inputs
    if traits.fragile:
        return
    yield from ragged_rounds(source, usual, copy, about)
    for path in one_signed[:_MAX_SIGN_ROUNDS]:
        tensor = distinct_part(source.named(inputs := copy())[path])
        tensor.mul_(torch.randint_like(tensor, 2) * 2 - 1)
        yield f"both signs in {path}", inputs
    if widened := source.widened(workload):
        yield "scaled and shifted values", widened
    # A benchmark's tolerance comes with the inputs that it is meant for. A user's examples are only examples.
    if is_example or source.problem.workloads[workload].tolerance.source != "stated":
        yield from _far_rounds(source, workload, traits, copy, about)


def _far_rounds(
    source: Inputs, workload: int, traits: Traits, copy: Callable[[], list[Any]], about: Callable[[str], str]
) -> Iterator[tuple[str, list[Any]]]:
    """Other signs, order and magnitudes of the data. A function's weights count as data only if it has no other."""
    specs = source.problem.workloads[workload].inputs
    weights = {spec.name for spec in specs if spec.kind == "weights"}
    inputs = copy()
    floats = [path for path, tensor in source.named(inputs).items() if _is_float_data(tensor)]
    data = [path for path in floats if path.partition("[")[0] not in weights]
    for path, tensor in source.named(inputs).items():
        if path in (data or floats):
            _scramble(distinct_part(tensor))
        elif _is_integer_data(tensor) and not (traits.looks_up or _ORDERED.search(about(path))):
            _spread(distinct_part(tensor))
    if floats or not traits.looks_up:
        yield "other signs and order", inputs
    if source.problem.checker or not floats:  # a checker's limits may be absolute
        return
    # Under a softmax, rounding grows with the values until it decides the answer.
    factors = _FACTORS[:-1] if traits.has_softmax else _FACTORS
    for factor in factors if data else _FACTORS[:2]:
        inputs = copy()
        named = source.named(inputs)
        for path in data or floats:
            _rescale(distinct_part(named[path]), factor, from_one=bool(data))
        yield f"values {max(factor, 1 / factor):,.0f} times as {'large' if factor > 1 else 'small'}", inputs


def _is_float_data(tensor: torch.Tensor) -> bool:
    if tensor.is_complex():
        return True
    return (
        is_wide_float(tensor) and not _is_additive_mask(tensor) and (tensor.numel() <= 2 or not is_two_valued(tensor))
    )


def _is_integer_data(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _INTEGERS and not is_two_valued(tensor)


def _scramble(tensor: torch.Tensor) -> None:
    """A tensor of one sign keeps it here, since its domain may end at zero."""
    for axis, size in list(enumerate(tensor.shape))[-2:]:
        tensor.copy_(tensor.index_select(axis, torch.randperm(size, device=tensor.device)))
    if tensor.is_complex() or tensor.min() < 0 < tensor.max():
        tensor.mul_(torch.randint_like(tensor.real, 2) * 2 - 1)


def _spread(integers: torch.Tensor) -> None:
    """Over a wider range, without zeros that were not there, since it may be a divisor."""
    limits = torch.iinfo(integers.dtype)
    reach = _FACTORS[1] * max(-int(integers.min()), int(integers.max()))
    drawn = torch.randint_like(integers, max(-int(reach), limits.min + 1), min(int(reach), limits.max))
    integers.copy_(torch.where(drawn == 0, integers, drawn))


def _rescale(tensor: torch.Tensor, factor: float, *, from_one: bool) -> None:
    """With `from_one`, small values are enlarged as if they were about 1. The dtype's range is never left."""
    peak = tensor.abs().nan_to_num_(0, 0).max().item()
    if peak:
        wanted = factor / min(peak, 1.0) if from_one and factor > 1 else factor
        largest = torch.finfo(tensor.dtype).max
        tensor.mul_(min(wanted, max(1.0, largest / 4 / peak)))


def _is_additive_mask(tensor: torch.Tensor) -> bool:
    return is_wide_float(tensor) and tensor.max().item() == 0 and tensor.min().item() < -1e3


def _has_one_sign_by_chance(tensor: torch.Tensor, about: str, is_example: bool) -> bool:
    """A generator that draws only negative values means to, as for a decay."""
    if not is_wide_float(tensor) or tensor.min() < 0 < tensor.max() or _POSITIVE.search(about) or is_two_valued(tensor):
        return False
    if _is_additive_mask(tensor) or (tensor.min() < 0 and not is_example):
        return False
    return not bool(((tensor.float().sum(-1) - 1).abs() < 0.02).all())  # rows of probabilities


def _vary(tensor: torch.Tensor, name: str, about: str, fragile: bool) -> bool:
    """Changes a tensor that its generator barely varies, in place. Says whether it did."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    if not (is_wide_float(tensor) or is_integer) or tensor.ndim == 0:
        return False
    low = tensor.min().item()
    high = tensor.max().item()
    is_mask = tensor.dtype == torch.bool or "mask" in name or _is_additive_mask(tensor)
    if is_mask and is_two_valued(tensor):
        return not fragile and _vary_mask(tensor, low, high)
    if is_integer:
        return not _ORDERED.search(about) and _shuffle(tensor)
    if fragile or is_mask:
        return False
    if low == high == 0:  # a variance or a running sum must not turn negative
        tensor.normal_(0, 0.5).abs_() if _POSITIVE.search(about) else tensor.normal_(0, 0.5)
    elif low == high:
        tensor.mul_(torch.empty_like(tensor).uniform_(0.25, 1.0 if _POSITIVE.search(about) else 1.75))
    elif max(-low, high) == 1 or is_two_valued(tensor):  # cosines and one-hot codes mean nothing at another scale
        tensor.copy_(tensor.roll(1, -2 if tensor.ndim > 1 else -1))
    else:
        tensor.mul_(0.6)
    return True


def _vary_mask(mask: torch.Tensor, low: float, high: float) -> bool:
    """A random pattern. The diagonal and the outer columns stay, so a row that saw something still does."""
    if low == high and high == 0:
        low = torch.finfo(mask.dtype).min if mask.is_floating_point() else 1
    elif low == high:
        low = 0
    rows, columns = (1, *mask.shape)[-2:]
    pattern = torch.where(torch.rand(mask.shape, device=mask.device) < 0.5, mask.new_tensor(low), mask.new_tensor(high))
    row = torch.arange(rows, device=mask.device)[:, None]
    column = torch.arange(columns, device=mask.device)
    kept = (column == 0) | (column == columns - 1) | (column == row) | (column == row + columns - rows)
    mask.copy_(torch.where(kept.reshape(mask.shape[-2:]), mask, pattern))
    return columns > 2


def _shuffle(indices: torch.Tensor) -> bool:
    """Along the last axis, which keeps every index in range. Padding and sorted groups are structure, and stay."""
    steps = indices.long().diff()
    if indices.min() < 0 or not steps.numel() or bool((steps >= 0).all() and (steps != 1).any()):
        return False
    indices.copy_(indices[..., torch.randperm(indices.shape[-1], device=indices.device)])
    return True
