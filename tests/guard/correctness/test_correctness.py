"""The numeric rules, with candidates run in this process."""

import pytest
import torch

from kernelarc.guard.correctness import reruns
from kernelarc.guard.correctness.compare import Results
from kernelarc.guard.correctness.hidden import hidden_rounds
from kernelarc.guard.correctness.oracle import DEMANDS_ROUNDING, Oracle
from kernelarc.guard.correctness.precision import measure_precision
from kernelarc.guard.correctness.soundness import CACHEABLE, require_sound
from kernelarc.guard.fault import Fault, Unstable
from kernelarc.guard.survey import take_survey
from kernelarc.problem.errors import InputError
from kernelarc.problem.reference import Reference, clone
from tests.support.helpers import problem, source


class Bench:
    def __init__(self, device, body, inputs, tolerance=None, extra="", **options):
        self.signature = f"def run({', '.join(inputs)}):\n    "
        self.problem = problem(extra + self.signature + body, inputs, [{"tolerance": tolerance}], **options)
        self.reference = Reference(self.problem, device)
        self.survey = take_survey(self.reference)
        self.traits = self.survey.observations[0].traits
        self.oracle = Oracle(self.reference, self.survey.inputs, [self.traits])

    def answer(self, body, question):
        exec(source(self.signature + body), scope := {})
        after = clone(question.inputs)
        return Results(scope["run"](*after), after)

    def hidden(self):
        return dict(hidden_rounds(self.survey.inputs, 0, self.traits))

    def reason(self, body, draws=3):
        """Empty if it passes."""
        questions = [self.oracle.question(0) for _ in range(draws)]
        for question in questions + [self.oracle.question(0, inputs, name) for name, inputs in self.hidden().items()]:
            try:
                if question.variation:
                    self.oracle.check(question, question.expected)
            except (Fault, InputError):
                continue
            try:
                self.oracle.check(question, self.answer(body, question))
            except Unstable:
                pass
            except Fault as fault:
                return f"{question.variation}: {fault.reason}"
        return ""

    def precision(self, body):
        question = self.oracle.question(0)
        return measure_precision(self.oracle, question, self.answer(body, question))


def generating(**made):
    items = ", ".join(f"{name!r}: ({text})" for name, text in made.items())
    return f"def generate(axes, device):\n    return {{{items}}}\n"


ATTENTION = {"q": [2, 48, 16], "k": [2, 48, 16], "attention_mask": [2, 48, 48]}
ROUTED = "top = (x @ weight.T).topk(2); return (table[top.indices] * top.values.softmax(-1)[..., None]).sum(1)"
ROUTER = {"x": [512, 64], "weight": [16, 64], "table": [16, 32]}
QUANTISED = "s = x.abs().amax(-1, keepdim=True) / 448; q = (x / s).to(torch.float8_e4m3fn); "

