"""Makes and reads templates, which say where a graph's inputs stand in a pytree. See runtime/interface.py."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kernelarc.runtime.graphs import literal

UNUSED = {"unused": True}
NONE = {"value": None}


def template_of(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """`leaf` gives the template of anything that is no list, tuple or dict."""
    if isinstance(value, dict):
        return {"dict": [[key, template_of(item, leaf)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [template_of(item, leaf) for item in value]}
    return leaf(value)


def _parts(template: Any) -> list[tuple[Any, Any]] | None:
    [(kind, content)] = template.items()
    if kind == "dict":
        return list(map(tuple, content))
    return list(enumerate(content)) if kind in ("list", "tuple") else None


def paths_in(template: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yields the position of each input, and the keys that lead to it."""
    if "input" in template:
        yield template["input"], path
    for key, part in _parts(template) or ():
        yield from paths_in(part, (*path, key))


def has_unused(template: Any) -> bool:
    return template == UNUSED or any(has_unused(part) for _, part in _parts(template) or ())


def with_inputs(template: Any, change: Callable[[int], Any]) -> Any:
    """Returns it with `change` of each input's position, and None for what is unused."""
    [(kind, content)] = template.items()
    if kind == "dict":
        return {kind: [[key, with_inputs(item, change)] for key, item in content]}
    if kind in ("list", "tuple"):
        return {kind: [with_inputs(item, change) for item in content]}
    if kind == "input":
        return change(content)
    return NONE if kind == "unused" else template


def as_source(template: Any, inputs: Sequence[str] | dict[int, str]) -> str:
    """Returns an expression for the pytree, from one for each input."""
    [(kind, content)] = template.items()
    if kind == "dict":
        return "{" + ", ".join(f"{key!r}: {as_source(item, inputs)}" for key, item in content) + "}"
    if kind in ("list", "tuple"):
        items = ", ".join(as_source(item, inputs) for item in content)
        return f"[{items}]" if kind == "list" else f"({items}{',' if len(content) == 1 else ''})"
    if kind == "input":
        return inputs[content]
    return "None" if kind == "unused" else literal(content)


def conditions(template: Any, expression: str, layouts: Sequence[Any], values: Sequence[Any]) -> Iterator[str]:
    """Yields the tests that a pytree must pass, in order, to be like the one that the graph was traced on."""
    [(kind, content)] = template.items()
    if kind == "dict":
        yield f"isinstance({expression}, dict) and list({expression}) == {[key for key, _ in content]}"
    elif kind in ("list", "tuple"):
        yield f"isinstance({expression}, (list, tuple)) and len({expression}) == {len(content)}"
    elif kind == "value":
        yield _equality(expression, content)
    elif kind == "input" and isinstance(values[content], torch.Tensor):
        yield f"isinstance({expression}, torch.Tensor) and {expression}.dtype == {values[content].dtype}"
        yield _size_tests(expression, layouts[content][1:])
    elif kind == "input":
        yield _equality(expression, values[content])
    for key, part in _parts(template) or ():
        yield from conditions(part, f"{expression}[{key!r}]", layouts, values)


def _equality(expression: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return f"{expression} is {value}"
    if value != value:
        return f"{expression} != {expression}"
    return f"type({expression}) is {type(value).__name__} and {expression} == {literal(value)}"


def _size_tests(expression: str, sizes: Sequence[Sequence[int]]) -> str:
    if all(low == high for low, high in sizes):
        return f"{expression}.shape == {tuple(low for low, _ in sizes)}"
    tests = [f"{expression}.ndim == {len(sizes)}"]
    for axis, (low, high) in enumerate(sizes):
        size = f"{expression}.size({axis})"
        tests.append(f"{size} == {low}" if low == high else f"{low} <= {size} <= {high}")
    return " and ".join(tests)
