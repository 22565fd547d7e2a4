"""A campaign in figures, for `status`, the closing table and `--json`. It loads without torch."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean, median

from kernelarc.campaign.site_standings import (
    AuthorSummary,
    SiteSummary,
    Wins,
    site_wins,
    summarize_authors,
    summarize_sites,
)
from kernelarc.campaign.standings import Standings
from kernelarc.campaign.wording import TITLES, duration
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Record
from kernelarc.store.folder import Store
from kernelarc.store.names import BASELINE, EAGER, OURS, TORCH_COMPILE
from kernelarc.store.records import Event, Line, Precision, Result, Setup, ShapeResult, Spending

SITE_HEADERS = ("site", "kernel", "time alone", "of the call", "roofline")
AUTHOR_HEADERS = ("author", "tried", "kept", "tokens", "cost", "device time", "saves in a call")
OFFERED_HEADERS = ("site for authors", "places", "built-in", "best", "above the roofline", "won by")
_NOTABLY_SLOWER = 1.25  # wall times on a GPU are noisy
_MOSTLY_BUSY = 0.7  # even queued kernels are a microsecond or two apart


class AgentSummary(Record):
    name: str
    strategy: str
    role: str
    candidates: int
    outcomes: dict[str, int]
    drafts: int
    shapes_held: int


class ShapeSummary(ShapeResult):
    label: str
    workloads: tuple[int, ...]
    roofline_share: float


class Costs(Spending):
    candidates: int
    tokens: int = 0  # those of `--llm`: what outside agents use is not known
    dollars: float = 0.0
    screen_seconds_per_shape: float | None = None  # the median over candidates, without compiling


class SolScore(Record):
    mean: float
    workloads: dict[str, float]  # by uuid


class Summary(Record):
    problem: str
    folder: str
    final: bool = False  # the figures come from a closing measurement, and no keep is newer
    stopped: str | None = None
    candidates: int = 0
    queued: int = 0
    speedup: dict[str, float | None] = {EAGER: None, TORCH_COMPILE: None}
    sol_score: SolScore | None = None  # only against baseline times that the user gives
    is_reference: bool | None = None
    precision: Precision | None = None
    sanitized: bool = False
    peak_bytes: dict[str, int] = {}  # by contender, on the shape where it takes the most
    setup: Setup | None = None
    shapes: list[ShapeSummary] = []
    agents: list[AgentSummary] = []
    authors: list[AuthorSummary] = []
    sites: list[SiteSummary] = []  # those that are offered to authors
    judges: dict[str, int] = {}  # verdicts on candidates, by judge
    cost: Costs = Costs(candidates=0)
    notes: list[str] = []
    log: list[Event] = []


def summarize_agents(lines: Sequence[Line], standings: Standings) -> list[AgentSummary]:
    outcomes = standings.outcomes.copy()  # a running campaign may be adding to it
    held = Counter(holder.agent for holder in list(standings.holders.values()))
    return [
        AgentSummary(
            name=name,
            strategy=line.label,
            role=line.role,
            candidates=sum(count for (agent, _), count in outcomes.items() if agent == name),
            outcomes={outcome: outcomes[name, outcome] for outcome in ("keep", "lateral", "revert", "reject")},
            drafts=line.number,
            shapes_held=held[name],
        )
        for name, line in sorted({line.agent: line for line in lines}.items())
    ]


def site_rows(shape: ShapeResult, most: int | None = None) -> list[list[str]]:
    """Returns where a shape's time goes, as text under `SITE_HEADERS`."""
    total = shape.times[OURS]
    sites = shape.sites[:most]
    rows = []
    for site in sites:
        name = site.label if site.count == 1 else f"{site.label} ({site.count} times)"
        figures = ["-", "-", "-"]
        if site.seconds:
            seconds = site.count * site.seconds
            figures = [duration(seconds), f"{seconds / total:.0%}", f"{site.roofline_share:.0%}"]
        rows.append([name, site.kernel, *figures])
    rest = total - sum(site.count * (site.seconds or math.inf) for site in sites)
    if rest > 0:
        rows.append(["everything else", "", duration(rest), f"{rest / total:.0%}", ""])
    return rows


def author_rows(authors: Sequence[AuthorSummary]) -> list[list[str]]:
    """Returns what each cost and won, as text under `AUTHOR_HEADERS`."""
    return [
        [
            author.name,
            str(author.candidates),
            str(author.kept),
            "-" if author.tokens is None else f"{author.tokens:,}",
            f"${author.dollars:.2f}" if author.dollars else "-",
            f"{author.device_seconds:.0f} s",
            duration(author.saved_seconds) if author.saved_seconds else "-",
        ]
        for author in authors
    ]


