"""A training step as a forward program and a backward one, which AOTAutograd derives and divides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelarc.compiler.effects import owners_of
from kernelarc.compiler.frontend import launches, length, trace
from kernelarc.compiler.frontend.singular_gradients import guard_outputs
from kernelarc.compiler.ir import STATE, Untraceable, aten, is_tensor, returned_nodes, value
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import SymbolicSizes, rulers_of
from kernelarc.device.target import Target
from kernelarc.runtime.torch_compat.aot import aot_export_joint_simple, min_cut_rematerialization_partition
from kernelarc.runtime.torch_compat.core import pytree
from kernelarc.runtime.torch_compat.tracing import FakeTensorMode

_CHECKPOINTS = "it checkpoints activations, which Dynamo keeps and a trace would undo"


class Gradients(NamedTuple):
    """How the two programs are joined. See runtime/dispatch/differentiable.py."""

    needs: list[int]
    kept: list[int]
    carry: list[int]


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _as_its_own(output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """AOTAutograd exports no output that is a view, though one of a temporary is nobody's concern."""
    if output._base is None or any(output._base is tensor for tensor in inputs):
        return output
    return aten._unsafe_view.default(output, output.shape) if output.is_contiguous() else output.clone()


def _updated_inputs(
    function: Callable[..., Any], inputs: list[Any], target: Target, sizes: SymbolicSizes | None
) -> list[int]:
    """The numbers of the tensors that it updates in place."""
    program = trace.trace(function, inputs, target, updates=True, varying=False, sizes=sizes)
    if program.graph is None:
        raise Untraceable(program.untraced_because)
    if program.reshapes:
        raise Untraceable("it trains, and reshapes an input in place")
    tensors = [node for node in program.nodes if node.op == "placeholder"]
    return [index for index, node in enumerate(tensors) if node.meta.get(STATE)]


def _partitioned(
    function: Callable[..., Any], inputs: Sequence[Any], state: list[int], target: Target, sizes: SymbolicSizes | None
) -> tuple[GraphModule, GraphModule, Any]:
    """The two passes, and the function's result. The first gives its tensors, the new `state` and what is saved."""
    leaves, structure = pytree.tree_flatten(list(inputs))
    given = _tensors(inputs)
    returned = list[Any]()

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        # AOTAutograd exports no update of an input.
        copies = {index: tensors[index].clone() for index in state}
        supply = (copies.get(index, tensor) for index, tensor in enumerate(tensors))
        arguments = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        no_checkpoints = torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTS)
        with no_checkpoints, length.Impatient(trace.MAX_NODES), trace.within_bucket(sizes):
            returned[:] = [function(*pytree.tree_unflatten(arguments, structure))]
        if any(copy.requires_grad for copy in copies.values()):
            raise Untraceable("it trains, and updates an input that a gradient goes through")
        distinct = [*{id(output): output for output in _tensors(returned)}.values(), *copies.values()]
        if len({tensor.untyped_storage()._cdata for tensor in distinct}) < len(distinct):
            raise Untraceable("it trains, and its results share memory")
        guard_outputs(*_tensors(returned))
        return [*(_as_its_own(output, tensors) for output in _tensors(returned)), *copies.values()]

    # Only with a shape environment does AOTAutograd see that a batch norm updates its statistics.
    with (
        sizes.fake_mode
        if sizes
        else FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv() if state else None)
    ):
        fakes = [trace.like(tensor, target.device).requires_grad_(tensor.requires_grad) for tensor in given]
    with trace.quiet(), torch.enable_grad(), launches.refused("it trains, and launches a Triton kernel"):
        length.take_census(flat, fakes, trace.MAX_NODES, length.MAX_LOOP_NODES)
        joint: Any = aot_export_joint_simple(flat, tuple(fakes), trace_joint=True)
        count = len(_tensors(returned)) + len(state)
        first, second = min_cut_rematerialization_partition(joint, fakes, num_fwd_outputs=count)
    for node in second.graph.nodes:  # it was traced on gradients with the outputs' strides, and gets contiguous ones
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    second.recompile()
    return first, second, returned[0]


def split(
    function: Callable[..., Any], inputs: Sequence[Any], target: Target, updates: bool, sizes: SymbolicSizes | None
) -> tuple[Program, Program, Gradients]:
    """`inputs` are on the meta device, and those that need a gradient say so. Raises whatever stops the trace."""
    given = _tensors(inputs)
    plain = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, list(inputs))
    state = _updated_inputs(function, plain, target, sizes) if updates else []
    first, second, returned = _partitioned(function, inputs, state, target, sizes)
    needs = [index for index, tensor in enumerate(given) if tensor.requires_grad]
    carry = [index for index, output in enumerate(_tensors(returned)) if output.requires_grad]
    count = len(_tensors(returned))
    results = returned_nodes(list(first.graph.nodes)[-1])
    saved = range(count + len(state), len(results))
    parameters = first.graph.find_nodes(op="placeholder")
    overwritten = {parameters[index] for index in state}
    # A size, or a view of an input such as a transposed weight, is cheaper to make again than to return.
    owners = owners_of(first.graph.nodes)
    origins = {index: owners[results[index]] for index in saved if is_tensor(results[index])}
    unchanged = set(parameters) - overwritten
    own = [index for index, origin in origins.items() if not origin <= unchanged]

    def forward(*arguments: Any) -> Any:
        tensors = _tensors(arguments)
        found = list(first(*tensors))
        stored = [found[index].clone() if origins[index] & overwritten else found[index] for index in own]
        for index, new in zip(state, found[count:], strict=False):
            tensors[index].copy_(new)
        return trace.structured(returned, found[:count]), stored

    def backward(*tensors: torch.Tensor) -> Any:
        found = dict(enumerate(first(*tensors[: len(given)])))
        found.update(zip(own, tensors[len(given) :], strict=False))
        # The second pass takes sizes before tensors.
        order = sorted(saved, key=origins.__contains__)
        gradients = second(*(found[index] for index in order), *tensors[len(given) + len(own) :])
        return [gradients[index] for index in needs]

    later = [value(results[index]) for index in own] + [
        value(results[index]).new_empty(value(results[index]).shape) for index in carry
    ]
    programs = [
        trace.trace(forward, plain, target, updates=False, varying=False, saved=len(own), sizes=sizes),
        trace.trace(backward, _tensors(plain) + later, target, updates=False, varying=False, sizes=sizes),
    ]
    if cause := next((program.untraced_because for program in programs if program.graph is None), ""):
        raise Untraceable(cause)
    programs[1].is_backward = True
    return programs[0], programs[1], Gradients(needs, _drop_unused(programs[1], len(given)), carry)


def _drop_unused(backward: Program, inputs: int) -> list[int]:
    """Of the first `inputs` parameters. It gives the numbers of those that are left."""
    parameters = [node for node in backward.nodes if node.op == "placeholder"]
    needed = dict.fromkeys([*parameters[inputs:], *(node for node in parameters if node.users)])
    needed |= dict.fromkeys(node for node, _ in rulers_of([*needed, *parameters]).values())
    for node in parameters:
        if node not in needed:
            node.graph.erase_node(node)
    for position, node in enumerate(node for node in parameters if node in needed):
        node.meta["path"] = (pytree.SequenceKey(position),)
    return [index for index in range(inputs) if parameters[index] in needed]
