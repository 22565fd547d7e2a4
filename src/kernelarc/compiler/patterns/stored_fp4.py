"""Finds weights that are NVFP4 or MXFP4 as they lie in memory, however the reference decodes them."""

from typing import NamedTuple

import torch

from kernelarc.compiler.patterns.formulas import E2M1, Formula, evaluate, in_order, loads_in
from kernelarc.compiler.patterns.places import MEMBERS, ROWS, TERMS
from kernelarc.kernels.quantised.standard_formats import FP4_SCALES


class StoredFp4(NamedTuple):
    codes: Formula
    scales: Formula  # a load of bytes


def _units(load: Formula) -> list[int]:
    return [load.detail.place.unit(axis) for axis in (MEMBERS, ROWS, TERMS)]


def _decodes(numbers: Formula, stored: StoredFp4, scale_dtype: torch.dtype) -> bool:
    """Tries each code with each scale. The format's NaN may also be an infinity."""
    codes, scales = torch.cartesian_prod(*(torch.arange(count, device="cpu") for count in (16, 256))).byte().T
    scales = scales.contiguous()
    [found] = evaluate([numbers], {stored.codes: codes, stored.scales: scales.view(stored.scales.dtype)})
    expected = torch.tensor(E2M1, device="cpu")[codes.long()] * scales.view(scale_dtype).float()
    found = found.float()
    return bool(torch.where(expected.isnan(), ~found.isfinite(), found == expected).all())


def as_stored_fp4(numbers: Formula) -> StoredFp4 | None:
    """Returns None unless it is one matrix for the whole batch, of packed codes times the scales of their blocks."""
    loads = sorted(loads_in(numbers), key=lambda load: load.name)
    if [(load.name, load.dtype.itemsize) for load in loads] != [("codes", 1), ("load", 1)]:
        return None
    if any(step.name in ("largest", "pick", "each") for step in in_order(numbers)):
        return None
    stored = StoredFp4(*loads)
    for terms, scale_dtype in FP4_SCALES.items():
        if (_units(stored.codes), _units(stored.scales)) == ([0, 1, 2], [0, 1, terms]):
            return stored if stored.scales.dtype != torch.bool and _decodes(numbers, stored, scale_dtype) else None
    return None
