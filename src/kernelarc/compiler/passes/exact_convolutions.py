"""Convolutions for `exact_fusion`: cuDNN's own sums, without the passes that PyTorch makes around them."""

import dataclasses
from collections.abc import Callable, Container

import torch
from torch.fx import Node

from kernelarc.compiler.effects import may_alias
from kernelarc.compiler.ir import aten, has_fixed_sizes, is_tensor, operation, value
from kernelarc.compiler.patterns.convolutions import Convolution, as_convolution
from kernelarc.compiler.program import Program
from kernelarc.device.convolution_bits import Sameness, sameness, without_ties


def dense_convolutions(program: Program) -> dict[Node, Convolution]:
    """PyTorch gives these to cuDNN, and adds their biases afterwards."""
    found = {node: convolution for node in program.nodes if (convolution := as_convolution(node))}
    return {node: one for node, one in found.items() if one.groups == 1 and has_fixed_sizes(node)}


def has_channels_first(convolution: Convolution) -> bool:
    operands = value(convolution.input), value(convolution.weight)
    return all(operand.ndim == 4 and operand.is_contiguous() for operand in operands)


def _sameness(program: Program, convolution: Convolution) -> Sameness:
    if not (program.target.is_present and has_channels_first(convolution)):
        return Sameness.NEVER
    source, weight, _, *form = vars(convolution).values()
    return sameness(program.target.device, value(source), value(weight), *form)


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


def _in_steps(program: Program, node: Node, convolution: Convolution, same: Sameness, *, is_free: bool) -> Node:
    operands = [convolution.input, convolution.weight]
    if same is Sameness.WITHOUT_TIES:
        operands = [without_ties(operand, program.call) for operand in operands]
    if is_turned := same is not Sameness.NEVER:
        operands = [_channels_last(program, operand) for operand in operands]
    result = dataclasses.replace(convolution, input=operands[0], weight=operands[1], bias=None).call(program)
    # The meta device does not know cuDNN's layouts.
    result.meta["val"] = value(node).contiguous(memory_format=torch.channels_last) if is_turned else value(node)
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
    same = {node: _sameness(program, one) if turns else Sameness.NEVER for node, one in convolutions.items()}
    turned = {node for node in convolutions if same[node] is not Sameness.NEVER}
    changing = turned | {node for node, convolution in convolutions.items() if convolution.bias}
    if not changing:
        return False
    free = _in_any_layout(program, turned, passes_on)
    for node in program.nodes:
        if node in changing and (convolution := as_convolution(node)):  # afresh, as its operands may be replaced
            with program.before(node):
                result = _in_steps(program, node, convolution, same[node], is_free=node in free)
            program.replace(node, result)
        elif node in free and node.all_input_nodes and passes_on(node):
            node.meta["val"] = program.infer(node.target, node.args, node.kwargs)  # for its new strides
    return True
