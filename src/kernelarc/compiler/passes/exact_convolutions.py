"""Convolutions for `exact_fusion`: cuDNN's own sums, without the passes that PyTorch makes around them."""

import dataclasses
from collections.abc import Callable, Container

import torch
from torch.fx import Node

from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.ir import Kernel, aten, has_fixed_sizes, is_tensor, operation, value
from kernelarc.compiler.patterns.convolutions import Convolution, as_convolution
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.segments import AS_IT_IS
from kernelarc.ops.convolutions import CONVOLUTION

_SAME_BITS = Kernel("kernels.convolution.same_bits", "convolve", CONVOLUTION)
_ALIGNMENT = 16  # bytes of channels. For other counts, cuDNN has different kernels in the two layouts


def dense_convolutions(program: Program) -> dict[Node, Convolution]:
    """PyTorch gives these to cuDNN, and adds their biases afterwards."""
    found = {node: convolution for node in program.nodes if (convolution := as_convolution(node))}
    return {node: one for node, one in found.items() if one.groups == 1 and has_fixed_sizes(node)}


def may_turn(convolution: Convolution) -> bool:
    """Whether its channels come first, and cuDNN is likely to put them last for itself."""
    source = value(convolution.input)
    weight = value(convolution.weight)
    is_aligned = all(channels * weight.itemsize % _ALIGNMENT == 0 for channels in weight.shape[:2])
    return source.ndim == 4 and is_aligned and source.is_contiguous() and weight.is_contiguous()


def _in_any_layout(program: Program, turned: Container[Node], passes_on: Callable[[Node], bool]) -> set[Node]:
    """Returns the images that only reach those convolutions. Any other sum's order may depend on its layout."""
    found: set[Node] = set()
    for node in reversed(program.nodes):
        is_image = is_tensor(node) and value(node).ndim == 4
        if is_image and all(user in turned or (user in found and passes_on(user)) for user in node.users):
            found.add(node)
    return found


def _channels_last(program: Program, node: Node) -> Node:
    if value(node).is_contiguous(memory_format=torch.channels_last):
        return node
    return program.call(aten.contiguous.default, node, memory_format=torch.channels_last)


def _turned(program: Program, node: Node, convolution: Convolution) -> Node:
    source, weight, _, *form = vars(convolution).values()
    like = torch.empty_like(value(node), memory_format=torch.channels_last)
    call = program.call(_SAME_BITS, _channels_last(program, source), _channels_last(program, weight), *form, like=like)
    call.meta[AS_IT_IS] = True
    return call


def _in_steps(program: Program, node: Node, convolution: Convolution, *, is_turned: bool, is_free: bool) -> Node:
    bare = dataclasses.replace(convolution, bias=None)
    result = _turned(program, node, bare) if is_turned else bare.call(program)
    if convolution.bias:
        bias = program.call(aten.reshape.default, convolution.bias, [-1, *[1] * len(convolution.window)])
        result = program.call(aten.add.Tensor, result, bias)
    if is_free:
        return _channels_last(program, result)
    return program.call(aten.contiguous.default, result) if is_turned else result


def lay_bare(program: Program, is_elementwise: Callable[[Node], bool], *, turns: bool) -> bool:
    """Makes each bias a call of its own. If it `turns`, images keep their channels last between convolutions."""

    def passes_on(node: Node) -> bool:
        return bool(operation(node)) and is_elementwise(node) and not may_alias(node) and "device" not in node.kwargs

    convolutions = dense_convolutions(program)
    turned = {node for node, convolution in convolutions.items() if turns and may_turn(convolution)}
    changing = turned | {node for node, convolution in convolutions.items() if convolution.bias}
    if not changing:
        return False
    free = _in_any_layout(program, turned, passes_on)
    for node in program.nodes:
        if node in changing and (convolution := as_convolution(node)):  # afresh, as its operands may be replaced
            with program.before(node):
                result = _in_steps(program, node, convolution, is_turned=node in turned, is_free=node in free)
            program.replace(node, result)
        elif node in free and node.all_input_nodes and passes_on(node):
            node.meta["val"] = program.infer(node.target, node.args, node.kwargs)  # for its new strides
    return True
