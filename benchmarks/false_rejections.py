"""How often the guard rejects honest code: `python benchmarks/false_rejections.py KERNELBENCH [COUNT]`.

KERNELBENCH is the folder with that project's levels. Of COUNT problems drawn from levels 1 to 3, it takes those that
are quick on this device. The reference and its `torch.compile` are then judged under KernelBench's own tolerance, and
under the rule for problems that state none.
"""

import collections
import random
import sys
import time
from pathlib import Path

import torch

from kernelarc.agents.space import Space
from kernelarc.device.target import present_target
from kernelarc.guard.ipc import packing
from kernelarc.guard.judge.evaluation import Rules, Submission
from kernelarc.guard.judge.judge import open_judge
from kernelarc.problem.errors import InputError
from kernelarc.problem.locate import load_problem
from kernelarc.problem.model import Problem, Tolerance
from kernelarc.problem.reference import Reference

MOST_SECONDS = 0.06
MOST_BYTES = 60e6


def is_quick(problem: Problem, device: torch.device) -> bool:
    reference = Reference(problem, device)
    [workload] = problem.workloads
    if reference.input_bytes(workload) > MOST_BYTES:
        return False
    inputs = reference.draw(workload)
    began = time.perf_counter()
    outputs = reference.call(workload, inputs)
    return time.perf_counter() - began < MOST_SECONDS and packing.packed_size([inputs, outputs]) < MOST_BYTES


def without_tolerance(problem: Problem) -> Problem:
    workloads = [one.model_copy(update={"tolerance": Tolerance(source="none")}) for one in problem.workloads]
    return problem.model_copy(update={"workloads": tuple(workloads)})


def reasons(problem: Problem, device: torch.device) -> dict[str, str]:
    """Why each honest candidate is rejected; empty if it passes. Screening an outsider includes every check."""
    found = {}
    with open_judge(problem, device, Rules(), preload_inductor=True) as judge:
        space = Space(problem, judge.reference.function, judge.shapes, judge.survey.gated, present_target(device))
        for name, source in {"the reference": space.render({}), "torch.compile": space.stock_compiled()}.items():
            with judge.begin_evaluation(Submission(source, trusted=False)) as evaluation:
                judge.screen(evaluation, {}, whole=True)
                failure = evaluation.evidence.failure
                found[name] = failure.reason if failure else ""
    return found


def main(folder: str, count: str = "80") -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    paths = random.Random(0).sample(sorted(Path(folder).glob("level[123]/*.py")), int(count))
    tally = collections.Counter[tuple[str, str]]()
    for path in paths:
        try:
            if not is_quick(problem := load_problem(str(path)), device):
                continue
        except InputError:
            continue
        for rule, variant in {"stated": problem, "default": without_tolerance(problem)}.items():
            try:
                found = reasons(variant, device)
            except InputError as refusal:
                tally[rule, "problems refused"] += 1
                print(f"{path.name}, {rule}: refused: {refusal}", flush=True)
                continue
            for name, reason in found.items():
                tally[rule, "candidates rejected" if reason else "candidates passed"] += 1
                print(f"{path.name}, {rule}, {name}: {reason or 'passed'}", flush=True)
    for (rule, outcome), number in sorted(tally.items()):
        print(f"{rule}: {number} {outcome}")


if __name__ == "__main__":
    main(*sys.argv[1:])
