"""Long graphs get every move in linear time, and those that are too long are refused before they are traced."""

import cProfile

import pytest
import torch

from benchmarks import large_graph
from kernelarc.agents.space import MOVES
from kernelarc.compiler.codegen.plan import write_plan
from kernelarc.compiler.frontend import trace
from kernelarc.device.target import described_target

TARGET = described_target(90)


def traced(function, *shapes):
    return trace.trace(function, [torch.empty(shape) for shape in shapes], TARGET, updates=False, varying=False)


def test_a_graph_with_state_an_unknown_operator_and_a_symbolic_length_gets_every_move_in_linear_time():
    found = {}

    def work(layers):
        """How often each function of the compiler is called."""
        with cProfile.Profile() as profile:
            form = large_graph.traced(layers)
            found.update(large_graph.moves_that_apply(form))
            large_graph.plan_source(form, found)
        counts = {entry.code: entry.callcount for entry in profile.getstats() if not isinstance(entry.code, str)}
        # How far a generator gets may depend on the order of a set.
        own = [code for code in counts if "/kernelarc/compiler/" in code.co_filename and code.co_name != "<genexpr>"]
        # A few layers are too few to repeat. See test_layers.py.
        return {code: counts[code] for code in own if not code.co_filename.endswith("repetition.py")}

    large_graph.moves_that_apply(large_graph.traced(2))  # row kernels remember what they have lowered
    few, more, most = map(work, (1, 2, 3))
    assert set(found) >= {*large_graph.WHOLE_RECIPE, "merge_projections", "cublaslt", "triton_gemm", "in_place"}
    curves = {code: count - 2 * more.get(code, 0) + few.get(code, 0) for code, count in most.items()}
    assert not {code: curve for code, curve in curves.items() if curve > 0}


def test_no_chain_is_too_long_for_the_stack():
    def function(q, k, v):
        hidden = torch.ones(4, 4, dtype=torch.bool).triu(1)
        for _ in range(1100):
            hidden = hidden.clone()
            k = k.unsqueeze(0) if k.ndim == 2 else k.squeeze(0)
        return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v @ v.mT

    program = traced(function, (4, 8), (4, 8), (4, 8))
    recipe = {"sdpa": {"backend": "default"}, "cuda_graph": {}}
    assert all(MOVES[name].apply(program, knobs) for name, knobs in recipe.items())
    for options in (None, {}):
        program.compile_options = options
        MOVES["branches"].apply(program, {})
        source = write_plan("plan", program, ["q", "k", "v"]).source
        assert "is_causal=True" in source
        compile(source, "plan", "exec")


def chain(x):
    while True:
        x = x.sin()


def heads(x):
    return torch.stack([(x[head] @ x[head].mT).softmax(-1) @ x[head] for head in range(len(x))])


def routed(x):
    for _ in range(600):
        x = x.sin()
    return x[x > 0]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (chain, "it makes more than 50000 calls"),
        (heads, "it makes more than 2000 calls in a loop over slices"),
        (routed, "its sizes or control flow depend on the data"),
    ],
)
def test_a_reference_that_is_too_long_is_refused_before_it_is_traced(function, cause, monkeypatch):
    limits = []
    make_fx = trace._make_fx
    monkeypatch.setattr(trace, "_make_fx", lambda *given: limits.append(given[2]) or make_fx(*given))
    assert traced(function, (4096, 2, 2)).untraced_because == cause
    assert limits == [500]
