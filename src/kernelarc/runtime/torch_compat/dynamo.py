"""Private names that a backend of `torch.compile` needs. This imports Dynamo."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch._dynamo import config, eval_frame, exc, utils
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext, TracingContext
from torch._higher_order_ops import triton_kernel_wrap
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import grad_mode
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.checkpoint import checkpoint

from .tracing import enter_autocast, exit_autocast, set_grad_enabled

# With these, a compiler tells Dynamo to trace the frame again, or to leave it.
SIGNALS = (exc.RestartAnalysis, exc.SkipFrame)
# The calls with which a graph changes a mode that a trace follows.
MODE_CHANGES = (
    set_grad_enabled,
    enter_autocast,
    exit_autocast,
    grad_mode._enter_inference_mode,
    grad_mode._exit_inference_mode,
)
choose_sdpa = torch.nn.attention._sdpa_kernel  # a graph's call for each end of an `sdpa_kernel` block
log_api_usage = torch._C._log_api_usage_once
OpOverloadPacket = torch._ops.OpOverloadPacket
next_autograd_number = torch.autograd._get_sequence_nr
running_autograd_node = torch._C._current_autograd_node
_GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_backward_pre_hooks,
    torch.nn.modules.module._global_backward_hooks,
)
_fixed_floats: set[str] = set()  # for the frame that Dynamo traces again


class Origin(NamedTuple):
    """Where in the user's program a graph comes from."""

    code: CodeType
    compile_id: str
    graph_break: str  # why the graph ends before its function does

    def miss(self) -> str:
        """Returns the guard that failed when a call first missed this graph, if one has."""
        prefix = f"{self.compile_id}: "
        reasons = [str(reason) for reason in utils.guard_failures.get(self.code, ())]
        own = [reason.removeprefix(prefix) for reason in reasons if reason.startswith(prefix)]
        found = next((reason for reason in own if "BACKEND_MATCH" not in reason), "")  # such a call was not for us
        return found.strip().partition("\n")[0].partition("  # ")[0].strip()


def room_for_graphs(code: CodeType) -> int:
    """Returns how many more graphs Dynamo is sure to make of this code."""
    limit: int = min(config.recompile_limit, config.accumulated_recompile_limit)
    return limit - len(eval_frame._debug_get_cache_entry_list(code))


def raise_default_recompile_limit(limit: int) -> None:
    """For all threads. A limit that the user has set stays."""
    setting = config._config["recompile_limit"]  # type: ignore[attr-defined]
    setting.default = max(setting.default, limit)


def is_compiling_a_frame() -> bool:
    return CompileContext.try_get() is not None


def origin_of(module: GraphModule) -> Origin:
    """Only while Dynamo calls the backend."""
    ending: Any = module.compile_subgraph_reason
    why = str(ending.reason).strip().partition("\n")[0] if ending.graph_break else ""
    return Origin(traced_code()[0], str(CompileContext.current_compile_id()), why)


def traced_code() -> list[CodeType]:
    """Returns the code of the frame that Dynamo compiles, and then all that it has inlined."""
    return list(TracingContext.get().traced_code)


def running_compiled() -> Any:
    """Returns what was given to the innermost `torch.compile` that this thread is in, perhaps in a wrapper."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame):
            return frame.f_locals["fn"]
        frame = frame.f_back
    return None


def original_module(module: torch.nn.Module) -> Any:
    return module._orig_mod if isinstance(module, eval_frame.OptimizedModule) else module


def example_value(node: Node) -> Any:
    return node.meta.get("example_value")


def set_example_value(node: Node, value: Any) -> None:
    node.meta["example_value"] = value


def bodies_of(module: GraphModule) -> dict[str, GraphModule]:
    """Returns the graphs that it checkpoints, by the names under which it holds them."""
    calls = [node for node in module.graph.nodes if node.target in (tag_activation_checkpoint, checkpoint)]
    names: list[Any] = [node.all_input_nodes[0].target for node in calls]
    return {name: getattr(module, name) for name in names}


def make_checkpoints_eager(module: GraphModule) -> None:
    """For a graph that is run as it is. Dynamo's own checkpoint would draw other dropout masks the second time."""
    bodies = bodies_of(module)
    for tagged in module.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        with module.graph.inserting_before(tagged):
            eager = module.graph.call_function(checkpoint, tagged.args, {"use_reentrant": False, "early_stop": False})
        tagged.replace_all_uses_with(eager, propagate_meta=True)
        module.graph.erase_node(tagged)
    for body in bodies.values():
        make_checkpoints_eager(body)
    if bodies:
        module.recompile()


