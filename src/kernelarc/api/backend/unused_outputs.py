"""Gives no gradient to an input that only unused outputs depend on. AOTAutograd gives zeros, which AdamW decays."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from kernelarc.compiler.frontend.singular_gradients import guard_outputs, steps_at_risk
from kernelarc.runtime.dispatch.tree import picker
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.core import gradient_hooks, pytree
from kernelarc.runtime.unused_outputs import Hooks, spare_hooks

_Inputs = int  # a set of places among a graph's inputs, as bits


def _union(sets: Iterable[_Inputs]) -> _Inputs:
    return functools.reduce(operator.or_, sets, 0)


def _tensors_of(node: Node) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(dynamo.example_value(node)) if isinstance(leaf, Tensor)]


def _is_detached(node: Node) -> bool:
    return node.target in ("detach", torch.detach) and not any(tensor.requires_grad for tensor in _tensors_of(node))


def _sources_of_outputs(graph: Graph) -> list[_Inputs]:
    """Returns all inputs that may get a gradient from each output. It follows memory, and so sees writes too."""
    in_memory: dict[Hashable, _Inputs] = {}
    in_nodes: dict[Node, _Inputs] = {}

    def sources(node: Any) -> _Inputs:
        if not isinstance(node, Node) or _is_detached(node):
            return 0
        return in_nodes[node] | _union(in_memory.get(dynamo.memory_of(one), 0) for one in _tensors_of(node))

    *nodes, output = graph.nodes
    for place, node in enumerate(nodes):
        is_input = node.op == "placeholder"
        in_nodes[node] = 1 << place if is_input else _union(map(sources, node.all_input_nodes))
        written = _tensors_of(node)
        if not (written or is_input) and (dynamo.example_value(node) is None or not node.users):
            written = [tensor for operand in node.all_input_nodes for tensor in _tensors_of(operand)]
        elif not written:  # a size carries no gradient
            in_nodes[node] = 0
        for memory in map(dynamo.memory_of, written):
            in_memory[memory] = in_memory.get(memory, 0) | in_nodes[node]
    return list(map(sources, output.args[0]))


def _whole(tensor: Tensor) -> Tensor:
    return tensor if (base := dynamo.base_of(tensor)) is None else base


def guard_singular_outputs(module: GraphModule) -> None:
    """Changes only a graph that needs it, since AOTAutograd caches none that calls a function of ours."""
    output = module.graph.output_node()
    results: Any = output.args[0]
    places = [place for place, result in enumerate(results) if isinstance(result, Node)]
    if not steps_at_risk([dynamo.example_value(results[place]) for place in places]):
        return
    guarded = list(results)
    with module.graph.inserting_before(output):
        call = module.graph.call_function(guard_outputs, tuple(results[place] for place in places))
        for at, place in enumerate(places):
            guarded[place] = module.graph.call_function(operator.getitem, (call, at))
            guarded[place].meta.update(results[place].meta)
    output.args = (tuple(guarded),)
    module.recompile()


class UnusedOutputs:
    """Drops the gradients that come from unused outputs alone. Make it before a compiler changes the graph."""

    def __init__(self, graph: Graph, weights: Sequence[int]) -> None:
        self._sources = _sources_of_outputs(graph)
        self._all = _union(self._sources)
        placeholders = graph.find_nodes(op="placeholder")
        tensors = [place for place, node in enumerate(placeholders) if isinstance(dynamo.example_value(node), Tensor)]
        self._activations = [place for place in tensors if place not in weights]
        self._activations_in = picker(self._activations)

    def around(self, code: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            edges = [(tensor.grad_fn, tensor.output_nr) for tensor in self._activations_in(inputs)]
            hooks = list(map(gradient_hooks, self._activations_in(inputs)))
            first = dynamo.next_autograd_number()
            outputs = code(*inputs)
            step = None
            slots: dict[int, _Inputs] = {}
            for output, sources in zip(outputs, self._sources, strict=True):
                whole = _whole(output) if isinstance(output, Tensor) and output.requires_grad else None
                if whole is not None and dynamo.is_compiled_backward(whole.grad_fn, first):
                    step = whole.grad_fn
                    slots[whole.output_nr] = slots.get(whole.output_nr, 0) | sources
            if step:
                step.register_hook(functools.partial(self._drop, slots, list(map(id, inputs)), edges, hooks))
            return outputs

        return run

    def _drop(
        self,
        slots: dict[int, _Inputs],
        ids: list[int],
        edges: list[Any],
        hooks: list[Hooks],
        made: Sequence[Any],
        given: Sequence[Any],
    ) -> tuple[Any, ...] | None:
        """Drops gradients, as the backward pass's hook. `slots` has the sources of the gradients that it is `given`."""
        reached = _union(slots.get(slot, -1) for slot, gradient in enumerate(given) if gradient is not None)
        step = dynamo.running_autograd_node()
        if step is None or not self._all & ~reached:
            return None
        places: dict[Hashable, _Inputs] = {}
        for place, key in (*enumerate(ids), *zip(self._activations, edges, strict=True)):
            places[key] = places.get(key, 0) | 1 << place

        def is_reached(edge: tuple[Any, int]) -> bool:
            leaf = getattr(edge[0], "variable", None)
            found = places.get(edge if leaf is None else id(leaf))
            return found is None or bool(found & reached)

        dropped = {edge for edge in step.next_functions if not is_reached(edge)}
        spare_hooks(
            [node for node, _ in dropped], [own for own, edge in zip(hooks, edges, strict=True) if edge in dropped]
        )
        return tuple(None if edge in dropped else one for one, edge in zip(made, step.next_functions, strict=True))
