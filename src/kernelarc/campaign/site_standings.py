"""What authors have won, on a campaign's sites and on the whole. It loads without torch."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelarc.campaign.standings import Standings
from kernelarc.guard.verdict import passed_times
from kernelarc.problem.errors import InputError
from kernelarc.problem.model import Record
from kernelarc.store.folder import Store, is_campaign, read_campaign
from kernelarc.store.names import EAGER, holds_a_source, is_as_written, is_authored
from kernelarc.store.records import Attempt, Charge, SiteRecord, Usage

_SITES = "sites"


def site_folder(campaign: Path, name: str) -> Path:
    return campaign / _SITES / name


def present_sites(store: Store) -> list[SiteRecord]:
    """Those whose campaigns the user has not deleted."""
    return [site for site in store.sites() if is_campaign(site_folder(store.folder, site.name))]


def find_site(store: Store, name: str) -> Path:
    names = [site.name for site in present_sites(store)]
    if name not in names:
        others = f"its sites are {', '.join(names)}" if names else "`kernelarc optimize --sites N` makes some"
        raise InputError(f"the campaign in {store.folder} has no site {name!r:.80}: {others}")
    return site_folder(store.folder, name)


class Wins:
    """Replays the verdicts of a campaign's latest set-up, to find what its authors gained."""

    def __init__(self, store: Store, setup_id: int) -> None:
        self.setup_id = setup_id
        self.setup = store.setups()[setup_id]
        self.standings = Standings(self.setup)
        self.built_in: dict[int, float] = {}  # each shape's best time without any author
        self.written: dict[str, Attempt] = {}  # each source's first attempt, by name
        site = store.site()
        self.counts = [site.counts[shape.workloads[0]] if site else 1 for shape in self.setup.shapes]
        for attempt in store.attempts(setup_id):
            self.standings.add(attempt)
            if is_as_written(attempt.recipe):
                self.written.setdefault(next(iter(attempt.recipe)), attempt)
            elif not holds_a_source(attempt.recipe):
                for shape, seconds in passed_times(attempt.evidence).items():
                    self.built_in[shape] = min(seconds, self.built_in.get(shape, seconds))
        for shape, seconds in self.standings.baseline_times.get(EAGER, {}).items():  # duels have read it again
            self.built_in[shape] = min(seconds, self.built_in[shape])

    @property
    def held(self) -> dict[int, Attempt]:
        """The shapes that an author's source holds, tuned or not."""
        return {shape: holder for shape, holder in self.standings.holders.items() if is_authored(holder.recipe)}

    def author_of(self, holder: Attempt) -> str:
        return self.written.get(next(iter(holder.recipe)), holder).agent

    def saved(self, shape: int) -> float:
        return self.counts[shape] * max(self.built_in[shape] - self.standings.times[shape], 0.0)


def wins_of(store: Store) -> Wins | None:
    """None until the campaign has measured its reference."""
    setup_id = store.setting("setup")
    wins = None if setup_id is None else Wins(store, setup_id)
    return wins if wins and wins.built_in else None


def site_wins(store: Store) -> Iterator[tuple[SiteRecord, Store, Wins]]:
    for site in present_sites(store):
        with read_campaign(site_folder(store.folder, site.name)) as own:
            if wins := wins_of(own):
                yield site, own, wins


class SiteSummary(Record):
    """Its times are sums over all its places, in one call on each of the problem's shapes."""

    name: str
    places: int
    built_in_seconds: float
    best_seconds: float
    floor: float
    authors: list[str]  # who hold any of its sizes
    queued: int

    @property
    def room(self) -> float:
        return max(self.best_seconds - self.floor, 0.0)


class AuthorSummary(Record):
    name: str
    candidates: int
    kept: int
    tokens: int | None  # None for a program or an outside agent, whose costs nobody reports
    dollars: float | None
    device_seconds: float
    saved_seconds: float  # over the built-in best, where its kernels lead


def summarize_sites(store: Store) -> list[SiteSummary]:
    """Those that are furthest above their roofline come first."""
    summaries = []
    for site, own, wins in site_wins(store):
        built_in = sum(count * wins.built_in[shape] for shape, count in enumerate(wins.counts))
        summary = SiteSummary(
            name=site.name,
            places=sum(wins.counts),
            built_in_seconds=built_in,
            best_seconds=built_in - sum(map(wins.saved, wins.held)),
            floor=sum(count * shape.floor for count, shape in zip(wins.counts, wins.setup.shapes, strict=True)),
            authors=sorted(set(map(wins.author_of, wins.held.values()))),
            queued=len(own.queue()),
        )
        summaries.append(summary)
    return sorted(summaries, key=lambda summary: -summary.room)


def summarize_authors(campaigns: Sequence[Wins], usage: Usage) -> list[AuthorSummary]:
    attempts: dict[str, list[Attempt]] = {name: [] for name in usage.authors}
    saved: dict[str, float] = collections.defaultdict(float)
    for wins in campaigns:
        for attempt in wins.written.values():
            attempts.setdefault(attempt.agent, []).append(attempt)
        for shape, holder in wins.held.items():
            saved[wins.author_of(holder)] += wins.saved(shape)
    summaries = []
    for name, own in sorted(attempts.items()):
        charge: Charge | None = usage.authors.get(name)
        summary = AuthorSummary(
            name=name,
            candidates=len(own),
            kept=sum(attempt.verdict.outcome == "keep" for attempt in own),
            tokens=charge.tokens if charge else None,
            dollars=charge.dollars if charge else None,
            device_seconds=sum(attempt.evidence.device_seconds for attempt in own),
            saved_seconds=saved[name],
        )
        summaries.append(summary)
    return summaries
