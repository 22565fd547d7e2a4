"""Dynamo's graphs, cut at each call that no plan could stand in for. What lies between is source, with a digest."""

import functools
import hashlib
import inspect
import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .dropout import draw_masks_apart, dropout_mask
from .torch_compat import dynamo, frames, operators
from .torch_compat.core import is_under_a_transform, pytree
from .torch_compat.tracing import enter_autocast, exit_autocast, set_grad_enabled

IMPORTS = "import math\nimport operator\n\nimport torch\n"
_LITERALS = (int, float, complex, str, type(None), type(...), torch.dtype, torch.device, torch.layout)
_INFIX = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.matmul: "@"}
_BLOCKS = {enter_autocast: "torch.autocast", frames.enter_inference_mode: "torch.inference_mode"}
_BLOCK_ENDS = (exit_autocast, frames.exit_inference_mode)
_MODES = (set_grad_enabled, *_BLOCKS, *_BLOCK_ENDS)
_RANDOM = re.compile("rand.*|(bernoulli|multinomial|normal|uniform|exponential|poisson|gumbel_softmax)_?")
_NEW_DRAWS = (torch.rand, torch.randn, torch.randint)
Sizes = dict[Node, tuple[Node, int]]  # for each symbolic size that Dynamo passes in, an input and its axis


class Graph:
    """Consecutive calls to torch. Its source says all that it does, so equal digests mean equal results."""

    def __init__(self, nodes: Sequence[Node], sizes: Sizes) -> None:
        values = pytree.tree_leaves([dynamo.example_value(node) for node in nodes])
        self.trains = any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in values)
        self.nodes = nodes
        self.calls = sum(node.target not in _MODES for node in nodes)
        own = set(nodes)
        read = dict.fromkeys(other for node in nodes for other in node.all_input_nodes if other not in own)
        self._sizes = {node: sizes[node] for node in read if node in sizes}
        self.inputs = list(dict.fromkeys(sizes[node][0] if node in sizes else node for node in read))
        results = [node for node in nodes if not own.issuperset(node.users)]
        self.updated = {node: target for node in results if (target := _updated_by(node)) in self.inputs}
        self.outputs = [node for node in results if node not in self.updated]  # the others are inputs already
        self.operators = sorted({name for node in nodes if (name := _custom_operator(node))})
        self.digest = self._digest(self.trains)
        self.inference_digest = self._digest(False) if self.trains else self.digest
        self.function = self._function()  # runs it eagerly, and returns a list

    def _digest(self, trains: bool) -> str:
        # A custom operator is called by its name, but a plan takes for granted what its declaration says.
        declared = [_declaration(node) for node in self.nodes if _custom_operator(node)]
        text = self._source(trains, is_portable=True) + repr(declared)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def _function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {}
        exec(IMPORTS + self._source(self.trains, is_portable=False), scope)
        graph: Callable[..., Any] = scope["graph"]

        def without_gradients(*inputs: Any) -> Any:
            with torch.no_grad():
                return graph(*inputs)

        return graph if self.trains else without_gradients

    def _source(self, trains: bool, is_portable: bool) -> str:
        """Each value is named by its position, and changes of grad mode are left out unless it trains."""
        nodes = [node for node in self.nodes if trains or node.target is not set_grad_enabled]
        names = {node: f"value_{position}" for position, node in enumerate([*self.inputs, *self._sizes, *nodes])}
        head = f"def graph({', '.join(names[node] for node in self.inputs)}):"
        ending = f"    return [{', '.join(names[node] for node in self.outputs)}]"
        return "\n".join([head, *self._statements(nodes, names, is_portable), ending])

    def readable(self, inputs: Sequence[str], reserved: Sequence[str]) -> tuple[list[str], list[str]]:
        """Returns a function's body with the user's names, and its outputs. `inputs` are expressions."""
        nodes = [node for node in self.nodes if self.trains or node.target is not set_grad_enabled]
        names = dict(zip(self.inputs, inputs, strict=True))
        taken = {"math", "operator", *reserved}
        for node in [*self._sizes, *nodes]:
            name = node.name
            while name in taken:
                name += "_"
            taken.add(name)
            names[node] = name
        return self._statements(nodes, names, is_portable=True), [names[node] for node in self.outputs]

    def _statements(self, nodes: Sequence[Node], names: dict[Node, str], is_portable: bool) -> list[str]:
        """Portable ones name the current GPU where Dynamo names it by its number."""
        write = functools.partial(_expression, names, is_portable)
        last_readers = {other: node for node in nodes for other in node.all_input_nodes}
        temporaries = set(nodes).difference(self.outputs)
        lines = [f"    {names[size]} = {names[owner]}.size({axis})" for size, (owner, axis) in self._sizes.items()]
        depth = 1
        for node in nodes:
            indent = "    " * depth
            if node.target in _BLOCKS:
                lines.append(f"{indent}with {_BLOCKS[node.target]}({', '.join(map(write, node.args))}):")
                depth += 1
            elif node.target in _BLOCK_ENDS:
                if lines[-1].endswith(":"):
                    lines.append(f"{indent}pass")
                depth -= 1
            else:
                assignment = f"{names[node]} = " if node.users else ""
                lines.append(indent + assignment + _call(node, write))
                dead = [one for one in node.all_input_nodes if one in temporaries and last_readers[one] is node]
                if dead:  # so that it takes no more memory than the original
                    lines.append(f"{indent}del {', '.join(map(write, dead))}")
        return lines


