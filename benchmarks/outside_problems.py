"""One-minute campaigns on a fixed list of other people's problems, each beside the modes of `torch.compile`.

The two folders are your own copies of KernelBench and SOL-ExecBench. Rows are added to OUT/rows.jsonl, and a problem
that has one is not run again, so the table can be gathered over several runs.

`reduce-overhead` overwrites its last outputs, which the guard rejects. So every export is timed again after its
campaign, beside both modes.

Usage: python benchmarks/outside_problems.py KERNELBENCH SOL_EXECBENCH OUT [--only NAME...] [--max-autotune]
"""

import argparse
import json
import time
from pathlib import Path
from statistics import geometric_mean, median

from campaign_runs import Refused, measure, optimize

from kernelarc.bench.products import OURS

KERNELBENCH = [*(f"level2/{number}" for number in range(10, 101, 10)), "level3/9", "level3/44"]
EXAMPLES = ["cudnn/softmax", "cuda_cpp/flux_rope", "cutile/jamba_attn_proj", "cutlass/gemm", "pytorch/gemma3_swiglu"]
EXAMPLES += ["pytorch/linear_backward", "triton/olmo3_post_norm", "triton/rmsnorm", "triton/nemotron_rms_norm"]
RIVALS = ("default", "reduce-overhead")
CAP = 3.0
TUNED = ("max-autotune", "max-autotune-no-cudagraphs")  # the second reuses what the first has tuned


def search(name: str, path: Path, campaign: Path) -> dict:
    began = time.perf_counter()
    try:
        summary = optimize(path, campaign)
    except Refused as cause:
        return {"name": name, "refused": str(cause)}
    return {
        "name": name,
        "seconds": time.perf_counter() - began,
        "candidates": summary["candidates"],
        "plans": [shape["choice"] for shape in summary["shapes"]],
        "rival_passes": bool(summary["speedup"]["torch_compile"]),
    }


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
    main()
