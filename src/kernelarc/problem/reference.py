"""A problem's own code, live: its generator, its reference and its checker."""

import contextlib
import functools
import importlib.util
import inspect
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar
from unittest import mock

import safetensors
import torch

from kernelarc.problem import distributions, examples
from kernelarc.problem.cache import private_cache, writing_to
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.errors import InputError, one_line
from kernelarc.problem.model import Input, Problem, Workload
from kernelarc.runtime.flags import set_flags
from kernelarc.runtime.torch_compat.core import pytree
from kernelarc.runtime.torch_compat.operators import keep_handles_alive
from kernelarc.runtime.torch_compat.tracing import uncompiled_under_modes

GRAPH_CHOOSER = "graph_for"  # in a reference made of a function's graphs: returns the one for some inputs
_CUDA_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_Value = TypeVar("_Value")


def import_source(source: str) -> ModuleType:
    """From a real file, because Triton reads a kernel's source back."""
    path = private_cache("references") / f"problem_{content_hash(source)}.py"
    with writing_to(path), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (partial := Path(scratch, path.name)).touch(mode=0o600)
        partial.write_text(source, encoding="utf-8")
        partial.replace(path)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    keep_handles_alive()
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))  # cached bytecode may be truncated
    except (Exception, SystemExit) as error:
        raise InputError(f"the reference cannot be imported: {one_line(error)}") from error
    return module


def clone(tree: Any) -> Any:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        """Keeps the strides of views too, which `Tensor.clone` does not."""
        empty = tensor.new_empty(0)
        return empty.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())

    return pytree.tree_map_only(torch.Tensor, copy, tree)


def _takes_three(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None, None)
    except TypeError:
        return False
    return True


def is_out_of_memory(error: Exception) -> bool:
    """Only torch's allocator raises `OutOfMemoryError`. CUDA itself may have no room for a context or a kernel."""
    return isinstance(error, torch.OutOfMemoryError) or getattr(error, "error_code", None) == _CUDA_OUT_OF_MEMORY


class Reference:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem = problem
        self.device = device
        set_flags(problem.flags)
        self.module = import_source(problem.reference)
        if hasattr(self.module, "load_private"):  # a function's generator and checker are kept with its examples
            self.module.load_private(problem.files)
        self._held: dict[tuple[str, str], torch.Tensor] = {}
        self.uncopied: list[Workload] = []  # those that leave their inputs alone, and have no room for a copy
        self.releases: list[Callable[[], None]] = []  # ways to free the device's memory, the cheapest first
        self.function = self._find("run")
        self.checker = self._find(problem.checker) if problem.checker else None
        self.checks_alone = self.checker is not None and not _takes_three(self.checker)
        self._generator = self._find(problem.generator) if problem.generator else None

    def _find(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] | None = getattr(self.module, name, None)
        if not callable(function):
            raise InputError(f"the reference of {self.problem.name} defines no function {name!r}")
        return function

    def with_room(self, step: Callable[[], _Value], *, is_optional: bool = False) -> _Value:
        """Repeats a step that runs out of memory, after each way to free some. An optional one gets only the first."""
        for release in self.releases[:1] if is_optional else self.releases:
            with contextlib.suppress(torch.OutOfMemoryError):  # its traceback would hold the step's tensors
                return step()
            release()
        return step()

    def input_bytes(self, workload: Workload) -> int:
        """As far as that is known without making the inputs."""
        if self.problem.origin == "kernelbench":
            with contextlib.suppress(Exception):  # its generator may read the values that it draws
                return int(self.module.input_bytes())
        return sum(math.prod(spec.shape or ()) * getattr(torch, spec.dtype).itemsize for spec in workload.inputs)

    def draw(self, workload: Workload, weights: Any = None) -> list[Any]:
        """Inputs from torch's global generator, which a problem's own generator also uses.

        The `weights` of an earlier draw save making them again.
        """
        generated = {}
        if self._generator:
            scalars = {spec.name: spec.value for spec in workload.inputs if spec.kind == "scalar"}
            try:
                generated = dict(self._generator(workload.axes | scalars, self.device))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise self._failure("input generator", workload, error) from error
        return [
            weights if spec.kind == "weights" and weights is not None else self._input(spec, generated)
            for spec in workload.inputs
        ]

    def _input(self, spec: Input, generated: dict[str, Any]) -> Any:
        match spec.kind:
            case "scalar":
                return spec.value
            case "random":
                return distributions.draw(spec, self.device, self.problem.op_type)
            case "safetensors":
                return self._stored(spec).to(self.device)
            case "example" | "weights":
                read = functools.partial(self._saved, spec.digest)
                return examples.rebuild(spec.layout, read, varied=spec.kind == "example")
        if spec.name not in generated:
            raise InputError(f"the input generator {self.problem.generator} gives no {spec.name!r}")
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(self.device), generated[spec.name])

    def _read(self, digest: str, key: str) -> torch.Tensor:
        path = self.problem.files[digest]
        try:
            with safetensors.safe_open(path, "pt") as file:
                return file.get_tensor(key)  # type: ignore[no-any-return]
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{path}: cannot read {key!r}: {error}") from error

    def _saved(self, digest: str, key: str) -> torch.Tensor:
        if (digest, key) not in self._held:
            self._held[digest, key] = self._read(digest, key).to(self.device, copy=True)
        return self._held[digest, key]

    def _stored(self, spec: Input) -> torch.Tensor:
        path = self.problem.files[spec.digest]
        tensor = self._read(spec.digest, spec.key)
        if (tuple(tensor.shape), tensor.dtype) != (spec.shape, getattr(torch, spec.dtype)):
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise InputError(f"{path}: {spec.key!r} is {found}, but {spec.name} is {spec.dtype} {spec.shape}")
        return tensor

    def copies(self, workload: Workload, inputs: list[Any]) -> list[Any]:
        """For a run that may write to them."""
        made: list[Any] = inputs if workload in self.uncopied else clone(inputs)
        return made

    def run(self, workload: Workload, inputs: list[Any]) -> tuple[Any, list[Any]]:
        """The outputs, and a copy of the inputs as the reference left them."""
        after = self.copies(workload, inputs)
        return self.call(workload, after), pytree.tree_map_only(torch.Tensor, torch.detach, after)

    @contextlib.contextmanager
    def taking_any_dtype(self, inputs: list[Any]) -> Iterator[None]:
        """A function's graphs refuse other dtypes than they were traced on. Meanwhile, that of `inputs` takes all."""
        if self.problem.origin != "function" or not hasattr(self.module, GRAPH_CHOOSER):
            yield
            return
        taken = inputs[: len(inputs) - self.problem.trains]  # the gradients of the outputs come last
        graph = getattr(self.module, GRAPH_CHOOSER)(*taken)
        with mock.patch.object(self.module, GRAPH_CHOOSER, lambda *_: graph):
            yield

    def call(self, workload: Workload, arguments: list[Any]) -> Any:
        try:
            with uncompiled_under_modes():
                return pytree.tree_map_only(torch.Tensor, torch.detach, self.function(*arguments))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise self._failure("reference", workload, error) from error

    def _failure(self, what: str, workload: Workload, error: Exception) -> InputError:
        needs_gpu = self.device.type == "cpu" and "cuda" in self.problem.reference
        hint = " (its source names `cuda`, so it may need a GPU)" if needs_gpu else ""
        return InputError(f"the {what} fails on {workload.label}{hint}: {one_line(error)}")
