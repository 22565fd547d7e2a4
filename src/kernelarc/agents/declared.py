"""The knobs that a kernel declares with `KNOBS = {name: [values]}`."""

import ast
import math

from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.gathering import parse
from kernelarc.problem.recipe import Knob, Knobs


def _assignments(tree: ast.Module) -> dict[str, ast.expr]:
    found = {}
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=assigned):
                found[name] = assigned
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as assigned):
                found[name] = assigned
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                found |= {
                    name.id: item for name, item in zip(names, values, strict=False) if isinstance(name, ast.Name)
                }
    return found


def _defaults(tree: ast.Module, function: str) -> dict[str, ast.expr]:
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef) and statement.name == function:
            args = statement.args
            pairs = [*zip(args.args[::-1], args.defaults[::-1], strict=False)]
            keyword_only = zip(args.kwonlyargs, args.kw_defaults, strict=True)
            return {arg.arg: default for arg, default in [*pairs, *keyword_only] if default is not None}
    return {}


def _is_knob(item: object) -> bool:
    return item is None or isinstance(item, int | str) or (isinstance(item, float) and math.isfinite(item))


def _is_declaration(name: object, values: object) -> bool:
    listed = isinstance(values, list | tuple) and bool(values) and all(map(_is_knob, values))
    return isinstance(name, str) and name.isidentifier() and listed


def declared_knobs(candidate: Candidate) -> dict[str, list[Knob]]:
    written = _assignments(parse(candidate.files[candidate.entry])).get("KNOBS")
    if written is None:
        return {}
    try:
        knobs = ast.literal_eval(written)
    except (ValueError, TypeError):
        knobs = None
    if not isinstance(knobs, dict) or not all(_is_declaration(*item) for item in knobs.items()):
        form = '{"NAME": [value, ...]}, with plain numbers, strings, booleans or None'
        raise InputError(f"{candidate.entry}, line {written.lineno}: KNOBS must be written out as {form}")
    return {name: list(dict.fromkeys(values)) for name, values in knobs.items()}


def first_steps(candidate: Candidate) -> list[Knobs]:
    """The settings that differ from the source as it stands by one place in one list."""
    written = _written_knobs(candidate)
    steps = [
        written | {name: values[place]}
        for step in (1, -1)
        for name, values in declared_knobs(candidate).items()
        if 0 <= (place := values.index(written[name]) + step) < len(values)
    ]
    return steps or [written]


def _written_knobs(candidate: Candidate) -> Knobs:
    """Each knob's value in the source as it stands, or else the first of its list."""
    tree = parse(candidate.files[candidate.entry])
    chosen = {}
    places = _assignments(tree) | _defaults(tree, candidate.function)
    for name, values in declared_knobs(candidate).items():
        written = [place.value] if isinstance(place := places.get(name), ast.Constant) else []
        chosen[name] = next((value for value in values if value in written), values[0])
    return chosen


def with_knobs(candidate: Candidate, knobs: Knobs) -> Candidate:
    """Sets each knob wherever the source may read it.

    That is the module's constant of that name, the entry function's default of that name, and its list in `KNOBS`.
    """
    if not knobs:
        return candidate
    source = candidate.files[candidate.entry]
    tree = parse(source)
    constants = _assignments(tree)
    defaults = _defaults(tree, candidate.function)
    edits = [
        (places[name], repr(knob)) for places in (constants, defaults) for name, knob in knobs.items() if name in places
    ]
    undefined = "".join(f"\n{name} = {knob!r}" for name, knob in knobs.items() if name not in constants | defaults)
    edits.append((constants["KNOBS"], repr({name: [knob] for name, knob in knobs.items()}) + undefined))
    lines = source.encode().splitlines(keepends=True)  # the parser counts columns in bytes
    edited = b"".join(lines)
    for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
        end = sum(map(len, lines[: (node.end_lineno or 1) - 1])) + (node.end_col_offset or 0)
        edited = edited[:start] + text.encode() + edited[end:]
    return Candidate(**candidate.model_dump() | {"files": candidate.files | {candidate.entry: edited.decode()}})
