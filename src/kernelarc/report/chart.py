"""Best time against candidates, as inline SVG. Agents' names stay out of it: the page has the legend."""

import io
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from kernelarc.campaign.wording import TITLES, duration
from kernelarc.report.history import History, Point

_COLOURS = ("#2f7ed8", "#e07b00", "#1a9e77", "#c2509d", "#8a6fdf", "#d6453d", "#1aa3b8", "#9a8c1e")
_INK = "#010203"  # becomes the page's own text colour, light or dark
_STYLE: Any = {"svg.fonttype": "none", "font.size": 9.5, "font.family": "sans-serif"}
_STYLE |= dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK)
_MOST_DOTS = 500  # as elements; more become one picture
_SLOWEST_SHOWN = 2.0  # times the slowest baseline
_NEAR_ROOFLINE = 5.0  # under the best time
_LABEL_HEIGHT = 0.06  # of the axes


def colours(agents: Iterable[str]) -> dict[str, str]:
    return dict(zip(agents, itertools.cycle(_COLOURS), strict=False))


def draw(history: History, width: float, height: float) -> str:
    """The size is in inches."""
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": str(width)}):
        axes = (figure := Figure((width, height), layout="constrained")).subplots()
        levels = {TITLES[name]: seconds for name, seconds in history.levels.items()}
        if history.roofline * _NEAR_ROOFLINE > history.overall[-1].seconds:
            levels["roofline"] = history.roofline
        _frame(axes, history, list(levels.values()), ticks=int(width))
        _draw_levels(axes, levels)
        _draw_courses(axes, history)
        figure.savefig(written := io.StringIO(), format="svg", dpi=150, transparent=True, metadata={"Date": None})
    svg = written.getvalue()
    return svg[svg.index("<svg") :].replace(_INK, "currentColor")


def _frame(axes: Axes, history: History, levels: list[float], ticks: int) -> None:
    best = [point.seconds for course in history.courses.values() for point in course.best]
    tried = [point.seconds for course in history.courses.values() for point in course.tried]
    low = min(*levels, *best, *(point.seconds for point in history.overall))
    high = min(max(*levels, *best, *tried, low), _SLOWEST_SHOWN * max(levels))
    room = (high / low) ** 0.06 * 1.01
    last = max(history.standings.candidates, 1)
    axes.set(yscale="log", ylim=(low / room, high * room), xlim=(0, last * 1.02), xlabel="candidates judged")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 6 * low else MaxNLocator(6))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: duration(seconds)))
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color=_INK, alpha=0.08)


def _draw_levels(axes: Axes, levels: dict[str, float]) -> None:
    """Each label moves up until it is clear of the one below."""
    height = -1.0
    for title, seconds in sorted(levels.items(), key=lambda level: level[1]):
        axes.axhline(seconds, color=_INK, alpha=0.45, linewidth=0.8, linestyle=(0, (4, 3)))
        _, own = (axes.transScale + axes.transLimits).transform((0, seconds))
        height = max(own, height + _LABEL_HEIGHT)
        axes.text(1.01, height, title, transform=axes.transAxes, va="center", alpha=0.75)


def _draw_courses(axes: Axes, history: History) -> None:
    def plot(points: Sequence[Point], **style: Any) -> None:
        is_dense = "marker" in style and history.standings.candidates > _MOST_DOTS
        axes.plot(
            [point.candidates for point in points], [point.seconds for point in points], rasterized=is_dense, **style
        )

    plot(history.overall, drawstyle="steps-post", color=_INK, alpha=0.16, linewidth=7)
    for course, colour in zip(history.courses.values(), colours(history.courses).values(), strict=True):
        marks = {"linestyle": "none", "color": colour, "zorder": 3}
        plot(course.tried, marker="o", markersize=3.5, markeredgewidth=0, alpha=0.35, **marks | {"zorder": 1})
        plot(course.best, drawstyle="steps-post", color=colour, linewidth=1.8)
        plot(course.keeps, marker="o", markersize=6, **marks)
        plot(course.drafts, marker="D", markersize=8.5, fillstyle="none", markeredgewidth=1.3, **marks)
        plot(course.plateaus, marker="|", markersize=16, markeredgewidth=2.2, **marks)
