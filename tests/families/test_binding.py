"""Families that are bound by signature. Without a GPU, the guard's own rules judge kernels in the interpreter."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch

from kernelarc.agents.sources import binding_in
from kernelarc.bench import families
from kernelarc.compiler.patterns.binding import BINDING
from kernelarc.device.target import described_target
from kernelarc.guard.correctness.compare import Results
from kernelarc.guard.correctness.oracle import Oracle
from kernelarc.guard.fault import Fault
from kernelarc.guard.survey import take_survey
from kernelarc.guard.tools.process import find_tool
from kernelarc.problem.locate import BUNDLED, load_problem
from kernelarc.problem.reference import Reference, clone
from tests.agents.test_agents import Script
from tests.cli.test_cli import COMPILING
from tests.support.helpers import json_of, kernelarc, load, problem, source, space_of, write_problem
from tests.support.looping_references import FAMILIES, LOOK_ALIKES, looping_problem

CPU = torch.device("cpu")
AGENT = "tile-size"
SMALL = {
    "paged-prefill": {"requests": 3, "queries": 12, "keys": 12, "heads": 4, "kv_heads": 2, "size": 16},
    "nvfp4-attention": {"batch": 1, "seq": 32, "heads": 2, "kv_heads": 1, "size": 32},
    "moe-backward": {"tokens": 20, "experts": 3, "choices": 2, "hidden": 64, "inner": 32},
}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """At these sizes, one weight that is quantised otherwise is more than a tolerance forgives."""
    monkeypatch.setattr("kernelarc.guard.correctness.inputs.reseed", lambda device: None)
    torch.manual_seed(0)


@pytest.fixture
def long_loops(monkeypatch):
    """As at real sizes, a loop over heads is not unrolled, which would take seconds."""
    monkeypatch.setattr("kernelarc.compiler.frontend.trace.MAX_NODES", 20)


def small_folder(name, folder, **axes):
    """A bundled problem with one small workload."""
    first = (BUNDLED / name / "workload.jsonl").read_text().splitlines()[0]
    folder.mkdir(exist_ok=True)
    for file in ("definition.json", "reference.py"):
        (folder / file).write_text((BUNDLED / name / file).read_text())
    (folder / "workload.jsonl").write_text(json.dumps(json.loads(first) | {"axes": SMALL[name] | axes}))
    return folder


def search(posed, device, folder, turns):
    """The binding of each of the agent's proposals, and whether it is right. Then it gets a made-up time."""
    reference, space = space_of(posed, device, None if device.type == "cuda" else described_target(90))
    survey = take_survey(reference)
    script = Script(folder / "campaign", space)
    verdicts = []
    oracle = Oracle(reference, survey.inputs, [seen.traits for seen in survey.observations])

    def is_right(candidate):
        module = load(candidate, folder)
        question = oracle.question(0)
        outputs = module.run(*(inputs := clone(question.inputs)))
        assert module.signature(*inputs) in module.PLANS and type(outputs) is type(question.expected.outputs)
        try:
            oracle.check(question, Results(outputs, inputs))
        except Fault:
            return False
        return True

    for _ in range(turns):
        for proposal in script.agents[AGENT].propose(script.lines[AGENT], script.view(AGENT)):
            if binding := binding_in(proposal.recipe):  # other knobs are the business of the kernels' own tests
                verdicts.append((binding[1], (binding[1], True) in verdicts or is_right(proposal.candidate)))
            script.record(AGENT, proposal.recipe, 0.5 if binding and verdicts[-1][1] else None, "INCORRECT_NUMERICAL")
    return verdicts


@pytest.mark.parametrize("name", SMALL)
def test_the_first_guess_binds_each_bundled_problem(name, kernel_device, tmp_path):
    [(_, is_right)] = search(load_problem(str(small_folder(name, tmp_path))), kernel_device, tmp_path, turns=1)
    assert is_right


