"""`torch.compile(model, backend="kernelarc")`. See docs/backend.md.

Torch imports this as soon as the backend is named, so the rest is imported only when there is a graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

from kernelarc.api.backend import eager_code
from kernelarc.runtime.guards import add_missing_guards
from kernelarc.runtime.torch_compat import amendments, backend_hooks, patch_grids

amendments.install()  # before the first trace, which comes before the first graph


def backend(module: Any, inputs: Sequence[Any], *, mode: str | None = None, options: Any = None) -> Callable[..., Any]:
    if any(getattr(value, "is_cuda", False) for value in inputs):
        from kernelarc.runtime.torch_compat import workers

        workers.start()  # first, so that they are ready when the plan is
    from kernelarc.api.backend.compiling import compile_graph

    return compile_graph(module, inputs, mode, options)


def _reset() -> None:
    from kernelarc.api.backend import subjects

    subjects.forget_all()


def _is_ours(compiler: Any) -> bool:
    return backend_hooks.uses(compiler, backend)


def _is_steady(image: Any, sides: list[int]) -> bool:
    from kernelarc.api.backend import subjects

    return subjects.running_subject().first_sides.setdefault(image, sides) == sides


vars(backend)["reset"] = _reset  # `torch.compiler.reset` calls it
backend_hooks.hook_calls(backend, eager_code.before_call)
backend_hooks.hook_graph_breaks(backend, eager_code.note_graph_break)
patch_grids.fix_steady_grids(backend, _is_steady)
amendments.zero_padded_rows(_is_ours)
amendments.hook_empty_frames(_is_ours, add_missing_guards)
