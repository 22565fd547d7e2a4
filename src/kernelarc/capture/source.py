"""The text of a reference that calls a saved copy of the user's function."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelarc.capture.calls import passing
from kernelarc.problem.one_file import with_bridge
from kernelarc.runtime.flags import DEFAULT_DEVICE
from kernelarc.runtime.kernel import Interface

OUTPUT = "returned value"  # no key of a returned dict is likely to be this
_SHOWN_CHARACTERS = 8000
_CALLER = """

def _calling(_function):
    def {entry}({parameters}):
{body}

    return {entry}


def _saved_function(*args, **kwargs):
    # Dynamo counts its variants by code object, and a library's would be shared with every other copy.
    return SAVED["function"](*args, **kwargs)


def compiled_run(**settings):
    return _calling(torch.compile(_saved_function, **settings))


SAVED = {saved}
_weights, _constants, _flattened = Weights(SAVED["places"]), SAVED["constants"], flattened
{entry} = _calling(_saved_function)
"""
_OBJECTS = """_skeletons, _reach = SAVED["skeletons"], {name: Reach(*paths) for name, paths in SAVED["objects"].items()}
"""
_TRAINER = """

def needing_gradients(*inputs):
    return with_needs(dict(zip({names!r}, inputs)), {needs!r})


def step(forward, *inputs):
    return differentiated(forward, needing_gradients(*inputs[:-1]), inputs[-1])


def run({parameters}):
    inputs = needing_gradients({names_listed})
    with _weights.replaced({weights}):  # a checkpoint calls the function again in the backward pass
        return differentiated(forward, inputs, {cotangents})


run.forward, run.needing_gradients = forward, needing_gradients
"""
GENERATOR = """

def generate(axes, device):
    made = make_inputs({arguments})
    function = SAVED["function"]
    signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    by_position = made if isinstance(made, (list, tuple)) else [made]
    call = signature.bind(**made) if isinstance(made, Mapping) else signature.bind(*by_position)
    call.apply_defaults()
    return call.arguments | {{name: _reach[name].state(call.arguments[name]) for name in SAVED["objects"]}}


make_inputs = {saved}
"""
CHECKER = """

def verify(inputs, outputs, expected):
    def returned(results):
        value, outline = results[{output!r}], SAVED["outline"]
        value = value[0] if SAVED["objects"] else value
        return value if outline is None else filled(outline, iter(flattened(value)))

    return check(inputs, returned(outputs), returned(expected))


check = {saved}
"""


def _body(function: Callable[..., Any], interface: Interface, weights: str) -> str:
    made = {name: f"_object_{number}" for number, name in enumerate(interface.objects)}
    expressions = {name: made.get(name, name) for name in interface.inputs}
    expressions |= {name: f"_constants[{name!r}]" for name in interface.constants}
    call = f"_function({passing(function, expressions)})"
    returned = [call if interface.outline is None else f"_flattened({call})"]
    returned += [f"_reach[{name!r}].changes({variable}, {name})" for name, variable in made.items()]
    lines = [f"{variable} = _reach[{name!r}].made(_skeletons[{name!r}], {name})" for name, variable in made.items()]
    contexts = [f"_weights.replaced({weights})"] if weights else []
    if interface.autocast:
        contexts.append(f"torch.autocast({interface.device!r}, {interface.autocast})")
    if (default_device := interface.flags.get(DEFAULT_DEVICE, "cpu")) != "cpu":
        contexts.append(f"torch.device({default_device!r})")
    if contexts:
        lines.append(f"with {', '.join(contexts)}:")
    lines.append(("    " if contexts else "") + f"return {', '.join(returned)}")
    return "\n".join(f"        {line}" for line in lines)


def reference_source(
    signed: Callable[..., Any],
    function: Callable[..., Any],
    interface: Interface,
    saved: str,
    weights: str,
    cotangents: str,
    needs: Sequence[str],
) -> str:
    """`function` has the parameters of `signed`. `weights` and `cotangents` name those inputs, if there are any."""
    names = list(interface.inputs)
    if weights:
        names.append(weights)
    helpers = ["objects"] if interface.objects else []
    if interface.trains:
        helpers.append("gradients")
    source = with_bridge("".join(f"# {line}\n" for line in _described(function).splitlines()), *helpers)
    source += _CALLER.format(
        entry="forward" if interface.trains else "run",
        parameters=", ".join(names),
        body=_body(signed, interface, weights),
        saved=saved,
    )
    source += _OBJECTS * bool(interface.objects)
    return source + interface.trains * _TRAINER.format(
        names=names,
        needs=list(needs),
        parameters=", ".join([*names, cotangents]),
        names_listed=", ".join(names),
        weights=f"inputs[{weights!r}]" if weights else "{}",
        cotangents=cotangents,
    )


def _described(function: Callable[..., Any]) -> str:
    """For readers, since the copy is bytecode."""
    is_module = isinstance(function, torch.nn.Module)
    try:
        source = inspect.getsource(type(function).forward if is_module else function)  # type: ignore[attr-defined]
    except (OSError, TypeError):
        source = ""
    shown = "\n\n".join(filter(None, [repr(function) if is_module else "", source]))[:_SHOWN_CHARACTERS]
    return "`run` calls a saved copy of this:\n\n" + re.sub(r" at 0x[0-9a-f]+|\0", "", shown) if shown else ""
