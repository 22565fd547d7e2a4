"""How the compiler's time grows with a graph: `python benchmarks/large_graph.py [NODES ...]`.

The graph is a decoding step with an in-place cache, a custom operator and a symbolic length. It is traced for a
described H100, every move is tried on it alone, and then a whole recipe is written as a plan. Nothing runs.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from kernelarc.agents.space import MOVES
from kernelarc.compiler.forms import Form
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.patterns.binding import WHOLE
from kernelarc.compiler.program import Program
from kernelarc.compiler.symbolic import SymbolicSizes
from kernelarc.device.target import described_target
from kernelarc.problem.recipe import Recipe

TARGET = described_target(90)
NODES_A_LAYER = 40
WHOLE_RECIPE = ("sdpa", "hopper_gemm", "hoist_constants", "inductor", "cuda_graph", "branches")
_WIDTH = 128
_HEADS = 2
_LONGEST = 512


@torch.library.custom_op("large_graph::normalise", mutates_args=())
def normalise(x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:])


normalise.register_fake(torch.empty_like)


def decode(x: torch.Tensor, mask: torch.Tensor, layers: list[list[torch.Tensor]]) -> torch.Tensor:
    length = mask.shape[-1]
    for query, key, value, out, gate, up, down, keys, values in layers:
        hidden = normalise(x)
        q, k, v = (F.linear(hidden, w).view(2, 1, _HEADS, -1).transpose(1, 2) for w in (query, key, value))
        q = q * torch.arange(q.shape[-1], dtype=x.dtype, device=x.device).cos()
        keys[:, :, length - 1 : length] = k
        values[:, :, length - 1 : length] = v
        attended = (q @ keys[:, :, :length].mT / 8 + mask).softmax(-1) @ values[:, :, :length]
        x = x + F.linear(attended.transpose(1, 2).reshape(x.shape), out)
        x = x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
    return x


def traced(layers: int) -> Form:
    def empty(*shape: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    sizes = SymbolicSizes({"length": (2, _LONGEST - 1)}, [(100,), (2,), (_LONGEST - 1,)])
    with sizes.in_use():
        with sizes.fake_mode:
            mask = empty(2, 1, 1, sizes.size(sizes.symbols[0]))
        shapes = [(_WIDTH, _WIDTH)] * 7 + [(2, _HEADS, _LONGEST, _WIDTH // _HEADS)] * 2
        inputs = [empty(2, 1, _WIDTH), mask, [[empty(*shape) for shape in shapes] for _ in range(layers)]]
        program = trace(decode, inputs, TARGET, updates=True, varying=False, sizes=sizes)
        if program.graph is None:
            raise RuntimeError(program.untraced_because)
        program.is_bucketed = True
        return Form(program)


def rewritten(form: Form, recipe: Recipe) -> tuple[list[Program], set[str]]:
    def rewrite(program: Program) -> set[str]:
        return {name for name, move in MOVES.items() if name in recipe and move.apply(program, recipe[name])}

    return form.rewritten(rewrite)


def moves_that_apply(form: Form) -> Recipe:
    """Each at its first knobs."""
    found: Recipe = {}
    for name, move in MOVES.items():
        if move.slot == WHOLE or not move.runs_on(TARGET) or (move.needs and move.needs not in found):
            continue
        usual = [{knob: values[0] for knob, values in move.knobs(form.programs).items()}]
        needed = {move.needs: found[move.needs]} if move.needs else {}
        for knobs in (move.priors(form.programs) if move.priors else usual)[:1]:
            if name in rewritten(form, needed | {name: knobs})[1]:
                found[name] = knobs
    return found


def plan_source(form: Form, moves: Recipe) -> str:
    programs, _ = rewritten(form, {name: moves[name] for name in WHOLE_RECIPE if name in moves})
    return form.write("plan", programs, ["x", "mask", "layers"]).source


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    began = time.process_time()
    return function(*arguments), time.process_time() - began


def main() -> None:
    moves_that_apply(traced(2))  # imports and caches
    print("| nodes | trace | every move | one plan | a node |\n|---|---|---|---|---|")
    for wanted in map(int, sys.argv[1:] or (2500, 5000, 10000, 20000)):
        form, tracing = _timed(traced, wanted // NODES_A_LAYER)
        moves, trying = _timed(moves_that_apply, form)
        source, writing = _timed(plan_source, form, moves)
        compile(source, "plan", "exec")
        nodes = sum(node.op == "call_function" for node in form.programs[0].nodes)
        each = 1000 * (tracing + trying + writing) / nodes
        print(f"| {nodes} | {tracing:.1f} s | {trying:.1f} s | {writing:.1f} s | {each:.2f} ms |", flush=True)
    print("\nMoves:", ", ".join(moves))


if __name__ == "__main__":
    main()
