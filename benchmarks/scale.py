"""What one more candidate costs a campaign that already holds 1,000, and one that holds 10,000.

The stored candidates are a replay: copies of one real attempt under other knob values. All that is timed is real.

Usage: python benchmarks/scale.py
"""

import contextlib
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kernelarc.agents.declared import with_knobs
from kernelarc.campaign import run
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.settings import Settings
from kernelarc.store.folder import Store
from kernelarc.store.records import Event

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.helpers import json_of, source, write_problem

SIZES = (1_000, 10_000)
MORE = 30
RUNS = 7
REFERENCE = "def run(x):\n    return x.neg()"
# Slower than the reference, so that every candidate costs the same: one screening.
KNOBS = dict.fromkeys("ABC", tuple(range(200)))  # so many settings that 10,000 do not crowd them
START = f"KNOBS = {KNOBS}\ndef run(x):\n    return -(-x.neg().clone())"


def pad(folder: Path, size: int) -> None:
    with contextlib.closing(Store(folder)) as store:
        records = list(zip(store.attempts(1), store.conclusions(1), strict=True))
        attempt, conclusion = next(pair for pair in reversed(records) if pair[0].agent == "tuner")
        start = store.candidate(store.setting("start"))
        baselines = sum(not said for _, said in records)
        for number in range(len(records), size + baselines):
            recipe = {"start": {name: random.Random(f"{name}{number}").choice(KNOBS[name]) for name in KNOBS}}
            candidate = with_knobs(start, recipe["start"])
            changes = {"recipe": recipe}
            # The last counts as a win, or the tuner would be on a plateau.
            won = {0: 1e-6} if number == size + baselines - 1 else {}
            verdict = attempt.verdict.model_copy(update={"won": won})
            copy = attempt.model_copy(
                update=changes | {"number": number, "candidate": candidate.id, "verdict": verdict}
            )
            store.add_attempt(1, copy, candidate, conclusion.model_copy(update=changes | {"attempt": number}))


class Stopwatch:
    def watch(self, ledger: Ledger, meter: object) -> None:
        self.ledger = ledger

    def announce(self, event: Event) -> None:
        if event.text.startswith("resuming"):
            self.began = time.perf_counter()
            self.before = self.ledger.attempts
        elif event.text.startswith("stopped at"):
            seconds = (time.perf_counter() - self.began) / (self.ledger.attempts - self.before)
            peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
            print(json.dumps({"ms per candidate": 1e3 * seconds, "peak MB": peak}))


def resume(folder: Path, size: int) -> None:
    with contextlib.closing(Store(folder)) as store:
        problem = store.problem()
    run.optimize(problem, folder, Settings(3600, size + MORE, device="cpu"), Stopwatch(), time.monotonic())


def measure(folder: Path, size: int) -> dict[str, float]:
    copy = shutil.copytree(folder, folder.with_name("copy"), dirs_exist_ok=True)
    found = json.loads(subprocess.check_output([sys.executable, __file__, copy, str(size)]))
    began = time.perf_counter()
    assert json_of("status", copy)["candidates"] == size + MORE
    return found | {"status, s": time.perf_counter() - began}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "mine.py").write_text(source(START))
        problem = write_problem(root / "problem", REFERENCE, {"x": [4096]})
        json_of(
            "optimize",
            problem,
            "--start",
            root / "mine.py",
            "--device",
            "cpu",
            "--out",
            root / "real",
            "--candidates",
            6,
        )
        for size in SIZES:
            pad(shutil.copytree(root / "real", root / str(size)), size)
        runs = [{size: measure(root / str(size), size) for size in SIZES} for _ in range(RUNS)]
    for size in SIZES:
        medians = {key: round(statistics.median(one[size][key] for one in runs), 2) for key in runs[0][size]}
        print(f"{size} stored: {medians}")


if __name__ == "__main__":
    resume(Path(sys.argv[1]), int(sys.argv[2])) if len(sys.argv) > 1 else main()
