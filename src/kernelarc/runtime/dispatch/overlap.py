"""Whether an update of one input could show in another. A plan reorders its reads and writes as if it could not."""

from collections.abc import Sequence
from typing import Any

import torch

from .tree import reach, tensors_in


def touches_another(updated: Sequence[torch.Tensor], inputs: Sequence[Any]) -> bool:
    """`updated` are among the tensors in `inputs`. Inputs that are only read may overlap each other."""
    if torch.compiler.is_dynamo_compiling():  # it has no addresses
        return True
    written = set(map(id, updated))
    tensors = [tensor for tensor in tensors_in(inputs) if tensor.numel() and not tensor.is_meta]
    end_of_any = 0
    end_of_written = 0
    for start, size, is_written in sorted((one.data_ptr(), reach(one), id(one) in written) for one in tensors):
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any = max(end_of_any, start + size)
        if is_written:
            end_of_written = start + size
    return False
