import pytest
import torch

from kernelarc.compiler.codegen.bundle import PACKAGE, bundled_files
from kernelarc.compiler.frontend import length
from kernelarc.compiler.frontend.time_loops.tracing import trace_rolled
from kernelarc.compiler.frontend.trace import fakes_like
from kernelarc.compiler.interpreter import run
from kernelarc.compiler.ir import Kernel
from kernelarc.device.target import described_target
from tests.support import scan_references as references
from tests.support.scan_references import delta_inputs, linear, looped, normal

TURNS = 20


def _pair():
    return [torch.rand(TURNS, 3, 5), normal(TURNS, 3, 5)]


def _backwards(a, x):
    out = torch.empty_like(x)
    state = x.new_zeros(3, 5)
    for t in reversed(range(len(x))):
        state = a[t] * state
        state += x[t]
        out[t] = state
    return out


def _two_layers(a, x):
    for _ in range(2):
        x = looped(linear)(a, x)[0].unflatten(1, (-1, 5)).transpose(0, 1).tanh()
    return x


def _wide_slices(a, x):
    state = a[:1]
    results = []
    for t in range(len(x)):
        results.append(state)
        state = a[t : t + 1] * state + x[t : t + 1]
    return torch.cat(results), results[7] + results[-1]


def _in_place(a, x):
    state = x[0].clone()
    results = []
    for t in range(len(x)):
        results.append(state.mul_(a[t]).add_(x[t]))
    return torch.stack(results)


def _reads_its_results(a, x):
    out = x.clone()
    state = x[0]
    for t in range(1, len(x)):
        state = a[t] * state + out[t - 1]
        out[t] = state
    return out


ROLLED = {
    "delta": lambda: (references.delta_by_tokens, delta_inputs(TURNS, 4, 3)),
    "qwen3_next": lambda: (references.QWEN_TOKENS, delta_inputs(TURNS, 4, 3)),
    "chunks": lambda: (references.delta_by_chunks, delta_inputs(16 * TURNS, 16, 3)),
    "resets": lambda: (references.gated, [*(one.bfloat16().transpose(0, 1) for one in _pair()), normal(3, TURNS) > 1]),
    "moving average": lambda: (references.moving_average, _pair()),
    "backwards": lambda: (_backwards, _pair()),
    "two layers": lambda: (_two_layers, _pair()),
    "wide slices": lambda: (_wide_slices, _pair()),
    "last state only": lambda: (looped(linear, keeps="state"), _pair()),
    "softmax read-out": lambda: (looped(linear, lambda state: state.softmax(-1)), _pair()),
}
UNROLLED = {
    "in place": _in_place,
    "reads its results": _reads_its_results,
    "by the turn's number": looped(lambda state, a, x, t: state + (x - state) / (t + 1)),
    "random": looped(lambda state, a, x, t: a * state + x + 0 * torch.rand(5)),
}


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("kernelarc.compiler.frontend.trace._UNCOUNTED_CALLS", 40)
    monkeypatch.setattr("kernelarc.compiler.frontend.time_loops.periods._PROBES", 5)
    monkeypatch.setattr("kernelarc.compiler.frontend.time_loops.periods._FEWEST_TURNS", 12)
    monkeypatch.setattr(length, "MAX_RECURRENCE_NODES", 40)
    monkeypatch.setattr(length, "_FEWEST_TURNS", 8)


def traced(function, inputs):
    program = trace_rolled(function, inputs, described_target(90), updates=False, varying=False)
    torch.testing.assert_close(run(program, *inputs), function(*inputs))
    return sum(isinstance(node.target, Kernel) for node in program.nodes)


@pytest.mark.parametrize("name", ROLLED)
def test_a_long_loop_is_one_kernel(name):
    assert traced(*ROLLED[name]()) == 1 + (name == "two layers")


@pytest.mark.parametrize("name", UNROLLED)
def test_a_look_alike_is_unrolled(name):
    assert traced(UNROLLED[name], _pair()) == 0


def test_a_turn_that_differs_keeps_its_own_calls():
    assert traced(looped(lambda state, a, x, t: a * state + (-x if t == 17 else x)), _pair()) == 1


def _wide_turn(state, a, x, t):
    return state * 0.5 + sum(x * a.roll(shift) for shift in range(6))


def test_a_recurrence_is_not_taken_for_independent_turns():
    def census(function):
        return length.take_census(function, fakes_like(_pair(), torch.device("cpu"), None), 10_000, 10_000)

    assert census(lambda a, x: [_wide_turn(a[0], a[t], x[t], t) * 1 for t in range(TURNS)])
    assert not census(looped(_wide_turn))


def test_a_plan_carries_what_its_step_calls():
    assert f"{PACKAGE}/kernels/scan/scan_steps.py" in bundled_files({"kernels.scan.recurrence"})
