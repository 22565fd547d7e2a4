"""Private names for symbolic sizes and their guards. This imports Dynamo, so import it only in order to compile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv


def new_size(sizes: ShapeEnv, name: str, value: int) -> torch.SymInt:
    """Returns a size that may be any number from 2 up, and is `value` wherever the compiler must choose."""
    symbol = sizes.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
    size: Any = sizes.create_symintnode(symbol, hint=value)
    return size  # type: ignore[no-any-return]


def guards_of(sizes: ShapeEnv, symbols: Sequence[torch.SymInt]) -> Callable[[Sequence[int]], bool]:
    """Returns a test of whether other values of these symbols agree with all that has been assumed of them."""
    text = sizes.produce_guards_expression(symbols, ignore_static=False)
    code: Any = compile(text or "True", "<guards on sizes>", "eval")
    return functools.partial(sizes.evaluate_guards_expression, code)
