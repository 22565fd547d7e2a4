"""Private names that `import torch` has loaded already. Public ones would take several times as long to call."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.checkpoint import _StopRecomputationError

bindings: Any = torch._C  # with a getter and a setter for each global flag
pytree = _pytree
StopRecomputation = _StopRecomputationError  # how a checkpoint ends its second forward pass
AnyDropout = torch.nn.modules.dropout._DropoutNd

# A build without CUDA lacks it.
current_device: Callable[[], int] = getattr(bindings, "_cuda_getDevice", torch.cuda.current_device)
empty_strided_cuda: Callable[..., torch.Tensor] = bindings._dynamo.guards._empty_strided_cuda  # as Inductor allocates
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
fp32_precision = torch._C._get_fp32_precision_getter
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = bindings._is_alias_of
foreach_copy = torch._foreach_copy_
convolution = torch._convolution
assert_async = torch._assert_async
scaled_mm = torch._scaled_mm
detect_fake_mode = torch._guards.detect_fake_mode
without_torch_function = torch._C.DisableTorchFunctionSubclass
wrapper_tensor: Callable[..., Any] = torch.Tensor._make_wrapper_subclass


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_under_a_transform(value: Any) -> bool:
    """Whether it is a tensor that `vmap` or another part of `torch.func` has wrapped."""
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def is_torch_overridden() -> bool:
    """Whether a function mode is at work, other than the one that sets the default device."""
    modes = torch.overrides._get_current_function_mode_stack() if count_function_modes() else ()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def saved_operand(step: Any, name: str) -> Any:
    """Returns the operand that a node of the autograd graph has kept, or None."""
    with contextlib.suppress(AttributeError, RuntimeError):  # it has none, or that has been overwritten
        return getattr(step, f"_saved_{name}")
    return None


def gradient_hooks(tensor: torch.Tensor) -> dict[Any, Callable[..., Any]]:
    """Returns the very dict from which autograd calls them, if it has any."""
    return tensor._backward_hooks or {}


def future_gradient_hooks(tensor: torch.Tensor, empty: Any) -> Any:
    """Returns the dict that `register_hook` will fill: `empty`, unless it has one. The hooks outlive the tensor."""
    if tensor._backward_hooks is None and tensor.grad_fn is not None:
        tensor._backward_hooks = empty
        tensor.grad_fn._register_hook_dict(tensor)
    return tensor._backward_hooks if tensor._backward_hooks is not None else empty


def load_aoti_package(path: str, device: int) -> Any:
    """Loads it as if for one thread, or it would record events, which a CUDA graph cannot capture."""
    return torch._C._aoti.AOTIModelPackageLoader(path, "model", True, 1, device)


# Kept on torch, since each plan carries its own copy of this module.
_FORBIDDEN: ContextVar[bool] = vars(torch.compiler).setdefault("_kernelarc_forbidden", ContextVar("", default=False))
is_compiling_forbidden = _FORBIDDEN.get


def compiling_forbidden() -> contextlib.AbstractContextManager[None]:
    """For this thread, while it captures a CUDA graph."""
    return _turned_on(_FORBIDDEN)


_DRY_RUN: ContextVar[bool] = vars(torch.compiler).setdefault("_kernelarc_dry_run", ContextVar("", default=False))
is_dry_run = _DRY_RUN.get


def dry_run() -> contextlib.AbstractContextManager[None]:
    """A plan that runs in this block starts all of Inductor's builds, and runs eagerly what it would wait for."""
    return _turned_on(_DRY_RUN)


@contextlib.contextmanager
def _turned_on(flag: ContextVar[bool]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(flag.reset, flag.set(True))
        yield
