"""FP32 products on tensor cores, at FP32 accuracy. Each goes to one of the kernels in `fp32`, or else to PyTorch."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..cuda.hopper import has_hopper, multiprocessors
from .fp32 import costs, halves, portable, thirds
from .fp32.costs import HopperTiling, Task
from .fp32.epilogue import BATCH_AXES, Ending, Epilogue
from .fp32.portable import Portable
from .fp32.thirds import Thirds
from .tilings import Tiling

__all__ = ["Portable", "Thirds", "Tiling", "builds", "matmul", "projections", "task_of"]

AnyTiling = HopperTiling | Portable
Tilings = AnyTiling | tuple[HopperTiling, ...] | None  # one; a few, for any size; or the default
_LONGEST_SIDE = 1 << 24
_MOST_RESULTS = 1 << 36  # the kernels count tiles in 32 bits
_IN_DOUBT = Thirds(128, 128)  # computes again what halves.cu is not sure of


def _result_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    if b.ndim == 2:
        return (*a.shape[:-1], b.shape[1])
    return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def _folded(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns them as [..., M, K] and [..., N, K], with one batch. Axes along which `b` stays the same become rows."""
    if b.ndim == 2:
        return a.reshape(-1, a.shape[-1]), b.mT
    batch = _result_shape(a, b)[:-2]
    a = a.expand(*batch, -1, -1)
    b = b.mT.expand(*batch, -1, -1)
    while a.ndim > 2:
        members, m, _ = a.shape[-3:]
        is_a_view = m == 1 or a.stride(-3) == m * a.stride(-2)
        if members > 1 and not (b.stride(-3) == 0 and is_a_view):
            break
        a = a.flatten(-3, -2)
        b = b.select(-3, 0)
    if (surplus := a.ndim - 2 - BATCH_AXES) > 0:
        return a.flatten(0, surplus), b.flatten(0, surplus)
    return a, b


def _task(a: Tensor, b: Tensor) -> Task:
    *batch, m, k = a.shape
    return Task(math.prod(batch), m, b.shape[-2], k, thirds.side_of(a), thirds.side_of(b))


def task_of(a: Tensor, b: Tensor) -> Task:
    """Returns what the choice of a kernel for `a @ b` depends on."""
    return _task(*_folded(a, b))


def builds(task: Task, ending: Ending, tiling: AnyTiling) -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """Returns the calls that build a tiling's CUDA kernels."""
    if isinstance(tiling, Portable):
        return []
    if isinstance(tiling, Thirds):
        return [(thirds.kernel, (task.a, task.b, ending, tiling))]
    halving = [(halves.halving_kernel, (name,)) for name in ("balance", "halve")]
    return [(halves.kernel, (halves.form_of(task.k), ending, tiling)), *halving, *builds(task, ending, _IN_DOUBT)]


def _chosen(given: Tilings, task: Task, a: Tensor) -> AnyTiling | None:
    """Returns None for PyTorch's own product."""
    if isinstance(given, Portable):
        return given
    if not has_hopper(a):
        has_bf16_cores = a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 0)
        return Portable() if given is None and has_bf16_cores and costs.is_portable_quicker(task) else None
    if isinstance(given, Thirds | Tiling):
        return given if costs.is_possible(given, task) else None
    return costs.fastest(task, given, multiprocessors(a.get_device()))


class _Products:
    """Products of one left operand, which is split into halves only once."""

    def __init__(self, a: Tensor) -> None:
        self._a = a
        self._split: tuple[halves.Halves, Tensor] | None = None

    def times(self, b: Tensor, epilogue: Epilogue, given: Tilings) -> Tensor:
        a = self._a
        shape = _result_shape(a, b)
        sides = (a.shape[:-1].numel(), *b.shape[-2:])
        if not (0 < math.prod(shape) < _MOST_RESULTS and min(sides) > 0 and max(sides) < _LONGEST_SIDE):
            return epilogue.after(a.float() @ b.float())
        if a.dtype != b.dtype:  # FP16 has more bits than a third
            a, b = (x.float() if x.dtype == torch.float16 else x for x in (a, b))
        left, right = _folded(a, b)
        tiling = _chosen(given, _task(left, right), a)
        if tiling is None:
            return epilogue.after(a.float() @ b.float())
        if isinstance(tiling, Portable) and not epilogue.is_portable:
            first_steps = Epilogue(epilogue.bias, epilogue.factor)
            return epilogue._replace(bias=None, factor=None).after(self.times(b, first_steps, tiling))
        out = a.new_empty((*left.shape[:-1], shape[-1]), dtype=epilogue.dtype)
        with torch.cuda.device_of(a):
            self._launch(left, right, epilogue.laid_out(shape, out.shape), out, tiling)
        return out.view(shape)

    def _launch(self, a: Tensor, b: Tensor, epilogue: Epilogue, out: Tensor, tiling: AnyTiling) -> None:
        if isinstance(tiling, Thirds):
            thirds.multiply(a, b, epilogue, out, tiling)
        elif isinstance(tiling, Portable):
            portable.multiply(a, b, epilogue.bias, epilogue.factor, out, tiling)
        elif out.ndim == 2:
            self._by_halves(a, b, epilogue, out, tiling)
        else:
            for member in itertools.product(*map(range, out.shape[:-2])):
                _Products(a[member])._by_halves(a[member], b[member], epilogue.of(member), out[member], tiling)

    def _by_halves(self, a: Tensor, b: Tensor, epilogue: Epilogue, out: Tensor, tiling: Tiling) -> None:
        if self._split is None:
            left, right = halves.of_both(a, b)
            self._split = left, right.shifts
        else:
            left, shifts = self._split
            right = halves.of_another(b, shifts)
        doubts = halves.multiply(left, right, a.shape[1], epilogue, out, tiling)
        thirds.multiply(a, b, epilogue, out, _IN_DOUBT, doubts)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    factor: float | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_first: bool = False,
    dtype: torch.dtype = torch.float32,
    tiling: Tilings = None,
) -> Tensor:
    """Returns `activation((a @ b + bias) * factor * scale + shift) * (a @ up + up_bias) + residual`, in FP32.

    `a`, `b` and `up` are FP32, BF16 or FP16, and their batches broadcast. `residual` broadcasts to the result, which is
    rounded to `dtype` at the end, and the other tensors are [N]. All have any strides. With `residual_first`, the
    residual is added before the activation.
    """
    products = _Products(a)
    gate = None if up is None else products.times(up, Epilogue(up_bias), tiling)
    epilogue = Epilogue(bias, factor, scale, shift, activation, gate, residual, residual_first, dtype)
    return products.times(b, epilogue, tiling)


def projections(
    a: Tensor,
    bs: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    factors: Sequence[float | None],
    tilings: Sequence[Tilings],
) -> list[Tensor]:
    """Returns `(a @ b + bias) * factor` for each [K, N] matrix, as `matmul` does."""
    products = _Products(a)
    each = zip(bs, biases, factors, tilings, strict=True)
    return [products.times(b, Epilogue(bias, factor), tiling) for b, bias, factor, tiling in each]
