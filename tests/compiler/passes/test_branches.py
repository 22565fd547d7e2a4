"""Plans that keep the reference's bits: branches of a CUDA graph, and fusion that leaves sums alone."""

import random
import re
import textwrap

import pytest
import torch
from cuda.bindings import driver

from kernelarc.compiler.schedule.dependencies import branches_of
from kernelarc.device.target import described_target
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.reference import clone
from kernelarc.runtime.cuda.streams import Branches
from tests.support.helpers import load, problem, space_of

BRANCHED = {"cuda_graph": {}, "branches": {}}
CALLS = [
    "{} @ {} / 8",
    "({} + {}).tanh()",
    "{}.T",
    "{}.T.reshape(-1).reshape(64, 64)",  # it copies, or not
    "{}.softmax(0)",
    "{}.mul_(0.5)",
    "F.batch_norm({}, statistics[0], statistics[1], training=True) + statistics[0]",
]
SQUARES = {"v0": [64, 64], "v1": [64, 64], "statistics": [2, 64]}


def space_for(body, inputs, device, **options):
    written = problem(f"def run({', '.join(inputs)}):\n{textwrap.indent(body, '    ')}", inputs, **options)
    return space_of(written, device, None if device.type == "cuda" else described_target(90))


def random_body(rng):
    lines = [
        f"v{count} = {rng.choice(CALLS).format(*(f'v{rng.randrange(count)}' for _ in 'ab'))}" for count in range(2, 16)
    ]
    return "\n".join([*lines, f"return torch.stack([{', '.join(f'v{count}' for count in range(16))}])"])


def shuffled(source, rng):
    """Its branches one after another, in an order that the device may choose."""
    head, block, tail = re.split(r"(?ms)^    with Branches\(\) as branches:\n(.*?)(?=^    return)", source)
    found = re.findall(r"(?s) +branches\.begin\((\d+)(?:, after=\[(.*?)\])?\)\n(.*?)(?= +branches\.begin|\Z)", block)
    waiting = {number: (set(re.findall(r"\d+", after)), lines) for number, after, lines in found}
    order = []
    while waiting:
        ready = [number for number, (after, _) in waiting.items() if not after & waiting.keys()]
        order.append(waiting.pop(rng.choice([ready[-1], rng.choice(ready)]))[1])
    return re.sub("@graphed.*", "", head) + "    if True:\n" + "".join(order) + tail


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_the_branches_gives_the_same_bits(seed, device, tmp_path):
    rng = random.Random(seed)
    reference, space = space_for(random_body(rng), SQUARES, device)
    rendered = space.render(BRANCHED)
    plans = [rendered] if device.type == "cuda" else []
    for _ in range(6):
        plans.append(Candidate(files=rendered.files | {"solution.py": shuffled(rendered.files["solution.py"], rng)}))
    for plan in plans:
        module = load(plan, tmp_path)
        workload = reference.problem.workloads[0]
        for _ in range(2):
            mine = clone(inputs := reference.draw(workload))
            torch.testing.assert_close((module.plan_0(*mine), mine), reference.run(workload, inputs), rtol=0, atol=0)


def test_a_long_chain_of_updates_is_no_burden():
    nodes = [(graph := torch.fx.Graph()).placeholder("x")]
    for _ in range(1500):
        nodes.append(graph.call_function(torch.ops.aten.neg_.default, (nodes[-1],)))
    nodes.append(graph.call_function(torch.ops.aten.neg.default, (graph.placeholder("y"),)))
    assert branches_of([[node] for node in nodes[1:]]) == [(0, []), (1500, [])]


def test_a_chain_has_no_branches(device):
    assert "branches" not in space_for("return (v0 @ v1.T).relu() @ v1.T", SQUARES, device)[1].knobs


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "roots"), [(3, 3), (9, 6)])
def test_branches_start_side_by_side_as_far_as_there_are_lanes(count, roots):
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    rows = torch.zeros(count, 8, device="cuda")
    with torch.cuda.graph(graph), Branches() as branches:
        for number in range(count):
            branches.begin(number)
            rows[number].add_(number)
        branches.begin(count, after=range(count))
        total = rows.sum()
    graph.replay()
    assert driver.cuGraphGetRootNodes(driver.CUgraph(graph.raw_cuda_graph()))[2] == roots
    assert total == 8 * sum(range(count))


LAYER = """x = v0.float()
x = (x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(v0.dtype) * statistics[0]
return v0 + ((x @ v1).relu() * (x @ v1.T) / 3).softmax(-1) @ v1"""


def test_exact_fusion_compiles_no_sum_and_keeps_the_bits(device, tmp_path):
    reference, space = space_for(LAYER, SQUARES, device, dtype="bfloat16")
    rendered = space.render({"exact_fusion": {}} | (BRANCHED if device.type == "cuda" else {}))
    compiled, _, rest = rendered.files["solution.py"].partition("def plan_0(")
    assert not any(call in rest for call in ("rsqrt", "relu"))
    assert all(call in rest and call not in compiled for call in (".mean(", ".softmax(", " @ "))
    if device.type == "cuda":
        inputs = reference.draw(reference.problem.workloads[0])
        assert torch.equal(load(rendered, tmp_path).plan_0(*inputs), reference.function(*inputs))
