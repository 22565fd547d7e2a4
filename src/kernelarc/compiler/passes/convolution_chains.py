"""What the kernels of a network's convolutions arrange among themselves, once each has been chosen."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, aten, operation, returned_nodes, tensor_argument, value
from kernelarc.compiler.patterns.fused_convolutions import channels_last_order
from kernelarc.compiler.program import Program, in_order
from kernelarc.kernels.convolution.relayout import GATHERED, is_in
from kernelarc.ops.convolutions import LAY_OUT_WEIGHTS

WEIGHT_ORDER = "weight order"  # in the `meta` of a kernel's call, which is given a source, weight, axes and epilogue
_LAID_OUT = Kernel("kernels.convolution.relayout", "laid_out", LAY_OUT_WEIGHTS)


def link_convolutions(program: Program) -> None:
    calls = [node for node in program.nodes if WEIGHT_ORDER in node.meta]
    if not calls:
        return
    _put_channels_last(program, [call for call in calls if value(call).itemsize == 2])
    _turn_results_back(program, calls)
    _alternate_directions(calls)
    _read_biases_uncast(calls)
    for dtype in dict.fromkeys(value(call).dtype for call in calls):
        _lay_out_weights_together(program, calls, dtype)
    program.prune()


def _put_channels_last(program: Program, calls: list[Node]) -> None:
    """The kernels would make these copies themselves, but here Inductor can fuse each into the call before it."""

    @functools.cache
    def turned(node: Node) -> Node:
        if node.target is aten.contiguous.default:  # its source may have them last already
            return turned(tensor_argument(node, 0))
        order = channels_last_order(value(node))
        return node if value(node).permute(order).is_contiguous() else in_order(program, node, order)

    for call in calls:
        epilogue: Any = call.args[3]
        with program.before(call):
            if call.meta[WEIGHT_ORDER] != GATHERED:
                call.update_arg(0, turned(tensor_argument(call, 0)))
            if "residual" in epilogue:
                call.update_arg(3, {**epilogue, "residual": turned(epilogue["residual"])})


def _turn_results_back(program: Program, calls: list[Node]) -> None:
    """A plan would end with this copy anyway, but Inductor's is quicker than PyTorch's."""
    results = zip(returned_nodes(program.output), program.contiguous_outputs, strict=False)
    for result in dict.fromkeys(node for node, is_contiguous in results if is_contiguous and WEIGHT_ORDER in node.meta):
        with program.before(program.output):
            program.output.replace_input_with(result, program.call(aten.contiguous.default, result))


def _alternate_directions(calls: list[Node]) -> None:
    """Each kernel starts on the pixels that the one before it wrote last, which are still in L2."""
    for call in calls:
        source = tensor_argument(call, 0)
        if not source.kwargs.get("is_reversed") and source.op != "placeholder":
            call.update_kwarg("is_reversed", True)


def _before_autocast(node: Node) -> Node:
    """Returns the FP32 input of which `node` is a cast, if it is one."""
    if operation(node) not in ("to", "_to_copy") or node.kwargs.keys() - {"dtype"}:
        return node
    source = tensor_argument(node, 0)
    is_given = source.op == "placeholder" and source.meta.get("device") == node.meta.get("device")
    return source if is_given and value(source).dtype == torch.float32 else node


def _read_biases_uncast(calls: list[Node]) -> None:
    for call in calls:
        epilogue: Any = call.args[3]
        if "bias" in epilogue:
            call.update_arg(3, {**epilogue, "bias": _before_autocast(epilogue["bias"])})


def _lay_out_weights_together(program: Program, calls: list[Node], dtype: torch.dtype) -> None:
    """Otherwise each kernel lays out its own, and autocast casts each, in a launch of its own."""
    wanted = {}
    for call in calls:
        weight = _before_autocast(tensor_argument(call, 1))
        order = call.meta[WEIGHT_ORDER]
        is_ready = value(weight).dtype == dtype and is_in(order, value(weight))
        if value(call).dtype == dtype and weight.op == "placeholder" and not is_ready:
            wanted[call] = (weight, order)
    if len(wanted) < 2:
        return
    copies = list(dict.fromkeys(wanted.values()))
    weights, orders = map(list, zip(*copies, strict=True))
    likes: Any = [value(weight).to(dtype) for weight in weights]
    with program.before(next(iter(wanted))):
        laid_out = program.call(_LAID_OUT, weights, orders, dtype, like=likes)
        results = {pair: program.call(operator.getitem, laid_out, index) for index, pair in enumerate(copies)}
    for call, pair in wanted.items():
        call.update_arg(1, results[pair])
