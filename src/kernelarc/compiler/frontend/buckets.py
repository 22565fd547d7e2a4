"""One program for a shape bucket, from the same recipe applied at a few of its sizes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from kernelarc.compiler.frontend import trace
from kernelarc.compiler.frontend.formulas import Formula, NoFormula, Point, each_formula, fit_tree
from kernelarc.compiler.ir import Code, Kernel, Program, is_tensor, size_expression, value
from kernelarc.compiler.schedule.fixed_runs import VARIES, seeing_the_size, with_fixed_runs
from kernelarc.problem.errors import InputError
from kernelarc.problem.shapes import Shape
from kernelarc.runtime.torch_compat.aot import ConstantSource
from kernelarc.runtime.torch_compat.core import pytree
from kernelarc.runtime.torch_compat.tracing import FakeTensorMode, enable_python_dispatcher

_FOR_ANY_SIZE = ("kernels.attention.blocked", "kernels.attention.fused")


def _builds_for_each_size(node: Node) -> bool:
    is_cudnn = node.kwargs.get("backend") == "cudnn"
    return isinstance(node.target, Kernel) and (node.target.module not in _FOR_ANY_SIZE or is_cudnn)


class Bucket:
    def __init__(self, shape: Shape, inputs: int) -> None:
        """A gate sees the first `inputs`."""
        self.limits = list(shape.bucket.values())
        self.names = list(shape.bucket)
        self.points = [sizes for sizes, _ in shape.points]
        self.seen = [seen for _, seen in shape.points]
        self.is_one_size = len(self.points) == 1
        try:
            self._signature = fit_tree([seen.described[:inputs] for seen in self.seen], self.points)
        except NoFormula as cause:
            raise InputError(f"the inputs around {shape.label} must differ only in their sizes, but {cause}") from cause
        self._moving = [index for index, (low, high) in enumerate(self.limits) if low < high and not self.is_one_size]
        self._rulers = {index: next(_places(self._signature, index), None) for index in self._moving}
        if lacking := [self.names[index] for index, ruler in self._rulers.items() if ruler is None]:
            raise InputError(f"no input has an axis whose size is {lacking[0]}")

    def row(self, plan: str, family: int | None) -> str:
        """Its entry in the dispatcher. A size that is fixed here is part of the signature."""
        names = [f"{name}_" if name == "torch" else name for name in self.names]
        signature = each_formula(self._signature, lambda formula: _Verbatim(formula.as_source(names)))
        listed = "".join(f"            {item!r},\n" for item in signature)
        fields = [
            plan,
            f"limits={[self.limits[index] for index in self._moving]}",
            f"rulers={list(self._rulers.values())}",
            f"signature=lambda {', '.join(names[index] for index in self._moving)}: (\n{listed}        )",
            f"points={[tuple(point[index] for index in self._moving) for point in self.points]}",
            f"family={family}",
        ]
        if self.seen[0].updates_inputs:
            fields.append("updates=True")
        return "\n".join(["    Bucket(", *(f"        {field}," for field in fields), "    ),"])

    def branch(self, function: Callable[..., Any], device: torch.device) -> str:
        """A question about sizes that the function asks, and that has more than one answer within the bucket."""
        sizes = list[Any](self.points[0])
        shapes = ShapeEnv()
        for index in self._moving:
            symbol = shapes.create_symbol(sizes[index], ConstantSource(self.names[index]), DimDynamic.DYNAMIC)
            shapes.constrain_symbol_range(symbol, *self.limits[index])
            sizes[index] = shapes.create_symintnode(symbol, hint=sizes[index])
        leaves, structure = pytree.tree_flatten(self.seen[0].inputs)
        layouts = [[_layout(leaf) for leaf in pytree.tree_leaves(seen.inputs)] for seen in self.seen]
        try:
            layouts = each_formula(fit_tree(layouts, self.points), lambda formula: formula.at(sizes))
            with (
                FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True),
                _OwnQuestionsOnly(shapes) as calls,
                trace.quiet(),
                torch.no_grad(),
                enable_python_dispatcher(),  # torch 2.11's own matmul takes no symbols
            ):
                fakes = [
                    torch.empty_strided(*layout, dtype=leaf.dtype, device=device) if layout else leaf
                    for leaf, layout in zip(leaves, layouts, strict=True)
                ]
                function(*pytree.tree_unflatten(fakes, structure))
        except Exception:  # then nothing is known
            return "it does not run on symbolic sizes"
        return "what it does depends on the size" if shapes.guards or calls.has_other_numbers else ""

    def merged(self, programs: Sequence[Program]) -> Program:
        """The first, changed so that it reads its sizes from its inputs. Raises NoFormula."""
        first = programs[0]
        first.is_bucketed = True
        if first.graph is None:
            first.captured = False  # a graph is for one size
            return first
        if len(set(map(_wiring, programs))) > 1:
            raise NoFormula("they are other calls")
        numbers = {node: number for program in programs for number, node in enumerate(program.nodes)}
        columns = list(zip(*(program.nodes for program in programs), strict=True))
        for column in columns:
            if is_tensor(column[0]):
                sizes = zip(*(value(node).shape for node in column), strict=False)
                column[0].meta["moving"] = [axis for axis, values in enumerate(sizes) if len(set(values)) > 1]
                column[0].meta[VARIES] = len({_layout(value(node)) for node in column}) > 1
        rulers = self._ruling_inputs(columns)
        # All are compared before any changes.
        calls = [fit_tree([_arguments(node, numbers) for node in column], self.points) for column in columns]
        nodes = first.nodes
        for node, call in zip(nodes, calls, strict=True):
            self._rewrite(first, node, call, rulers, nodes)
        if any(map(_builds_for_each_size, seeing_the_size(first))):
            raise NoFormula("a kernel would be built for each size")
        first.captured = first.captured and bool(with_fixed_runs(first)[1])
        return first

    def _ruling_inputs(self, columns: Sequence[Sequence[Node]]) -> dict[int, tuple[Node, int]]:
        found = {}
        for column in (column for column in reversed(columns) if column[0].op == "placeholder"):
            for axis in column[0].meta["moving"]:
                for index in self._moving:
                    if [value(node).shape[axis] for node in column] == [point[index] for point in self.points]:
                        found[index] = (column[0], axis)
        return found

    def _rewrite(
        self, program: Program, node: Node, call: Any, rulers: dict[int, tuple[Node, int]], nodes: Sequence[Node]
    ) -> None:
        def computed(formula: Formula) -> Node:
            used = [index for index, power in enumerate(formula.powers) if power]
            sizes = [f"{{{used.index(i)}}}.shape[{rulers[i][1]}]" if i in used else "" for i in range(len(self.names))]
            text = formula.as_source(sizes)
            with program.before(node):
                as_source = f"({text})" if " " in text else text
                return node.graph.call_function(size_expression, (as_source, *(rulers[index][0] for index in used)))

        call = pytree.tree_map_only(_Numbered, lambda numbered: nodes[numbered.number], each_formula(call, computed))
        node.args, node.kwargs = call
        if not all(operand.meta.get("hoisted") for operand in node.all_input_nodes):
            node.meta.pop("hoisted", None)


class _Verbatim(Code):
    def __repr__(self) -> str:
        return self.text


class _Numbered:
    """A node, as it compares between programs."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __repr__(self) -> str:
        return f"node {self.number}"


