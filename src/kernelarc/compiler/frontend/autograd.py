"""A training step as a forward program and a backward one, which AOTAutograd derives and divides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.frontend import length, trace
from kernelarc.compiler.ir import Program, Untraceable, aten, may_alias, returned_nodes, tensor_argument, value
from kernelarc.device.target import Target
from kernelarc.runtime.torch_compat.aot import aot_export_joint_simple, min_cut_rematerialization_partition
from kernelarc.runtime.torch_compat.core import pytree
from kernelarc.runtime.torch_compat.tracing import FakeTensorMode

_CHECKPOINTS = "it checkpoints activations, which Dynamo keeps and a trace would undo"


class ForwardBackward(NamedTuple):
    """See runtime/dispatch/differentiable.py."""

    forward: Program
    backward: Program
    needs: list[int]
    kept: list[int]
    carry: list[int]


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _views_an_input(node: Node) -> bool:
    while node.op == "call_function" and may_alias(node):
        node = tensor_argument(node, 0)
    return node.op == "placeholder"


def _as_its_own(output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """AOTAutograd exports no output that is a view, though one of a temporary is nobody's concern."""
    if output._base is None or any(output._base is tensor for tensor in inputs):
        return output
    return aten._unsafe_view.default(output, output.shape) if output.is_contiguous() else output.clone()


def split(function: Callable[..., Any], inputs: Sequence[Any], target: Target) -> ForwardBackward:
    """`inputs` are on the meta device, and those that need a gradient say so. Raises whatever stops the trace."""
    leaves, structure = pytree.tree_flatten(list(inputs))
    given = _tensors(inputs)
    returned = list[Any]()
    carry = list[int]()

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        supply = iter(tensors)
        arguments = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        with torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTS), length.Impatient(trace.MAX_NODES):
            returned[:] = [function(*pytree.tree_unflatten(arguments, structure))]
        carry[:] = [index for index, output in enumerate(_tensors(returned)) if output.requires_grad]
        distinct = {id(output): output.untyped_storage()._cdata for output in _tensors(returned)}
        if len(set(distinct.values())) < len(distinct):
            raise Untraceable("it trains, and its results share memory")
        return [_as_its_own(output, tensors) for output in _tensors(returned)]

    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [trace.like(tensor, target.device).requires_grad_(tensor.requires_grad) for tensor in given]
    with trace.quiet(), torch.enable_grad():
        length.node_limit(flat, fakes, trace.MAX_NODES)
        joint: Any = aot_export_joint_simple(flat, tuple(fakes), trace_joint=True)
        count = len(_tensors(returned))
        first, second = min_cut_rematerialization_partition(joint, fakes, num_fwd_outputs=count)
    for node in second.graph.nodes:  # it was traced on gradients with the outputs' strides, and gets contiguous ones
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    second.recompile()
    results = returned_nodes(list(first.graph.nodes)[-1])
    outputs = results[:count]
    saved = results[count:]
    # A view of an input, such as a transposed weight, is cheaper to make again than for a compiled function to return.
    own = [index for index, node in enumerate(saved) if not _views_an_input(node)]
    stored = set(own)
    needs = [index for index, tensor in enumerate(given) if tensor.requires_grad]

    def forward(*arguments: Any) -> Any:
        found = list(first(*_tensors(arguments)))
        return trace.structured(returned[0], found[:count]), [found[count + index] for index in own]

    def backward(*tensors: torch.Tensor) -> Any:
        again = list(first(*tensors[: len(given)]))[count:]
        rest = iter(tensors[len(given) :])
        gradients = second(*(next(rest) if index in stored else view for index, view in enumerate(again)), *rest)
        return [gradients[index] for index in needs]

    plain = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, list(inputs))
    later = [trace.like(value(saved[index]), "meta") for index in own]
    later += [trace.like(value(outputs[index]), "meta").contiguous() for index in carry]
    programs = [
        trace.trace(forward, plain, target, updates=False, varying=False, saved=len(own)),
        trace.trace(backward, _tensors(plain) + later, target, updates=False, varying=False),
    ]
    if cause := next((program.untraced_because for program in programs if program.graph is None), ""):
        raise Untraceable(cause)
    return ForwardBackward(programs[0], programs[1], needs, _drop_unused(programs[1], len(given)), carry)


def _drop_unused(backward: Program, inputs: int) -> list[int]:
    """Of the first `inputs` parameters. It gives the numbers of those that are left."""
    parameters = [node for node in backward.nodes if node.op == "placeholder"]
    kept = [index for index in range(inputs) if parameters[index].users]
    for node in parameters[:inputs]:
        if not node.users:
            node.graph.erase_node(node)
    for position, node in enumerate(node for node in backward.nodes if node.op == "placeholder"):
        node.meta["path"] = (pytree.SequenceKey(position),)
    return kept
