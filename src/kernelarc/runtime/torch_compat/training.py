"""Private names by which Inductor hands over each pass of a training step. This imports Inductor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch._functorch.config
from torch._inductor import compile_fx, lowering
from torch._inductor.decomposition import select_decomp_table as select_decomp_table
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

without_modes = _disable_current_modes
# Gets a pass, its inputs, whether it is the backward one, and Inductor's compiler for that pass as it then stands.
PassCompiler = Callable[[GraphModule, Sequence[Any], bool, Callable[[], Any]], Any]


def is_lowered(operator: Any) -> bool:
    """Whether Inductor takes a call of it as it stands."""
    return operator in lowering.lowerings and operator not in select_decomp_table()


def compile_by_pass(module: GraphModule, inputs: list[Any], options: dict[str, Any], compiler: PassCompiler) -> Any:
    """Compiles as Inductor does, with `compiler` around each pass. The backward one comes when it is first run."""

    def compile_pass(graph: GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
        rest = functools.partial(compile_fx.compile_fx_inner, graph, examples, **settings)
        return compiler(graph, examples, settings.get("is_backward", False), rest)

    # That cache would skip `compiler`. Inductor's own comes after it.
    with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx.compile_fx(module, inputs, compile_pass, options)
