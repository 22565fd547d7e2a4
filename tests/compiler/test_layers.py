"""A repeated layer is written once, with names from its modules, in lines that a reviewer can read."""

import ast
import cProfile
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from kernelarc.compiler.codegen import solution
from kernelarc.compiler.codegen.layout import WIDTH, wrapped
from kernelarc.compiler.codegen.plan import write_plan
from kernelarc.compiler.codegen.signatures import described_source
from kernelarc.compiler.frontend import trace
from kernelarc.compiler.schedule import lifetimes, repetition, segments
from kernelarc.compiler.schedule.statements import statements_of
from kernelarc.device.target import present_target
from kernelarc.runtime.dispatch import gate
from kernelarc.runtime.inductor import aoti
from tests.support.helpers import load

CPU = present_target(torch.device("cpu"))


def traced(function, *inputs):
    program = trace.trace(function, list(inputs), CPU, updates=False, varying=False)
    assert program.graph, program.untraced_because
    return program


def run(source, *inputs):
    scope = {"torch": torch, "F": F, "aten": torch.ops.aten, "compiled": lambda **_: lambda helper: helper}
    exec(wrapped(source), scope)
    return scope["plan"](*inputs)


STEPS = [
    "{a} + {b}",
    "{a} * {b}.sigmoid()",
    "({a} @ weights[f'blocks.{{i}}.dense.weight'].T).tanh()",
    "{a} - weights[f'blocks.{{i // 2}}.dense.weight']",
    "{a} * listed[len(listed) - 1 - i][0]",
    "F.layer_norm({a}, [4]) + weights['blocks.0.dense.weight']",
    "torch.cat({a}.chunk(2)[::-1])",
    "{a}.T.reshape(2, 8).view(4, 4)",
    "{a}.clone().add_({b})",
    "{a} + torch.arange(4, device=x.device)",
    "{a} + kept[i // 3]",
]


@pytest.mark.parametrize("seed", range(30))
def test_random_layers_keep_their_results(seed, monkeypatch):
    monkeypatch.setattr(repetition, "_FEWEST_SAVED", 2)
    monkeypatch.setattr(lifetimes, "_SMALLEST_FREED", 1)
    rng = random.Random(seed)
    names = ["x", "y", "z"]
    body = []
    for _ in range(rng.randint(2, 5)):
        step = rng.choice(STEPS).format(a=rng.choice(names), b=rng.choice(names))
        body.append(f"{rng.choice(['x', 'y', 'y', 'z'])} = {step}")
    body.append(rng.choice(["x = x + y", "kept.append(y)", "kept.append(z); x = x - z"]))
    start = rng.choice(["y = z = x", "y = x.cos(); z = x.sin()", "y = z = x * 2"])
    loop = f"for i in range({rng.randint(3, 6)}):\n        " + "\n        ".join(body)
    defined = {"torch": torch, "F": F}
    ending = "return x * y - z, [one + 1 for one in kept[::2]]"
    exec(f"def model(x, weights, listed):\n    {start}\n    kept = [x + 1, x + 2]\n    {loop}\n    {ending}", defined)
    weights = {f"blocks.{index}.dense.weight": torch.randn(4, 4) for index in range(6)}
    inputs = [torch.randn(4, 4), weights, [[torch.randn(4)] for _ in range(6)]]
    program = traced(defined["model"], *inputs)
    for options, opaque in ((None, ""), ({}, ""), ({}, "matmul cat")):
        program.compile_options = options
        for node in program.nodes:
            node.meta[segments.AS_IT_IS] = node.name.partition("_")[0] in opaque.split()
        source = write_plan("plan", program, ["x", "weights", "listed"]).source
        torch.testing.assert_close(run(source, *inputs), defined["model"](*inputs), rtol=0, atol=0, msg=source)


def encoder(layers):
    def model(x, mask, weights):
        def linear(x, name):
            return F.linear(x, weights[f"{name}.weight"])

        caches = []
        for index in range(layers):
            name = f"text_model.encoder.layers.{index}"
            q, k, v = (linear(x, f"{name}.self_attn.{part}Proj").view(1, 4, 2, 4).transpose(1, 2) for part in "qkv")
            attended = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(1, 4, 8)
            x = F.layer_norm(x + linear(attended, f"{name}.mlp.down"), [8], weights[f"{name}.norm.weight"])
            caches.append(k * 2)
        return x, caches

    shapes = {"self_attn.qProj": [8, 8], "self_attn.kProj": [8, 8], "self_attn.vProj": [8, 8], "mlp.down": [8, 8]}
    weights = {
        f"text_model.encoder.layers.{index}.{name}.weight": torch.randn(shape)
        for index in range(layers)
        for name, shape in (shapes | {"norm": [8]}).items()
    }
    return model, [torch.randn(1, 4, 8), torch.randn(4, 4), weights]