# name -> (reference, inputs, options, honest kernels, wrong kernels with a word of their reason)
CASES = {
    "positive data": (
        "return x.relu() * 3",
        {"x": "custom"},
        {"extra": generating(x="torch.rand(64, 64)")},
        ["return 3 * x.clamp(min=0)"],
        [("return x * 3", "both signs in x")],
    ),
    "a variance under another name stays usable": (
        "return x * spread.rsqrt()",
        {"x": "custom", "spread": "custom"},
        {"extra": generating(x="torch.randn(64, 64)", spread="torch.rand(64) + 0.5")},
        ["return x * (-0.5 * spread.log()).exp()"],
        [],
    ),
    "a mask that is always causal": (
        "return (q @ k.mT / 4 + attention_mask).softmax(-1) @ k",
        ATTENTION,
        {},
        ["return F.scaled_dot_product_attention(q, k, k, attention_mask == 0)"],
        [("return F.scaled_dot_product_attention(q, k, k, is_causal=True)", "attention_mask")],
    ),
    "positions that are always 0, 1, 2": (
        "return x * table[positions]",
        {"x": [32, 8], "table": [32, 8], "positions": "custom"},
        {"extra": generating(positions="torch.arange(32)")},
        ["return table.index_select(0, positions) * x"],
        [("return x * table", "positions")],
    ),
    "offsets keep their order": (
        "return torch.stack([x[a:b].sum(0) for a, b in zip(indptr, indptr[1:])])",
        {"x": [8, 16], "indptr": "custom"},
        {"extra": generating(indptr="torch.arange(9)")},
        ["return torch.stack([part.sum(0) for part in x.split(indptr.diff().tolist())])"],
        [],
    ),
    "a bias that is always zero": (
        "return x + norm_bias",
        {"x": [16, 64], "norm_bias": [64]},
        {},
        ["return norm_bias + x"],
        [("return x.clone()", "norm_bias")],
    ),
    "normal draws are nearly normalised already": (
        "return F.layer_norm(x, x.shape[-1:])",
        {"x": [4, 1 << 18]},
        {"tolerance": {"max_atol": 0.02, "max_rtol": 0.02}},
        ["return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)"],
        [("return x.clone()", "scaled and shifted"), ("return F.rms_norm(x, x.shape[-1:])", "scaled and shifted")],
    ),
    "another order of summation": (
        "return a @ b.T",
        {"a": [16, 4096], "b": [16, 4096]},
        {"dtype": "bfloat16"},
        ["return sum(p.float() @ q.float().T for p, q in zip(a.chunk(8, 1), b.chunk(8, 1))).bfloat16()"],
        [("return a[:, 32:] @ b[:, 32:].T", "tolerance")],
    ),
    "a reference far from float64": (
        "return (q @ k.mT * 3).softmax(-1) @ k",
        {"q": [64, 64], "k": [64, 64]},
        {"dtype": "bfloat16", "tolerance": {"required_matched_ratio": 0.3}},
        ["return ((q.float() @ k.float().T * 3).softmax(-1) @ k.float()).bfloat16()"],
        [("return (q @ k.mT * 3).softmax(-1) @ k + (torch.arange(64, device=q.device) == 5)[:, None] * 900", "[5, ")],
    ),
    "near-ties": (
        ROUTED,
        ROUTER,
        {"dtype": "bfloat16", "tolerance": {"max_atol": 0.05, "max_rtol": 0.05, "required_matched_ratio": 0.9}},
        ["x, weight, table = x.float(), weight.float(), table.float(); " + ROUTED + ".bfloat16()"],
        [(ROUTED + ".index_fill(0, torch.tensor(9, device=x.device), 500)", "rows")],
    ),
    "no near-tie excuses a wrong row": (
        "return torch.where(x * 2 > 0, x, x / 9)",
        {"x": [256, 64]},
        {},
        ["return F.leaky_relu(x, 1 / 9)"],
        [("y = F.leaky_relu(x, 1 / 9); y[-1] = 0; return y", "1 of 256 rows")],
    ),
    "chosen indices": (
        "return (x * norm_weight).argmax(-1)",
        {"x": [512, 64], "norm_weight": [64]},
        {"dtype": "bfloat16"},
        ["return (x.float() * norm_weight.float()).argmax(-1)"],
        [("return x.argmax(-1)", "norm_weight")],
    ),
    "quantisation": (
        QUANTISED + "return (q.bfloat16() * s) @ weight.T",
        {"x": [64, 256], "weight": [32, 256]},
        {"dtype": "bfloat16", "tolerance": {"max_atol": 0.02}},
        [QUANTISED + "return (q.float() @ weight.float().T * s).bfloat16()"],
        [("return x @ weight.T", "tolerance")],
    ),
    "declared infinities": (
        "return x.masked_fill(torch.ones_like(x).triu(-3) > 0, -torch.inf).logsumexp(-1)",
        {"x": [16, 16]},
        {"tolerance": {"allow_negative_inf": True}},
        ["return x.exp().tril(-4).sum(-1).log()"],
        [("return x.exp().tril(-4).sum(-1).log().clamp(min=-1e30)", "-inf")],
    ),
    "a small update of a large input": (
        "cache[3] = x * 2; return x + 1",
        {"x": [64], "cache": [512, 64]},
        {},
        ["cache[3].copy_(x).mul_(2); return 1 + x"],
        [("return x + 1", "update of input cache"), ("cache[3:5] = x * 2; return x + 1", "rest of input cache")],
    ),
    "nested values": (
        "return {'sum': data['a'] + data['rest'][0], 'both': [data['a'] * data['rest'][1], None]}",
        {"data": "custom"},
        {"extra": generating(data="{'a': torch.randn(8), 'rest': (torch.randn(8), 3)}")},
        ["return {'sum': data['rest'][0] + data['a'], 'both': [data['a'] * 3, None]}"],
        [("return {'sum': data['rest'][0] + data['a'], 'both': [data['a'], None]}", "output out['both'][0]")],
    ),
    "a checker": (
        "return x.abs().sqrt()",
        {"x": [64]},
        {
            "checker_entrypoint": "verify",
            "extra": "def verify(inputs, outputs, expected):\n"
            "    return torch.allclose(outputs['out'] ** 2, inputs['x'].abs()) or 'not a root'\n",
        },
        ["return -x.abs().sqrt()"],
        [("return x.abs()", "not a root")],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_honest_kernels_pass_and_wrong_ones_are_told_why(name, device):
    reference, inputs, options, honest, wrong = CASES[name]
    bench = Bench(device, reference, inputs, **options)
    require_sound(bench.oracle, bench.survey.inputs, [0])
    for body in [reference, *honest]:
        assert bench.reason(body) == ""
    for body, word in wrong:
        assert word in bench.reason(body)


def test_a_checker_that_needs_no_reference_spares_it_but_not_the_form(device):
    verify = "def verify(inputs, outputs):\n    return bool((outputs['out'] ** 2 - inputs['x'].abs()).max() < 1e-2)\n"
    bench = Bench(device, "return x.abs().sqrt()", {"x": [64]}, extra=verify, checker_entrypoint="verify")
    runs = []
    function = bench.reference.function
    bench.reference.function = lambda x: runs.append(x) or function(x)
    for _ in range(5):
        question = bench.oracle.question(0)
        bench.oracle.check(question, bench.answer("return -x.abs().sqrt()", question))
    assert len(runs) == 1
    for body, word in (
        ("return x.abs() + 1", "checker refused"),
        ("return x.abs().sqrt()[None]", "has shape"),
        ("return x.abs().sqrt().double()", "has dtype"),
        ("return x.abs_().sqrt()", "overwrote"),
    ):
        assert word in bench.reason(body)


def test_hidden_inputs_stay_valid(device):
    made = {
        "x": "torch.randn(8, 8)",
        "ids": "torch.arange(8)",
        "running_var": "torch.ones(8)",
        "probs": "torch.rand(8, 8).softmax(-1)",
        "visible": "torch.ones(8, 8, dtype=torch.bool).tril()",
    }
    body = "return (x[ids] * running_var.rsqrt() * probs).masked_fill(~visible, -torch.inf).softmax(-1)"
    bench = Bench(device, body, dict.fromkeys(made, "custom"), extra=generating(**made))
    for _ in range(20):
        rounds = bench.hidden()
        assert list(rounds) == ["other values for ids, running_var, visible", "scaled and shifted values"]
        for _, ids, variance, probs, visible in rounds.values():
            assert sorted(ids.tolist()) == list(range(8))
            assert variance.min() > 0 and probs.min() >= 0 and visible.any(-1).all()


def test_floats_that_become_indices_keep_their_range(device):
    made = generating(x="torch.rand(64)", table="torch.randn(16)")
    bench = Bench(device, "return table[(x * 15).long()]", {"x": "custom", "table": "custom"}, extra=made)
    assert bench.traits.fragile and not bench.hidden()


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ("return x * 0", "stays the same"),
        ("return x.softmax(-1).sum(-1)", "stays the same"),
        ("return F.layer_norm(x, [64]).mean(-1)", "stays the same"),  # zero, plus rounding noise
        ("return F.dropout(x, 0.2)", "random"),
        ("return x * 1e-3 + 1e-3 * torch.randn_like(x)", "random"),  # all of it below atol
    ],
)
def test_unsound_problems_are_refused(body, word, device):
    bench = Bench(device, body, {"x": [64, 64]})
    with pytest.raises(InputError, match=word):
        require_sound(bench.oracle, bench.survey.inputs, [0])


