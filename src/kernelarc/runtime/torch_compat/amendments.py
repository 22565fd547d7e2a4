"""Amends Dynamo where a trace would not follow the Python that it stands for. This imports Dynamo."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import exc, symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, GlobalSource

_HASATTR_TAKES_A_NAME = "attr" in inspect.signature(GuardBuilder.HASATTR).parameters  # not in torch 2.11
_PURE_CACHES = ("torch", "einops", "transformers")  # libraries whose cached functions are written to be traced


class _Thread(threading.local):
    reads_caches = False


_thread = _Thread()


@functools.cache
def install() -> None:
    """For any other user of Dynamo in this process, this only adds guards."""
    _wrap(variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", _guarding_a_missing_key)
    _wrap(variables.PythonModuleVariable, "call_obj_hasattr", _guarding_hasattr)
    for kind in (
        variables.PythonModuleVariable,
        variables.UserDefinedClassVariable,
        variables.UserDefinedObjectVariable,
    ):
        _wrap(kind, "var_getattr", _guarding_a_missing_attribute)
    _wrap(variables.WrapperUserFunctionVariable, "call_function", _reading_the_cache)
    # Dynamo guards no global of the standard library, and `os.getenv` reads one.
    is_stdlib = symbolic_convert.is_stdlib
    vars(symbolic_convert)["is_stdlib"] = lambda module: module is not os and is_stdlib(module)


@contextlib.contextmanager
def reading_caches() -> Iterator[None]:
    """A trace in this block takes what an `lru_cache` holds. Dynamo would compute it anew."""
    before = _thread.reads_caches
    _thread.reads_caches = True
    try:
        yield
    finally:
        _thread.reads_caches = before


def _wrap(owner: type, name: str, amendment: Callable[..., Any]) -> None:
    if original := getattr(owner, name, None):
        setattr(owner, name, functools.partialmethod(amendment, original))


def _guarding_a_missing_key(mapping: Any, original: Any, tx: Any, key: Any) -> Any:
    """Code that catches the KeyError, as `os.environ.get` does, depends on the key's absence."""
    if key not in mapping:
        mapping.install_dict_contains_guard(tx, [key])
    return original(mapping, tx, key)


def _guarding_hasattr(module: Any, original: Any, tx: Any, name: str) -> Any:
    if not module.is_torch:
        _guard_presence(module, name)
    return original(module, tx, name)


def _guarding_a_missing_attribute(owner: Any, original: Any, tx: Any, name: str) -> Any:
    try:
        return original(owner, tx, name)
    except exc.ObservedAttributeError:
        _guard_presence(owner, name)
        raise


def _guard_presence(owner: Any, name: str) -> None:
    if not owner.source:
        return
    if _HASATTR_TAKES_A_NAME:
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))
    else:
        install_guard(AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))


def _reading_the_cache(function: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """The cached value becomes an input, which the guards and every call get from the cache itself."""
    cached = function.wrapper_obj
    is_cached = isinstance(cached, functools._lru_cache_wrapper)
    if not (_thread.reads_caches and is_cached) or str(cached.__module__).partition(".")[0] in _PURE_CACHES:
        return original(function, tx, args, kwargs)
    if function.source:
        install_guard(AttrSource(function.source, "__wrapped__").make_guard(GuardBuilder.ID_MATCH))
    keys = [_cache_key(argument) for argument in (*function.self_args(), *args)]
    read = functools.partial(cached, *keys, **{name: _cache_key(argument) for name, argument in kwargs.items()})
    source = CallFunctionNoArgsSource(GlobalSource(tx.output.install_global_by_id("__cached", read)))
    return variables.VariableTracker.build(tx, read(), source)


def _cache_key(argument: Any) -> Any:
    """Returns the value that the argument has in every call of this trace, or breaks the graph."""
    argument = argument.realize()
    if argument.is_python_constant():
        return argument.as_python_constant()
    if not (isinstance(argument, variables.UserDefinedObjectVariable) and argument.source):
        exc.unimplemented(
            gb_type="a function under lru_cache takes a value that varies",
            context=str(argument),
            explanation="Only its cache knows what it returns.",
            hints=[],
        )
    install_guard(argument.source.make_guard(GuardBuilder.ID_MATCH))
    return argument.value
