"""A result as a KernelBench answer.

The guard calls a problem's `Model` on weights that it passes in, and the reference has machinery for that. A `ModelNew`
is a `Model` with weights of its own, so its file leaves that machinery out unless a plan uses it.
"""

import ast
from pathlib import PurePosixPath

from kernelarc.problem.candidate import Candidate
from kernelarc.problem.formats.kernelbench import is_answer_adapter
from kernelarc.problem.gathering import parse
from kernelarc.problem.one_file import embedded_files

_BORROWED = (
    "places_in",
    "built",
    "as_inputs",
)  # from the reference, so that weights keep the names they were judged by
_IN_PLACE_OF_THE_REFERENCE = '''\
"""Stands in for the reference. A call gives a function, which `ModelNew` applies to itself and its arguments."""

from __future__ import annotations

import inspect
import weakref

import torch

import {task} as task


{borrowed}


class Weights:
    def __init__(self, places):
        self.places = list(places)

    def read(self):
        return {{name: getattr(module, part)[key] for name, (module, part, key) in self.places}}


def original(model, *arguments):
    return model.original_forward(*arguments)


def run(*inputs):
    return original


def compiled_run(**settings):
    compiled = torch.compile(original, **settings)
    return lambda *inputs: compiled


def calling(answer, weights):
    """Each model has an instance of the answer to itself, which reads that model's weights."""
    instances = weakref.WeakKeyDictionary()

    def run(*inputs):
        def call(model, *arguments):
            if model not in instances:
                tensors = (value for value in (*arguments, *inputs[-1].values()) if isinstance(value, torch.Tensor))
                instance = built(type(answer)).to(next(tensors).device)
                instances[model] = dict(zip(answer.modules(), instance.modules()))
            modules = instances[model]
            for name, (module, part, key) in weights.places:
                getattr(modules[module], part)[key] = inputs[-1][name]
            return modules[answer](*arguments)

        return call

    return run


MODEL = built(task.Model)
WEIGHTS = Weights(places_in(MODEL))
'''
MODEL_NEW = """problem = getattr(solution, "reference", solution)


class ModelNew(problem.task.Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._kernelarc_weights = problem.Weights(problem.places_in(self))

    def original_forward(self, *arguments):
        return super().forward(*arguments)

    def forward(self, *arguments, **named):
        if named or self.training != problem.MODEL.training:
            return super().forward(*arguments, **named)
        result = solution.run(*problem.as_inputs(arguments), self._kernelarc_weights.read())
        return result(self, *arguments) if callable(result) else result
"""


def answer_files(result: Candidate, reference: str) -> dict[str, str]:
    """The files that `MODEL_NEW` needs. All but the copies of the reference are the result's, byte for byte."""
    task = embedded_files(reference)
    copies = [name for name, text in result.files.items() if text == reference]
    if not task or task.keys() & result.files.keys() or not all(_can_be_replaced(name, result) for name in copies):
        return result.files
    functions = [node for node in parse(reference).body if isinstance(node, ast.FunctionDef)]
    stand_in = _IN_PLACE_OF_THE_REFERENCE.format(
        task=next(iter(task)).removesuffix(".py"),
        borrowed="\n\n\n".join(ast.unparse(function) for function in functions if function.name in _BORROWED),
    )
    return result.files | dict.fromkeys(copies, stand_in) | task


def _can_be_replaced(copy: str, result: Candidate) -> bool:
    """Whether all that uses this copy of the reference hands its result straight back."""
    module = PurePosixPath(copy).stem
    users = [name for name, text in result.files.items() if module in text]
    return copy == result.entry or all(
        _only_delegates(result.files[name]) if name == result.entry else is_answer_adapter(result.files[name])
        for name in users
    )


def _only_delegates(gate: str) -> bool:
    for statement in parse(gate).body:
        match statement:
            case ast.FunctionDef(name="run"):
                continue
            case (
                ast.Assign(value=ast.Call(func=ast.Call(func=ast.Name(id="compiled"), keywords=keywords)))
                | ast.Assign(value=ast.Call(func=ast.Name(id="compiled_copy"), keywords=keywords))  # in stored results
            ):
                if any(keyword.arg == "once" for keyword in keywords):
                    return False
            case _:
                if any(isinstance(node, ast.Name) and node.id == "reference" for node in ast.walk(statement)):
                    return False
    return True
