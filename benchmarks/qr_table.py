"""Writes the QR kernels' table from a campaign on `qr`: the knobs of the last recipe that won each shape.

Usage: python benchmarks/qr_table.py CAMPAIGN
"""

import json
import sys
from pathlib import Path

from kernelarc.campaign.summary import current_setup
from kernelarc.families.qr import HOUSEHOLDER_QR
from kernelarc.kernels.qr import table
from kernelarc.kernels.qr.tuning import KNOBS
from kernelarc.store.folder import read_campaign

SOURCE = '''"""Each shape's winning knobs in a campaign on an {device}. Written by benchmarks/qr_table.py."""

from typing import Any

# By batch and size. A knob that is not named has its default.
TABLE: dict[tuple[int, int], dict[str, Any]] = {{
{rows}}}
'''


def main(folder: Path) -> None:
    with read_campaign(folder) as store:
        number = current_setup(store)
        setup = store.setups()[number]
        workloads = store.problem().workloads
        if setup.precision != "strict":
            sys.exit("`ops` must be accurate on every input, so the campaign needs --precision strict")
        attempts = [attempt for attempt in store.attempts(number) if attempt.recipe.keys() == {HOUSEHOLDER_QR.name}]
    winners = {shape: attempt.recipe[HOUSEHOLDER_QR.name] for attempt in attempts for shape in attempt.verdict.won}
    rows = ""
    for shape, knobs in sorted(winners.items()):
        axes = workloads[setup.shapes[shape].workloads[0]].axes
        changed = {name: value for name, value in knobs.items() if value != KNOBS[name][0]}
        rows += f"    {axes['batch'], axes['n']}: {json.dumps(changed)},\n"
    Path(table.__file__).write_text(SOURCE.format(device=setup.device, rows=rows), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
