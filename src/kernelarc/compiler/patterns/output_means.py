"""Takes the mean of a row's gradients from its tiles, where the reference takes it from an output that it has computed.

If the graph itself has `out = weights @ v`, then `sum(do * out)` is `sum(weights * (do @ v.mT))`, whatever the weights
are. That needs no pass over the weights before the gradients' own.
"""

import dataclasses
import functools

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, aten, operation, sole_user, tensor_argument, value
from kernelarc.compiler.patterns.score_tiles import Tile, is_cast, read_operand, steps_of, swept_by
from kernelarc.compiler.patterns.softmax_gradient import Backward


def _summed_factors(load: Tile, found: Backward) -> list[Node]:
    """Returns the two tensors whose product it sums along their last axis, if it has a number for each row."""
    node = load.arguments[0].node
    if load.arguments[0].shape != (found.shape[0], 1) or value(node).numel() != found.count * found.shape[0]:
        return []
    while operation(node) in ("unsqueeze", "reshape") or _is_float_cast(node):
        node = tensor_argument(node, 0)
    if node.target is not aten.sum.dim_IntList:
        return []
    terms = tensor_argument(node, 0)
    if [axis % value(terms).ndim for axis in argument(node, "dim") or ()] != [value(terms).ndim - 1]:
        return []
    terms = tensor_argument(terms, 0) if _is_float_cast(terms) else terms
    factors = terms.all_input_nodes if terms.target is aten.mul.Tensor else []
    is_whole = value(node).is_floating_point() and all(value(one).shape == value(terms).shape for one in factors)
    return factors if len(factors) == 2 and is_whole else []


def _is_float_cast(node: Node) -> bool:
    return is_cast(node) and value(node).dtype in (torch.bfloat16, torch.float32)


def _own_mean(load: Tile, found: Backward, products: list[Tile]) -> tuple[Tile, Node] | None:
    """Returns it with the output. FP16 is left out, since a product may overflow where its weight is zero."""
    factors = [read_operand(one, tuple(value(one).shape[:-2]), False) for one in _summed_factors(load, found)]
    for output, gradient in zip(factors, factors[::-1], strict=True):
        matmul = found.results.get(output.node)
        if not matmul or matmul.step != "matmul" or output.is_transposed or output.node in found.transposed:
            continue
        weights, values = matmul.arguments
        for product in products:
            if product.arguments == (gradient, values) and product.dtype != torch.float16:
                return Tile("sum", (Tile("mul", (weights, product), torch.float32),), load.dtype), output.node
    return None


def _ends_in(node: Node | None, found: Backward) -> bool:
    """Whether one chain of calls takes it back among the tiles, and nothing else reads it."""
    while node is not None and node not in found.members:
        node = sole_user(node)
    return node is not None


def with_own_means(found: Backward) -> Backward:
    steps = steps_of(map(swept_by, found.results.values()))
    products = [step for step in steps if step.step == "product"]
    means = {step: mean for step in steps if step.step == "load" and (mean := _own_mean(step, found, products))}
    if not means:
        return found

    @functools.cache
    def rebuilt(tile: Tile) -> Tile:
        if tile in means:
            return rebuilt(means[tile][0])
        arguments = tuple(rebuilt(one) if isinstance(one, Tile) else one for one in tile.arguments)
        return Tile(tile.step, arguments, tile.dtype)

    unread = {output for _, output in means.values() if _ends_in(output, found)}
    results = {node: rebuilt(tile) for node, tile in found.results.items() if node not in unread}
    return dataclasses.replace(found, results=results)
