"""The parts of a reference's text that are the same for every function."""

import inspect
import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from typing import Any

from kernelarc.capture.serialize import Saved
from kernelarc.problem.examples import first_unusual
from kernelarc.runtime.graphs import literal

OUTPUT = "returned value"  # no key of a returned dict is likely to be this
_SHOWN_CHARACTERS = 8000
_WHOLE = """

def _calling(_function):
    def run({parameters}):
        with {contexts}:
            return {returned}

    return run


def _saved_function(*args, **kwargs):
    # Dynamo counts its variants by code object, and a library's would be shared with every other copy.
    return SAVED["function"](*args, **kwargs)


def compiled_run(**settings):
    return _calling(torch.compile(_saved_function, **settings))


SAVED = {saved}
_weights = Weights([])
run = _calling(_saved_function)
"""
_START = """

def _leaves(returned):
    kept = (torch.Tensor, bool, int, float, str)
    return [leaf if isinstance(leaf, kept) else None for leaf in flattened(returned)]


def _filled(skeleton, tensors):
    import copy

    return copy.deepcopy(skeleton, {{id(eval("it" + path, {{"it": skeleton}})): tensors[path] for path in tensors}})


def {entry}({parameters}):
    with _weights.replaced({weights}), {contexts}:
{body}


_SHARED = {{name: torch.empty(0) for name in {shared!r}}}
_function, _constants, _objects = {saved}
_weights = Weights(places_of(_SHARED))
"""
_TRAINER = """

def needing_gradients(*inputs):
    return with_needs(dict(zip({names!r}, inputs)), NEEDS[{graph}])


def step(forward, *inputs):
    return differentiated(forward, needing_gradients(*inputs[:-1]), inputs[-1])


def run({parameters}):
    return step(forward, {parameters})


NEEDS = {needs!r}
run.forward = forward
run.needing_gradients = needing_gradients
"""
_GENERATOR = """

def _by_name{signature}:
    return locals()


def generate(axes, device):
    example, taken = KINDS[axes["example"]]
    made = make_inputs({arguments})
    if isinstance(made, Mapping):
        return taken(_by_name(**made))
    return taken(_by_name(*made) if isinstance(made, (list, tuple)) else _by_name(made))


KINDS = {{
{kinds}}}
"""
CHECKER = f"""

def verify(inputs, outputs, expected):
    def returned(results):
        value = results[{OUTPUT!r}]
        return value if outline is None else filled(outline[0], iter(flattened(value)))

    return check(inputs, returned(outputs), returned(expected))
"""
_PRIVATE = """

def load_private(files):
    # The user's own `make_inputs` and `check` are kept with the examples, so that no brief or export holds them.
    import safetensors

    [path] = files.values()
    with safetensors.safe_open(path, "pt") as file:
        globals().update(thawed({version}, bytes(file.get_tensor({key!r}).tolist()).decode()))
"""


def contexts_of(device: str, autocast: str, default_device: str) -> str:
    contexts = [f"torch.autocast({device!r}, {autocast})"] if autocast else []
    if default_device != "cpu":
        contexts.append(f"torch.device({default_device!r})")
    return ", ".join(contexts) or "contextlib.nullcontext()"


def whole(parameters: Sequence[str], contexts: str, returned: str, saved: Saved) -> str:
    """Returns a `run` that calls a saved copy of the user's function."""
    return _WHOLE.format(
        parameters=", ".join(parameters), contexts=contexts, returned=returned, saved=saved.expression()
    )


def start(
    entry: str,
    parameters: Sequence[str],
    weights: str,
    shared: Sequence[str],
    contexts: str,
    body: Sequence[str],
    saved: Saved,
) -> str:
    """Returns a function that calls a saved copy of the user's own faster version, on the `shared` weights."""
    return _START.format(
        entry=entry,
        parameters=", ".join(parameters),
        weights=weights or "{}",
        shared=list(shared),
        contexts=contexts,
        body=textwrap.indent("\n".join(body), " " * 8),
        saved=saved.expression("lambda name: _SHARED.get(name, torch.empty(0))"),
    )


def trainer(parameters: Sequence[str], cotangents: str, needs: dict[int, list[str]], is_numbered: bool) -> str:
    """Returns a `run` that makes both passes of `forward`, whose first input may be a graph's number."""
    listed = ", ".join([*parameters, cotangents])
    return _TRAINER.format(
        names=list(parameters), graph="inputs[0]" if is_numbered else 0, parameters=listed, needs=needs
    )


def generator(
    signature: inspect.Signature, kept: Collection[str], arguments: str, kinds: dict[int, tuple[int, str]]
) -> str:
    """`kinds` has for each kind of workload its example, and its inputs as an expression in `given`.

    Only the `kept` parameters keep their defaults, since another may be a token.
    """
    rows = "".join(f"    {kind}: ({example}, lambda given: {taken}),\n" for kind, (example, taken) in kinds.items())
    bare = inspect.Signature([_bare(parameter, name in kept) for name, parameter in signature.parameters.items()])
    return _GENERATOR.format(signature=bare, arguments=arguments, kinds=rows)


class _Verbatim(str):
    def __repr__(self) -> str:
        return self


def _bare(parameter: inspect.Parameter, is_kept: bool) -> inspect.Parameter:
    default = parameter.default
    if default is not parameter.empty:
        is_literal = is_kept and not (first_unusual(default) or hasattr(default, "shape"))
        default = _Verbatim(literal(default) if is_literal else None)
    return parameter.replace(default=default, annotation=parameter.empty)


def private_loader(version: tuple[int, int], key: str) -> str:
    return _PRIVATE.format(version=version, key=key)


def shown(function: Callable[..., Any]) -> str:
    """Returns its source as a comment, since a saved copy is bytecode."""
    try:
        text = inspect.getsource(function)[:_SHOWN_CHARACTERS]
    except (OSError, TypeError):
        return ""
    text = "`run` calls a saved copy of this:\n\n" + re.sub(r" at 0x[0-9a-f]+|\0", "", text)
    return "".join(f"# {line}\n" for line in text.splitlines())
