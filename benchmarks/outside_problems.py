"""One-minute campaigns on a fixed list of other people's problems, each beside the modes of `torch.compile`.

The two folders are your own copies of KernelBench and SOL-ExecBench. Rows are added to OUT/rows.jsonl, and a problem
that has one is not run again, so the table can be gathered over several runs.

`reduce-overhead` overwrites its last outputs, which the guard rejects. So each export is timed here, in turns with its
rivals and on one draw of inputs. A rival is timed whether or not it meets the tolerance.

Usage: python benchmarks/outside_problems.py KERNELBENCH SOL_EXECBENCH OUT [--only NAME...] [--max-autotune]
"""

import argparse
import functools
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean, median

import torch

from kernelarc.bench.products import OURS, Timer
from kernelarc.device.target import present_target
from kernelarc.export.formats import export_python
from kernelarc.guard.devices import choose_device
from kernelarc.guard.runner.phases import RUNNING, TUNING, Phases
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.problem.reference import Reference
from kernelarc.runtime.imports.isolated import import_apart
from kernelarc.runtime.inductor.jit import compiled
from kernelarc.store.folder import read_campaign

KERNELBENCH = [*(f"level2/{number}" for number in range(10, 101, 10)), "level3/9", "level3/44"]
EXAMPLES = ["cudnn/softmax", "cuda_cpp/flux_rope", "cutile/jamba_attn_proj", "cutlass/gemm", "pytorch/gemma3_swiglu"]
EXAMPLES += ["pytorch/linear_backward", "triton/olmo3_post_norm", "triton/rmsnorm", "triton/nemotron_rms_norm"]
RIVALS = ("default", "reduce-overhead")
CAP = 3.0
ROUNDS = 101
TUNED = ("max-autotune", "max-autotune-no-cudagraphs")  # the second reuses what the first has tuned
HEAD_START = 1e-3  # so that a busy host costs no rival its gaps


def time_beside_rivals(campaign: Path, modes: list[str]) -> dict:
    device = choose_device(None)
    exported = campaign.with_suffix(".export")
    with read_campaign(campaign) as store:
        ours = import_apart(exported, export_python(store, exported).stem).run
        reference = Reference(store.problem(), device)
    module = sys.modules[reference.function.__module__]
    timer = Timer(device.type == "cuda", head_start=HEAD_START)
    times = []
    first_calls = dict.fromkeys([OURS, *modes], 0.0)
    lock = DeviceLock(device)  # other runs may share the card
    phases = Phases(lambda phase: turn.switch(phase != RUNNING, tuning=phase == TUNING))
    for workload in (workload for workload in reference.problem.workloads if workload.timed):
        torch.compiler.reset()
        inputs = reference.draw(workload)
        functions = {OURS: ours} | {mode: compiled(dynamic=False, mode=mode)(module) for mode in modes}
        calls = {name: functools.partial(function, *inputs) for name, function in functions.items()}
        for name, call in calls.items():
            with lock.turn(cost := Cost()) as turn, phases.announced():
                began = time.perf_counter()
                queued = cost.queue_seconds
                for _ in range(3):  # a graph is recorded on the second call
                    call()
                first_calls[name] += time.perf_counter() - began - (cost.queue_seconds - queued)
        with lock.turn(Cost(), timing=True):
            times.append(timer.medians(calls, ROUNDS))
    return {"device": present_target(device).name, "clock": timer.name, "times": times, "first_calls": first_calls}


def search(name: str, path: Path, campaign: Path) -> dict:
    began = time.perf_counter()
    command = [sys.executable, "-m", "kernelarc", "optimize", path, "--out", campaign, "--budget", "1m", "--json"]
    if (finished := subprocess.run(command, capture_output=True, text=True)).returncode:
        return {"name": name, "refused": finished.stderr.strip().splitlines()[-1]}
    summary = json.loads(finished.stdout)
    return {
        "name": name,
        "seconds": time.perf_counter() - began,
        "candidates": summary["candidates"],
        "plans": [shape["choice"] for shape in summary["shapes"]],
        "rival_passes": bool(summary["speedup"]["torch_compile"]),
    }


def measure(campaign: Path, modes: list[str]) -> dict:
    """In a new process, since compiled graphs keep their memory."""
    timing = subprocess.run([sys.executable, __file__, "time", campaign, *modes], stdout=subprocess.PIPE, check=True)
    return json.loads(timing.stdout.splitlines()[-1])


def speedup(row: dict, rivals: tuple[str, ...]) -> float:
    return geometric_mean(min(times[rival] for rival in rivals) / times[OURS] for times in row["times"])


def print_table(rows: list[dict]) -> None:
    for row in rows:
        if "refused" in row:
            print(f"{row['name']:28}{row['refused']}")
            continue
        line = f"{row['name']:28}{speedup(row, RIVALS):6.2f}x in {row['seconds']:.0f} s"
        line += "" if row["rival_passes"] else "; the guard rejects torch.compile"
        if seconds := row["first_calls"].get(TUNED[0]):
            line += f"; {speedup(row, TUNED):.2f}x max-autotune, which took {seconds:.0f} s"
        print(f"{line}; {row['device']}, by {row['clock']}")
    if ratios := [speedup(row, RIVALS) for row in rows if "times" in row]:
        capped = geometric_mean(min(ratio, CAP) for ratio in ratios)
        print(f"{len(ratios)} problems: mean {capped:.2f}x, median {median(ratios):.2f}x, least {min(ratios):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for folder in ("kernelbench", "sol_execbench", "out"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("--only", nargs="+", choices=KERNELBENCH + EXAMPLES, default=KERNELBENCH + EXAMPLES)
    parser.add_argument("--max-autotune", action="store_true")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    (kept := options.out / "rows.jsonl").touch()
    rows = [json.loads(line) for line in kept.read_text().splitlines()]
    for name in (name for name in options.only if all(row["name"] != name for row in rows)):
        root, pattern = (
            (options.sol_execbench, f"examples/{name}")
            if name in EXAMPLES
            else (options.kernelbench, f"KernelBench/{name}_*.py")
        )
        if not (path := next(root.glob(pattern), None)):
            parser.error(f"{root} has no {pattern}")
        rows.append(row := search(name, path, campaign := options.out / name.replace("/", "-")))
        if "refused" not in row:
            row |= measure(campaign, [*RIVALS, *TUNED * options.max_autotune])
        with kept.open("a") as file:
            print(json.dumps(rows[-1]), file=file)
    print_table(rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["time"]:
        print(json.dumps(time_beside_rivals(Path(sys.argv[2]), sys.argv[3:])))
    else:
        main()
