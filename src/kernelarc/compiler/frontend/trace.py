"""Traces the reference at one shape, or with symbolic sizes. Scalars are baked in, so a gate looks at them."""

import contextlib
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelarc.compiler.effects import is_unknown, may_alias, written_by
from kernelarc.compiler.frontend import collectives, fused_layers, launches, length, members, scalars, slices, subgraphs
from kernelarc.compiler.frontend.functional import functionalise
from kernelarc.compiler.frontend.normalize import normalize
from kernelarc.compiler.frontend.reshaped_inputs import layout_of, reshapes_in
from kernelarc.compiler.frontend.source_lines import SOURCE_LINE
from kernelarc.compiler.ir import (
    ALIASES,
    SCALAR_OPERATORS,
    STORAGE,
    Foreign,
    Untraceable,
    as_operand,
    aten,
    is_symbolic,
    is_tensor,
    operation,
)
from kernelarc.compiler.passes.returns import note_layouts, set_views_apart
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import DependsOnSize, GuardedSizes, SymbolicSizes, asking
from kernelarc.device.target import Target
from kernelarc.problem.errors import one_line
from kernelarc.runtime.torch_compat.core import OpOverload, pytree
from kernelarc.runtime.torch_compat.tracing import (
    FakeTensorMode,
    enter_autocast,
    exit_autocast,
    set_grad_enabled,
    through_compiled_functions,
)

MAX_NODES = 50_000
_UNCOUNTED_CALLS = 500  # a reference that makes no more is traced at once
MAX_CONSTANT_ELEMENTS = 4096
_MAY_COPY = ("lift_fresh", "lift_fresh_copy", "to", "type_as", "einsum")
_MODES = (set_grad_enabled, enter_autocast, exit_autocast)


def like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def fakes_like(
    tensors: Sequence[torch.Tensor], device: torch.device, sizes: SymbolicSizes | None
) -> list[torch.Tensor]:
    mode = (
        sizes.fake_mode
        if sizes
        else FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    )
    with mode:
        return [like(tensor, device) for tensor in tensors]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A reference that does not trace is ordinary, and torch logs a page about it."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def within_bucket(sizes: SymbolicSizes | None) -> Iterator[None]:
    """For the reference's own code. Sizes with guards need no clamping, since a slice adds one."""
    is_bucket = sizes is not None and not isinstance(sizes, GuardedSizes)
    with asking(sizes), slices.Clamping() if is_bucket else contextlib.nullcontext():
        yield


def trace(
    function: Callable[..., Any],
    inputs: list[Any],
    target: Target,
    *,
    updates: bool,
    varying: bool,
    saved: int = 0,
    sizes: SymbolicSizes | None = None,
    joins_loops: bool = True,
    unrolls_long_loops: bool = False,
    stops_at_recurrences: bool = False,
) -> Program:
    """`inputs` may be meta tensors, with `sizes` in their shapes. The last `saved` results are for a backward pass."""
    program = Program(target, None, updates_inputs=updates, has_varying_inputs=varying, saved_outputs=saved)
    program.sizes = sizes
    loops = members.Loops(joins_loops and not sizes)
    loop_limit = length.MAX_VECTORIZED_NODES if unrolls_long_loops else length.MAX_LOOP_NODES
    try:
        has_floats = any(type(given) is scalars.Varying for given in inputs)
        if (varying and not has_floats) or (updates and has_floats):
            raise Untraceable(scalars.VARIES)
        _record(program, function, inputs, loops, loop_limit, stops_at_recurrences)
        note_layouts(program)
        functionalise(program)
        set_views_apart(program)
        normalize(program)
        if loops.has_joined:
            members.widen(program)
        if program.state or program.reshapes:
            program.updates_inputs = True
        elif updates and any(map(is_unknown, program.nodes)):
            raise Untraceable("it updates an input, and none of its operators says so")
    except length.LongRecurrence:
        raise
    except length.DEPENDS_ON_DATA:
        program.graph = None
        program.depends_on_data = True
        program.untraced_because = "its sizes or control flow depend on the data"
    except Exception as error:  # whatever stops the trace, moves that need no graph still apply
        if loops.has_joined:
            return trace(function, inputs, target, updates=updates, varying=varying, saved=saved, joins_loops=False)
        program.graph = None
        program.has_a_long_loop = isinstance(error, length.LongLoop)
        program.untraced_because = str(error) if isinstance(error, Untraceable) else one_line(error, 160)
    return program


