"""The move that joins the last projection and its cross-entropy. It comes before autograd, on Dynamo's graph."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.nn.functional import linear

from kernelarc.api.backend.routes import Code
from kernelarc.api.backend.training.deferred import deferred
from kernelarc.api.backend.training.edits import add_call
from kernelarc.api.backend.training.loss_pattern import ProjectedLoss, find_loss, path_to, tensor_of
from kernelarc.compiler.ir import aten
from kernelarc.compiler.symbolic import tuned
from kernelarc.kernels.loss.chunked_loss import CHUNK_BYTES
from kernelarc.ops.dispatch import HALVES, triton_shared_memory
from kernelarc.ops.losses import projected_loss
from kernelarc.runtime.retained_gradients import Feeders, feeders_of, refuse_partial_gradients
from kernelarc.runtime.torch_compat import dynamo

_Logits = Callable[[Tensor, Sequence[Any]], Tensor]  # from the hidden states and the graph's inputs
_LEAST_BYTES = CHUNK_BYTES  # of logits. Fewer would all be held at once anyway
_LEAST_ROWS = 2  # in widths. With fewer, the weight's gradient in FP32 is larger than the logits


def fuse_loss(module: GraphModule, is_wanted: bool | None) -> Callable[[Code], Code] | None:
    """Rewrites the graph if it has such a loss, and that is wanted or else pays. Otherwise it returns None.

    The graph then returns the hidden states in the place of any logits. The result wraps its code, and turns them back.
    """
    losses = map(find_loss, reversed(module.graph.nodes))
    found = next((loss for loss in losses if loss and (_pays(loss) if is_wanted is None else is_wanted)), None)
    if found is None:
        return None
    graph = module.graph
    hidden, weight, bias = (*found.projection.args, None)[:3]
    output = graph.output_node()
    results: Any = output.args[0]
    logits = {at: _later(found, result) for at, result in enumerate(results) if result in found.returned}
    feeders = feeders_of(map_arg(results, dynamo.example_value))
    with graph.inserting_before(found.loss):
        rows = hidden
        for index in found.slices:
            rows = add_call(graph, operator.getitem, rows, index)
        settings = (tensor_of(found.projection).dtype, found.reduction, *found.criterion)
        loss = add_call(graph, projected_loss, rows, weight, bias, found.labels, *settings)
        loss = add_call(graph, aten.to.dtype, loss, tensor_of(found.loss).dtype)
    output.args = (tuple(hidden if at in logits else result for at, result in enumerate(results)),)
    found.loss.replace_all_uses_with(loss)
    for node in (found.loss, *reversed(found.steps)):
        graph.erase_node(node)
    module.recompile()
    return functools.partial(_with_logits, logits, feeders)


def _pays(found: ProjectedLoss) -> bool:
    logits = tensor_of(found.projection)
    *rows, classes = map(tuned, logits.shape)
    width = tuned(tensor_of(found.projection.args[0]).shape[-1])
    is_large = math.prod(rows) * classes * logits.itemsize >= _LEAST_BYTES and math.prod(rows) >= _LEAST_ROWS * width
    return is_large and logits.dtype in HALVES and triton_shared_memory(logits) > 0


def _later(found: ProjectedLoss, logits: Node) -> _Logits:
    """Returns a function that gives these logits as a deferred tensor. It holds no part of the graph."""
    inputs = logits.graph.find_nodes(op="placeholder")
    places = [inputs.index(operand) for operand in found.projection.args[1:] if operand is not None]
    steps = list(map(_function_of, path_to(logits)))
    operand_dtype = tensor_of(found.projection).dtype
    dtype = tensor_of(logits).dtype

    def project(*operands: Tensor) -> Tensor:
        with torch.autocast(operands[0].device.type, enabled=False):
            value = linear(*(operand.to(operand_dtype) for operand in operands))
            for step in steps:
                value = step(value)
        return value

    @torch.enable_grad()
    def later(hidden: Tensor, given: Sequence[Any]) -> Tensor:
        # Copies, since logits are often read after the optimiser's step.
        parameters = [given[place].to(operand_dtype, copy=True) for place in places]
        if dynamo.is_plain_fake(hidden):  # DistributedDataParallel asks for the strides
            return project(hidden, *parameters)
        return deferred(project, (*hidden.shape[:-1], len(parameters[0])), dtype, hidden.clone(), *parameters)

    return later


def _function_of(step: Node) -> Callable[[Tensor], Tensor]:
    function: Any = getattr(Tensor, step.target) if isinstance(step.target, str) else step.target
    args = [... if isinstance(argument, Node) else argument for argument in step.args]
    kwargs = dict(step.kwargs)
    return lambda operand: function(*(operand if one is ... else one for one in args), **kwargs)


def _with_logits(logits: dict[int, _Logits], feeders: Feeders, code: Code) -> Code:
    def run(*inputs: Any) -> Any:
        outputs = tuple(logits[at](one, inputs) if at in logits else one for at, one in enumerate(code(*inputs)))
        refuse_partial_gradients(outputs, feeders)
        return outputs

    return run if logits else code
