"""The operator of all generated row kernels."""

from collections.abc import Callable, Sequence

from torch import Tensor

from kernelarc.ops.operators import Operator


def _definition(work: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    """In plain PyTorch, a pass is the calls that it was generated from."""
    return work(*inputs)


ROW_PASS = Operator("row_pass", _definition)
