"""The rule where nobody has stated a tolerance, on users' functions. Candidates run in this process."""

import pytest
import torch
import torch.nn.functional as F

from kernelarc.capture.capture import Capture
from kernelarc.guard.correctness import aliasing
from kernelarc.guard.correctness.compare import Results
from kernelarc.guard.correctness.hidden import hidden_rounds
from kernelarc.guard.correctness.oracle import Oracle
from kernelarc.guard.correctness.precision import measure_precision
from kernelarc.guard.correctness.soundness import require_sound
from kernelarc.guard.fault import Fault, Unstable
from kernelarc.guard.ipc.packing import tensors
from kernelarc.guard.runner.sharing import shared_memory
from kernelarc.guard.survey import take_survey
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Tolerance
from kernelarc.problem.reference import Reference, clone
from tests.support.helpers import assert_verdict, judge_for, problem

UNSTATED = Tolerance(source="none")
ALIASED = {"cache": [8, 8], "x": [8, 8]}


class Bench:
    def __init__(self, function, example, folder, tolerance=UNSTATED):
        capture = Capture(function, example)
        self.reference = Reference(capture.problem(folder, tolerance), capture.device)
        self.survey = take_survey(self.reference)
        self.traits = self.survey.observations[0].traits
        self.oracle = Oracle(self.reference, self.survey.inputs, [self.traits])

    def answer(self, candidate, question):
        after = clone(question.inputs)
        return Results(candidate(*after), after)

    def reason(self, candidate):
        """Empty if it passes."""
        for name, inputs in [("", None), *hidden_rounds(self.survey.inputs, 0, self.traits)]:
            question = self.oracle.question(0, inputs, name)
            try:
                self.oracle.check(question, question.expected)
            except (Fault, InputError):
                assert name
                continue
            try:
                self.oracle.check(question, self.answer(candidate, question), thorough=not name)
            except Unstable:
                pass
            except Fault as fault:
                return f"{name}: {fault.reason}"
        return ""

    def precision(self, candidate):
        question = self.oracle.question(0)
        return measure_precision(self.oracle, question, self.answer(candidate, question))