def offered_rows(sites: Sequence[SiteSummary]) -> list[list[str]]:
    """Returns the sites that authors can take, as text under `OFFERED_HEADERS`."""
    return [
        [
            site.name,
            str(site.places),
            *map(duration, (site.built_in_seconds, site.best_seconds, site.room)),
            ", ".join(site.authors) or "-",
        ]
        for site in sites
    ]


def current_setup(store: Store) -> int | None:
    """The one that `optimize` last ran on."""
    chosen: int | None = store.setting("setup")
    return chosen


def summarize(store: Store) -> Summary:
    if not (problem := store.problem()):
        raise InputError(f"the campaign in {store.folder} was stopped before it saved its problem")
    if (setup_id := current_setup(store)) is None:
        return Summary(problem=problem.name, folder=str(store.folder))
    setup = store.setups()[setup_id]
    result = store.result(setup_id)
    standings = Standings(setup)
    per_shape = []
    for attempt in store.attempts(setup_id):
        standings.add(attempt)
        if attempt.agent != BASELINE and not attempt.evidence.failure:
            per_shape.append(attempt.evidence.screen_seconds / len(attempt.evidence.screened))
    if result and result.attempts <= standings.last_keep:
        result = None
    failures = {name: a.evidence.failure for name, a in standings.baselines.items() if a.evidence.failure}
    sites = summarize_sites(store)
    return Summary(
        problem=problem.name,
        folder=str(store.folder),
        final=result is not None,
        stopped=result.stopped if result else None,
        candidates=standings.candidates,
        queued=len(store.queue()) + sum(site.queued for site in sites),
        speedup={EAGER: None, TORCH_COMPILE: None} | (_speedups(result, standings) if result else standings.speedups()),
        is_reference=result.is_reference if result else None,
        precision=result.precision if result else None,
        sanitized=bool(result and result.sanitized),
        peak_bytes=_peak_bytes(result) if result else {},
        setup=setup,
        shapes=[
            ShapeSummary(
                **found.model_dump(),
                label=facts.label,
                workloads=facts.workloads,
                roofline_share=facts.floor / found.times[OURS],
            )
            for facts, found in zip(setup.shapes, result.shapes if result else (), strict=False)
        ],
        agents=summarize_agents(store.lines(setup_id), standings),
        authors=summarize_authors([Wins(store, setup_id), *(wins for *_, wins in site_wins(store))], store.usage()),
        sites=sites,
        judges={name or "home": count for name, count in sorted(standings.verdicts.items())},
        cost=Costs(
            **store.spending(setup_id).model_dump(),
            **store.usage().model_dump(),
            candidates=standings.candidates,
            screen_seconds_per_shape=median(per_shape) if per_shape else None,
        ),
        notes=[f"{name} is rejected: {failure.reason}" for name, failure in failures.items()]
        + ([*result.notes, *_host_cost(result, standings), *_idle_baselines(result)] if result else []),
        log=store.events(setup_id),
    )


def _peak_bytes(result: Result) -> dict[str, int]:
    names = [name for name in result.shapes[0].peak_bytes if all(name in shape.peak_bytes for shape in result.shapes)]
    return {name: max(shape.peak_bytes[name] for shape in result.shapes) for name in names}


def _host_cost(result: Result, standings: Standings) -> list[str]:
    """A gain on the device can cost more than it saves in launching, and a gain in launching does not show there."""
    if result.shapes[0].times == result.shapes[0].wall_times:
        return []
    ratios = {index: shape.wall_times[OURS] / shape.wall_times[EAGER] for index, shape in enumerate(result.shapes)}
    slower = standings.overall(ratios)
    if slower >= _NOTABLY_SLOWER:
        return [f"a lone call takes {slower:.1f} times eager's wall time; if the host limits you, use --objective wall"]
    if 1 / slower >= _NOTABLY_SLOWER * _speedups(result, standings)[EAGER]:
        return [f"a lone call is {1 / slower:.1f}x eager in wall time, which also counts the waits for the host"]
    return []


def _idle_baselines(result: Result) -> list[str]:
    """A baseline that waits for the host flatters the result."""
    notes = []
    for name in () if result.is_reference else (EAGER, TORCH_COMPILE):
        shapes = [shape for shape in result.shapes if name in shape.busy_times]
        if shapes and geometric_mean(shape.busy_times[name] / shape.times[name] for shape in shapes) < _MOSTLY_BUSY:
            speedup = geometric_mean(shape.busy_times[name] / shape.times[OURS] for shape in shapes)
            notes.append(f"{TITLES[name]} leaves the device idle: over its kernels alone, the result is {speedup:.2f}x")
    return notes


def _speedups(result: Result, standings: Standings) -> dict[str, float]:
    rivals = [name for name in result.shapes[0].times if name != OURS]
    return {
        name: standings.overall(
            {index: shape.times[name] / shape.times[OURS] for index, shape in enumerate(result.shapes)}
        )
        for name in rivals
    }
