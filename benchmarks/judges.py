"""Verdicts a minute with one judge and with four, on a real Ray cluster with a stand-in for each device.

The stand-in only waits: a candidate sleeps, and each node has a device lock of its own. No GPU is used.
Usage: python benchmarks/judges.py
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.cluster import ADDRESS, Cluster, isolated_cluster
from tests.support.helpers import COMMAND, sleepy, source, write_problem

JUDGES = 4
SETTINGS = 160
REFERENCE = sleepy(200, "x * 2 if x[0] > -99 else x") + "run = torch.compiler.disable(run)"
# Every setting is slower than the declared one, so both runs judge the same number, and in the same way.
START = f"KNOBS = {{'TICKS': {[150, *(180 + step / 4 for step in range(SETTINGS))]}}}\nTICKS = 150\n{sleepy('TICKS')}"


def verdicts_a_minute(cluster: Cluster, root: Path, judges: int) -> float:
    folder = root / f"campaign-{judges}"
    ray = ["--ray", ADDRESS] if judges > 1 else []
    options = ["--start", root / "mine.py", "--out", folder, "--device", "cpu", "--budget", "30m", "--json", *ray]
    options += ["--strategies", root / "strategies"]
    command = [*cluster.prefix, *COMMAND, "optimize", root / "problem", *options]
    summary = json.loads(subprocess.run(command, env=cluster.environment, stdout=subprocess.PIPE, check=True).stdout)
    log = summary["log"]
    began = max(event["seconds"] for event in log if event["agent"] == "baseline" or event["text"].endswith("joins"))
    seconds = max(event["seconds"] for event in log if event["kind"] == "plateau") - began
    print(f"{judges}: {summary['candidates']} verdicts in {seconds:.1f} s, by judge {list(summary['judges'].values())}")
    return 60 * summary["candidates"] / seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as name, isolated_cluster() as cluster:
        write_problem((root := Path(name)) / "problem", REFERENCE, {"x": [8]})
        (root / "strategies").mkdir()
        (root / "strategies/tuner.toml").write_text(f"patience = {SETTINGS}")
        (root / "mine.py").write_text(source(START))
        cluster.add_nodes({}, *({"KERNELARC_CPU_LOCK": f"node{node}"} for node in range(1, JUDGES)))
        one, many = (verdicts_a_minute(cluster, root, judges) for judges in (1, JUDGES))
    print(f"waiting stand-ins: {one:.1f} verdicts a minute with one judge, {many:.1f} with {JUDGES}: {many / one:.2f}x")


if __name__ == "__main__":
    main()
