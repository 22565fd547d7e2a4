"""Amends Dynamo where a trace would not follow the Python that it stands for. This imports Dynamo."""

import contextlib
import functools
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import exc, external_utils, output_graph, symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, GlobalSource

from .. import padded_rows

_HASATTR_TAKES_A_NAME = "attr" in inspect.signature(GuardBuilder.HASATTR).parameters  # not in torch 2.11
_PURE_CACHES = ("torch", "einops", "transformers")  # libraries whose cached functions are written to be traced
_QUESTIONS = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    torch.compiler.is_exporting,
    external_utils.is_compiling,
    torch._utils.is_compiling,
)
_ENCODER_FORWARD = (torch.nn.modules.transformer.__file__, "TransformerEncoder.forward")  # and no replacement of it
_INSTALLED = {"site-packages", "dist-packages"}
_OURS = re.compile(r"(torch|transformers|kernelarc|(lib|edited)_[0-9a-f]{8}|.*\._runtime)\.")


class _Thread(threading.local):
    stands_in = False


_thread = _Thread()


@functools.cache
def install() -> None:
    """For any other user of Dynamo in this process, this only adds guards."""
    wrap(variables.ConstDictVariable, "getitem_const_raise_exception_if_absent", _guarding_a_missing_key)
    wrap(variables.PythonModuleVariable, "call_obj_hasattr", _guarding_hasattr)
    for kind in (
        variables.PythonModuleVariable,
        variables.UserDefinedClassVariable,
        variables.UserDefinedObjectVariable,
    ):
        wrap(kind, "var_getattr", _guarding_a_missing_attribute)
    wrap(variables.UserDefinedObjectVariable, "var_getattr", _filling_a_cached_property)
    wrap(variables.WrapperUserFunctionVariable, "call_function", _reading_the_cache)
    wrap(symbolic_convert.InstructionTranslatorBase, "load_builtin_from_argval", _guarding_a_builtin)
    wrap(variables.TorchInGraphFunctionVariable, "call_function", _denying_that_it_compiles)
    zero_padded_rows(is_standing_in)
    _guard_the_sign_of_zero()
    # Dynamo guards no global of the standard library, and `os.getenv` reads one.
    is_stdlib = symbolic_convert.is_stdlib
    vars(symbolic_convert)["is_stdlib"] = lambda module: module is not os and is_stdlib(module)


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """A trace in this block stands in for an eager call, which nobody has asked to compile.

    It takes what an `lru_cache` holds, where Dynamo would compute that anew. To the user's code, it is not compiling.
    """
    before = _thread.stands_in
    _thread.stands_in = True
    try:
        yield
    finally:
        _thread.stands_in = before


def is_standing_in(_compiler: Any) -> bool:
    return _thread.stands_in