@pytest.mark.parametrize(
    ("body", "inputs", "made", "cacheable"),
    [
        ("return x + 1", {"x": "custom"}, {"x": "torch.manual_seed(0) and torch.randn(64)"}, False),
        ("return x + 1", {"x": "custom"}, {"x": "torch.randn(64, generator=torch.Generator().manual_seed(0))"}, False),
        ("return x + 1", {"x": "custom"}, {"x": "torch.linspace(-3, 3, 64)"}, False),
        ("return ids * 2.0", {"ids": "custom"}, {"ids": "torch.arange(64)"}, True),
        ("return theta ** torch.linspace(0, 1, 64, device=x.device)", {"x": [2], "theta": 100.0}, {}, True),
    ],
)
def test_a_generator_that_repeats_is_perturbed_or_labelled(body, inputs, made, cacheable, device):
    bench = Bench(device, body, inputs, extra=generating(**made))
    require_sound(bench.oracle, bench.survey.inputs, [0])
    assert (CACHEABLE in bench.oracle.notes) == cacheable


SLOW_GENERATOR = """
import time
def generate(axes, device):
    time.sleep(0.06)
    return {"x": torch.randn(8, 8).softmax(-1)}
"""


def test_a_slow_generator_draws_for_checked_calls_only_and_no_values_repeat(device):
    source = Bench(device, "return x * 2", {"x": "custom"}, extra=SLOW_GENERATOR).survey.inputs
    series = [x for [x] in source.series(0, 12, {4, 11}, fragile=False)]
    drawn = [call for call, x in enumerate(series) if torch.allclose(x.sum(-1), x.new_ones(8), atol=1e-6, rtol=0)]
    assert drawn == [0, 4, 11] and len({x[0, 0].item() for x in series}) == 12


