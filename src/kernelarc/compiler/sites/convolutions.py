"""A convolution with its epilogue, as a site."""

import functools
import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.fx import Node

from kernelarc.compiler.codegen import epilogue as triton_epilogue
from kernelarc.compiler.ir import argument, memory_order, operation, value
from kernelarc.compiler.move import Phase
from kernelarc.compiler.patterns.convolutions import Convolution, as_convolution
from kernelarc.compiler.patterns.epilogues import longest_epilogue
from kernelarc.compiler.patterns.fused_convolutions import channels_last_order, fused_convolution, with_channels_last
from kernelarc.compiler.patterns.products import DTYPES
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites.site import Site, dtype_name, step_names


@dataclass(frozen=True, eq=False)
class ConvolutionSite(Site):
    phases = (Phase.CONVOLUTION,)

    node: Node
    convolution: Convolution
    is_on_gpu: bool

    @classmethod
    def find(cls, program: Program) -> list[Self]:
        sites = []
        taken: set[Node] = set()
        for node in program.nodes:
            if (found := as_convolution(node)) and value(node).dtype in DTYPES and value(node).numel():
                calls = _calls_of(node, found, taken, program.target.is_gpu)
                taken.update(calls)
                sites.append(cls(calls, calls[-1:], node, found, program.target.is_gpu))
        return sites

    @property
    def roots(self) -> list[Node]:
        return [self.node]

    @property
    def dtype(self) -> str:
        return "tfloat32" if self.is_on_gpu and value(self.node).itemsize == 4 else dtype_name(self.node)

    @property
    def label(self) -> str:
        """Such as `conv 3x3/2 of 32x64x56x56 to 128 float16, batch_norm, relu`: window, stride, input and outputs."""
        found = self.convolution
        kind = "transposed conv" if found.is_transposed else "conv"
        window = "x".join(map(str, found.window))
        stride = f"/{max(found.stride)}" if max(found.stride) > 1 else ""
        groups = f" in {found.groups} groups" if found.groups > 1 else ""
        source = "x".join(map(str, value(found.input).shape))
        name = f"{kind} {window}{stride} of {source} to {value(self.node).shape[1]}{groups} {dtype_name(self.node)}"
        return ", ".join([name, *step_names(call for call in self.calls if call is not self.node)])

    @property
    def flop(self) -> int:
        found = self.convolution
        pixels = value(found.input if found.is_transposed else self.node)
        return 2 * pixels.numel() * math.prod(value(found.weight).shape[1:])

    def distribution(self, node: Node) -> tuple[float, float]:
        if node is self.convolution.weight:
            terms = self.flop / 2 / value(self.node).numel()
            return terms**-0.5, 0.0
        variances = [argument(call, "running_var") for call in self.calls if operation(call) == "batch_norm"]
        return (0.1, 1.0) if node in variances else (1.0, 0.0)

    @functools.cached_property
    def _keeps_channels_last(self) -> bool:
        """So do the 16-bit kernels of a network, between themselves. Its own inputs and outputs stay as they are."""
        return self.is_on_gpu and value(self.node).itemsize == 2

    def layout(self, node: Node) -> Tensor:
        is_image = node is self.inputs[0] or value(node).shape == value(self.node).shape
        if self._keeps_channels_last and is_image and node.op != "placeholder" and node is not self.convolution.weight:
            return with_channels_last(value(node))
        return value(node)

    def lay_out_results(self, alone: Program) -> None:
        [last] = self.results
        result = value(last)
        order = memory_order(result)
        is_turned = any(operation(call) == "permute" for call in self.calls)
        is_returned = any(user.op == "output" for user in last.users)
        if self._keeps_channels_last and not is_returned:
            order = None if is_turned else tuple(channels_last_order(result))
        is_contiguous = order in (None, tuple(range(result.ndim)))
        alone.contiguous_outputs = (is_contiguous,)
        alone.permuted_outputs = {} if order is None or is_contiguous else {0: order}


def _calls_of(node: Node, found: Convolution, taken: set[Node], is_on_gpu: bool) -> list[Node]:
    """With the epilogue that the CUDA kernels support, or else with that of the Triton kernel."""
    if is_on_gpu and (fused := fused_convolution(node, taken)):
        return fused.calls
    epilogue = longest_epilogue(
        found.as_product(node), lambda one: triton_epilogue.takes(one) and taken.isdisjoint(one.steps)
    )
    return [node, *epilogue.steps] if epilogue else [node]
