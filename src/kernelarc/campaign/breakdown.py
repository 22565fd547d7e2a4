"""Where a result's time goes: each site, with its kernel, its time alone and its roofline."""

import contextlib
import math
import time
from collections.abc import Sequence

from kernelarc.agents.site_search import PLAIN, SiteSearch, family_of, searches_of
from kernelarc.agents.space import Space
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.site_tuning import kernel_table, roofline_seconds
from kernelarc.guard.fault import Fault
from kernelarc.guard.judge.judge import Judge
from kernelarc.guard.judge.sites import MOST_CALLS, time_site
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.errors import one_line
from kernelarc.problem.recipe import Recipe
from kernelarc.store.names import OURS, source_in
from kernelarc.store.records import ShapeResult, SiteResult

LIBRARY = "library"
_SECONDS = 2.0  # for timing the sites that the kernel table lacks


def with_sites(
    judge: Judge, ledger: Ledger, space: Space, choices: Sequence[Recipe], shapes: Sequence[ShapeResult]
) -> list[ShapeResult]:
    """Returns `shapes` with the sites of each one's recipe. A fault here costs only those, and never the result."""
    found: list[list[SiteResult]] = [[] for _ in shapes]
    deadline = time.monotonic() + _SECONDS
    try:
        recipes = {shape: recipe for shape, recipe in enumerate(choices) if not source_in(recipe)}
        searches = searches_of(space, recipes, kernel_table(ledger)).values()
        for shape, recipe in recipes.items():
            for search in (search for search in searches if shape in search.counts):
                choice = search.choice_under(recipe)
                has_time = time.monotonic() + MOST_CALLS / 2 * shapes[shape].times[OURS] < deadline
                if choice not in search.times and has_time and not judge.lock.guards_large_inputs:
                    search.times[choice] = _time(judge, search, choice)
                seconds = search.times.get(choice, math.inf)
                site = SiteResult(
                    label=search.site.label,
                    count=search.counts[shape],
                    kernel=family_of(choice) or LIBRARY,
                    seconds=seconds if math.isfinite(seconds) else None,
                    floor=roofline_seconds(search.site, ledger.setup),
                )
                found[shape].append(site)
    except Exception as error:
        ledger.log("campaign", "note", f"the result's sites are not listed: {one_line(error)}")
        return list(shapes)
    for sites in found:
        sites.sort(key=lambda site: site.count * (site.seconds or site.floor), reverse=True)
    return [shape.model_copy(update={"sites": tuple(sites)}) for shape, sites in zip(shapes, found, strict=True)]


def _time(judge: Judge, search: SiteSearch, choice: str) -> float:
    kernel = search.render(choice)
    plain = search.render(PLAIN)
    with contextlib.suppress(Fault):
        if kernel and plain:
            return time_site(judge, kernel, plain, search.site, 0.0, Cost())
    return math.inf
