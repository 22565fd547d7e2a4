"""The move that joins LoRA's thin products to their frozen weight. It comes before autograd, on Dynamo's graph."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from kernelarc.api.backend.training import lora_builds
from kernelarc.api.backend.training.edits import add_call
from kernelarc.api.backend.training.lora_pattern import Adapted, GatedMlp, Matrix, Settings, find_adapted, find_mlp
from kernelarc.api.backend.training.loss_pattern import tensor_of
from kernelarc.compiler.ir import aten
from kernelarc.kernels.cuda.hopper import has_hopper
from kernelarc.kernels.lora.launch import MOST, padded_rank
from kernelarc.ops.lora import adapted_linears, adapted_mlp, random_seeds
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.tracing import set_grad_enabled

_MOST_RANKS = 128  # of all adapters in one kernel, whose gradients add up in registers
_MOST_MLP_RANK = 32


def fuse_adapters(module: GraphModule) -> str | None:
    builds: list[lora_builds.Build] = []
    count = _fuse_in(module, builds)
    if builds:
        lora_builds.start(builds)
    return f"LoRA adapters run beside their frozen weights ({count})" if count else None


def _fuse_in(module: GraphModule, builds: list[lora_builds.Build]) -> int:
    count = sum(_fuse_in(body, builds) for body in dynamo.bodies_of(module).values())
    runs = itertools.groupby(list(module.graph.nodes), lambda node: node.target is set_grad_enabled)
    own = sum(_fuse_among(module.graph, list(nodes), builds) for _, nodes in runs)
    if own:
        module.recompile()
    return count + own


def _fuse_among(graph: Graph, nodes: Sequence[Node], builds: list[lora_builds.Build]) -> int:
    """Nothing among these nodes turns gradients on or off."""
    places = {node: place for place, node in enumerate(nodes)}
    layers = [one for one in map(find_adapted, nodes) if one and _pays(one) and set(one.steps) <= places.keys()]
    left = {layer.result: layer for layer in layers}
    steps = {step for layer in layers for step in (*layer.steps, layer.result)}
    calls = _Calls(graph, layers)
    reached = _outputs_reached(graph)
    for layer in layers:
        mlp = find_mlp(layer, left) if layer.settings.rank <= _MOST_MLP_RANK else None
        if mlp and set(mlp.steps) <= places.keys():
            calls.add_mlp(mlp)
            builds += lora_builds.for_mlp(mlp)
            steps.update(mlp.steps)
            for part in mlp.layers:
                del left[part.result]
    for group in _groups(left.values(), reached):
        calls.add_linears(group)
        builds += lora_builds.for_linears(group)
    # Only now, since one layer's result may be another's x.
    for result, replacement in calls.replacements.items():
        result.replace_all_uses_with(replacement)
    for node in sorted(steps, key=places.__getitem__, reverse=True):
        if not node.users:
            graph.erase_node(node)
    return len(layers)


def has_kernels(layer: Adapted) -> bool:
    is_in_units = all(type(size) is int and size > 0 and size % 8 == 0 for size in layer.weight.shape)
    return is_in_units and layer.settings.dtype == torch.bfloat16 and has_hopper(tensor_of(layer.result))


def _pays(layer: Adapted) -> bool:
    """A reentrant checkpoint's first pass needs no gradients, but must draw the masks that its second will."""
    trains = tensor_of(layer.result).requires_grad or layer.settings.rate > 0
    return trains and bool(layer.result.users) and 0 < layer.settings.rank <= _MOST_RANKS and has_kernels(layer)


def _outputs_reached(graph: Graph) -> dict[Node, frozenset[Node]]:
    output = graph.output_node()
    reached = {output: frozenset[Node]()}
    for node in list(graph.nodes)[-2::-1]:
        own = frozenset([node] if output in node.users else [])
        reached[node] = own.union(*(reached[user] for user in node.users))
    return reached


def _groups(layers: Iterable[Adapted], reached: dict[Node, frozenset[Node]]) -> Iterator[list[Adapted]]:
    """Yields the layers that one kernel takes together. They feed the same outputs, so all get a gradient or none."""
    alike: dict[tuple[Settings, Node, frozenset[Node]], list[Adapted]] = {}
    for layer in layers:
        alike.setdefault((layer.settings, layer.x, reached[layer.result]), []).append(layer)
    for (settings, *_), group in alike.items():
        most = min(MOST, _MOST_RANKS // padded_rank(settings.rank))
        yield from (group[first : first + most] for first in range(0, len(group), most))


class _Calls:
    """Adds the calls for these layers. One launch draws the seeds of all masks on a device."""

    def __init__(self, graph: Graph, layers: Sequence[Adapted]) -> None:
        self._graph = graph
        self._masks = 0  # that have been given out
        self._seeds: dict[torch.device, Node] = {}
        self.replacements: dict[Node, Node] = {}
        dropping = [layer for layer in layers if layer.settings.rate]
        for layer in dropping:
            if (device := tensor_of(layer.x).device) not in self._seeds:
                with graph.inserting_before(layer.result):
                    self._seeds[device] = add_call(graph, random_seeds, layer.x, len(dropping))

    def add_linears(self, layers: Sequence[Adapted]) -> None:
        with self._graph.inserting_before(layers[0].result):
            outs = self._add(adapted_linears, layers)
            for index, layer in enumerate(layers):
                self._replace(layer, add_call(self._graph, operator.getitem, outs, index))

    def add_mlp(self, mlp: GatedMlp) -> None:
        last = mlp.layers[-1]
        with self._graph.inserting_before(last.result):
            self._replace(last, self._add(adapted_mlp, mlp.layers, mlp.activation))

    def _add(self, function: Any, layers: Sequence[Adapted], *more: str) -> Node:
        x = layers[0].x
        dtype, scale, rate, _ = layers[0].settings
        operands = [(self._laid_out(one.weight), one.bias, *map(self._laid_out, (one.down, one.up))) for one in layers]
        seeds = self._seeds[tensor_of(x).device] if rate else None
        call = add_call(self._graph, function, x, operands, *more, dtype, scale, rate, seeds, self._masks)
        self._masks += len(layers) if rate else 0
        return call

    def _laid_out(self, matrix: Matrix) -> Node:
        return add_call(self._graph, torch.t, matrix.source) if matrix.is_transposed else matrix.source

    def _replace(self, layer: Adapted, out: Node) -> None:
        dtype = tensor_of(layer.result).dtype
        is_cast = dtype != layer.settings.dtype
        self.replacements[layer.result] = add_call(self._graph, aten.to.dtype, out, dtype) if is_cast else out
