"""Inductor's reductions along rows, with each row held in one block's registers and a launch that is fixed.

Inductor loops over a row of more than 1,024 elements and reads it again for each sweep. It also times several launches
in every process, so that one process's speed is not the next one's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

WHOLE_ROWS = "whole_rows"  # an option beside Inductor's own: the elements of a row that one thread holds
WIDTHS = range(1025, 16385)
_MOST_WARPS = 32


def _choices(elements: int) -> Any:
    from ..torch_compat.inductor import triton_codegen

    InductorChoices, TritonKernel, FixedTritonConfig, ReductionHint = triton_codegen()

    class WholeRows(InductorChoices):  # type: ignore[misc, valid-type]
        def triton_kernel_kwargs(self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: Any) -> Any:
            width = features.reduction_numel
            is_plain = kernel_cls is TritonKernel and len(groups[0]) == 2 and not features.contains_op("scan")
            is_in_range = width.is_Integer and int(width) in WIDTHS
            if not (is_plain and is_in_range and features.get_reduction_hint() == ReductionHint.INNER):
                return kernel_kwargs
            warps = min(max((1 << (int(width) - 1).bit_length()) // (32 * elements), 1), _MOST_WARPS)
            return kernel_kwargs | {
                "override_persistent_reduction": True,
                "override_cooperative_reduction": False,
                "fixed_config": FixedTritonConfig({"XBLOCK": 1, "num_warps": warps, "num_stages": 1}),
            }

    return WholeRows()


@contextlib.contextmanager
def holding_rows(elements: int) -> Iterator[None]:
    """What Inductor compiles within this block holds so many elements of a row in each thread."""
    from ..torch_compat.inductor import set_choices_handler

    settings: Any = torch.compiler.config  # Inductor's caches know nothing of its handler
    tag = f"{settings.cache_key_tag} {__name__} {elements}"
    with settings.patch(cache_key_tag=tag), set_choices_handler(_choices(elements)):
        yield
