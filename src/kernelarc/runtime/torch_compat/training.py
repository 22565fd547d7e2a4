"""Private names by which Inductor hands over each pass of a training step. This imports Inductor."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch._functorch.config
from torch._inductor import compile_fx, lowering
from torch._inductor.decomposition import select_decomp_table as select_decomp_table
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

without_modes = _disable_current_modes
PassEditor = Callable[
    [GraphModule, Sequence[Any], bool], None
]  # gets a pass, its inputs, and whether it is the backward


def is_lowered(operator: Any) -> bool:
    """Whether Inductor takes a call of it as it stands."""
    return operator in lowering.lowerings and operator not in select_decomp_table()


def compile_with_edits(module: GraphModule, inputs: list[Any], options: dict[str, Any], edit: PassEditor) -> Any:
    """Compiles as Inductor does, but lets `edit` change each pass first. The backward one comes when it is first run."""

    def compile_pass(graph: GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
        edit(graph, examples, settings.get("is_backward", False))
        return compile_fx.compile_fx_inner(graph, examples, **settings)

    # That cache would skip the edits. Inductor's own comes after them.
    with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx.compile_fx(module, inputs, compile_pass, options)


@contextlib.contextmanager
def saving(share: float | None) -> Iterator[None]:
    """In this block the partitioner saves only that share of what it would, and recomputes the rest."""
    with contextlib.nullcontext() if share is None else torch._functorch.config.patch(activation_memory_budget=share):
        yield
