"""Runs a joint sweep in Triton's interpreter, whose blocks take turns and so cannot wait for each other."""

import contextlib
import inspect
from unittest import mock

from triton.runtime import interpreter

from kernelarc.kernels.attention import joint_sweep


def _awaited(places, seen, apart, threads):
    return seen


def _add_tile(builder, kind, descriptor, tile, corner):
    before = builder.create_descriptor_load(descriptor, corner, None, None)
    builder.create_descriptor_store(descriptor, interpreter.TensorHandle(before.data + tile.data, tile.dtype), corner)


class _Repeated:
    """Each run leaves the parts of one more exchange in the mail. The last starts from fresh results."""

    def __init__(self, kernel, tensors, exchanges):
        self.kernel = kernel
        self.tensors = [tensor for tensor, _ in tensors if tensor.is_contiguous()]
        self.exchanges = exchanges

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            fresh = [tensor.clone() for tensor in self.tensors]
            for _ in range(self.exchanges):
                self.kernel[grid](*arguments, **options)
            for tensor, numbers in zip(self.tensors, fresh, strict=True):
                tensor.copy_(numbers)
            self.kernel[grid](*arguments, **options)

        return launch


@contextlib.contextmanager
def exchanging():
    launch = joint_sweep._launch

    def settle(kernel, tensors, accesses, tiling, course):
        exchanges = inspect.getsource(kernel.fn).count("exchange(")
        launch(_Repeated(kernel, tensors, exchanges * (course.keys > tiling.kept)), tensors, accesses, tiling, course)

    with (
        mock.patch.object(joint_sweep, "_launch", settle),
        mock.patch.object(joint_sweep, "_awaited", _awaited),
        mock.patch.object(interpreter.InterpreterBuilder, "create_descriptor_reduce", _add_tile, create=True),
    ):
        yield
