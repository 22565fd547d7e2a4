"""Records anew the times that `kernelarc bench ablation` replays: `python benchmarks/record_ablation.py [NAME...]`."""

import sys

from kernelarc.bench.ablation.problems import SUBJECTS
from kernelarc.bench.ablation.recorder import record
from kernelarc.bench.ablation.recording import FOLDER
from kernelarc.guard.devices import choose_device

if __name__ == "__main__":
    for subject in SUBJECTS:
        if (name := subject.problem.name) in sys.argv[1:] or not sys.argv[1:]:
            recording = record(subject, choose_device("cuda"), print)
            (FOLDER / f"{name}.json").write_text(recording.model_dump_json() + "\n")
