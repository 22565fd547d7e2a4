"""Private names of Dynamo and Inductor. They take seconds to import, so import this only in order to compile."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch._dynamo
import torch._inductor
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock as compile_lock
from torch._functorch._aot_autograd.schemas import OutputType as OutputType
from torch._guards import TracingContext as TracingContext
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._inductor.custom_graph_pass import get_hash_for_files as get_hash_for_files
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode

dynamo = torch._dynamo
inductor = torch._inductor


def triton_codegen() -> tuple[Any, Any, Any, Any]:
    """Gives `InductorChoices`, `TritonKernel`, `FixedTritonConfig` and `ReductionHint`, which few plans need."""
    from torch._inductor.choices import InductorChoices
    from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel
    from torch._inductor.runtime.hints import ReductionHint

    return InductorChoices, TritonKernel, FixedTritonConfig, ReductionHint


def set_choices_handler(choices: Any) -> Any:
    from torch._inductor.virtualized import V

    return V.set_choices_handler(choices)


@contextlib.contextmanager
def as_a_compiler() -> Iterator[None]:
    """During any other FX trace, compiled functions raise, in all threads."""
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, torch.compiler, "_is_compiling_flag", torch.compiler._is_compiling_flag)
        torch.compiler._is_compiling_flag = True
        yield
