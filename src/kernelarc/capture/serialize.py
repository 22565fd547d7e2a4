"""A callable as text that another process can load: the user's own code by value, and nothing of the environment."""

import argparse
import base64
import contextlib
import dis
import functools
import importlib
import io
import operator
import os
import pickle
import re
import site
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch.nn.utils import parametrize

from kernelarc.capture import operators
from kernelarc.problem.errors import InputError, one_line
from kernelarc.runtime.torch_compat import operators as registry

MAX_BYTES = 8 << 20
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_SHORTEST_SECRET = 12  # characters. A shorter string may equal a variable's value by chance
_CACHED: Any = type(functools.cache(len))
TensorNamer = Callable[[torch.Tensor], str | None]  # a tensor with a name is left out, and the loader supplies it


class Saved(NamedTuple):
    """The arguments of `thawed`."""

    version: tuple[int, int]
    text: str

    def expression(self, *more: str) -> str:
        """Returns source that loads it, in a file that has the bridge."""
        return f"thawed({', '.join([repr(self.version), _quoted(self.text), *more])})"


def _quoted(text: str) -> str:
    return f'"""\n{text}"""'


class _Call:
    """Is unpickled as the result of this call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> Any:
        return self._reduced


def may_be_secret(value: Any, words: Collection[str]) -> bool:
    """Whether it is a long string that neither is among the code's own `words` nor looks like an option's name."""
    if not isinstance(value, str) or len(value) < _SHORTEST_SECRET:
        return False
    return value not in words and not re.fullmatch("[a-z]+(_[a-z]+)+", value)


def words_in(constants: Iterable[Any]) -> Iterator[str]:
    """Yields the strings among a code object's constants, or a graph's arguments."""
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, types.CodeType):
            yield from words_in(constant.co_consts)
        elif isinstance(constant, tuple | list | frozenset):
            yield from words_in(constant)


def is_own(module_name: str | None) -> bool:
    """Whether it is the user's own code, which another process or machine may not be able to import."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    if module.__name__.partition(".")[0] in ("torch", "triton", "kernelarc"):
        return False
    file = vars(module).get("__file__")
    if not (isinstance(file, str) and file.endswith(".py")) or file.startswith(_INSTALLED):
        return False
    depth = module.__name__.count(".") + file.endswith("__init__.py")
    return not any(map(_holds_packages, Path(file).parents[depth : depth + 1]))


@functools.cache
def _holds_packages(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


class _Operator(NamedTuple):
    """Is unpickled as the custom operator of this name."""

    name: str


class _Needing(NamedTuple):
    """Is unpickled as `value`, once those operators exist."""

    value: Any
    needed: list[_Operator]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, name_of: TensorNamer | None, declared: Sequence[str], hidden: Collection[str] = ()
    ) -> None:
        """The `declared` operators are those whose own definitions are being saved. `hidden` strings are emptied."""
        super().__init__(file)
        self._name_of = name_of
        self._declared = declared
        self._hidden = hidden
        self._operators = registry.custom_operators()
        self._searched: dict[int, types.CodeType] = {}
        self._environment = dict(os.environ)
        self._variables = {
            value: name
            for name, value in self._environment.items()
            if len(value) >= _SHORTEST_SECRET and value not in sys.modules
        }
        self._words: set[str] = set()  # all that the saved code names
        self._fields: list[tuple[str, str]] = []  # each key or attribute that holds a long string, and that string

    def persistent_id(self, value: Any) -> Any:
        """Puts something else in the place of a value. Unlike `reducer_override`, it sees strings and dicts."""
        if type(value) is str:
            if value in self._hidden:
                return "value", ""
            if value in self._variables:
                return "value", _Call(os.getenv, self._variables[value], "")
        elif value is os.environ or value is getattr(os, "environb", os.environ):
            return "value", _Call(getattr, os, "environ" if value is os.environ else "environb")
        elif type(value) is dict:
            texts = [(key, item) for key, item in value.items() if type(key) is str and type(item) is str]
            if 2 * sum(self._environment.get(key) == item for key, item in texts) > len(self._environment):
                own = {key: item for key, item in value.items() if self._environment.get(key) != item}
                return "value", _Call(dict.__or__, _Call(dict, os.environ), own)
            self._fields += [(key, item) for key, item in texts if len(item) >= _SHORTEST_SECRET]
        elif type(value) is types.CodeType:
            self._words.update(value.co_names, value.co_freevars, (one for one in value.co_consts if type(one) is str))
            self._words.update(_variables_read_by(value))
        elif issubclass(type(value), torch.Tensor) and self._name_of and (name := self._name_of(value)):
            return "tensor", name
        return None

    def unnamed_strings(self) -> set[str]:
        """After a dump, returns the long strings in fields that none of the saved code names, such as a token."""
        named = {text for key, text in self._fields if key in self._words or key.startswith("__")}
        return {text for _, text in self._fields if text not in sys.modules} - named - self._words

    def reducer_override(self, value: Any) -> Any:
        if reduced := self._with_operators(value):
            return reduced
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # as torch.backends.cudnn is
            return importlib.import_module, (value.__name__,)
        if isinstance(value, torch.Tensor):
            return _by_value(value)
        if type(value) is _CACHED and is_own(value.__module__):  # its own way is by name
            settings = value.cache_parameters()
            return operator.call, (
                _Call(functools.lru_cache, settings["maxsize"], settings["typed"]),
                value.__wrapped__,
            )
        if not (is_own(type(value).__module__) or isinstance(value, types.SimpleNamespace | argparse.Namespace)):
            is_code = isinstance(value, type | types.FunctionType | types.ModuleType)
            self._words.update(() if is_code else getattr(value, "__dict__", ()))  # its library may read them all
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
        registrations = _pickled(registry.registrations_of(definition), None, [*self._declared, name], is_shared=True)
        declaration = list(registry.declaration_of(definition).items())  # a dict's schema would pass for a secret
        return operators.defined, (name, declaration, registrations, operators.fingerprint(definition))


def _variables_read_by(code: types.CodeType) -> Iterator[str]:
    """A keyword that a `partial` or a default gives is named only so."""
    for step in dis.get_instructions(code):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            yield from step.argval if isinstance(step.argval, tuple) else [step.argval]


def _pickled(value: Any, name_of: TensorNamer | None, declared: Sequence[str], is_shared: bool) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file, name_of, declared)
    pickler.dump(value)
    if is_shared and (hidden := pickler.unnamed_strings()):
        file = io.BytesIO()
        _Pickler(file, name_of, declared, hidden).dump(value)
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


def serialize(value: Any, what: str, name_of: TensorNamer | None = None, *, is_shared: bool = True) -> Saved:
    """Saves a copy. One that `is_shared`, in a brief or an export, lacks the text that its code never names."""
    try:
        with _copying([operators, registry, *_own_modules()]):
            pickled = _pickled(value, name_of, (), is_shared)
    except Exception:  # a Triton kernel, say; then the user's modules must be there to import
        try:
            with _copying([operators, registry]):
                pickled = _pickled(value, name_of, (), is_shared)
        except Exception as error:
            cause = f"{one_line(error)}. If that is in a script or notebook, move it to a module"
            raise InputError(f"{what} cannot be copied to another process: {cause}") from error
    if len(packed := zlib.compress(pickled)) > MAX_BYTES:
        raise InputError(f"apart from its tensors, {what} holds over {MAX_BYTES >> 20} MB: pass its data as arguments")
    return Saved((sys.version_info.major, sys.version_info.minor), base64.encodebytes(packed).decode())
