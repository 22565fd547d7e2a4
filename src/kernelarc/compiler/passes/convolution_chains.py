"""What the kernels of a network's convolutions arrange among themselves, once each has been chosen."""

import functools
import operator
from typing import Any

from torch.fx import Node

from kernelarc.compiler.ir import Kernel, Program, aten, in_order, returned_nodes, tensor_argument, value
from kernelarc.compiler.patterns.fused_convolutions import channels_last_order
from kernelarc.kernels.convolution.relayout import GATHERED, is_in
from kernelarc.ops.convolutions import LAY_OUT_WEIGHTS

WEIGHT_ORDER = "weight order"  # in the `meta` of a kernel's call, which is given a source, weight, axes and epilogue
_LAID_OUT = Kernel("kernels.convolution.relayout", "laid_out", LAY_OUT_WEIGHTS)


def link_convolutions(program: Program) -> None:
    calls = [node for node in program.nodes if WEIGHT_ORDER in node.meta]
    _put_channels_last(program, calls)
    _turn_results_back(program, calls)
    _alternate_directions(calls)
    _lay_out_weights_together(program, calls)


def _put_channels_last(program: Program, calls: list[Node]) -> None:
    """The kernels would make these copies themselves, but here Inductor can fuse each into the call before it."""

    @functools.cache
    def turned(node: Node) -> Node:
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
    results = zip(returned_nodes(program.output), program.contiguous_outputs, strict=False) if calls else ()
    for result in dict.fromkeys(node for node, is_contiguous in results if is_contiguous and WEIGHT_ORDER in node.meta):
        with program.before(program.output):
            program.output.replace_input_with(result, program.call(aten.contiguous.default, result))


def _alternate_directions(calls: list[Node]) -> None:
    """Each kernel starts on the pixels that the one before it wrote last, which are still in L2."""
    for call in calls:
        source = tensor_argument(call, 0)
        if not source.kwargs.get("is_reversed") and source.op != "placeholder":
            call.update_kwarg("is_reversed", True)


def _is_given(weight: Node) -> bool:
    """Under autocast, a weight is the cast of an input."""
    source = tensor_argument(weight, 0) if weight.target is aten.to.dtype else weight
    return source.op == "placeholder"


def _lay_out_weights_together(program: Program, calls: list[Node]) -> None:
    """Otherwise each kernel lays out its own, in a launch of its own."""
    wanted = {call: (tensor_argument(call, 1), call.meta[WEIGHT_ORDER]) for call in calls}
    given = {call: pair for call, pair in wanted.items() if _is_given(pair[0])}
    copies = [(weight, order) for weight, order in dict.fromkeys(given.values()) if not is_in(order, value(weight))]
    if len(copies) < 2:
        return
    first = next(iter(given))
    weights, orders = map(list, zip(*copies, strict=True))
    for weight in weights:
        if weight.op != "placeholder" and weight > first:
            first.prepend(weight)
    with program.before(first):
        laid_out = program.call(_LAID_OUT, weights, orders, like=list(map(value, weights)))  # type: ignore[arg-type]
        results = {pair: program.call(operator.getitem, laid_out, index) for index, pair in enumerate(copies)}
    for call, pair in given.items():
        call.update_arg(1, results.get(pair, pair[0]))