@pytest.mark.parametrize(
    ("family", "binding"),
    [
        ("paged_prefill", "6 2 1 7 4 0 3 5 -> 1 0 heads first ln"),
        ("nvfp4_attention", "2 4 1 0 3 -> 1 0 per head reciprocal"),
        ("moe_backward", "5 3 6 4 2 0 1 -> 2 4 3 1 0 transposed"),
    ],
)
def test_a_reference_in_another_style_is_bound_and_then_only_that_binding_is_tuned(
    family, binding, kernel_device, tmp_path, long_loops
):
    verdicts = search(looping_problem(family, 32), kernel_device, tmp_path, turns=4)
    wrong = [text for text, is_right in verdicts if not is_right]
    assert {text for text, is_right in verdicts if is_right} == {binding} and binding not in wrong
    assert len(set(wrong)) == len(wrong) and len(verdicts) - len(wrong) > 1


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_turned_down_after_at_most_one_try_of_each_binding(name, kernel_device, tmp_path, long_loops):
    family, *edit = LOOK_ALIKES[name]
    size = {"GELU": 16, "sliding window": 64}.get(name, 32)  # each request fits in the window, but all keys do not
    verdicts = search(looping_problem(family, size, edit), kernel_device, tmp_path, 4)
    assert not any(is_right for _, is_right in verdicts)
    assert len(set(verdicts)) == len(verdicts)
    assert bool(verdicts) == (name in ("mask before the scale", "GELU"))  # the others never reach the guard


@pytest.mark.parametrize("change", ["", "logits[:, :-50] = -math.inf; "])  # a window that the workload never fills
def test_a_paged_reference_that_runs_only_at_its_own_sizes_is_tried_at_those(change):
    posed = looping_problem("paged_prefill", 48, ("log_sum[row] = ", f"assert len(x) == 96; {change}log_sum[row] = "))
    bindings = space_of(posed, CPU, described_target(90))[1].knobs.get("paged_prefill", {}).get(BINDING, [])
    assert ("6 2 1 7 4 0 3 5 -> 1 0 heads first ln" in bindings) == (not change)


@pytest.mark.parametrize(("numerator", "division"), [("2688", " reciprocal"), ("torch.tensor(2688.0)", "")])
def test_the_reference_s_own_way_to_divide_is_tried_first(numerator, division, long_loops):
    posed = looping_problem("nvfp4_attention", 32, ("g = 2688", f"g = {numerator}"))
    _, space = space_of(posed, CPU, described_target(90))
    assert space.priors["nvfp4_attention"][0][BINDING] == f"2 4 1 0 3 -> 1 0 per head{division}"


@pytest.mark.parametrize("factor", ["a_factor * b_factor", "(a_factor * b_factor).bfloat16()"])
def test_the_reference_s_own_rounding_of_the_factor_is_found_on_its_device(factor, device, long_loops):
    posed = looping_problem("nvfp4_attention", 32, ("sums.float() * a_factor * b_factor", f"sums * ({factor})"))
    target = dataclasses.replace(described_target(90), device=device)
    first, *others = space_of(posed, device, target)[1].knobs["nvfp4_attention"][BINDING]
    is_rounded = device.type == "cuda" or "bfloat16" in factor
    assert first == "2 4 1 0 3 -> 1 0 per head reciprocal" + (" bf16 factor" if is_rounded else "")
    assert bool(others) != target.is_present


def test_strict_precision_keeps_tf32_out_and_only_blackwell_is_offered_fp4_cores(long_loops):
    for strict, precisions in [(False, {"fp32", "tf32"}), (True, {"fp32"})]:
        _, space = space_of(looping_problem("moe_backward", 8), CPU, described_target(90), strict=strict)
        priors = space.priors["moe_backward"]
        assert {prior["precision"] for prior in priors} == precisions == set(space.knobs["moe_backward"]["precision"])
        assert space.loses_precision({"moe_backward": priors[-1]}) != strict
    for card in (90, 100):
        priors = space_of(looping_problem("nvfp4_attention", 32), CPU, described_target(card))[1].priors
        assert not priors["nvfp4_attention"][0]["native"]
        assert any(prior["native"] for prior in priors["nvfp4_attention"]) == (card == 100)


