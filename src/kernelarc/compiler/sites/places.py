"""The structure of some calls, and the places where a graph holds a structure, at any sizes."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from kernelarc.compiler.ir import argument, is_tensor, operation, value
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites.connected import can_be_replaced, is_view, readers
from kernelarc.compiler.sites.site import dtype_name
from kernelarc.problem.candidate import content_hash
from kernelarc.problem.structure import Call, Structure

SCALE = "scale"
_SIZES = {"shape", "size", "sizes", "normalized_shape", "output_size", "split_size", "split_sizes", "length"}
_SIZES |= {"start", "end", "shifts", "pad", "groups", "num_groups"}
_TO_THE_END = 2**63 - 1
_HEAD_SIZES = range(8, 1025)


class Spelling(NamedTuple):
    """One call, with its operands and sizes taken out of its text."""

    text: str
    operands: list[Node]
    sizes: dict[str, Any]  # by the argument's name


def _is_attentions_scale(node: Node, number: Any) -> bool:
    """Any other float is part of a structure, since a judge may not notice a kernel with the wrong epsilon."""
    if operation(node) not in ("mul", "div") or type(number) is not float or not 1e-3 < number < 1e3:
        return False
    square = max(number, 1 / number) ** 2
    return round(square) in _HEAD_SIZES and math.isclose(square, round(square))


def _is_size(node: Node, name: str, given: Any) -> bool:
    if name not in _SIZES:
        return type(given) is float and (name == SCALE or _is_attentions_scale(node, given))
    if isinstance(given, list | tuple):
        return all(type(item) is int for item in given)
    return type(given) is int and given not in (0, _TO_THE_END)


def spelling(node: Node) -> Spelling:
    if node.target is operator.getitem:
        return Spelling(f"getitem(_, {node.args[1]})", node.all_input_nodes, {})
    operands: list[Node] = []
    sizes: dict[str, Any] = {}

    def text_of(given: Any) -> str:
        if isinstance(given, Node):
            operands.append(given)
            return "_"
        if isinstance(given, list | tuple):
            return f"[{', '.join(map(text_of, given))}]"
        return "device" if isinstance(given, torch.device) else repr(given)

    arguments = []
    for declared in node.target._schema.arguments:  # type: ignore[union-attr]
        given = argument(node, declared.name)
        if _is_size(node, declared.name, given):
            sizes[declared.name] = tuple(given) if isinstance(given, list | tuple) else given
            arguments.append(f"{declared.name}=?")
        elif given != declared.default_value:
            arguments.append(f"{declared.name}={text_of(given)}")
    return Spelling(f"{node.target}({', '.join(arguments)})", operands, sizes)


def _type_of(node: Node) -> str:
    return f"{dtype_name(node)}, rank {value(node).ndim}" if is_tensor(node) else ""


@dataclass(frozen=True, eq=False)
class Place:
    """Calls of a graph that have a structure."""

    structure: Structure
    values: Sequence[Node]  # as the structure numbers them
    sizes: Sequence[Any]  # a kernel's parameters after its inputs

    @property
    def inputs(self) -> Sequence[Node]:
        return self.values[: len(self.structure.inputs)]

    @property
    def calls(self) -> Sequence[Node]:
        return self.values[len(self.structure.inputs) :]

    @property
    def results(self) -> list[Node]:
        return [self.values[number] for number in self.structure.results]

    @functools.cached_property
    def key(self) -> str:
        """Two places share it if a kernel is called alike at both. A verdict on a kernel holds for one key."""
        shapes = [tuple(value(node).shape) for node in self.inputs]
        repeats = list(map(self.inputs.index, self.inputs))  # given one tensor twice, a kernel may ignore either
        dtypes = list(map(dtype_name, self.results))  # they may follow from the default dtype
        return content_hash(repr([self.structure.key, shapes, self.sizes, repeats, dtypes]), 12)


def place_of(calls: Sequence[Node], results: Sequence[Node]) -> Place:
    """`calls` are in the order in which they run."""
    spellings = list(map(spelling, calls))
    own = set(calls)
    inputs = list(dict.fromkeys(node for spelled in spellings for node in spelled.operands if node not in own))
    numbers = {node: number for number, node in enumerate([*inputs, *calls])}
    parameters: dict[tuple[str, Any], int] = {}
    described = [
        Call(
            spelled.text,
            tuple(numbers[node] for node in spelled.operands),
            tuple(parameters.setdefault(size, len(parameters)) for size in spelled.sizes.items()),
        )
        for spelled in spellings
    ]
    structure = Structure(
        inputs=tuple(map(_type_of, inputs)), calls=tuple(described), results=tuple(numbers[node] for node in results)
    )
    return Place(structure, list(numbers), [size for _, size in parameters])


class _Match(NamedTuple):
    values: dict[int, Node]
    sizes: dict[int, Any]


class PlaceFinder:
    def __init__(self, program: Program) -> None:
        """A graph whose sizes vary has no places: nobody could judge a kernel at all of them."""
        nodes = [] if program.is_bucketed else program.nodes
        self._device = program.target.device
        self._spellings = {node: spelling(node) for node in nodes if can_be_replaced(node)}

    def find(self, structure: Structure) -> list[Place]:
        last = len(structure.inputs) + len(structure.calls) - 1
        text = structure.calls[-1].text
        ends = [node for node, spelled in self._spellings.items() if spelled.text == text]
        matches = (self._extended(structure, _Match({}, {}), last, node) for node in ends)
        places = (self._completed(structure, match) for match in matches if match)
        return [place for place in places if place and self._is_closed(place)]

    def _extended(self, structure: Structure, known: _Match, number: int, node: Node) -> _Match | None:
        """Returns the match in which that value is that node, with all that it is computed from."""
        values = dict(known.values)
        sizes = dict(known.sizes)
        waiting = [(number, node)]
        while waiting:
            number, node = waiting.pop()
            if number in values:
                if values[number] is not node:
                    return None
                continue
            values[number] = node
            if number < len(structure.inputs):
                if _type_of(node) != structure.inputs[number]:
                    return None
                continue
            call = structure.calls[number - len(structure.inputs)]
            spelled = self._spellings.get(node)
            if not spelled or (spelled.text, len(spelled.operands), len(spelled.sizes)) != (
                call.text,
                len(call.operands),
                len(call.sizes),
            ):
                return None
            for parameter, size in zip(call.sizes, spelled.sizes.values(), strict=True):
                if sizes.setdefault(parameter, size) != size:
                    return None
            waiting += zip(call.operands, spelled.operands, strict=True)
        return _Match(values, sizes)

    def _completed(self, structure: Structure, match: _Match) -> Place | None:
        """Adds the calls that lead to the other results. Each is looked for among the users of a known value."""
        numbered = list(enumerate(structure.calls, len(structure.inputs)))
        count = len(structure.inputs) + len(numbered)
        while len(match.values) < count:
            known = match.values
            frontier = (
                (number, known[operand])
                for number, call in numbered
                for operand in call.operands
                if number not in known and operand in known
            )
            if not (step := next(frontier, None)):
                return None
            number, operand = step
            users = [user for user in operand.users if user not in known.values()]
            tries = (self._extended(structure, match, number, user) for user in users)
            if not (larger := next(filter(None, tries), None)):
                return None
            match = larger
        values = [match.values[number] for number in range(count)]
        return Place(structure, values, [size for _, size in sorted(match.sizes.items())])

    def _is_closed(self, place: Place) -> bool:
        """Whether a kernel can take the calls' place, and leaves none of their work to be done again."""
        calls = set(place.calls)
        if len(calls) < len(place.calls) or not calls.isdisjoint(place.inputs):
            return False
        if any((node.meta.get("device") or self._device).type != self._device.type for node in place.values):
            return False
        inner = calls.difference(place.results)
        return all(map(is_tensor, place.results)) and all(
            is_view(node) or calls.issuperset(_readers_before(node, place.results)) for node in inner
        )


def _readers_before(node: Node, results: Sequence[Node]) -> list[Node]:
    """A result may be a view, and whoever reads that does not need the node."""
    return list(set(readers(node)).difference(*(readers(result) for result in results if is_view(result))))
