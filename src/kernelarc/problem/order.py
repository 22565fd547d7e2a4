"""The order of a definition's inputs and outputs. JSON objects carry it, and tools that sort keys lose it."""

import ast
from collections.abc import Sequence


def in_order_of_run(reference: ast.Module, inputs: list[str], outputs: list[str]) -> tuple[list[str], list[str]]:
    """Both lists, as the reference's `run` takes and returns them. Raises ValueError where that is in doubt."""
    runs = [node for node in reference.body if isinstance(node, ast.FunctionDef) and node.name == "run"]
    if not runs:
        return inputs, outputs
    run = runs[-1]
    parameters = [argument.arg for argument in (*run.args.posonlyargs, *run.args.args)][: len(inputs)]
    is_shuffled = any(name in inputs and name != inputs[place] for place, name in enumerate(parameters))
    if is_shuffled and sorted(parameters) != sorted(inputs):
        raise ValueError(f"field inputs: they are {_listed(inputs)}, but `run` takes {_listed(parameters)}")
    ordered = parameters if is_shuffled else inputs
    if len(outputs) < 2 or outputs != sorted(outputs) or inputs != sorted(inputs):
        return ordered, outputs
    returned = _returned_names(run)
    if sorted(returned) == outputs:
        return ordered, returned
    if is_shuffled:
        raise ValueError(
            f"its keys seem to have been sorted, and their order matters: list the inputs as `run` takes them, "
            f"{_listed(parameters)}, and the outputs as it returns them"
        )
    return ordered, outputs


def _returned_names(run: ast.FunctionDef) -> list[str]:
    match run.body[-1]:
        case ast.Return(value=ast.Tuple(elts=values) | ast.List(elts=values)):
            return [ast.unparse(value) for value in values]
    return []


def _listed(names: Sequence[str]) -> str:
    return f"({', '.join(names)})"
