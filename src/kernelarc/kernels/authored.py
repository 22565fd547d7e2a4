"""How a plan calls a kernel that an author wrote for a site."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

_ALIGNMENT = 256


def _as_judged(tensor: Tensor) -> Tensor:
    """Contiguous and aligned, whatever other moves have done to it."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % _ALIGNMENT else tensor


def site(kernel: Callable[..., Any], inputs: Sequence[Tensor], *sizes: Any) -> list[Tensor]:
    """Returns the results as contiguous tensors that share no memory, since the plan may overwrite them."""
    given = list(map(_as_judged, inputs))
    returned = kernel(*given, *sizes)
    taken = {tensor.untyped_storage().data_ptr() for tensor in given}
    results = []
    for result in [returned] if isinstance(returned, Tensor) else returned:
        is_shared = result.untyped_storage().data_ptr() in taken
        results.append((result.clone() if is_shared else result).contiguous())
        taken.add(result.untyped_storage().data_ptr())
    return results
