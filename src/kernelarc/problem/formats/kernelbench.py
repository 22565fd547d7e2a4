"""Reads a KernelBench file, with `Model`, `get_inputs` and `get_init_inputs`; and answers to it, with `ModelNew`."""

import ast
import os
import re
from pathlib import Path

from kernelarc.problem.candidate import ENTRY, Candidate, content_hash
from kernelarc.problem.errors import InputError
from kernelarc.problem.files import read_text
from kernelarc.problem.fp4 import all_with_emulation
from kernelarc.problem.gathering import gather, parse
from kernelarc.problem.model import Input, Problem, Tolerance, Workload
from kernelarc.problem.one_file import embedding, with_bridge

_TOLERANCE = Tolerance(atol=1e-4, rtol=1e-4, matched_ratio=1, allow_negative_inf=True)  # KernelBench's, for FP32
_ADAPTER = """
def built(kind):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(42)
        arguments = task.get_init_inputs()
        torch.default_generator.manual_seed(42)
        return kind(*arguments)


def as_inputs(arguments):
    {as_inputs}


def calling(_model, _weights):
    def run({parameters}):
        with _weights.replaced(weights):
            return _model({arguments})

    return run


def compiled_run(**settings):
    return calling(torch.compile(MODEL, **settings), WEIGHTS)


def input_bytes():
    with torch.device("meta"):
        inputs = task.get_inputs()
    return sum(value.nbytes for value in flattened([inputs, WEIGHTS.read()]) if isinstance(value, torch.Tensor))


def generate(axes, device):
    with torch.device(device):
        inputs = as_inputs(task.get_inputs())
    weights = {{name: tensor.detach().to(device, copy=True) for name, tensor in WEIGHTS.read().items()}}
    return dict(zip({names!r}, [*inputs, weights]))


MODEL = built(task.Model)
WEIGHTS = Weights(places_in(MODEL))
run = calling(MODEL, WEIGHTS)
"""
_WITH_DEFAULTS = """if len(arguments) == {count}:
        return arguments
    call = inspect.signature(MODEL.forward).bind(*arguments)
    call.apply_defaults()
    return call.args"""
_ANSWER = '''"""Calls a KernelBench answer with the problem's weights."""

import functools

import torch

import {problem} as problem
from {answer} import ModelNew

model = problem.built(ModelNew)


@functools.cache
def on(device):
    """A weight is the problem's of the same name, or else the first that started with the same values."""
    theirs, own = problem.WEIGHTS.read(), problem.places_in(model)
    values = problem.Weights(own).read()
    names = {{name: name for name, value in values.items() if name in theirs and theirs[name].shape == value.shape}}
    for name, value in values.items():
        alike = (other for other in theirs if other not in names.values() and torch.equal(theirs[other], value.cpu()))
        names[name] = names.get(name) or next(alike, None)
    places = [(names[name], place) for name, place in own if names[name]]
    return problem.calling(model.to(device), problem.Weights(places))


def run(*inputs):
    tensors = (value for value in (*inputs, *inputs[-1].values()) if isinstance(value, torch.Tensor))
    return on(next(tensors).device)(*inputs)
'''


def read_file(path: Path) -> Problem:
    try:
        tree = parse(source := read_text(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) else ""
        raise InputError(f"{path}{line}: not valid Python ({getattr(error, 'msg', type(error).__name__)})") from error
    for name in ("Model", "get_inputs", "get_init_inputs"):
        if not re.search(rf"\b{name}\b", source):
            raise InputError(f"{path} is not a KernelBench problem: it defines no {name}")
    entry = f"task_{content_hash(source)}.py"

    def read(name: str) -> str | None:
        beside = path.parent / name
        return source if name == entry else read_text(beside) if os.path.isfile(beside) else None

    parameters = _parameters(tree)
    names = [*(["inputs"] if parameters is None else parameters), "weights"]
    adapter = _ADAPTER.format(
        as_inputs="return [list(arguments)]" if parameters is None else _WITH_DEFAULTS.format(count=len(parameters)),
        parameters=", ".join(names),
        arguments="*inputs" if parameters is None else ", ".join(parameters),
        names=names,
    )
    inputs = tuple(Input(name=name, kind="custom") for name in names)
    return Problem(
        name=path.stem,
        reference=with_bridge(embedding(all_with_emulation(gather(entry, read)), entry, "task")) + adapter,
        outputs={"returned value": "any"},
        workloads=(Workload(id="0", label="get_inputs()", axes={}, inputs=inputs, tolerance=_TOLERANCE),),
        generator="generate",
        origin="kernelbench",
    )


def _parameters(tree: ast.Module) -> list[str] | None:
    """Those of `Model.forward`, if they are plain."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Model"]
    members = [member for node in classes[-1:] for member in node.body if isinstance(member, ast.FunctionDef)]
    if not (found := [member.args for member in members if member.name == "forward"]) or found[-1].vararg:
        return None
    names = [argument.arg for argument in (*found[-1].posonlyargs, *found[-1].args)][1:]
    return None if "weights" in names or any(name.startswith("_") for name in names) else names


def is_answer_adapter(source: str) -> bool:
    """Whether `fitted` wrote it, and nobody has changed it."""
    found = re.search(r"import (\w+) as problem\nfrom (\w+) import ModelNew", source)
    return found is not None and source == _ANSWER.format(problem=found[1], answer=found[2])


def fitted(candidate: Candidate, problem: Problem) -> Candidate:
    """A `ModelNew` gets a `run`. Any other candidate stays as it is."""
    if problem.origin != "kernelbench" or not re.search(r"(?m)^(class )?ModelNew\b", candidate.files[candidate.entry]):
        return candidate
    answer = f"answer_{content_hash(candidate.id)}"
    copy = f"problem_{content_hash(problem.reference)}"
    files = {f"{answer}.py" if name == candidate.entry else name: text for name, text in candidate.files.items()}
    return Candidate(
        files=files | {f"{copy}.py": problem.reference, ENTRY: _ANSWER.format(problem=copy, answer=answer)}
    )
