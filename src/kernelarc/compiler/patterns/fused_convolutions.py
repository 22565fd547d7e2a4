"""Finds a convolution with the calls around it that its CUDA kernel can take."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, has_fixed_sizes, is_symbolic, operation, sole_user, value
from kernelarc.compiler.patterns.convolutions import Convolution, as_convolution
from kernelarc.compiler.patterns.epilogues import Epilogue, longest_epilogue
from kernelarc.compiler.program import Program

_BATCH_NORM = {"mean": "running_mean", "variance": "running_var", "scale": "weight", "shift": "bias"}
_MOST_NORMALISED_CHANNELS = 1024


@dataclass
class FusedConvolution:
    """The convolution of `source` with its epilogue, and then perhaps a layer norm with the channels last."""

    node: Node
    convolution: Convolution
    epilogue: Epilogue
    source: Node
    margins: list[tuple[int, int]]  # of zeros, before and after each spatial axis
    calls: list[Node]  # in order
    norm: tuple[Node, Node, float] | None = None

    @property
    def last(self) -> Node:
        return self.calls[-1]

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.convolution.groups == value(self.source).shape[1] == value(self.node).shape[1]

    @property
    def axes(self) -> tuple[tuple[int, int, int, int], ...]:
        """Each spatial axis as the kernels' `Axis`."""
        sides = zip(self.convolution.stride, self.margins, self.convolution.dilation, strict=True)
        return tuple((stride, *margins, dilation) for stride, margins, dilation in sides)

    def has_known_sizes(self, program: Program) -> bool:
        """The number of samples may vary, where guards keep it within the kernels' limits."""
        found = self.convolution
        sizes = [value(self.source).shape[1:], value(found.weight).shape, value(self.node).shape[1:]]
        is_plain = all(type(number) is int for axis in self.axes for number in axis) and type(found.groups) is int
        return all(map(has_fixed_sizes, self.calls)) or (program.has_guards and is_plain and not is_symbolic(sizes))

    def parts(self, program: Program) -> dict[str, Any]:
        """Returns the parts of the kernels' `Epilogue`."""
        stages = self.epilogue.stages
        assert stages
        extras = {"bias": stages.first.bias, "scale": stages.scale, "shift": stages.shift}
        parts: dict[str, Any] = {name: extra.vector(program) for name, extra in extras.items() if extra}
        if stages.norm:
            parts |= _vectors_of(stages.norm) | {"epsilon": argument(stages.norm, "eps")}
        if stages.activation:
            parts["activation"] = stages.activation
        if stages.residual:
            parts["residual"] = stages.residual.unpermuted(program)
        if stages.residual_first:
            parts["residual_first"] = True
        return parts


def _added_zeros(node: Node, axes: int) -> list[tuple[int, int]] | None:
    """The margins of each spatial axis, if the call only pads those with zeros."""
    if operation(node) not in ("pad", "constant_pad_nd") or argument(node, "mode") not in (None, "constant"):
        return None
    sides = list(argument(node, "pad"))
    is_plain = all(type(side) is int and side >= 0 for side in sides)
    if argument(node, "value") not in (None, 0) or not is_plain or len(sides) > 2 * axes:
        return None
    sides += [0] * (2 * axes - len(sides))
    return list(zip(sides[::2], sides[1::2], strict=True))[::-1]


def _vectors_of(norm: Node) -> dict[str, Node]:
    return {part: argument(norm, name) for part, name in _BATCH_NORM.items() if argument(norm, name)}


def _fits(epilogue: Epilogue) -> bool:
    """The kernels have one scale and one shift, which may be those of a batch norm."""
    stages = epilogue.stages
    if not (stages and stages.norm):
        return bool(stages and stages.has_only("scale", "shift", "residual", "activation"))
    dtypes = {value(vector).dtype for vector in _vectors_of(stages.norm).values()}
    return stages.has_only("norm", "residual", "activation") and dtypes <= {stages.dtype, torch.float32}


def _take_layer_norm(fused: FusedConvolution) -> None:
    result = value(fused.last)
    channels = result.shape[1]
    turned = sole_user(fused.last)
    if not turned or operation(turned) != "permute" or list(argument(turned, "dims")) != channels_last_order(result):
        return
    norm = sole_user(turned)
    if not (norm and norm.target is aten.layer_norm.default and list(argument(norm, "normalized_shape")) == [channels]):
        return
    weight, bias, epsilon = (argument(norm, name) for name in ("weight", "bias", "eps"))
    is_readable = all(vector and value(vector).dtype == result.dtype for vector in (weight, bias))
    if is_readable and channels % 8 == 0 and channels <= _MOST_NORMALISED_CHANNELS:
        fused.norm = (weight, bias, epsilon)
        fused.calls += [turned, norm]


def channels_last_order(tensor: torch.Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim), 1]


def with_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def fused_convolution(node: Node, taken: Set[Node] = frozenset(), itemsize: int = 2) -> FusedConvolution | None:
    """Returns a direct convolution of that `itemsize` with its longest epilogue that has no call in `taken`."""
    found = as_convolution(node)
    if not found or found.is_transposed or value(node).itemsize != itemsize:
        return None
    epilogue = longest_epilogue(found.as_product(node), lambda one: _fits(one) and taken.isdisjoint(one.steps))
    if not epilogue:
        return None
    margins = [(count, count) for count in found.padding]
    fused = FusedConvolution(node, found, epilogue, found.input, margins, [node, *epilogue.steps])
    if added := _added_zeros(found.input, len(found.window)):
        fused.source = argument(found.input, "self")
        fused.margins = [(first + own, last + own) for (first, last), own in zip(added, found.padding, strict=True)]
        fused.calls.insert(0, found.input)
    if itemsize == 2 and fused.is_depthwise and not epilogue.axes[epilogue.last].is_permuted:
        _take_layer_norm(fused)
    return fused
