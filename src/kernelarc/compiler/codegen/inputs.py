"""How a plan reaches a tensor among its parameters, and how a loop reaches each layer's."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from kernelarc.compiler.codegen.names import Words, words_of
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.repetition import Column
from kernelarc.runtime.torch_compat.core import pytree


def parameter_of(placeholder: Node) -> int:
    """Returns the position of the parameter that it is, or that holds it."""
    return int(placeholder.meta["path"][0].idx)


def is_nested(node: Node) -> bool:
    return node.op == "placeholder" and len(node.meta["path"]) > 1


def subscripts(placeholder: Node) -> str:
    return str(pytree.keystr(tuple(placeholder.meta["path"][1:])))


def path_words(placeholder: Node, parameters: Sequence[str]) -> Words:
    keys = [words_of(str(key).strip(".[]'")) for key in placeholder.meta["path"][1:]]
    return parameters[parameter_of(placeholder)], *(word for words in keys for word in words)


def range_source(start: int, count: int) -> str:
    return f"range({start}, {start + count})" if start else f"range({count})"


class Progression(NamedTuple):
    """A number that goes up or down evenly from layer to layer."""

    first: int
    step: int

    def source(self, index: str, start: int) -> str:
        """Returns it in terms of a loop's `index`, which begins at `start`."""
        term = index if self.step == 1 else f"{self.step} * {index}"
        constant = self.first - self.step * start
        return f"{term} {'+' if constant > 0 else '-'} {abs(constant)}" if constant else term


class Template(NamedTuple):
    """The subscripts that lead from a parameter to each layer's tensor."""

    parameter: int
    pieces: list[str | Progression]  # text, and the numbers in it

    def source(self, index: str, start: int) -> str:
        return "".join(piece if isinstance(piece, str) else piece.source(index, start) for piece in self.pieces)


def template_of(column: Column) -> Template | None:
    """Returns None unless they are in one parameter, at paths that differ only in evenly spaced numbers."""
    if not all(map(is_nested, column)):
        return None
    if len({(parameter_of(node), len(node.meta["path"])) for node in column}) > 1:
        return None
    pieces: list[str | Progression] = []
    for keys in zip(*(node.meta["path"][1:] for node in column), strict=True):
        if not (found := _subscript(keys)):
            return None
        pieces += found
    return Template(parameter_of(column[0]), pieces)


def _subscript(keys: Sequence[Any]) -> list[str | Progression]:
    if len(set(map(str, keys))) == 1:
        return [str(keys[0])]
    if all(isinstance(key, pytree.SequenceKey) for key in keys):
        progression = _progression([str(key.idx) for key in keys])
        return ["[", progression, "]"] if progression else []
    names = [getattr(key, "key", None) for key in keys]
    if not all(type(name) is str and re.fullmatch(r"[\w.]+", name, re.ASCII) for name in names):
        return []
    divided = [re.split(r"(\d+)", str(name)) for name in names]
    if len(set(map(len, divided))) > 1:
        return []
    pieces: list[str | Progression] = ["[f'"]
    for texts in zip(*divided, strict=True):
        if len(set(texts)) == 1:
            pieces.append(texts[0])
        elif progression := _progression(texts):
            pieces += ["{", progression, "}"]
        else:
            return []
    return [*pieces, "']"]


def _progression(texts: Sequence[str]) -> Progression | None:
    if not all(map(str.isdigit, texts)):
        return None
    first = int(texts[0])
    step = int(texts[1]) - first
    return Progression(first, step) if list(texts) == [str(first + step * at) for at in range(len(texts))] else None


def state_in(program: Program, parameters: Sequence[str]) -> str:
    """Returns a list of the inputs that it updates, as source."""
    state = [parameters[parameter_of(node)] + subscripts(node) for node in program.state]
    return f"[{', '.join(state)}]"