def _wiring(program: Program) -> str:
    numbers = {node: number for number, node in enumerate(program.nodes)}
    calls = [
        (node.op == "call_function" and node.target, list(map(numbers.get, node.all_input_nodes))) for node in numbers
    ]
    return repr((calls, program.files, program.definitions, program.contiguous_outputs, program.permuted_outputs))


def _arguments(node: Node, numbers: dict[Node, int]) -> Any:
    numbered: Any = {operand: _Numbered(numbers[operand]) for operand in node.all_input_nodes}
    return map_arg((node.args, node.kwargs), numbered.get)


def _layout(leaf: Any) -> tuple[Point, Point] | None:
    return (tuple(leaf.shape), leaf.stride()) if isinstance(leaf, torch.Tensor) else None


def _places(signature: Any, size: int) -> Iterator[tuple[int, ...]]:
    if isinstance(signature, Formula):
        if signature.is_size(size):
            yield ()
    elif isinstance(signature, tuple):
        yield from ((index, *rest) for index, part in enumerate(signature) for rest in _places(part, size))


class _OwnQuestionsOnly(TorchFunctionMode):
    """What an operator asks about sizes, it asks again when a plan calls it."""

    def __init__(self, shapes: ShapeEnv) -> None:
        super().__init__()
        self._shapes = shapes
        self.has_other_numbers = False  # a remainder, say, which a few sizes could not tell from a formula

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__len__", "__iter__"):
            return func(*args)
        for leaf in pytree.tree_leaves((args, kwargs)):
            if isinstance(leaf, torch.SymBool | torch.SymFloat | torch.SymInt):
                is_simple = isinstance(leaf, torch.SymInt) and leaf.node.expr.is_polynomial()
                self.has_other_numbers |= not is_simple
        with self._shapes.suppress_guards():
            return func(*args, **kwargs or {})