def limits_of(size: torch.SymInt) -> tuple[Any, Any]:
    """Returns the least and the largest value that Dynamo's guards allow. They may be infinite."""
    limits = size.node.shape_env.bound_sympy(size.node.expr)
    return limits.lower, limits.upper


@contextlib.contextmanager
def steady_floats_fixed(module: GraphModule, firsts: dict[tuple[CodeType, str], float]) -> Iterator[None]:
    """Has Dynamo trace again, with each Python float a constant unless it has changed from the one in `firsts`.

    Under `dynamic=True` every float is an input, such as the epsilon of each norm. So is one that differs between two
    models with the same code. Compile within this block.
    """
    steady = set()
    for node in module.graph.find_nodes(op="placeholder"):
        number: Any = getattr(example_value(node), "item_memo", None)
        name = getattr(number.node._expr, "name", None) if isinstance(number, torch.SymFloat) else None
        if name and firsts.setdefault((traced_code()[0], str(node.target)), number.node.hint) == number.node.hint:
            steady.add(name)
    if new := steady - TensorifyState.force_specializations:
        _fixed_floats.update(new)
        TensorifyState.force_specializations.update(new)
        raise exc.TensorifyScalarRestartAnalysis
    yield
    # Dynamo would keep them fixed in every later graph.
    TensorifyState.force_specializations.difference_update(_fixed_floats)
    _fixed_floats.clear()


def is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def is_plain_fake(value: Any) -> bool:
    """Whether it stands for a strided tensor of no subclass."""
    return type(value) is FakeTensor and is_strided(value)


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Returns the same for fake tensors that may share memory."""
    return tensor.untyped_storage()._cdata if is_plain_fake(tensor) else None


def plain_tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    """Returns the strided tensors among these values, with those that a subclass wraps in its place."""
    found = []
    for value in values:
        if is_traceable_wrapper_subclass(value):
            found += plain_tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
        elif is_strided(value):
            found.append(value.as_subclass(torch.Tensor))
    return found


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def is_compiled_backward(node: Any, first: int) -> bool:
    """Whether this autograd node is AOTAutograd's, and was made after `next_autograd_number` gave `first`."""
    return type(node).__name__ == "CompiledFunctionBackward" and node._sequence_nr() >= first


def was_updated(node: Node) -> bool:
    """Whether the version of this input changed while Dynamo traced."""
    fake = example_value(node)
    return isinstance(fake, torch.Tensor) and not fake.is_inference() and fake._version > 0


def is_weight(node: Node) -> bool:
    """Whether this input is a parameter or a buffer, or has been marked as static."""
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_static) or isinstance(example_value(node), torch.nn.Parameter)


def add_guard(holds: Callable[[], bool], otherwise: str, is_first: bool = False) -> None:
    """Makes Dynamo trace the present frame again once `holds` fails, and give `otherwise` as the reason.

    It is asked once Dynamo's own guards have passed, or before them if it `is_first`.
    """

    def build(builder: Any, _guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["holds()"], [otherwise], {"holds": holds}, not is_first)

    install_guard(GlobalStateSource().make_guard(build))


def guarded_classes() -> Callable[[], list[type]]:
    """Returns a function that gives the classes which this frame's guards look at, once Dynamo has built those."""
    guards = TracingContext.get().guards_context.dynamo_guards

    def read() -> list[type]:
        references = [one for guard in guards for one in (guard.guarded_class_weakref, guard.obj_weakref)]
        found = [one() if isinstance(one, weakref.ref) else one for one in references]
        return [one for one in found if isinstance(one, type)]

    return read


def without_fx_patch(member: Any) -> Any:
    """While FX traces in any thread, it wraps some methods of `Module`."""
    return member.__wrapped__ if getattr(member, "__fx_already_patched", False) else member


def guard_hooks() -> None:
    """Makes Dynamo see a hook that is added to a module which had none. Its setting for that is global."""
    guards = TracingContext.get().guards_context.dynamo_guards
    for guard in [guard for guard in guards if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT]:
        install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def global_hooks() -> list[int]:
    """Returns how many hooks of each kind have been registered for all modules."""
    return list(map(len, _GLOBAL_HOOKS))


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def launch_of(node: Node) -> tuple[Any, dict[str, Any]] | None:
    """Returns the Triton kernel that a node launches, if it does, and those arguments that are in the graph."""
    if node.target is not triton_kernel_wrap.triton_kernel_wrapper_mutation:
        return None
    given: Any = node.kwargs
    return triton_kernel_wrap.kernel_side_table.get_kernel(given["kernel_idx"]), given["kwargs"]
