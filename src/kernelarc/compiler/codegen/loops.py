"""A loop over equal layers as source: how each layer gets its values, and where its results go."""

import collections
from collections.abc import Sequence

from kernelarc.compiler.codegen.inputs import Progression, Template, range_source, template_of
from kernelarc.compiler.codegen.scope import Scope
from kernelarc.compiler.schedule.repetition import Column, Loop

_CARRIED = "hidden"


class LoopWriter:
    """Call `parameters`, write the layer's function in that scope, and then call `lines`."""

    def __init__(self, loop: Loop, scope: Scope) -> None:
        """Asks `scope` to name what the first layer takes as the loop will."""
        self._loop = loop
        self._scope = scope
        self.layer = loop.layer
        self.returned = [result.column[0] for result in loop.made]
        self._carried = [result for result in loop.made if result.start]
        self._templates: dict[Column, Template] = {}  # of the inputs that a layer looks up itself
        for column in loop.given:
            if (template := template_of(column)) and template.parameter in scope.containers:
                self._templates[column] = template
        self._passed = [column for column in loop.given if column not in self._templates]
        self._containers = sorted({template.parameter for template in self._templates.values()})
        pieces = [piece for template in self._templates.values() for piece in template.pieces]
        numbers = collections.Counter(piece for piece in pieces if isinstance(piece, Progression))
        self._is_indexed = bool(numbers)
        is_counted = self._is_indexed or any(len(set(column)) > 1 for column in self._passed)
        self._index = scope.index if is_counted else "_"
        self._start = next((number.first for number, _ in numbers.most_common() if number.step == 1), 0)
        for result in self._carried:
            assert result.start
            scope.wishes[result.start] = _CARRIED

    def parameters(self, inner: Scope) -> list[str]:
        """Returns those of the layer's function, and makes them known to its scope."""
        containers = inner.reserve(self._containers)
        starts = [result.start for result in self._carried if result.start]
        inner.wishes |= dict.fromkeys(starts, _CARRIED)
        names = inner.take([*starts, *(column[0] for column in self._passed)])
        index = [inner.new_name("index")] if self._is_indexed else []
        for column, template in self._templates.items():
            container = containers[self._containers.index(template.parameter)]
            inner[column[0]] = container + template.source("".join(index), self._start)
        return [*names, *containers, *index]

    def lines(self, function: str, last_arguments: Sequence[str], inner: Scope) -> list[str]:
        scope = self._scope
        before: list[str] = []
        after: list[str] = []
        index = self._index
        passed = [self._argument(column, index, inner, before) for column in self._passed]
        carried = self._carried_variables(before)
        targets = []
        for column, _, is_collected in self._loop.made:
            name = carried.get(column) or scope.new_name(inner.wish_for(column[0]))
            targets.append(name)
            if is_collected:
                collection = scope.new_name(f"{name}_list")
                before.append(f"{collection} = []")
                after.append(f"    {collection}.append({name})")
                scope.update({node: f"{collection}[{at}]" for at, node in enumerate(column)})
            else:
                scope.hand_over(name, column[-1])
        arguments = [*carried.values(), *passed, *scope.reserve(self._containers)]
        if self._is_indexed:
            arguments.append(index)
        call = f"{function}({', '.join([*arguments, *last_arguments])})"
        indices = range_source(self._start, self._loop.count)
        assigned = f"{', '.join(targets)} = " if targets else ""
        return [*before, f"for {index} in {indices}:", f"    {assigned}{call}", *after]

    def _argument(self, column: Column, index: str, inner: Scope, before: list[str]) -> str:
        if len(set(column)) == 1:
            return self._scope[column[0]]
        name = self._scope.new_name(f"{inner[column[0]]}_list")
        before.append(f"{name} = [{', '.join(self._scope[node] for node in column)}]")
        return f"{name}[{Progression(0, 1).source(index, self._start)}]"

    def _carried_variables(self, before: list[str]) -> dict[Column, str]:
        """A variable serves as it is if only the first layer still needs its value."""
        scope = self._scope
        given = {node for column in self._passed for node in column}
        variables = {}
        for column, start, _ in self._carried:
            assert start
            if scope.is_spare(start) and start not in given:
                variables[column] = scope.hand_over(scope[start], start)
            else:
                variables[column] = scope.new_name(_CARRIED)
                before.append(f"{variables[column]} = {scope[start]}")
        return variables
