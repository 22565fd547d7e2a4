"""Records a reference's own Triton launches in its trace. A plan launches the same kernel, which it finds by name."""

import ast
import builtins
import contextlib
import inspect
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton.language as tl
from torch import Tensor
from torch.fx import Graph
from triton.runtime import Autotuner, Heuristics, KernelInterface

from kernelarc.compiler.ir import Code, Foreign, Untraceable
from kernelarc.problem.gathering import parse

_LITERALS = (bool, int, float, str, type(None))
_WRITING = ("store", "atomic", "scatter", "asm", "extern")  # words in the names of Triton's functions that may write
_Handler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], None]


@torch.library.custom_op("kernelarc_trace::launch", mutates_args=["written"])
def _recorded(number: int, written: list[Tensor], read: list[Tensor], sizes: list[int]) -> None:
    """Stands for a launch while a trace is made."""
    raise TypeError("a recorded launch is replaced before a graph runs")


RECORDED = torch.ops.kernelarc_trace.launch.default


class _Operand(NamedTuple):
    """A place in the arguments of `_recorded`."""

    argument: int
    position: int


class _Launch(NamedTuple):
    kernel: Code
    grids: list[Any]
    arguments: dict[str, Any]


class _Interception:
    """Sends a thread's launches to a handler, with their kernel, grid and arguments. Triton has no such hook.

    Triton's classes are patched only while some thread has a handler.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handlers: dict[int, list[_Handler]] = {}  # by thread, with the innermost last
        self._patches = contextlib.ExitStack()

    @contextlib.contextmanager
    def __call__(self, handler: _Handler) -> Iterator[None]:
        thread = threading.get_ident()
        with self._lock:
            if not self._handlers:
                for kind in KernelInterface.__subclasses__():
                    self._patches.enter_context(mock.patch.object(kind, "run", self._diverted(kind.run)))
            self._handlers.setdefault(thread, []).append(handler)
        try:
            yield
        finally:
            with self._lock:
                self._handlers[thread].pop()
                if not self._handlers[thread]:
                    del self._handlers[thread]
                if not self._handlers:
                    self._patches.close()

    def _diverted(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            handlers = self._handlers.get(threading.get_ident())
            if not handlers:
                return original(kernel, *args, **kwargs)
            if kwargs.pop("warmup", False):
                raise Untraceable("it compiles a Triton kernel ahead of its launch")
            return handlers[-1](kernel, kwargs.pop("grid"), args, kwargs)

        return run


_intercepted = _Interception()


def refused(why: str) -> contextlib.AbstractContextManager[None]:
    """For a trace that cannot record a launch, and must not go on without it."""

    def refuse(*_: Any) -> None:
        raise Untraceable(why)

    return _intercepted(refuse)


class Recorder:
    def __init__(self, reference: Callable[..., Any], definitions: dict[str, str]) -> None:
        """It adds to `definitions` the names by which a plan finds the reference's kernels."""
        self._definitions = definitions
        self._reference_globals = getattr(inspect.unwrap(reference), "__globals__", {})
        self._launches: list[_Launch] = []

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return _intercepted(self._record)

    def _record(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        function = _function_of(kernel)
        arguments = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
        written = written_parameters(function)
        operands: list[Any] = [len(self._launches), [], [], []]

        def recorded(item: Any, is_written: bool = False) -> Any:
            if isinstance(item, Tensor | torch.SymInt):
                argument = 3 if isinstance(item, torch.SymInt) else 1 if is_written else 2
                operands[argument].append(item)
                return _Operand(argument, len(operands[argument]) - 1)
            if type(item) in (tuple, list, torch.Size):
                return tuple(recorded(part, is_written) for part in item)
            return self._constant(item)

        grids = [(setting, recorded(sizes)) for setting, sizes in _grids(kernel, grid, arguments)]
        given = {name: recorded(item, name in written) for name, item in arguments.items()}
        self._launches.append(_Launch(self._named(kernel), grids, given))
        _recorded(*operands)

    def _constant(self, item: Any) -> Any:
        if isinstance(item, tl.constexpr):
            return self._constant(item.value)
        if isinstance(item, KernelInterface):
            return self._named(item)
        if isinstance(item, tl.dtype):
            name = next(name for name, other in vars(tl).items() if isinstance(other, tl.dtype) and other == item)
            return Code(f"foreign.imported('triton.language', {name!r})", item)
        if type(item) not in _LITERALS:
            raise Untraceable(f"it gives a Triton kernel a {type(item).__name__}")
        return item

    def _named(self, kernel: Any) -> Code:
        function = _function_of(kernel)
        home = function.__globals__
        name = next((name for name, item in home.items() if item is kernel), None)
        if name and home is self._reference_globals:
            self._definitions[f"TRITON_{name}"] = f"reference.{name}"  # a loaded result puts that module aside
            return Code(f"TRITON_{name}", kernel)
        if name and getattr(sys.modules.get(function.__module__), name, None) is kernel:
            return Code(f"foreign.imported({function.__module__!r}, {name!r})", kernel)
        raise Untraceable(f"it launches the Triton kernel {function.__name__}, which is no global of its module")

    def spell_out(self, graph: Graph) -> None:
        """Turns each recorded launch into the call that a plan makes."""
        for node in graph.find_nodes(op="call_function", target=RECORDED):
            launch = self._launches[node.args[0]]
            operands = node.args
            grids = [(setting, _filled(sizes, operands)) for setting, sizes in launch.grids]
            arguments = {name: _filled(item, operands) for name, item in launch.arguments.items()}
            written = written_parameters(launch.kernel.value)
            node.target = Foreign.named("launch", writes=tuple(name for name in arguments if name in written))
            node.args = (launch.kernel, grids)
            node.kwargs = arguments


def _filled(item: Any, operands: Any) -> Any:
    if isinstance(item, _Operand):
        return operands[item.argument][item.position]
    return tuple(_filled(part, operands) for part in item) if isinstance(item, tuple) else item


def _function_of(kernel: Any) -> Any:
    while isinstance(kernel, KernelInterface):
        kernel = kernel.fn
    return kernel


def _grids(kernel: Any, grid: Any, arguments: dict[str, Any]) -> list[tuple[dict[str, Any], Any]]:
    """Returns each setting that an autotuner may choose, with its grid. A function of them cannot be written out."""
    if not callable(grid):
        return [({}, grid)]
    if isinstance(kernel, Autotuner):
        settings = [dict(config.kwargs) for config in kernel.configs]
        if not all(type(item) in _LITERALS for setting in settings for item in setting.values()):
            raise Untraceable("it tunes a Triton kernel over settings that are no plain numbers")
        return [
            (setting | inner, sizes)
            for setting, config in zip(settings, kernel.configs, strict=True)
            for inner, sizes in _grids(kernel.fn, grid, arguments | config.all_kwargs())
        ]
    if isinstance(kernel, Heuristics):
        derived = dict(arguments)
        for name, rule in kernel.values.items():
            derived[name] = rule(derived)
        return _grids(kernel.fn, grid, derived)
    parameters = inspect.signature(kernel.fn).parameters.values()
    return [({}, grid({one.name: one.default for one in parameters} | arguments))]


def written_parameters(kernel: Any) -> set[str]:
    """Returns the parameters through which a kernel may write. It errs towards more."""
    function = _function_of(kernel)
    parameters = set(inspect.signature(function).parameters)
    try:
        tree = parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # its file has gone, or has changed
        return parameters
    statements = [node for statement in tree.body[0].body for node in ast.walk(statement)]  # type: ignore[attr-defined]
    reached = {name for node in statements if _may_write(node, function) for name in _names_in(node)}
    flows = [flow for node in statements if (flow := _flow(node))]
    while more := {name for targets, sources in flows if targets & reached for name in sources} - reached:
        reached |= more
    return reached & parameters


def _names_in(node: ast.AST) -> set[str]:
    """Returns the variables whose addresses an expression may hold. A loaded value or a dtype holds none."""
    if isinstance(node, ast.Name):
        return {node.id}
    is_load = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "load"
    if is_load or (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
        return set()
    return set[str]().union(*map(_names_in, ast.iter_child_nodes(node)))


def _flow(node: ast.AST) -> tuple[set[str], set[str]] | None:
    """Returns the variables that a statement sets, and those that it sets them from."""
    if isinstance(node, ast.Assign):
        return set[str]().union(*map(_names_in, node.targets)), _names_in(node.value)
    if isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        return _names_in(node.target), _names_in(node.value)
    if isinstance(node, ast.For | ast.comprehension):
        return _names_in(node.target), _names_in(node.iter)
    return None


def _may_write(node: ast.AST, function: Any) -> bool:
    if not isinstance(node, ast.Call):
        return False
    if isinstance(node.func, ast.Name):
        called = function.__globals__.get(node.func.id)
        if isinstance(called, KernelInterface) and _function_of(called) is not function:
            return bool(written_parameters(called))
        return called is not None or not hasattr(builtins, node.func.id)
    *path, name = ast.unparse(node.func).split(".")
    owner = function.__globals__.get(path[0]) if path else None
    is_triton = isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] == "triton"
    is_method = bool(path) and owner is None
    return not (is_triton or is_method) or any(word in name for word in _WRITING)