def candidate_for(model, inputs, options):
    program = traced(model, *inputs)
    program.compile_options = options
    parameters = ["x", "mask", "weights"]
    plan = write_plan("plan_0", program, parameters)
    route = solution.Route("plan_0", "a long label " * 20, gate.signature(*inputs), plan)
    return solution.assemble([route], "run = None", parameters, range(3))


@pytest.mark.parametrize("options", [None, {}])
def test_a_deep_model_reads_like_a_shallow_one(options, tmp_path):
    model, inputs = encoder(12)
    candidate = candidate_for(model, inputs, options)
    source = candidate.files["solution.py"]
    shallow = candidate_for(*encoder(4), options).files["solution.py"]
    assert source.count("scaled_dot_product_attention(") == 1
    assert len(source.splitlines()) <= len(shallow.splitlines()) + 8
    assert "k_proj = " in source
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(load(candidate, tmp_path).run(*inputs), model(*inputs))
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=B,E,F,I,W", f"--line-length={WIDTH}", "-"]
    done = subprocess.run(check, input=source, text=True, capture_output=True)
    assert not done.returncode, done.stdout


def test_layers_are_found_in_linear_time():
    def work(layers):
        graph = torch.fx.Graph()
        x = graph.placeholder("x")
        for step in range(layers * 12):  # with short repeats inside each layer
            x = graph.call_function(torch.ops.aten.add.Tensor, (x, step % 12 // 5))
        graph.output(x)
        statements = statements_of(list(graph.nodes)[1:], [], writes=False)
        with cProfile.Profile() as profile:
            loop, _ = repetition.with_loops(statements, CPU.device)
        assert loop.count == layers
        return sum(entry.callcount for entry in profile.getstats())

    assert work(120) < 4.2 * work(30)


def test_a_library_is_keyed_by_the_layer_that_its_function_calls(tmp_path):
    sources = []
    for operator in ("sin", "cos"):
        text = f"def layer(x):\n    return x.{operator}()\n\n\ndef run(x):\n    return layer(x)\n"
        sources.append(aoti._sources(load(solution.Candidate(files={"solution.py": text}), tmp_path).run))
    assert sources[0] != sources[1]


@pytest.mark.parametrize(
    "keys",
    [
        ["a.0.w", "a.1.w", "a.3.w", "a.4.w", "b.5.w", "b.05.w", "a.'.w"],
        ["0.w", "0.b", "1.w", "1.b", "2.w"],
        ["a.0.b.0.w", "a.0.b.1.w", "a.1.b.0.w", "a.1.b.1.w", "{a}.2.w", "{a}.3.w"],
    ],
)
def test_a_gate_expects_the_weights_that_were_described(keys):
    described = gate.describe({key: torch.empty(1 + key.startswith("a.4")) for key in keys})
    assert eval(described_source(described)) == described


LONG = ", ".join(f"value_{number}" for number in range(40))


@pytest.mark.parametrize(
    "source",
    [
        f"{LONG} = function({LONG})",
        f"def function({LONG}):\n    del {LONG}\n    return {LONG}",
        f"x = {LONG.replace(',', ' +')}",
        f"x = f((lambda {LONG}: 1), ({LONG.replace(',', ' *')}), y[{LONG}])",
        f"x = f(value for value in [{LONG}])",
        f"x = {{'key': {'é, (' * 90!r}, f'{{a}} [': [{LONG}]}}",
        f"x = [\n    ({LONG}),\n]\nif f({LONG}):\n    # {LONG}\n    pass",
    ],
)
def test_breaking_lines_keeps_the_program(source):
    def meaning(text):
        return ast.dump(ast.parse(text.replace(f"del {LONG}", f"del ({LONG})")))

    assert max(map(len, wrapped(source).split("\n"))) <= WIDTH
    assert meaning(wrapped(source)) == meaning(source)


def test_a_string_of_several_lines_is_left_alone():
    source = f'x = """\nf({LONG})\n"""\n'
    assert wrapped(source) == source