def _record(
    program: Program,
    function: Callable[..., Any],
    inputs: list[Any],
    loops: members.Loops,
    loop_limit: int,
    stops_at_recurrences: bool,
) -> None:
    """Gives the program its graph, and what goes with that."""
    located, structure = pytree.tree_flatten_with_path(inputs)
    tensors = [(path, leaf) for path, leaf in located if isinstance(leaf, torch.Tensor)]
    if not tensors:
        raise Untraceable("it takes no tensor")
    sizes = program.sizes
    returned: list[Any] = []
    layouts: list[str] = []

    def flat(*given: torch.Tensor) -> list[torch.Tensor]:
        supply = iter(given)
        leaves = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for _, leaf in located]
        with within_bucket(sizes), collectives.AsOperators(), fused_layers.AsPlainCalls(), scalars.OnTheDevice(), loops:
            returned[:] = [function(*pytree.tree_unflatten(leaves, structure))]
        layouts[:] = map(layout_of, given)
        return [leaf for leaf in pytree.tree_leaves(returned) if isinstance(leaf, torch.Tensor)]

    def fakes() -> list[torch.Tensor]:
        return fakes_like([tensor for _, tensor in tensors], program.target.device, sizes)

    recorder = launches.Recorder(function, program.definitions)
    with quiet(), torch.no_grad(), through_compiled_functions(), recorder.recording():
        try:
            is_a_loop = False
            module = _make_fx(flat, fakes, _UNCOUNTED_CALLS)
        except length.TooLong:
            is_a_loop = length.take_census(flat, fakes(), MAX_NODES, loop_limit, stops_at_recurrences)
            module = _make_fx(flat, fakes, MAX_NODES)
    if sizes and sizes.has_refused:
        raise DependsOnSize
    if sum(node.op == "call_function" for node in module.graph.nodes) > (loop_limit if is_a_loop else MAX_NODES):
        raise length.LongLoop(loop_limit) if is_a_loop else length.TooLong(MAX_NODES)
    recorder.spell_out(module.graph)
    subgraphs.spell_out(module, program.files)
    paths = [path for path, _ in tensors]
    program.reshapes = reshapes_in(module.graph, paths, layouts)
    program.graph = _rebuild(module, paths, returned[0], sizes)


def _make_fx(function: Callable[..., Any], fakes: Callable[[], list[torch.Tensor]], most_calls: int) -> GraphModule:
    def watched(*given: torch.Tensor) -> Any:
        with length.Impatient(most_calls):
            return function(*given)

    first = fakes()
    mode: Any = "symbolic" if is_symbolic(first) else "fake"
    module: GraphModule = make_fx(watched, tracing_mode=mode, pre_dispatch=True, _allow_non_fake_inputs=True)(*first)
    if any(_shows_only_further_down(module, node) for node in module.graph.nodes):  # where calls are less whole
        module = make_fx(watched, tracing_mode=mode, _allow_non_fake_inputs=True)(*fakes())
    return module


def _shows_only_further_down(module: GraphModule, node: Node) -> bool:
    """As the casts of autocast do, and the tensors of `vmap`, with which FlexAttention makes its masks."""
    if node.op == "get_attr" and isinstance(held := getattr(module, str(node.target)), torch.Tensor):
        return torch.func.debug_unwrap(held) is not held
    is_of_vmap = "functorch" in (getattr(node.target, "__module__", None) or "")
    return is_of_vmap or (node.target is enter_autocast and bool(node.args[2]))


def _is_size(traced: Any, sizes: SymbolicSizes | None) -> bool:
    """Whether it is a symbolic number that no data affects."""
    return isinstance(traced, torch.SymInt) and sizes is not None and sizes.is_known(traced.node.expr)


def _only_makes_sizes(node: Node, sizes: SymbolicSizes | None) -> bool:
    """Whether it is a float such as the quotient in `math.ceil(length / 4)`, which the sizes' own source will hold."""
    is_float = isinstance(node.meta.get("val"), torch.SymFloat) and bool(node.users)
    return is_float and all(_is_size(one.meta.get("val"), sizes) or _only_makes_sizes(one, sizes) for one in node.users)


def _hollow(traced: Any, sizes: SymbolicSizes | None) -> Any:
    if isinstance(traced, list | tuple):
        return [_hollow(item, sizes) for item in traced]
    if not isinstance(traced, torch.Tensor):
        return None
    if not all(isinstance(size, int) or _is_size(size, sizes) for size in traced.shape):
        raise length.SizedByData
    if is_symbolic(traced):
        return fakes_like([traced], torch.device("meta"), sizes)[0]
    shape = list(map(int, traced.shape))
    return torch.empty_strided(shape, list(map(int, traced.stride())), dtype=traced.dtype, device="meta")