def test_a_long_loop_is_given_up_before_it_is_traced(long_loops):
    counted = "def run(x):\n    for run.step in range(600):\n        x = x + 1\n    return x"
    reference, space = space_of(problem(counted, {"x": [2]}), CPU)
    assert space.programs[0].untraced_because.startswith("it makes more than")
    assert reference.function.step == 20


def test_each_family_compiles_for_hopper(tmp_path):
    folders = [small_folder(name, tmp_path / name) for name in SMALL]
    inputs = {"x": [2, 3, 9, 9], "w": [8, 3, 3, 3]}  # so few channels get FP32 accuracy, from three products a tile
    folders.append(write_problem(tmp_path / "convolution", "def run(x, w):\n    return F.conv2d(x, w)", inputs))
    lines = kernelarc("inspect", *folders, "--arch", "sm_90", "--json", cold=True, env=COMPILING).stdout.splitlines()
    for name, line in zip([*SMALL, "triton_convolution"], lines, strict=True):
        [own] = [move for move in json.loads(line)["moves"] if move["move"] == name.replace("-", "_")]
        assert own["state"] == "applies" and own["detail"].endswith("compiled for sm_90"), own


def test_the_native_path_compiles_to_blackwell_s_fp4_instruction():
    script = """
        from kernelarc.device.offline_triton import compile_only
        from kernelarc.kernels.attention import nvfp4
        x = torch.empty(1, 1, 64, 64, dtype=torch.bfloat16)
        with compile_only(100) as kernels:
            nvfp4.attention(x, x, x, x, config=nvfp4.Config(128, 64, 2, native=True))
        print([".target sm_100a" in k.asm["ptx"] and "kind::mxf4nvf4" in k.asm["ptx"] for k in kernels])
    """
    finished = subprocess.run([sys.executable, "-c", source(script)], env=COMPILING, capture_output=True, text=True)
    assert finished.stdout == "[False, False, True, True]\n", finished.stderr


@pytest.mark.parametrize(("ragged", "rival"), [(0, "dense cuDNN"), (1, "writing the outputs")])
def test_the_benchmark_s_rivals_do_the_same_work(ragged, rival, device, tmp_path):
    reference = Reference(load_problem(str(small_folder("paged-prefill", tmp_path, ragged=ragged))), device)
    [workload] = reference.problem.workloads
    [case] = families.measure_beside_rivals(reference, reference.function, 1)
    assert list(case.seconds) == ["ours", rival]
    expected = reference.function(*(inputs := reference.draw(workload)))
    result = families._dense_attention(reference, workload, inputs)[rival]()
    if ragged:
        assert result.nbytes == sum(output.nbytes for output in expected)
    else:
        torch.testing.assert_close(result.transpose(1, 2).flatten(0, 1), expected[0], atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_campaign_keeps_the_bound_kernel(family, tmp_path, monkeypatch):
    text, inputs, outputs, workload = FAMILIES[family]
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # Inductor would take most of the time
    folder = write_problem(tmp_path / "problem", text, inputs, [workload | {"n": 128}], outputs)
    summary = json_of("optimize", folder, "--out", tmp_path / "campaign", "--target", "3", "--sanitize")
    assert summary["speedup"]["eager"] > 2 and summary["sanitized"] == bool(find_tool("compute-sanitizer"))
    assert kernelarc("export", tmp_path / "campaign", "--format", "python", "-o", tmp_path / "fast").returncode == 0
    assert f"{family}({BINDING}=" in (tmp_path / "fast/solution.py").read_text()
