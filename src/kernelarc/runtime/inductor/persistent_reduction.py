"""Inductor's reductions along rows, with each row held in one block's registers and a launch that is fixed.

Inductor loops over a row of more than 1,024 elements, or of more than 64 if the rows are many, and reads it again for
each sweep. It also times several launches in every process, so that one process's speed is not the next one's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

WHOLE_ROWS = "whole_rows"  # an option beside Inductor's own: the elements of a row that one thread holds
_WIDTHS = range(1025, 16385)
_NARROW_WIDTHS = range(65, 1025)
_MANY_ROWS = 4096  # from 64 for each multiprocessor, Inductor no longer sees that a reduction runs along rows
_LEAST_BLOCK = 1024  # elements
_MOST_WARPS = 32


def is_looped(rows: int, width: int) -> bool:
    """Whether Inductor may loop over rows that would fit in registers."""
    return width in _WIDTHS or (width in _NARROW_WIDTHS and rows >= _MANY_ROWS)


def _reads_along_rows(features: Any) -> bool:
    reads = [read for node in features.reduction_nodes() for read in node.read_writes.reads]
    is_dense = all(hasattr(read, "var_names") and read.stride1_for_last_dim(False) for read in reads)
    return is_dense and not features.has_non_contiguous_pw_in_reduction_kernel()


def _launch(width: int, elements: int) -> dict[str, int]:
    room = 1 << (width - 1).bit_length()
    rows = max(_LEAST_BLOCK // room, 1)
    warps = min(max(rows * room // (32 * elements), 1), _MOST_WARPS)
    return {"XBLOCK": rows, "num_warps": warps, "num_stages": 1}


def _choices(elements: int) -> Any:
    from ..torch_compat.inductor import triton_codegen

    InductorChoices, TritonKernel, FixedTritonConfig, ReductionHint = triton_codegen()

    class Launch(FixedTritonConfig):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: str) -> int:
            """Told of blocks of one row, Inductor drops their axis. Torch 2.11 then cannot load a row's own number."""
            size: int = super().__getitem__(name)
            return max(size, 2) if name == "XBLOCK" else size

    class WholeRows(InductorChoices):  # type: ignore[misc, valid-type]
        def triton_kernel_kwargs(self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: Any) -> Any:
            width = features.reduction_numel
            is_plain = kernel_cls is TritonKernel and len(groups[0]) == 2 and not features.contains_op("scan")
            if not (is_plain and width.is_Integer and features.is_reduction()):
                return kernel_kwargs
            if features.get_reduction_hint() == ReductionHint.INNER:
                is_taken = int(width) in _WIDTHS
            else:
                is_taken = is_looped(_MANY_ROWS, int(width)) and _reads_along_rows(features)
            if not is_taken:
                return kernel_kwargs
            return kernel_kwargs | {
                "override_persistent_reduction": True,
                "override_cooperative_reduction": False,
                "fixed_config": Launch(_launch(int(width), elements)),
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
