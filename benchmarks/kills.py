"""Kills `kernelarc optimize` at random moments, and checks after each that nothing is lost or left behind.

Usage: python benchmarks/kills.py [KILLS]
"""

import json
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.helpers import json_of, source, write_problem
from tests.support.processes import descendants, recorded, start, wait_until

KILLS_PER_CAMPAIGN = 10
LOCKS = Path("/proc/locks")
REFERENCE = "def run(x, weight):\n    return (x @ weight.T + x).relu()"
START = f"KNOBS = {{'A': {list(range(40))}, 'B': {list(range(40))}}}\n{REFERENCE}"


def left_behind(marker: Path, shared_before: set[Path]) -> list[Path]:
    wait_until(lambda: not descendants(marker), seconds=30)
    held = [path for path in Path("/tmp").glob("kernelarc-*.lock") if f":{path.stat().st_ino} " in LOCKS.read_text()]
    return [*marker.glob("kernelarc-*"), *held, *(set(Path("/dev/shm").iterdir()) - shared_before)]


def main(kills: int) -> None:
    rng = random.Random(0)
    shared = set(Path("/dev/shm").iterdir())
    verdicts = 0
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        problem = write_problem(root / "problem", REFERENCE, {"x": ["n", 64], "weight": [64, 64]}, [{"n": 64}])
        (root / "mine.py").write_text(source(START))
        for kill in range(kills):
            folder = root / f"campaign-{kill // KILLS_PER_CAMPAIGN}"
            command = ["optimize", problem, "--start", root / "mine.py", "--budget", "1h", "--out", folder]
            running, known = start(root / "scratch", *command), len(recorded(folder)) + rng.randrange(5)
            if rng.random() < 0.7:  # in the search; otherwise anywhere in starting up
                wait_until(lambda r=running, f=folder, k=known: len(recorded(f)) > k or r.poll() is not None)
                time.sleep(rng.uniform(0, 0.5))
            else:
                time.sleep(rng.uniform(0, 8))
            before = recorded(folder)
            was_running = running.poll() is None
            running.send_signal(signal.SIGKILL)
            running.communicate()
            assert not (found := left_behind(root / "scratch", shared)), found
            assert recorded(folder)[: len(before)] == before
            print(json.dumps({"kill": kill + 1, "was_running": was_running, "verdicts": len(before)}), flush=True)
            if (kill + 1) % KILLS_PER_CAMPAIGN == 0 or kill + 1 == kills:
                assert json_of(*command)["final"]
                verdicts += len(before)
    print(f"{kills} kills: none of {verdicts} verdicts lost, nothing left behind, and every campaign closed")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50)
