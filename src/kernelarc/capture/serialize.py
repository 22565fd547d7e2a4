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
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch.nn.utils import parametrize

from kernelarc.capture import operators
from kernelarc.problem.errors import InputError, one_line
from kernelarc.runtime.state import is_own
from kernelarc.runtime.torch_compat import operators as registry

MAX_BYTES = 8 << 20


class _Operator(NamedTuple):
    """Is unpickled as the custom operator of this name."""

    name: str


class _Needing(NamedTuple):
    """Is unpickled as `value`, once those operators exist."""

    value: Any
    needed: list[_Operator]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, left_out: Iterable[torch.Tensor], declared: Sequence[str]) -> None:
        """The `declared` operators are those whose own definitions are being saved."""
        super().__init__(file)
        self._left_out = set(map(id, left_out))
        self._declared = declared
        self._operators = registry.custom_operators()
        self._searched: dict[int, types.CodeType] = {}

    def reducer_override(self, value: Any) -> Any:
        if reduced := self._with_operators(value):
            return reduced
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

    def _with_operators(self, value: Any) -> Any:
        """Reduces a custom operator, a namespace of them, or code that names one. Gives None for all else."""
        if isinstance(value, _Operator):
            return self._definition(value.name)
        if (name := registry.name_of(value)) in self._operators:
            if registry.is_packet(value):
                return self._definition(name)
            return getattr, (_Operator(name), "default")
        if registry.is_namespace(value):
            members = [_Operator(name) for name in self._operators if name.startswith(f"{value.name}::")]
            return getattr, (_Needing(torch.ops, members), value.name)
        if isinstance(value, _Needing):
            return operators.first, (value.value, *value.needed)
        if isinstance(value, types.CodeType) and id(value) not in self._searched and "ops" in value.co_names:
            words = {*value.co_names, *(word for word in value.co_consts if isinstance(word, str))}
            if named := [_Operator(name) for name in self._operators if words.issuperset(name.split("::"))]:
                copy = value.replace()
                self._searched[id(copy)] = copy
                return operators.first, (copy, *named)
        return None

    def _definition(self, name: str) -> Any:
        if name in self._declared:
            return operators.find, (name,)
        definition = self._operators[name]
        module, function = registry.home_of(definition)
        is_copied = module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()
        if module in sys.modules and not is_copied and "<locals>" not in function:
            return operators.imported, (name, module)
        # Apart from the function, whose every copy has globals of its own, while all share the operator.
        registrations = _pickled(registry.registrations_of(definition), (), [*self._declared, name])
        declaration = registry.declaration_of(definition)
        return operators.defined, (name, declaration, registrations, operators.fingerprint(definition))


def _pickled(value: Any, left_out: Iterable[torch.Tensor], declared: Sequence[str] = ()) -> bytes:
    file = io.BytesIO()
    _Pickler(file, left_out, declared).dump(value)
    return file.getvalue()


def _by_value(tensor: torch.Tensor) -> Any:
    """Torch's own pickles hold addresses, which differ from run to run."""
    if tensor.nbytes > MAX_BYTES:
        raise pickle.PicklingError(f"it holds a tensor of shape {list(tensor.shape)} where that cannot be replaced")
    if not tensor.numel():
        return functools.partial(torch.empty, dtype=tensor.dtype, device=tensor.device), (tuple(tensor.shape),)
    return functools.partial(torch.tensor, dtype=tensor.dtype, device=tensor.device), (tensor.tolist(),)


def _own_modules() -> list[types.ModuleType]:
    return [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, types.ModuleType) and module.__name__ == name and is_own(name)
    ]


@contextlib.contextmanager
def _copying(wanted: Iterable[types.ModuleType]) -> Iterator[None]:
    """Within this block, the code of these modules is pickled by value."""
    known = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in wanted if module.__name__ not in known]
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
        with _copying([operators, registry, *_own_modules()]):
            pickled = _pickled(value, left_out)
    except Exception:  # a Triton kernel, say; then the user's modules must be there to import
        try:
            with _copying([operators, registry]):
                pickled = _pickled(value, left_out)
        except Exception as error:
            cause = f"{one_line(error)}. If that is in a script or notebook, move it to a module"
            raise InputError(f"the function cannot be copied to the processes that judge it: {cause}") from error
    if len(packed := zlib.compress(pickled)) > MAX_BYTES:
        raise InputError(
            f"apart from its tensors, the function holds over {MAX_BYTES >> 20} MB: pass its data as arguments"
        )
    return f'thawed({tuple(sys.version_info[:2])}, """\n{base64.encodebytes(packed).decode()}""")'
