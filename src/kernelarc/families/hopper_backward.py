"""The 16-bit products of a backward pass on Hopper, with what follows them."""

import operator
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from kernelarc.compiler.ir import Kernel, argument, aten, is_symbolic, operation, sole_user, value
from kernelarc.compiler.move import Move, Phase
from kernelarc.compiler.patterns.derivatives import Derivative, derivative_after
from kernelarc.compiler.patterns.products import Product
from kernelarc.compiler.patterns.steps import shaped
from kernelarc.compiler.patterns.summed_products import ProductSum, find_sums, keeps_rows, stays_on_its_device
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import tuned
from kernelarc.families.hopper_gemm import product_form, set_tiling
from kernelarc.kernels.gemm.backward import MOST_TERMS, depth_of
from kernelarc.kernels.gemm.tilings import Form
from kernelarc.ops.products import DERIVATIVE, FP32_SUMS, SUMMED
from kernelarc.problem.recipe import Knobs

_SUMMED = Kernel("kernels.gemm.backward", "summed", SUMMED)
_DERIVATIVE = Kernel("kernels.gemm.backward", "derivative", DERIVATIVE)
_FP32_SUMS = Kernel("kernels.gemm.backward", "fp32_sums", FP32_SUMS)
_VIEWS = ("permute", "reshape")
_FEW_ROWS = 128  # a product with fewer is bound by its weights, and has kernels of its own


def _takes(product: Product) -> bool:
    m, n, k = product.sizes
    return value(product.a).itemsize == 2 and not is_symbolic((n, k)) and n % 8 == 0 and tuned(m) >= _FEW_ROWS


def _share_a_launch(products: Sequence[Product]) -> bool:
    return len(products) <= MOST_TERMS and len(set(map(product_form, products))) == 1


def _operands(program: Program, products: Sequence[Product]) -> tuple[list[Node], list[Node]]:
    lefts = [shaped(program, product.a, product.sizes[::2]) for product in products]
    return lefts, [product.b(program) for product in products]


def _empty_result(products: Sequence[Product]) -> torch.Tensor:
    return value(products[0].a).new_empty(products[0].sizes[:2])


def _choose_tiling(call: Node, products: Sequence[Product], form: Form, knobs: Knobs) -> None:
    m, n, _ = products[0].sizes
    depth = depth_of([product.sizes[2] for product in products])
    set_tiling(call, form._replace(terms=len(products)), m, (n,), depth, knobs)


def _column_sums(node: Node) -> Iterator[Node]:
    """Yields the sums over all its rows."""
    rank = value(node).ndim
    for user in node.users:
        if keeps_rows(user):
            yield from _column_sums(user)
        elif user.target is aten.sum.dim_IntList and value(user).is_floating_point():
            axes = {axis % rank for axis in argument(user, "dim") or range(rank)}
            if axes == set(range(rank - 1)):
                yield user


def _use_derivative(program: Program, products: Sequence[Product], found: Derivative, knobs: Knobs) -> None:
    m, n, _ = products[0].sizes
    sums = list(_column_sums(found.results[0]))
    likes = [_empty_result(products) for _ in found.saved]
    if sums:
        likes.append(likes[0].new_empty(n, dtype=torch.float32))
    with program.before(min(found.results)):
        saved = [shaped(program, node, (m, n)) for node in found.saved]
        arguments = (*_operands(program, products), saved, found.activation, bool(sums))
        call = program.call(_DERIVATIVE, *arguments, like=likes)  # type: ignore[arg-type]
        outputs = [program.call(operator.getitem, call, index) for index in range(len(likes))]
        results = dict(zip(found.results, outputs, strict=False))
        results |= dict.fromkeys(sums, outputs[-1])
        for old, new in results.items():
            old.replace_all_uses_with(program.cast(shaped(program, new, value(old).shape), value(old).dtype))
    form = product_form(products[0])._replace(epilogue="derivative", activation=found.activation)
    _choose_tiling(call, products, form._replace(saved=len(saved), column_sums=bool(sums)), knobs)


def _use_summed(program: Program, found: ProductSum, knobs: Knobs) -> None:
    shape = value(found.node).shape
    with program.before(found.node):
        call = program.call(_SUMMED, *_operands(program, found.products), like=_empty_result(found.products))
        total = program.cast(shaped(program, call, shape), value(found.node).dtype)
        for other in found.others:
            total = program.call(aten.add.Tensor, total, shaped(program, other, shape))
    _choose_tiling(call, found.products, product_form(found.products[0]), knobs)
    found.node.replace_all_uses_with(total)


def _is_returned(node: Node) -> bool:
    return all(user.op == "output" or (operation(user) in _VIEWS and _is_returned(user)) for user in node.users)


def _views_to_fp32(product: Product) -> list[Node]:
    """Returns the views of a weight's gradient, and then its cast, if that is only returned. Else it is empty."""
    steps = [product.node]
    while (user := sole_user(steps[-1])) and operation(user) in _VIEWS:
        steps.append(user)
    if not (user and operation(user) in ("to", "_to_copy") and value(user).dtype == torch.float32):
        return []
    is_gradient = product_form(product).a_transposed and _is_returned(user)
    return [*steps[1:], user] if is_gradient and stays_on_its_device(user) else []


def _use_fp32_sums(program: Program, product: Product, steps: Sequence[Node], knobs: Knobs) -> None:
    *views, cast = steps
    with program.before(cast):
        [a], [b] = _operands(program, [product])
        call = program.call(_FP32_SUMS, a, b, like=_empty_result([product]).float())
        result = shaped(program, call, value(product.node).shape)
        for view in views:
            result = program.call(view.target, result, *view.args[1:])
    _choose_tiling(call, [product], product_form(product)._replace(epilogue="fp32_sums", rounds=True), knobs)
    cast.replace_all_uses_with(result)


def _rewrite(program: Program, found: ProductSum, knobs: Knobs) -> bool:
    derivative = None if found.others else derivative_after(found.node)
    if derivative and all(value(node).is_contiguous() for node in derivative.saved):
        _use_derivative(program, found.products, derivative, knobs)
    elif len(found.products) > 1:
        _use_summed(program, found, knobs)
    elif not found.others and (steps := _views_to_fp32(found.products[0])):
        _use_fp32_sums(program, found.products[0], steps, knobs)
    else:
        return False
    return True


def _use_kernels(program: Program, knobs: Knobs) -> bool:
    """The last comes first, so that no operand has been replaced before it is used."""
    changed = [_rewrite(program, one, knobs) for one in find_sums(program, _takes) if _share_a_launch(one.products)]
    program.prune()
    return any(changed)


HOPPER_BACKWARD = Move(
    "hopper_backward",
    "a sum of 16-bit products, one with an activation's derivative, or a weight's gradient in FP32, as one CUDA kernel",
    _use_kernels,
    runs_on=lambda target: target.is_hopper,
    knobs=lambda _: {"tile": range(4)},
    phase=Phase.TRAINING,
)
