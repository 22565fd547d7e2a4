"""Triton's interpreter, as the tests run it."""

import contextlib
from unittest import mock

from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterOptions

from kernelarc.device.triton_interpreter import E2M1 as E2M1
from kernelarc.device.triton_interpreter import mended as mended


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