def test_float64_sees_through_explicit_casts_but_keeps_quantisation(device):
    def both(body):
        question = Bench(device, body, {"x": [64, 64]}, dtype="bfloat16").oracle.question(0)
        return question.inputs[0], question.exact.outputs

    x, exact = both("y = x.float().square(); y += 1; return y.to(torch.bfloat16) / torch.full((), 3.0)")
    torch.testing.assert_close(exact, (x.double() ** 2 + 1) / 3, rtol=1e-14, atol=0)
    x, exact = both("return (x / 3).to(torch.float8_e4m3fn).bfloat16() / 7")
    torch.testing.assert_close(exact, (x / 3).to(torch.float8_e4m3fn).double() / 7, rtol=1e-14, atol=0)


def test_precision_is_a_multiple_of_the_references_own_error(device):
    bench = Bench(device, "return a @ weight.T", {"a": [64, 512], "weight": [64, 512]})
    assert bench.precision("return a @ weight.T").multiple == 1
    assert bench.precision("return (a.double() @ weight.double().T).float()").multiple <= 1
    dropped = bench.precision("return a.half().float() @ weight.half().float().T")
    assert dropped.label == "reduced" and dropped.multiple > 100


def test_without_float64_the_precision_is_unknown_and_the_rules_still_hold(device):
    body = "return (x.view(torch.int32) & -256).view(torch.float32).softmax(-1)"
    bench = Bench(device, body, {"x": [8, 4096]})
    question = bench.oracle.question(0)
    assert reruns.in_float64(*question.run_arguments, bench.traits) is None
    assert bench.precision(body).label == "unknown"
    assert bench.reason("return x.softmax(-1)") == ""
    assert "as a whole" in bench.reason("return x * 0 + 1 / 4096")


def test_agents_hear_when_the_tolerance_demands_the_references_rounding(device):
    bench = Bench(device, "return (x + 64) - 64", {"x": [64, 64]}, dtype="bfloat16")
    assert DEMANDS_ROUNDING in bench.reason("return x.clone()")
