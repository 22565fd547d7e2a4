"""The move that joins LoRA's thin products to their frozen weight. It comes before autograd, on Dynamo's graph."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from kernelarc.api.backend.training.edits import add_call
from kernelarc.api.backend.training.lora_pattern import Adapted, GatedMlp, Matrix, find_adapted, find_mlp
from kernelarc.api.backend.training.loss_pattern import tensor_of
from kernelarc.compiler.ir import aten
from kernelarc.kernels.lora.adapters import MOST_ADAPTERS
from kernelarc.ops.dispatch import HALVES, triton_shared_memory
from kernelarc.ops.lora import adapted_linears, adapted_mlp, random_keys, padded_rank
from kernelarc.runtime.torch_compat import dynamo
from kernelarc.runtime.torch_compat.tracing import set_grad_enabled

_MOST_RANKS = 128  # of the adapters in one kernel, whose gradients add up in registers


def fuse_adapters(module: GraphModule) -> str | None:
    count = _fuse_in(module)
    return f"LoRA adapters run beside their frozen weights ({count})" if count else None


def _fuse_in(module: GraphModule) -> int:
    count = sum(map(_fuse_in, dynamo.bodies_of(module).values()))
    own = sum(_fuse_among(module.graph, nodes) for nodes in _in_one_mode(module.graph))
    if own:
        module.recompile()
    return count + own


def _in_one_mode(graph: Graph) -> list[list[Node]]:
    """Returns the runs of calls between those that turn gradients on or off."""
    runs = itertools.groupby(list(graph.nodes), lambda node: node.target is set_grad_enabled)
    return [list(nodes) for _, nodes in runs]


def _fuse_among(graph: Graph, nodes: Sequence[Node]) -> int:
    places = {node: place for place, node in enumerate(nodes)}
    layers = [one for one in map(find_adapted, nodes) if one and _pays(one) and set(one.steps) <= places.keys()]
    by_result = {layer.result: layer for layer in layers}
    left = dict(by_result)
    replacements: dict[Node, Node] = {}
    steps = [step for layer in layers for step in layer.steps]
    for layer in layers:
        mlp = find_mlp(layer, left) if 3 * padded_rank(layer.settings.rank) <= _MOST_RANKS else None
        if mlp and set(mlp.steps) <= places.keys():
            replacements[layer.result] = _add_mlp(graph, mlp)
            steps += mlp.steps
            for part in mlp.layers:
                del left[part.result]
    for group in _groups(left.values(), places):
        replacements |= _add_linears(graph, group)
    # Only now, since one layer's result may be another's x.
    for result, replacement in replacements.items():
        result.replace_all_uses_with(replacement)
    for node in sorted({*steps, *by_result}, key=places.__getitem__, reverse=True):
        if not node.users:
            graph.erase_node(node)
    return len(layers)


def runs_on(result: torch.Tensor, dtype: torch.dtype) -> bool:
    return dtype in HALVES and triton_shared_memory(result) > 0


def _pays(layer: Adapted) -> bool:
    """A reentrant checkpoint's first pass needs no gradients, but must draw the masks that its second will."""
    result = tensor_of(layer.result)
    trains = result.requires_grad or layer.settings.rate > 0
    return trains and 0 < layer.settings.rank <= _MOST_RANKS and runs_on(result, layer.settings.dtype)


def _groups(layers: Iterable[Adapted], places: dict[Node, int]) -> list[list[Adapted]]:
    """Layers that share an input run where the first of them did, so their weights must be there by then."""
    groups: list[list[Adapted]] = []
    latest: dict[Any, list[Adapted]] = {}
    for layer in layers:
        kind = (layer.x, layer.settings)
        group = latest.get(kind, [])
        most = min(MOST_ADAPTERS, _MOST_RANKS // padded_rank(layer.settings.rank))
        if 0 < len(group) < most and all(places.get(node, -1) < places[group[0].result] for node in layer.operands):
            group.append(layer)
        else:
            latest[kind] = [layer]
            groups.append(latest[kind])
    return groups


def _add_linears(graph: Graph, layers: Sequence[Adapted]) -> dict[Node, Node]:
    first = layers[0]
    dtype, scale, rate, _ = first.settings
    with graph.inserting_before(first.result):
        operands = _operands(graph, layers)
        keys = add_call(graph, random_keys, first.x, operands) if rate else None
        outs = add_call(graph, adapted_linears, first.x, operands, keys, dtype, scale, rate)
        found = [add_call(graph, operator.getitem, outs, index) for index in range(len(layers))]
        return {layer.result: _as_result(graph, out, layer) for layer, out in zip(layers, found, strict=True)}


def _add_mlp(graph: Graph, mlp: GatedMlp) -> Node:
    gate, _, last = mlp.layers
    dtype, scale, rate, _ = last.settings
    with graph.inserting_before(last.result):
        operands = _operands(graph, mlp.layers)
        keys = [
            add_call(graph, random_keys, gate.x, one) if rate else None for one in (operands[:2], operands[2:])
        ]
        out = add_call(graph, adapted_mlp, gate.x, operands, *keys, dtype, scale, rate, mlp.activation)
        return _as_result(graph, out, last)


def _operands(graph: Graph, layers: Sequence[Adapted]) -> list[tuple[Node | None, ...]]:
    def laid_out(matrix: Matrix) -> Node:
        return add_call(graph, torch.t, matrix.source) if matrix.is_transposed else matrix.source

    return [(laid_out(one.weight), one.bias, laid_out(one.down), laid_out(one.up)) for one in layers]


def _as_result(graph: Graph, out: Node, layer: Adapted) -> Node:
    dtype = tensor_of(layer.result).dtype
    return out if dtype == layer.settings.dtype else add_call(graph, aten.to.dtype, out, dtype)
