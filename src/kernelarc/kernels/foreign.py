"""How a plan makes those calls of its reference that are no operators: Triton launches, branches and FlexAttention."""

import functools
import importlib
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.inductor.jit import compiled

Function = Callable[..., Any]
_numbers = itertools.count()


@functools.cache
def imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def launch(kernel: Any, grids: Sequence[tuple[dict[str, Any], Any]], /, *args: Any, **kwargs: Any) -> None:
    """`grids` has the grid for each setting that the kernel's autotuner may choose, or only one."""

    def chosen(arguments: dict[str, Any]) -> Any:
        return next(grid for setting, grid in grids if all(arguments[name] == setting[name] for name in setting))

    kernel[grids[0][1] if len(grids) == 1 else chosen](*args, **kwargs)


def cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def while_loop(goes_on: Function, step: Function, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    carried = [item.clone() if isinstance(item, Tensor) else item for item in carried]  # it may take no step
    while goes_on(*carried, *others):
        carried = step(*carried, *others)
    return carried


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> Any:
    """Takes the arguments of torch's higher-order operator. Only Inductor has a fused kernel for that."""
    *blocks, mask_mod = block_mask
    return _flex(score_mod, mask_mod)(query, key, value, blocks, scale, dict(options), score_buffers, mask_buffers)


@functools.cache
def _flex(score_mod: Function, mask_mod: Function) -> Function:
    importlib.import_module("torch.nn.attention.flex_attention")  # which registers the operator

    def attend(query: Any, key: Any, value: Any, blocks: Any, scale: Any, options: Any, *buffers: Any) -> Any:
        def score(number: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
            return score_mod(number, batch, head, row, column, *buffers[0])

        def mask(batch: Any, head: Any, row: Any, column: Any) -> Any:
            return mask_mod(batch, head, row, column, *buffers[1])

        made = torch.ops.higher_order.flex_attention(query, key, value, score, (*blocks, mask), scale, options)
        # Some of Inductor's kernels lack the results that were not asked for.
        return (
            made[0],
            made[1] if options.get("OUTPUT_LOGSUMEXP") else None,
            made[2] if options.get("OUTPUT_MAX") else None,
        )

    # Dynamo keeps only a few variants of one code object.
    attend.__code__ = attend.__code__.replace(co_name=f"attend_{next(_numbers)}")
    chosen = compiled(fullgraph=True)(attend)
    unfused = torch.compile(attend, backend="eager", fullgraph=True)

    def call(*arguments: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Inductor refuses some sizes and dtypes, which the unfused operator takes
            results = unfused(*arguments)
            chosen = unfused
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(f"KernelArc runs FlexAttention unfused, since Inductor failed: {cause}", stacklevel=2)
            return results

    return call
