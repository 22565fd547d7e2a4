"""A function's weights, which stay at one address from call to call, as a module's parameters do."""

from collections.abc import Callable
from typing import Any

import torch

from kernelarc.guard.ipc import packing
from kernelarc.runtime.torch_compat.core import pytree


class ResidentWeights:
    """One candidate's own copy, so that no other is blamed for what it writes there."""

    def __init__(self, arena: torch.Tensor, allocate: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """`allocate` copies a tensor's bytes to a new place."""
        self._arena = arena
        self._allocate = allocate
        self._places: list[torch.Tensor] = []
        self._packed: Any = None
        self.are_usual = False  # and not those of one call only

    def write(self, packed: Any, *, are_usual: bool) -> None:
        """In place, as training would. So whatever a candidate has remembered by their address is then stale."""
        sources: list[torch.Tensor] = []

        def note(raw: torch.Tensor) -> torch.Tensor:
            sources.append(raw)
            return raw

        packing.unpack(packed, self._arena, note)
        if self._places:
            for place, raw in zip(self._places, sources, strict=True):
                place.copy_(raw)
        else:
            self._places = [self._allocate(raw) for raw in sources]
        self._packed = packed
        self.are_usual = are_usual

    def apart_from(self, outputs: Any) -> Any:
        """Returns the outputs with a copy for each view of a weight, which the next `write` would change."""
        own = {place.untyped_storage().data_ptr() for place in self._places}

        def apart(output: torch.Tensor) -> torch.Tensor:
            return output.clone() if output.untyped_storage().data_ptr() in own else output

        return pytree.tree_map_only(torch.Tensor, apart, outputs)

    def read(self) -> Any:
        places = iter(self._places)
        return packing.unpack(self._packed, self._arena, lambda _: next(places))
