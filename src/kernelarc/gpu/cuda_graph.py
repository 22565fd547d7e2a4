"""Replays a function's launches as one CUDA graph."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Capture:
    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> None:
        copies = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
        self.inputs = _tensors(copies)
        function(*copies)  # compilation and lazy set-up cannot be captured
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.outputs = function(*copies)

    def __call__(self, inputs: tuple[Any, ...]) -> Any:
        torch._foreach_copy_(self.inputs, _tensors(inputs))
        self.graph.replay()
        return pytree.tree_map_only(torch.Tensor, torch.clone, self.outputs)


def graphed(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function called at one signature that leaves its inputs alone.

    A graph has fixed addresses, so inputs are copied in and outputs copied out: the caller owns both.
    """
    captures: dict[tuple[int, torch.cuda.Stream], _Capture] = {}

    @functools.wraps(function)
    def replay(*inputs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return function(*inputs)
        owner = (threading.get_ident(), torch.cuda.current_stream())
        if owner not in captures:
            captures[owner] = _Capture(function, inputs)
        return captures[owner](inputs)

    return replay