def _updated_by(node: Node) -> Node:
    """Returns the tensor that a chain of calls in place, such as `+=`, gives back; or else the node itself."""
    name = str(getattr(node.target, "__name__", node.target))
    first = node.args[0] if node.args else None
    is_in_place = name.endswith("_") or (name.startswith("i") and getattr(operator, name, None) is node.target)
    if is_in_place and isinstance(first, Node) and dynamo.example_value(first) is dynamo.example_value(node):
        return _updated_by(first)
    return node


def literal(value: Any) -> str:
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return f"{type(value).__name__}({repr(value)!r})"
    return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else repr(value)


def _expression(names: dict[Node, str], is_portable: bool, value: Any) -> str:
    write = functools.partial(_expression, names, is_portable)
    if isinstance(value, Node):
        return names[value]
    if isinstance(value, list):
        return f"[{', '.join(map(write, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(write, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, slice):
        return f"slice({write(value.start)}, {write(value.stop)}, {write(value.step)})"
    if is_portable and isinstance(value, torch.device) and value.type == "cuda" and value.index is not None:
        return literal(torch.device("cuda") if value.index == torch.cuda.current_device() else value)
    return literal(value)


def _call(node: Node, write: Callable[[Any], str]) -> str:
    arguments = [*map(write, node.args), *(f"{key}={write(value)}" for key, value in node.kwargs.items())]
    if node.op == "call_method":
        return f"{arguments[0]}.{node.target}({', '.join(arguments[1:])})"
    if node.target in _INFIX:
        return f" {_INFIX[node.target]} ".join(arguments)
    if node.target is operator.getitem:
        return f"{arguments[0]}[{arguments[1]}]"
    return f"{frames.public_name(node.target)}({', '.join(arguments)})"


def _custom_operator(node: Node) -> str | None:
    name = operators.name_of(node.target)
    return name if name and name in operators.custom_operators() else None


def _declaration(node: Node) -> Any:
    outputs = [value for value in pytree.tree_leaves(dynamo.example_value(node)) if isinstance(value, torch.Tensor)]
    layouts = [
        (output.dtype, [size if isinstance(size, int) else None for size in (*output.shape, *output.stride())])
        for output in outputs
    ]
    return operators.declaration_of(operators.custom_operators()[str(_custom_operator(node))])["schema"], layouts


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    if isinstance(value, slice):
        return _is_literal((value.start, value.stop, value.step))
    return isinstance(value, Node | bool | torch.memory_format) or type(value) in _LITERALS


def draws_random_numbers(node: Node) -> bool:
    """A guess by name, so that the calls around it can have plans. A search leaves out any graph that still draws."""
    if not node.op.startswith("call_"):
        return False
    if node.target is dropout_mask:
        return True
    name = str(getattr(node.target, "__name__", node.target))
    given: dict[str, Any] = dict(node.kwargs)
    if inspect.isfunction(node.target):
        given |= zip(inspect.signature(node.target).parameters, node.args, strict=False)
    elif name == "scaled_dot_product_attention":
        given |= zip(["dropout_p"], node.args[4:], strict=False)
    rate = given.get("p" if "dropout" in name else "dropout_p")
    return bool(_RANDOM.fullmatch(name.partition(".")[0]) or (rate and given.get("training", True)))


def unused_draws(nodes: Sequence[Node]) -> list[Node]:
    """Returns the random draws, if nothing reads any of them. LayerDrop makes one in each layer, even in `eval()`.

    They still advance the generator, but may be made before all other calls.
    """
    draws = [node for node in nodes if draws_random_numbers(node)]
    is_unused = all(node.target in _NEW_DRAWS and not (node.users or node.all_input_nodes) for node in draws)
    return draws if is_unused else []