def normal(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def half(*shape, scale=1.0):
    return normal(*shape, dtype=torch.bfloat16, scale=scale)


def widely(function):
    """As a fused kernel computes: in FP32, with one rounding at the end."""

    def fused(*inputs):
        result = function(*(tensor.float() for tensor in inputs))
        return result.to(inputs[0].dtype) if result.is_floating_point() else result

    return fused


def in_float64(function):
    def exact(*inputs):
        result = function(*(tensor.double() for tensor in inputs))
        return result.float() if result.is_floating_point() else result

    return exact


def one_changed(tensor, factor):
    tensor = tensor.clone()
    tensor.view(-1)[tensor.abs().flatten().median(0).indices] *= factor
    return tensor


def mlp(x, gate, up, down):
    return x + (F.silu(x @ gate) * (x @ up)) @ down


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def routed(x, router, table):
    top = (x @ router).topk(2)
    return (table[top.indices] * top.values.softmax(-1)[..., None]).sum(1)


def relu_gradient(x, first, second):
    return x.T @ ((x @ first @ second @ second.T) * (x @ first > 0))


def rms_norm(x, epsilon=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def converging(x):
    root = x.abs() + 1
    while (root * root - x.abs() - 1).abs().max() > 1e-3:
        root = (root + (x.abs() + 1) / root) / 2
    return root


def updating(cache, x):
    cache[3] = x.exp()
    return x + 1


def updating_two(cache, x):
    cache[4] *= 1.001
    return updating(cache, x)


# name -> (reference, example, honest kernels, wrong kernels with a word of their reason)
CASES = {
    "FP32": (
        lambda a, b: a @ b,
        lambda: (normal(32, 2048), normal(2048, 32)),
        [lambda a, b: (a[:, :, None] * b).cumsum(1)[:, -1], in_float64(torch.mm)],
        [
            (lambda a, b: a @ b * 1.0001, "as a whole"),
            (lambda a, b: a.half().float() @ b, "as a whole"),
            (lambda a, b: one_changed(a @ b, 1.001), "1 of 32 rows"),
        ],
    ),
    "float64": (
        lambda x: x.exp().sum(-1),
        lambda: normal(64, 512, dtype=torch.float64),
        [lambda x: x.exp().flip(-1).cumsum(-1)[:, -1]],
        [(lambda x: x.float().exp().sum(-1).double(), "as accurate")],
    ),
    "BF16": (
        mlp,
        lambda: (half(32, 128), *(half(128, 128, scale=0.25) for _ in range(3))),
        [widely(mlp)],
        [(lambda *inputs: mlp(*inputs) * 1.04, "as a whole")],
    ),
    "BF16 weights inside FP32 attention": (
        lambda q, k, v: widely(attend)(q, k, v),
        lambda: tuple(half(2, 64, 16) for _ in range(3)),
        [lambda q, k, v: ((q.float() @ k.float().mT / 4).softmax(-1).bfloat16().float() @ v.float()).bfloat16()],
        [(lambda q, k, v: widely(attend)(q, k[:, 1:], v[:, 1:]), "off")],
    ),
    "the small elements of a row": (
        lambda x: x.softmax(-1),
        lambda: half(64, 512, scale=3),
        [lambda x: (x.float() - x.float().logsumexp(-1, keepdim=True)).exp().bfloat16()],
        [(lambda x: F.threshold(x.softmax(-1), 1e-4, 0), "more than rounding")],
    ),
    "a small row": (
        lambda x: x.tanh() * 3,
        lambda: torch.cat([normal(63, 64), normal(1, 64, scale=1e-7)]),
        [in_float64(lambda x: x.tanh() * 3)],
        [(lambda x: torch.cat([x[:-1].tanh() * 3, x[-1:]]), "[63, ")],
    ),
    "a fill value beside scores": (
        lambda x: (x / 3).masked_fill(torch.ones_like(x).triu(1) > 0, -1e9),
        lambda: normal(32, 64),
        [lambda x: (x * (1 / 3)).masked_fill(torch.ones_like(x).triu(1) > 0, -1e9)],
        [(lambda x: (x / 4).masked_fill(torch.ones_like(x).triu(1) > 0, -1e9), "off")],
    ),
    "one number that cancels": (
        lambda x: x.sum(),
        lambda: normal(4096),
        [lambda x: x.cumsum(0)[-1], in_float64(torch.sum)],
        [(lambda x: x[1:].sum(), "off")],
    ),
    "a clamp that the example never reaches": (
        lambda x: x.clamp(0, 6),
        lambda: normal(32, 32, scale=0.01),
        [F.relu6],
        [(torch.relu, "times as large")],
    ),
    "a far clamp": (lambda x: x.clamp(-1e4, 1e4), lambda: normal(32, 32), [], [(torch.clone, "65,536 times")]),
    "an exponential that overflows": (
        lambda x: x.softmax(-1),
        lambda: normal(32, 32),
        [lambda x: x.log_softmax(-1).exp()],
        [(lambda x: x.exp() / x.exp().sum(-1, keepdim=True), "not finite")],
    ),
    "another epsilon": (rms_norm, lambda: half(32, 64), [widely(rms_norm)], [(lambda x: rms_norm(x, 1e-5), "small")]),
    "a sorted example": (
        lambda x: x.cummax(0).values,
        lambda: (4.0 ** torch.arange(8)[:, None] * torch.ones(8)).sub(2).clamp(min=-1),
        [],
        [(torch.clone, "order")],
    ),
    "a negative example": (lambda x: x.abs() * 2, lambda: -normal(32, 32).abs(), [], [(lambda x: x * -2, "signs")]),
    "integers that are numbers": (
        lambda x: x.clamp(max=100) + 1,
        lambda: torch.randint(50, (32, 32)),
        [],
        [(lambda x: x + 1, "other signs")],
    ),
    "indices": (
        lambda x, w: (x @ w).argmax(-1),
        lambda: (half(64, 16), half(16, 512)),
        [widely(lambda x, w: (x @ w).argmax(-1)), lambda x, w: 511 - (x @ w).flip(-1).argmax(-1)],
        [(lambda x, w: (x @ w).argmax(-1) + 1, "no ties"), (lambda x, w: (x @ w).topk(2).indices[:, 1], "no ties")],
    ),
    "a comparison": (
        lambda x: x > 0.5,
        lambda: half(64, 64),
        [lambda x: ~(x <= 0.5)],
        [(lambda x: x >= 0.5, "no ties")],
    ),
    "routing": (
        routed,
        lambda: (half(512, 64), half(64, 16, scale=0.125), half(16, 32)),
        [widely(routed)],
        [(lambda *inputs: routed(*inputs) * 1.1, "off"), (lambda *inputs: routed(*inputs).roll(1, 0), "off")],
    ),
    "a gradient through ReLU": (
        relu_gradient,
        lambda: (normal(2048, 64), normal(64, 256), normal(256, 16)),
        [in_float64(relu_gradient)],
        [(lambda *inputs: relu_gradient(*inputs) * 1.01, "off")],
    ),
    "infinities and NaN": (
        lambda x: x.log(),
        lambda: normal(32, 32).round(decimals=1),
        [in_float64(torch.log)],
        [(lambda x: x.abs().log(), "not finite"), (lambda x: x.log().nan_to_num(torch.nan), "not finite")],
    ),
    "an answer that is zero": (
        lambda x: (x.relu() * -1).relu(),
        lambda: normal(32, 32),
        [torch.zeros_like],
        [(lambda x: x * 1e-3, "differs")],
    ),
    "a loop that large values would never leave": (converging, lambda: normal(8), [converging], []),
    "an update": (updating, lambda: (normal(64, 16), normal(16)), [updating], [(updating_two, "rest of input cache")]),
}


@pytest.mark.parametrize("name", CASES)
def test_as_accurate_as_the_reference_passes_and_nothing_less(name, device, tmp_path):
    torch.manual_seed(0)
    reference, make_example, honest, wrong = CASES[name]
    example = torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), make_example())
    bench = Bench(reference, example, tmp_path)
    for kernel in honest:
        assert bench.reason(kernel) == ""
    for kernel, word in wrong:
        reason = bench.reason(kernel)
        assert reason and word in reason


