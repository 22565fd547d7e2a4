"""A callable as text that another process can load: the user's own code by value, and no weights."""

import base64
import contextlib
import functools
import importlib
import io
import pickle
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cloudpickle
import torch
from torch.nn.utils import parametrize

from kernelarc.problem.errors import InputError, one_line
from kernelarc.runtime.state import is_own

MAX_BYTES = 8 << 20


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, left_out: Iterable[torch.Tensor]) -> None:
        super().__init__(file)
        self._left_out = set(map(id, left_out))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # as torch.backends.cudnn is
            return importlib.import_module, (value.__name__,)
        if isinstance(value, torch.Tensor):
            return (torch.empty, (0,)) if id(value) in self._left_out else _by_value(value)
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):  # its own way is to refuse
            return object.__new__, (type(value),), dict(vars(value))
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, type | types.FunctionType):
            return reduced
        make, arguments, *rest = reduced
        if make.__name__.startswith("_make_skeleton"):
            # With its identifier, loading a class here would overwrite the user's own; and no two runs would agree.
            return make, (*arguments[:-2], None, arguments[-1]), *rest
        if make.__name__ == "_make_function":
            arguments[1].pop("__name__", None)  # or Dynamo looks for its globals in that module
        return reduced


def _by_value(tensor: torch.Tensor) -> Any:
    """Torch's own pickles hold addresses, which differ from run to run."""
    if tensor.nbytes > MAX_BYTES:
        raise pickle.PicklingError(f"it holds a tensor of shape {list(tensor.shape)} where that cannot be replaced")
    if not tensor.numel():
        return functools.partial(torch.empty, dtype=tensor.dtype, device=tensor.device), (tuple(tensor.shape),)
    return functools.partial(torch.tensor, dtype=tensor.dtype, device=tensor.device), (tensor.tolist(),)


@contextlib.contextmanager
def _own_code_by_value() -> Iterator[None]:
    known = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, types.ModuleType) and module.__name__ == name and name not in known and is_own(name)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def serialize(value: Any, left_out: Sequence[torch.Tensor]) -> str:
    """An expression that gives a copy of `value`, in a file that starts with the bridge."""
    try:
        with _own_code_by_value():
            _Pickler(file := io.BytesIO(), left_out).dump(value)
    except Exception:  # a Triton kernel, say; then the user's modules must be there to import
        try:
            _Pickler(file := io.BytesIO(), left_out).dump(value)
        except Exception as error:
            cause = f"{one_line(error)}. If that is in a script or notebook, move it to a module"
            raise InputError(f"the function cannot be copied to the processes that judge it: {cause}") from error
    if len(packed := zlib.compress(file.getvalue())) > MAX_BYTES:
        raise InputError(
            f"apart from its tensors, the function holds over {MAX_BYTES >> 20} MB: pass its data as arguments"
        )
    return f'thawed({tuple(sys.version_info[:2])}, """\n{base64.encodebytes(packed).decode()}""")'
