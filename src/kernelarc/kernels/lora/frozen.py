"""The frozen products, as sums of several on Hopper's GEMM."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..gemm import backward
from ..gemm.hopper import inner_axis
from ..gemm.ranking import for_any_rows, ranked
from ..gemm.tilings import Form, Tiling

_USUAL_HEIGHT = 8192


class Sum(NamedTuple):
    """All that decides its kernel, but for its rows."""

    depths: tuple[int, ...]
    width: int
    is_transposed: bool  # its right operands have the unit stride along the width
    has_bias: bool
    has_residual: bool

    @property
    def form(self) -> Form:
        terms = len(self.depths)
        return Form(
            torch.bfloat16, False, self.is_transposed, terms=terms, bias=self.has_bias, residual=self.has_residual
        )


@functools.lru_cache(256)
def tilings_of(total: Sum, height: int | None) -> tuple[Tiling, ...]:
    """For a height that varies it returns a few, so that no later step waits for a ranking or a build."""
    depth = backward.depth_of(total.depths)
    first = ranked(total.form, height or _USUAL_HEIGHT, (total.width,), depth)[0]
    return (first,) if height else for_any_rows(first, total.form, (total.width,), depth)


def summed(
    lefts: Sequence[Tensor], rights: Sequence[Tensor], bias: Tensor | None, residual: Tensor | None, rows_vary: bool
) -> Tensor:
    if not rows_vary:
        return backward.summed(lefts, rights, bias, residual)
    depths = tuple([right.shape[0] for right in rights])
    total = Sum(depths, rights[0].shape[1], inner_axis(rights[0], 0) == 1, bias is not None, residual is not None)
    return backward.summed(lefts, rights, bias, residual, tilings_of(total, None))