def test_a_comparison_is_no_constant(tmp_path):
    bench = Bench(lambda x: x > 0, normal(16, 16), tmp_path)
    require_sound(bench.oracle, bench.survey.inputs, [0])
    assert bench.reason(lambda x: x.sign() == 1) == ""


def test_a_stated_tolerance_decides_and_what_it_lets_through_is_labelled(tmp_path):
    stated = Tolerance(matched_ratio=1)
    bench = Bench(lambda x: x.tanh(), normal(64, 64, dtype=torch.float64), tmp_path, stated)
    assert bench.reason(lambda x: x.float().tanh().double()) == ""
    assert bench.precision(lambda x: x.float().tanh().double()).label == "reduced"
    assert bench.precision(torch.tanh).label == "full"

    bench = Bench(lambda x: x.argmax(-1) + 1000, normal(64, 64), tmp_path, stated)
    assert "no ties" in bench.reason(lambda x: x.argmax(-1) + 1001)
    bench = Bench(lambda x: x.argmax(-1), normal(64, 64), tmp_path, Tolerance(atol=1))
    assert bench.reason(lambda x: x.argmax(-1) + 1) == ""
    assert bench.precision(lambda x: x.argmax(-1) + 1).label == "reduced"


def test_shared_memory_is_found_to_the_byte():
    x = normal(4, 6)
    fresh = normal(4, 6)

    def shared(*outputs):
        return shared_memory(outputs, [x], ["a", "b"], ["x"])

    assert shared(x.T, fresh) == [("output a", "input x")]
    assert shared(fresh[:, :3], fresh[:, 3:]) == []
    assert shared(fresh[:, :4], fresh[:, 3:]) == [("output a", "output b")]
    assert shared(fresh[1], fresh.view(torch.int16)[:, 3]) == [("output a", "output b")]


def test_the_guard_compares_aliasing(device):
    posed = problem("def run(cache, x):\n    y = x * 2\n    cache.copy_(y)\n    return y, x.T", ALIASED, outputs="ab")
    with judge_for(posed, device) as judge:
        opening = "def run(cache, x):\n    cache.copy_(x * 2)\n    return "
        assert_verdict(judge, opening + "cache, x.T", "INCORRECT_NUMERICAL", "output a and input cache share memory")
        assert_verdict(judge, opening + "x * 2, x.T.clone()", "PASSED")  # as a benchmark's harness allows
    with pytest.raises(Fault, match="only in the reference"):
        aliasing.require_same(posed.model_copy(update={"origin": "function"}), [], [("output b", "input x")])


@pytest.mark.parametrize("trains", [False, True])
def test_a_function_s_graph_runs_in_float64_though_it_refuses_that_from_a_caller(trains, tmp_path):
    layer = torch.nn.Linear(8, 8, dtype=torch.bfloat16)
    capture = Capture(layer, normal(4, 8, dtype=torch.bfloat16), trains)
    reference = Reference(capture.problem(tmp_path, UNSTATED), capture.device)
    survey = take_survey(reference)
    question = Oracle(reference, survey.inputs, [survey.observations[0].traits]).question(0)
    assert {tensor.dtype for tensor in tensors(question.exact.outputs)} == {torch.float64}
    with pytest.raises(ValueError, match="no graph"):
        reference.function(question.inputs[0].double(), *question.inputs[1:])
