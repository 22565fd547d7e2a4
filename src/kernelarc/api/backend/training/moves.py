"""The moves that come before autograd, on Dynamo's graph. Each puts in an operator that has a gradient of its own."""

from collections.abc import Callable

from torch.fx import GraphModule

from kernelarc.api.backend.training.fused_attention import fuse_attention
from kernelarc.api.backend.training.lora import fuse_adapters

_Move = Callable[[GraphModule], str | None]  # rewrites the graph in place, and says what it did, if anything
_MOVES: tuple[_Move, ...] = (fuse_attention, fuse_adapters)


def apply_moves(module: GraphModule) -> list[str]:
    """Returns a line for `explain` from each move that changed the graph."""
    return [done for move in _MOVES if (done := move(module))]
