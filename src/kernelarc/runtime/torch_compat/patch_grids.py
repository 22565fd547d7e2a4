"""Keeps an image's size constant in a trace that makes tokens of its patches, or rounds it up. This imports Dynamo.

Each window, padding and merge of patches nests the expressions for such a size further. Dynamo then takes minutes for
three small blocks, and Inductor may fail.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config, variables
from torch.utils._sympy.functions import CeilToInt, FloorDiv

from .amendments import wrap
from .backend_hooks import uses

# Takes the code of a frame and the name of an input, and then that input's sizes.
IsSteady = Callable[[tuple[Any, str], list[int]], bool]


def fix_steady_grids(backend: Any, is_steady: IsSteady) -> None:
    """Under `dynamic=True` and this backend, makes the sides of a grid of patches constants if they are steady."""

    def traced(variable: Any, original: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(variable, tx, *args, **kwargs)
        is_tensor = type(result) is variables.TensorVariable
        if is_tensor and not config.assume_static_by_default and uses(tx.output.compiler_fn, backend):
            _fix_sides(tx.output, result.as_proxy().node.meta.get("example_value"), is_steady)
        return result

    wrap(variables.TensorVariable, "call_method", traced)
    wrap(variables.TorchInGraphFunctionVariable, "call_function", traced)


def _fix_sides(output: Any, tensor: Any, is_steady: IsSteady) -> None:
    sizes = [size.node.expr for size in getattr(tensor, "shape", ()) if isinstance(size, torch.SymInt)]
    sides = {symbol for size in sizes for symbol in _sides_in(size)}
    rounded = [size for size in sizes if size.has(CeilToInt)]  # as "same" padding leaves both sides
    if len(rounded) >= 2:
        sides.update(*(size.free_symbols for size in rounded))
    if not sides or any(map(_is_marked, output.tracked_fakes)):
        return
    for tracked in list(output.tracked_fakes):
        shape = getattr(tracked.fake, "shape", ())
        own = [size for size in shape if isinstance(size, torch.SymInt) and size.node.expr in sides]
        if own and is_steady((output.root_tx.f_code, tracked.source.name), [size.node.hint for size in own]):
            for size in own:
                size.node.guard_int("", 0)


def _sides_in(size: Any) -> set[Any]:
    """Returns the symbols in each product of two quotients, such as `(height // 4) * (width // 4)`."""
    found: set[Any] = set()
    for product in size.find(lambda part: part.is_Mul or part.is_Pow):
        powers = {base: power for base, power in product.as_powers_dict().items() if base.has(FloorDiv)}
        if sum(power for power in powers.values() if power.is_Integer) >= 2:
            found.update(*(base.free_symbols for base in powers))
    return found


def _is_marked(tracked: Any) -> bool:
    """Whether the user has marked one of its sizes as dynamic. Dynamo raises if such a size becomes a constant."""
    constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
    return any(constraint is not None and not constraint.warn_only for constraint in constraints)
