"""The variables of one generated function."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence

from torch.fx import Node

from kernelarc.compiler.codegen.inputs import parameter_of, path_words, subscripts
from kernelarc.compiler.codegen.names import Origin, operator_name, short_names, unique_name


class Scope(dict[Node, str]):
    """The expression for each value so far. An input that has none is reached through the plan's parameter."""

    def __init__(self, parameters: Sequence[str], origins: Mapping[Node, Origin], nodes: Iterable[Node]) -> None:
        """`nodes` are the values that it may have to name."""
        super().__init__()
        self._parameters = parameters
        self._origins = origins
        self._modules = short_names(origins[node].module for node in nodes if node in origins and origins[node].module)
        self._taken: set[str] = set()
        self._wished = collections.Counter[str]()
        self._spare: set[str] = set()  # the variables whose values are no longer needed
        self._holders: dict[str, Node] = {}  # the value in each variable
        self._given: set[Node] = set()  # the values that the caller holds too
        self.containers: set[int] = set()  # the parameters of the plan that it has too
        self.wishes: dict[Node, str] = {}

    def __missing__(self, placeholder: Node) -> str:
        return self._parameters[parameter_of(placeholder)] + subscripts(placeholder)

    def reserve(self, positions: Sequence[int]) -> list[str]:
        """Returns the names of those parameters of the plan, which it keeps for them."""
        names = [self._parameters[position] for position in positions]
        self._taken.update(names)
        self.containers.update(positions)
        return names

    def new_name(self, wish: str) -> str:
        name = unique_name(wish, self._taken, self._wished[wish])
        self._wished[wish] += 1
        return name

    @functools.cached_property
    def index(self) -> str:
        """The variable of its loops."""
        return self.new_name("index")

    def wish_for(self, node: Node) -> str:
        if node in self.wishes:
            return self.wishes[node]
        if node.op == "placeholder":
            words = path_words(node, self._parameters)
            return short_names([words])[words]
        if origin := self._origins.get(node):
            return origin.operator or self._modules[origin.module]
        return operator_name(node)

    def take(self, nodes: Sequence[Node]) -> list[str]:
        """Returns names for parameters that are these values."""
        for node in nodes:
            self.hand_over(self.new_name(self.wish_for(node)), node)
        self._given.update(nodes)
        return [self[node] for node in nodes]

    def release(self, nodes: Iterable[Node]) -> None:
        self._spare.update(self[node] for node in nodes if self._is_held(node))

    def assign(self, node: Node) -> str:
        """Returns the variable for a new value. A new form of a value takes over its variable, if that is spare."""
        name = self.wish_for(node)
        source = self._origins[node].source if node in self._origins and node not in self.wishes else None
        if name in self._spare:
            return self.hand_over(name, node)
        if source and self.is_spare(source):
            return self.hand_over(self[source], node)
        if source and self._is_held(source):
            name = operator_name(node)
        return self.hand_over(name if name in self._spare else self.new_name(name), node)

    def hand_over(self, name: str, node: Node) -> str:
        self._spare.discard(name)
        self._holders[name] = node
        self[node] = name
        return name

    def _is_held(self, node: Node) -> bool:
        return node in self and self._holders.get(self[node]) is node

    def is_spare(self, node: Node) -> bool:
        """Whether its variable still holds it, though nothing will read it."""
        return self._is_held(node) and self[node] in self._spare

    def can_free(self, node: Node) -> bool:
        return self.is_spare(node) and node not in self._given
