"""What Triton's interpreter lacks: BF16 that rounds and multiplies as a GPU's does, and products of NVFP4 blocks."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

NARROW = {tl.bfloat16: (torch.bfloat16, np.int16), tl.float8e4nv: (torch.float8_e4m3fn, np.uint8)}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=np.float32)


def widened(handle: Any) -> Any:
    if handle.dtype.scalar not in NARROW:
        return handle
    dtype, bits = NARROW[handle.dtype.scalar]
    return TensorHandle(torch.from_numpy(np.array(handle.data).view(bits)).view(dtype).float().numpy(), tl.float32)


def narrowed(handle: Any, to: Any) -> Any:
    rounded = torch.from_numpy(handle.data.astype(np.float32)).to(NARROW[to][0])
    return TensorHandle(rounded.view(torch.uint16 if to == tl.bfloat16 else torch.uint8).numpy(), to)


def scaled_product(self: Any, a: Any, a_scale: Any, a_format: Any, b: Any, b_scale: Any, *rest: Any) -> Any:
    def numbers(packed: Any, scale: Any) -> Any:
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
        return E2M1[codes] * widened(scale).data.repeat(16, 1)

    total = rest[-1]
    return TensorHandle(numbers(a.data, a_scale) @ numbers(b.data.T, b_scale).T + total.data, tl.float32)


@contextlib.contextmanager
def mended() -> Iterator[None]:
    cast = InterpreterBuilder.cast_impl
    dot = InterpreterBuilder.create_dot
    binary = InterpreterBuilder.binary_op

    def convert(self: Any, source: Any, to: Any, rounding: Any = None) -> Any:
        return narrowed(widened(source), to.scalar) if to.scalar in NARROW else cast(self, widened(source), to)

    def multiply(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        if "TF32" in str(rest[1]) and "x3" not in str(rest[1]) and a.dtype.scalar == tl.float32:  # it truncates
            a, b = (TensorHandle((x.data.view(np.int32) & -8192).view(np.float32), tl.float32) for x in (a, b))
        return dot(self, widened(a), widened(b), *rest)

    def combine(self: Any, a: Any, b: Any, operation: Any) -> Any:
        if a.dtype.scalar != tl.bfloat16:
            return binary(self, a, b, operation)
        return narrowed(binary(self, widened(a), widened(b), operation), tl.bfloat16)

    mends: dict[str, Any] = {
        "cast_impl": convert,
        "create_fp_to_fp": convert,
        "create_dot": multiply,
        "create_dot_scaled": scaled_product,
        "binary_op": combine,
        "get_bf16": lambda self, value: narrowed(TensorHandle(np.array([value], np.float32), tl.float32), tl.bfloat16),
    }
    with mock.patch.multiple(InterpreterBuilder, create=True, **mends), np.errstate(all="ignore"):
        yield
