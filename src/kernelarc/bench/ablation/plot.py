"""The ablation as a picture: a panel for each problem, and a row for each arm."""

import io
import random
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from kernelarc.bench.ablation.study import ARMS, FULL_METHOD, AblationReport
from kernelarc.export.writing import write_file

_OURS = "#d9531e"
_OTHERS = "#2f5f98"


def draw(report: AblationReport, path: Path, *, force: bool = False) -> None:
    figure = Figure((2 + 2.4 * len(report.problems), 3.7), layout="constrained")
    [panels] = figure.subplots(1, len(report.problems), sharex=True, sharey=True, squeeze=False)
    never = 1.7 * report.candidates
    rng = random.Random(0)
    for axes, problem in zip(panels, report.problems, strict=True):
        for row, arm in enumerate(problem.arms):
            colour = _OURS if arm.arm == FULL_METHOD else _OTHERS
            found = arm.median
            heights = [row + rng.uniform(-0.28, 0.28) for _ in arm.needed]
            axes.scatter([count or never for count in arm.needed], heights, 7, colour, alpha=0.25, linewidths=0)
            low, middle, high = (never if n > report.candidates else n for n in (found.low, found.value, found.high))
            axes.errorbar(middle, row, xerr=[[middle - low], [high - middle]], fmt="o", color=colour, capsize=3)
        axes.set_title(problem.problem + (" (held out)" if problem.is_held_out else ""), fontsize=10)
        axes.set(xscale="log", xlim=(0.8, 1.4 * never), ylim=(len(ARMS) - 0.5, -0.5))
        ticks = [tick for tick in (1, 3, 10, 30) if tick < report.candidates]
        axes.set_xticks([*ticks, never], [*map(str, ticks), f">{report.candidates}"])
        axes.set_yticks(range(len(ARMS)), list(ARMS))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", alpha=0.25)
    method = f"median of {report.seeds} seeds, with its 95% interval; {report.timings}"
    figure.supxlabel(f"Candidates to come within 2% of the best time\n{method}", fontsize=9.5)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    write_file(path, picture.getvalue(), force=force)