def _can_be_planned(node: Node, planned: set[Node]) -> bool:
    """Whether its name says all that it does, and it may be run more than once."""
    if node.op not in ("call_function", "call_method") or not _is_literal([node.args, *node.kwargs.values()]):
        return False
    if node.target in _MODES:
        return True
    for other in node.all_input_nodes:
        if other not in planned and not isinstance(dynamo.example_value(other), torch.Tensor | torch.SymInt | int):
            return False
    value = dynamo.example_value(node)
    leaves = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor | torch.SymInt)]
    if draws_random_numbers(node) or isinstance(value, torch.SymFloat) or any(map(free_unbacked_symbols, leaves)):
        return False
    if any(map(is_under_a_transform, pytree.tree_leaves([value, *map(dynamo.example_value, node.all_input_nodes)]))):
        return False
    name = str(node.target) if node.op == "call_method" else frames.public_name(node.target)
    if name is None:
        return False
    if _custom_operator(node):  # a plan that trains would hold a copy of its gradient's code
        return not any(getattr(leaf, "requires_grad", False) for leaf in leaves)
    if name.startswith("torch.ops.") and not name.startswith("torch.ops.aten."):
        return False
    if name.startswith(("torch.distributed.", "torch._dynamo.", "torch._functorch.", "torch._C._functorch.")):
        return False
    return value is not None or node.target is operator.setitem or name.endswith("_")


def _keeps_the_modes(nodes: Sequence[Node], is_grad_enabled: bool) -> bool:
    opened = []
    for node in nodes:
        if node.target in _BLOCKS:
            opened.append(node)
        elif node.target in _BLOCK_ENDS and (not opened or opened.pop() is not node.args[0]):
            return False
    return not opened and _grad_mode_after(nodes, is_grad_enabled) == is_grad_enabled


def _grad_mode_after(nodes: Sequence[Node], before: bool) -> bool:
    return next((bool(node.args[0]) for node in reversed(nodes) if node.target is set_grad_enabled), before)


def _sizes_of(placeholders: Sequence[Node]) -> Sizes:
    """Dynamo passes each symbolic size as an input of its own. A graph reads it from a tensor instead."""
    axes: dict[Any, tuple[Node, int]] = {}
    for node in placeholders:
        if isinstance(value := dynamo.example_value(node), torch.Tensor) and not value.is_nested:
            for axis, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    axes.setdefault(size.node.expr, (node, axis))
    values = {node: dynamo.example_value(node) for node in placeholders}
    symbols = {node: value.node.expr for node, value in values.items() if isinstance(value, torch.SymInt)}
    return {node: axes[symbol] for node, symbol in symbols.items() if symbol in axes}


def _masks_first(calls: Sequence[Node], planned: set[Node]) -> list[Node]:
    """Moves each dropout mask before the run of planned calls that it would cut. All draws keep their order."""
    ordered: list[Node] = []
    run: list[Node] = []
    for node in calls:
        if node in planned:
            run.append(node)
        elif node.target is dropout_mask:
            ordered.append(node)
        else:
            ordered += [*run, node]
            run = []
    return ordered + run


def _cut(module: GraphModule) -> list[Graph | Node]:
    """Returns its graphs, and the nodes between them."""
    nodes = [node for node in module.graph.nodes if node.target is not dynamo.log_api_usage]
    placeholders = [node for node in nodes if node.op == "placeholder"]
    draws = unused_draws(nodes)
    calls = [*draws, *(node for node in nodes if node.op != "placeholder" and node not in draws)]
    sizes = _sizes_of(placeholders)
    planned: set[Node] = set()
    for node in calls:
        if _can_be_planned(node, planned):
            planned.add(node)
    parts: list[Graph | Node] = list(placeholders)
    is_grad_enabled = torch.is_grad_enabled()
    for is_planned, group in itertools.groupby(_masks_first(calls, planned), planned.__contains__):
        run = list(group)
        stretches = [run]
        if is_planned and not _keeps_the_modes(run, is_grad_enabled):
            planned -= {node for node in run if node.target in _MODES}
            stretches = [list(stretch) for _, stretch in itertools.groupby(run, planned.__contains__)]
        for stretch in stretches:
            parts += [Graph(stretch, sizes)] if stretch[0] in planned else stretch
            is_grad_enabled = _grad_mode_after(stretch, is_grad_enabled)
    return parts


def with_graphs_replaced(module: GraphModule, replace: Callable[[Graph], Callable[..., Any]]) -> GraphModule:
    """Returns a module that calls `replace(graph)` in the place of each graph, and does all else as this one does."""
    dynamo.make_checkpoints_eager(module)
    draw_masks_apart(module.graph)
    for name, body in dynamo.bodies_of(module).items():
        setattr(module, name, with_graphs_replaced(body, replace))
    outer = torch.fx.Graph()
    copies: dict[Node, Node] = {}
    for number, part in enumerate(_cut(module)):
        if isinstance(part, Graph):
            setattr(module, f"graph_{number}", replace(part))
            call = outer.create_node("call_module", f"graph_{number}", tuple(map(copies.__getitem__, part.inputs)))
            for position, node in enumerate(part.outputs):
                copies[node] = outer.call_function(operator.getitem, (call, position))
            copies |= {node: copies[target] for node, target in part.updated.items()}
            continue
        copies[part] = outer.node_copy(part, copies.__getitem__)
    return GraphModule(module, outer)
