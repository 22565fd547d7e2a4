"""What Triton's interpreter lacks: BF16 that rounds and multiplies as a GPU's does, and products of NVFP4 blocks."""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle

NARROW = {tl.bfloat16: (torch.bfloat16, np.int16), tl.float8e4nv: (torch.float8_e4m3fn, np.uint8)}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=np.float32)


def widened(handle):
    if handle.dtype.scalar not in NARROW:
        return handle
    dtype, bits = NARROW[handle.dtype.scalar]
    return TensorHandle(torch.from_numpy(np.array(handle.data).view(bits)).view(dtype).float().numpy(), tl.float32)


def narrowed(handle, to):
    rounded = torch.from_numpy(handle.data.astype(np.float32)).to(NARROW[to][0])
    return TensorHandle(rounded.view(torch.uint16 if to == tl.bfloat16 else torch.uint8).numpy(), to)


def scaled_product(self, a, a_scale, a_format, b, b_scale, b_format, fast_math, a_packed, b_packed, total):
    def numbers(packed, scale):
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
        return E2M1[codes] * widened(scale).data.repeat(16, 1)

    return TensorHandle(numbers(a.data, a_scale) @ numbers(b.data.T, b_scale).T + total.data, tl.float32)


@contextlib.contextmanager
def mended():
    cast = InterpreterBuilder.cast_impl
    dot = InterpreterBuilder.create_dot
    binary = InterpreterBuilder.binary_op

    def convert(self, source, to, rounding=None):
        return narrowed(widened(source), to.scalar) if to.scalar in NARROW else cast(self, widened(source), to)

    def multiply(self, a, b, *rest):
        if "TF32" in str(rest[1]) and "x3" not in str(rest[1]) and a.dtype.scalar == tl.float32:  # it truncates
            a, b = (TensorHandle((x.data.view(np.int32) & -8192).view(np.float32), tl.float32) for x in (a, b))
        return dot(self, widened(a), widened(b), *rest)

    def combine(self, a, b, operation):
        if a.dtype.scalar != tl.bfloat16:
            return binary(self, a, b, operation)
        return narrowed(binary(self, widened(a), widened(b), operation), tl.bfloat16)

    mends = {
        "cast_impl": convert,
        "create_fp_to_fp": convert,
        "create_dot": multiply,
        "create_dot_scaled": scaled_product,
        "binary_op": combine,
        "get_bf16": lambda self, value: narrowed(TensorHandle(np.array([value], np.float32), tl.float32), tl.bfloat16),
    }
    with mock.patch.multiple(InterpreterBuilder, create=True, **mends), np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def quickened():
    """Spares it two things that take half of its time.

    It patches the whole language again for each call of a device function. And it works out whether each integer
    operation overflows, for an assertion that only debugging turns on.
    """
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    numpy_type = interpreter._get_np_dtype
    scopes = {}
    numpy_types = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def numpy_type_once(kind):
        """It builds a table of all types for each operation."""
        name = kind.scalar.name
        if name not in numpy_types:
            numpy_types[name] = numpy_type(kind)
        return numpy_types[name]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter, "_get_np_dtype", numpy_type_once),
        mock.patch.object(interpreter.interpreter_builder, "options", InterpreterOptions(sanitize_overflow=False)),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
    ):
        yield
