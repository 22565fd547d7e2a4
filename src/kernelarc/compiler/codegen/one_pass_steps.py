"""The pointwise steps of a backward pass as CUDA, for the kernel that reads each [queries, keys] element once."""

import math
import struct
from typing import Any

import torch

from kernelarc.compiler.codegen.bundle import PACKAGE
from kernelarc.compiler.codegen.sweep_inputs import Input, definition, inputs_of
from kernelarc.compiler.ir import Code
from kernelarc.compiler.patterns.score_tiles import NARROW, POINTWISE, STATISTICS, Tile, steps_of, swept_by
from kernelarc.compiler.program import Program
from kernelarc.compiler.schedule.one_pass import Fit
from kernelarc.compiler.schedule.score_sweeps import Launch
from kernelarc.kernels.attention.one_pass import OnePass
from kernelarc.ops.operators import Generated
from kernelarc.problem.candidate import content_hash

# The other steps are written as they are in Triton.
_FORMULAS = {
    "constant": "{0}",
    "div": "quotient({0}, {1})",
    "exp": "__expf({0})",
    "tanh": "tanhf({0})",
    "neg": "-({0})",
    "softmax": "__expf({0} - {1}) * {2}",
    "where": "{0} ? {1} : {2}",
}
_FUNCTIONS = """\
constexpr int HELD = {count};
DEVICE constexpr bool is_narrow(int held) {{ return {narrow} >> held & 1; }}
struct Given {{ float product, score_product, rounded_score, weight; }};
struct Opened {{ float term, for_values, held[HELD]; }};
struct Closed {{ float for_values, for_keys, for_queries, for_output, of_scores; }};

DEVICE float scored(float score_product, const int* places, int diagonal) {{
{scored}
}}

DEVICE Opened opened(Given known, const int* places, int diagonal) {{
{opened}
}}

DEVICE Closed closed(const float* held, const float* row, int diagonal) {{
{closed}
}}
"""


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _literal(number: Any) -> str:
    single = torch.tensor(float(number), dtype=torch.float32).item()
    if math.isfinite(single):
        return f"{single!r}f"
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', single))[0]:#x})"


def _formula(tile: Tile, names: dict[Tile, str]) -> str:
    if tile.step == "band":
        return "diagonal >= {} && diagonal <= {}".format(*tile.arguments)
    arguments = [names[one] if isinstance(one, Tile) else _literal(one) for one in tile.arguments]
    return _FORMULAS.get(tile.step, POINTWISE[tile.step].triton).format(*arguments)


def _body(results: list[Tile | None], given: dict[Tile, str]) -> str:
    """Returns the lines that compute these tiles from those that are given. A missing one is zero."""
    names: dict[Tile, str] = {}
    lines = []
    for tile in steps_of(filter(None, results), given):
        formula = given.get(tile) or _formula(tile, names)
        is_exact = tile in given and formula.startswith(("read_", "held[", "known.rounded"))
        if tile.dtype in NARROW and not is_exact:
            formula = f"as_{_type_name(tile.dtype)}({formula})"
        names[tile] = f"{tile.step}_{len(names)}"
        lines.append(f"const {'bool' if tile.dtype == torch.bool else 'float'} {names[tile]} = {formula};")
    lines.append(f"return {{{', '.join(f'float({names[tile]})' if tile else '0' for tile in results)}}};")
    return "\n".join(f"    {line}" for line in lines)


def _source(fit: Fit) -> str:
    tiles = {name: swept_by(result) for name, result in fit.results.items()}
    steps = steps_of(tiles.values())
    loads = {one: f"read_{_type_name(one.arguments[0].dtype)}(places[{index}])" for index, one in enumerate(fit.loads)}
    before = loads | dict(zip(fit.products, ("known.product", "known.score_product"), strict=False))
    before |= {step: "known.weight" for step in steps if step.step == "softmax"}
    if fit.scores:
        before[fit.scores] = "known.rounded_score"
    after = {tile: f"held[{index}]" for index, tile in enumerate(fit.held)}
    after |= {step: f"row[{STATISTICS.index(step.step)}]" for step in steps if step.step in STATISTICS}
    early = [None if name in fit.late else tiles.get(name) for name in ("sums", "of_values")]
    late = [fit.late.get(name) for name in ("of_values", "of_keys", "of_queries", "of_output", "of_scores")]
    return _FUNCTIONS.format(
        count=len(fit.held),
        narrow=bin(sum(fit.is_narrow(tile) << index for index, tile in enumerate(fit.held))),
        scored=_body([fit.scores], loads | dict.fromkeys(fit.products[1:], "score_product")),
        opened=_body([*early, *fit.held], before),
        closed=_body(late, after),
    )


def _module(work: OnePass, package: str) -> str:
    fields = "".join(f"    {name}={field!r},\n" for name, field in work._asdict().items() if name != "source")
    imported = f"from {package}.kernels.attention.one_pass import OnePass"
    return f'{imported}\n\nPASS = OnePass(\n{fields}    source="""\n{work.source}""",\n)\n'


def carried_pass(program: Program, fit: Fit, launch: Launch, heads: int, splits: int) -> Code:
    """Returns its description, in a file of its own. `launch` has its results, in their order."""
    inputs = inputs_of(launch)
    ring = fit.ring()
    assert ring
    work = OnePass(
        launch.count,
        *launch.shape,
        heads,
        splits,
        *ring,
        fit.stash_bytes,
        {name: inputs.index(Input(operand, parts=fit.parts.get(name, 0))) for name, operand in fit.operands.items()},
        tuple(inputs.index(Input(load.arguments[0])) for load in fit.loads),
        tuple(fit.results),
        fit.parts,
        len(fit.products) > 1,
        bool(fit.scores),
        _source(fit),
    )
    source = _module(work, PACKAGE)
    name = f"one_pass_{content_hash(source)}"
    program.files[f"{name}.py"] = source
    return Code(f"{name}.PASS", Generated(_module(work, "kernelarc"), "PASS", definition(launch, heads, splits)))
