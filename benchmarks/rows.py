"""Row kernels beside a copy of their bytes, in device time with a cold L2, on a Hopper GPU.

With LIST and ROOT, as `problem_set.py` takes them, it times one family's problems in place of its own five passes.
Each runs at its median workload, or with `--all` at every one.

Usage: python benchmarks/rows.py [--compile]                 with Inductor too, which takes a minute longer
       python benchmarks/rows.py LIST ROOT [--family NAME] [--all] [--compile]
"""

import argparse
import csv
import functools
import operator
from pathlib import Path

import torch
import torch.nn.functional as F
from problem_set import median_workload
from torch.utils._pytree import tree_leaves

from kernelarc.bench.products import Timer, require_hopper
from kernelarc.compiler.frontend.trace import trace
from kernelarc.compiler.interpreter import run
from kernelarc.device.target import present_target
from kernelarc.families.row_kernels import ROW_KERNELS
from kernelarc.problem.locate import load_problem
from kernelarc.problem.reference import Reference

DEVICE = torch.device("cuda", 0)
ROUNDS = 9
HEAD_START = 2e-3  # the graph is interpreted, which takes the host a while


def residual_norm(x, residual, weight):
    return F.rms_norm(x + residual, weight.shape, weight, 1e-6)


def norm_gradients(gradient, x, weight):
    scale = x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
    normalised = x * scale
    inner = gradient.float() * weight
    of_x = (inner - normalised * (inner * normalised).mean(-1, keepdim=True)) * scale
    return of_x.to(x.dtype), (gradient * normalised).sum(0)


def softmax_gradient(gradient, weights):
    return weights * (gradient - (gradient * weights).sum(-1, keepdim=True))


def gelu_gradients(gradient, x):
    of_x = torch.ops.aten.gelu_backward(gradient, x)
    return of_x, of_x.sum(0)


CASES = {
    "residual and RMS norm": (residual_norm, torch.bfloat16, (4096, 8192), (4096, 8192), (8192,)),
    "RMS norm's gradients": (norm_gradients, torch.bfloat16, (8192, 4096), (8192, 4096), (4096,)),
    "softmax's gradient, odd rows": (softmax_gradient, torch.float32, (32768, 541), (32768, 541)),
    "a vocabulary's softmax": (lambda x: x.softmax(-1), torch.float32, (256, 128256)),
    "GELU's and its bias's gradients": (gelu_gradients, torch.float32, (8192, 2048), (8192, 2048)),
}


def own_cases():
    for name, (function, dtype, *shapes) in CASES.items():
        yield name, function, [torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes]


def listed_cases(entries, root, takes_all):
    for entry in entries:
        problem = load_problem(str(root / entry["folder"]))
        reference = Reference(problem, DEVICE)
        for workload in problem.workloads if takes_all else [problem.workloads[median_workload(problem)]]:
            yield f"{entry['problem']}, {workload.label}", reference.function, reference.draw(workload)


def row(timer, function, inputs, compiles):
    program = trace(function, inputs, present_target(DEVICE), updates=False, varying=False)
    ROW_KERNELS.apply(program, {})
    results = run(program, *inputs)
    torch.testing.assert_close(tree_leaves(results), tree_leaves(function(*inputs)), rtol=2e-2, atol=2e-2)
    moved = sum(leaf.nbytes for leaf in tree_leaves([inputs, results]) if torch.is_tensor(leaf))
    half = torch.ones(moved // 8, device=DEVICE)
    calls = [functools.partial(run, program, *inputs), functools.partial(operator.neg, half)]
    if compiles:
        torch.compiler.reset()
        calls.append(functools.partial(torch.compile(function, dynamic=False), *inputs))
    ours, *others = timer.medians(dict(enumerate(calls)), ROUNDS).values()
    return [f"{moved / 1e6:.1f}", f"{ours * 1e6:.1f}", *(f"{ours / other:.2f}" for other in others)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("list", type=Path, nargs="?")
    parser.add_argument("root", type=Path, nargs="?")
    parser.add_argument("--family", default="norm and pointwise")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--compile", action="store_true")
    given = parser.parse_args()
    cases = own_cases()
    if given.list:
        if not given.root:
            parser.error("LIST needs ROOT")
        entries = csv.DictReader(given.list.read_text().splitlines(), delimiter="\t")
        if not (wanted := [entry for entry in entries if entry["family"] == given.family]):
            parser.error(f"{given.list} has no family {given.family}")
        cases = listed_cases(wanted, given.root, given.all)
    require_hopper(DEVICE)
    timer = Timer(head_start=HEAD_START)
    heads = [torch.cuda.get_device_name(), "MB", "us", "time over a copy's"]
    if given.compile:
        heads.append("over Inductor's")
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    for name, function, inputs in cases:
        print("|", " | ".join([name, *row(timer, function, inputs, given.compile)]), "|", flush=True)


if __name__ == "__main__":
    main()
