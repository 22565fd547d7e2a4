"""Private names by which Inductor hands over each pass of a training step. This imports Inductor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch._functorch.config
from torch._inductor import compile_fx, exc, lowering, utils
from torch._inductor.decomposition import select_decomp_table as select_decomp_table
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

without_modes = _disable_current_modes


class Handover(NamedTuple):
    """One pass, as Inductor is about to compile it."""

    module: GraphModule
    inputs: Sequence[Any]
    settings: dict[str, Any]

    @property
    def is_backward(self) -> bool:
        return bool(self.settings.get("is_backward"))

    @property
    def weights(self) -> Sequence[int]:
        """The places of a forward pass's parameters and buffers."""
        return () if self.is_backward else self.settings.get("static_input_idxs", ())

    @property
    def gets_cuda_graphs(self) -> bool:
        """Whether Inductor is asked for its own."""
        return bool(self.settings.get("cudagraphs"))

    def compile(self) -> Any:
        """Compiles `module` as it stands now."""
        # To log a new operator, Inductor prints all that led to its operands, in a time that doubles with each layer.
        with mock.patch.object(exc.OperatorIssue, "operator_str", staticmethod(lambda target, *_: str(target))):
            return compile_fx.compile_fx_inner(self.module, self.inputs, **self.settings)


def wrap_calls(code: Any, wrap: Callable[[Any, Sequence[int]], Any]) -> None:
    """`wrap` gets a compiled pass's function and the places of the inputs that it updates, and returns another."""
    if hasattr(code, "current_callable"):  # a pass that computes nothing is a plain function
        code.current_callable = wrap(code.current_callable, code.mutated_input_idxs)


def is_unsafe_in_a_graph(module: GraphModule) -> bool:
    return utils.get_first_incompatible_cudagraph_node(module) is not None


def count_holders(tensor: torch.Tensor) -> int:
    """Returns how many tensors share its memory, with itself."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1


def is_lowered(operator: Any) -> bool:
    """Whether Inductor takes a call of it as it stands."""
    return operator in lowering.lowerings and operator not in select_decomp_table()


def compile_by_pass(
    module: GraphModule, inputs: list[Any], options: dict[str, Any], compiler: Callable[[Handover], Any]
) -> Any:
    """Compiles as Inductor does, with `compiler` for each pass. The backward one comes when it is first run."""

    def compile_pass(graph: GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
        return compiler(Handover(graph, examples, settings))

    # That cache would skip `compiler`. Inductor's own comes after it.
    with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx.compile_fx(module, inputs, inner_compile=compile_pass, config_patches=options)