def hook_empty_frames(applies: Callable[[Any], bool], hook: Callable[[], None]) -> None:
    """Runs `hook` as a trace with no operator ends, if `applies` accepts its compiler. Dynamo calls no backend then."""

    def compile_subgraph(output: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(output, *args, **kwargs)
        if not output.count_calls() and applies(output.compiler_fn):
            hook()
        return result

    wrap(output_graph.OutputGraph, "compile_subgraph", compile_subgraph)


def zero_padded_rows(applies: Callable[[Any], bool]) -> None:
    """Makes `nn.TransformerEncoder` give eager's values, in each trace whose compiler `applies` accepts."""

    def call(function: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        def traced(own: Callable[..., Any]) -> Any:
            return variables.VariableTracker.build(tx, own).call_function(tx, [*function.self_args(), *args], kwargs)

        code = function.get_code()
        is_encoder = (code.co_filename, code.co_qualname) == _ENCODER_FORWARD
        if is_encoder and applies(tx.output.compiler_fn) and traced(padded_rows.would_nest).as_python_constant():
            tx.output.tracing_context.traced_code.append(code)  # so that replacing it fails a guard
            return traced(padded_rows.as_if_nested)
        return original(function, tx, args, kwargs)

    wrap(variables.UserFunctionVariable, "call_function", call)


def wrap(owner: type, name: str, amendment: Callable[..., Any]) -> None:
    """Replaces a method, if this torch has it. The amendment takes the original after `self`."""
    if original := getattr(owner, name, None):
        setattr(owner, name, functools.partialmethod(amendment, original))


def _guarding_a_missing_key(mapping: Any, original: Any, tx: Any, key: Any) -> Any:
    """Code that catches the KeyError, as `os.environ.get` does, depends on the key's absence."""
    if key not in mapping:
        mapping.install_dict_contains_guard(tx, [key])
    return original(mapping, tx, key)


def _guarding_hasattr(module: Any, original: Any, tx: Any, name: str) -> Any:
    if not module.is_torch:
        _guard_presence(module.source, name)
    return original(module, tx, name)


def _guarding_a_missing_attribute(owner: Any, original: Any, tx: Any, name: str) -> Any:
    try:
        return original(owner, tx, name)
    except exc.ObservedAttributeError:
        _guard_presence(owner.source, name)
        raise


def _filling_a_cached_property(owner: Any, original: Any, tx: Any, name: str) -> Any:
    """Dynamo would give the function up for good. It is filled now unless the trace has changed its object."""
    member = inspect.getattr_static(owner.value, name, None) if _thread.stands_in and owner.source else None
    if isinstance(member, functools.cached_property) and not tx.output.side_effects.has_pending_mutation(owner):
        getattr(owner.value, name)
    return original(owner, tx, name)


def _guarding_a_builtin(tx: Any, original: Any, name: str) -> Any:
    """A global of that name, defined later, would take its place. Libraries define none."""
    module_name = str(tx.f_globals.get("__name__"))
    is_library = module_name.partition(".")[0] in (*_PURE_CACHES, *sys.stdlib_module_names)
    if not is_library and getattr(sys.modules.get(module_name), "__dict__", None) is tx.f_globals:
        _guard_presence(tx.import_source(module_name), name)
    return original(tx, name)


def _guard_presence(source: Any, name: str) -> None:
    if not source:
        return
    if _HASATTR_TAKES_A_NAME:
        install_guard(source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))
    else:
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.HASATTR))


def _guard_the_sign_of_zero() -> None:
    """Dynamo compares constants by `==`, to which `0.0` and `-0.0` are the same."""
    original = GuardBuilder.EQUALS_MATCH

    @functools.wraps(original)  # guards are known by their function's name
    def equals_match(builder: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
        original(builder, guard, *args, **kwargs)
        constant = builder.get(guard)
        numbers = constant if type(constant) is tuple else (constant,)
        if any(type(number) is float and number == 0 for number in numbers):
            text = repr(constant)
            manager = builder.get_guard_manager(guard)
            manager.add_lambda_guard(lambda value: repr(value) == text, [f"{guard.name} is {text}"], guard.user_stack)

    type.__setattr__(GuardBuilder, "EQUALS_MATCH", equals_match)


def _denying_that_it_compiles(function: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Libraries ask in order to avoid what cannot be traced, and so does the code that plans and packages carry."""
    if _thread.stands_in and any(function.value is question for question in _QUESTIONS):
        is_library = not _INSTALLED.isdisjoint(Path(tx.f_code.co_filename).parts)
        if not (is_library or _OURS.match(str(tx.f_globals.get("__name__")))):
            return variables.ConstantVariable.create(False)
    return original(function, tx, args, kwargs)


def _reading_the_cache(function: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """The cached value becomes an input, which the guards and every call get from the cache itself."""
    cached = function.wrapper_obj
    is_cached = isinstance(cached, functools._lru_cache_wrapper)
    if not (_thread.stands_in and is_cached) or str(cached.__module__).partition(".")[0] in _PURE_CACHES:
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