def _rebuild(module: GraphModule, paths: list[Any], returned: Any, sizes: SymbolicSizes | None) -> Graph:
    """A graph that holds nothing of the trace's fake tensors, and returns the reference's own structure."""
    on_the_way = {node for node in module.graph.nodes if _only_makes_sizes(node, sizes)}
    nodes = [node for node in module.graph.nodes if node not in on_the_way]
    for node in nodes:
        if node.op == "call_function" and node.target not in _MODES and not _is_size(node.meta.get("val"), sizes):
            _require_writable(node)
    _require_unshared_constants(module.graph)
    graph = Graph()
    remaining = iter(paths)
    copies: dict[Node, Node] = {}
    for node in nodes:
        if node.op == "output":
            graph.output(structured(returned, [copies[result] for result in node.args[0]]))
        elif node.op == "get_attr":
            copies[node] = _constant(graph, getattr(module, node.target))
        elif _is_size(node.meta.get("val"), sizes):
            copies[node] = as_operand(graph, node.meta["val"])
        elif node.target not in _MODES:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.meta = {"val": _hollow(node.meta.get("val"), sizes)}
            copy.meta["device"] = getattr(node.meta.get("val"), "device", None)
            if line := node.meta.get(SOURCE_LINE):
                copy.meta[SOURCE_LINE] = line
            storages = _storages(node)
            if node.target is not operator.getitem:
                copy.meta[ALIASES] = any(set(storages).intersection(_storages(one)) for one in node.all_input_nodes)
            if is_tensor(copy):
                copy.meta[STORAGE] = storages[0]
            if node.op == "placeholder":
                copy.meta["path"] = next(remaining)
    return graph


def _storages(node: Node) -> list[int]:
    leaves = pytree.tree_leaves(node.meta.get("val"))
    return [leaf.untyped_storage()._cdata for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _require_unshared_constants(graph: Graph) -> None:
    """A plan has only a copy of a tensor that the reference holds."""
    reached = {node for node in graph.nodes if node.op == "get_attr"}
    for node in graph.nodes:
        if node.op == "output":
            shows = not reached.isdisjoint(node.all_input_nodes)
        else:
            shows = not reached.isdisjoint(written_by(node))
        if shows:
            raise Untraceable("it updates or returns a tensor that is no input")
        is_view = node.op == "call_function" and may_alias(node) and operation(node) not in _MAY_COPY
        if is_view and not reached.isdisjoint(node.all_input_nodes[:1]):
            reached.add(node)


def structured(returned: Any, nodes: list[Node]) -> Any:
    """`returned`, with the next of `nodes` in the place of each tensor."""
    if isinstance(returned, torch.Tensor):
        return nodes.pop(0)
    if isinstance(returned, dict):
        return {key: structured(item, nodes) for key, item in returned.items()}
    if isinstance(returned, list | tuple):
        items = [structured(item, nodes) for item in returned]
        return items if isinstance(returned, list) else tuple(items)
    if not (returned is None or isinstance(returned, int | float | str)):
        raise Untraceable("it returns a number that depends on the data or on a size")
    return returned


def _constant(graph: Graph, tensor: Any) -> Node:
    if type(tensor) is not torch.Tensor or tensor.numel() > MAX_CONSTANT_ELEMENTS:
        raise Untraceable(f"it holds a constant of more than {MAX_CONSTANT_ELEMENTS} elements")
    node = graph.call_function(torch.tensor, (tensor.tolist(),), {"dtype": tensor.dtype, "device": tensor.device})
    node.meta = {"val": torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), STORAGE: id(node)}
    if tensor.numel() == 0 and tensor.ndim > 1:  # a list does not tell its shape
        node.target = aten.zeros.default
        node.args = (list(tensor.shape),)
    return node


def _require_writable(node: Node) -> None:
    target = node.target
    is_operator = isinstance(target, OpOverload) and target.namespace != "profiler"
    is_plain = isinstance(target, Foreign) or target is operator.getitem or target in SCALAR_OPERATORS
    if target is aten.requires_grad_.default or not (is_operator or is_plain):
        raise Untraceable(f"it calls {getattr(target, '__name__', target)}")
