"""The agent that puts each site's best kernel into the leading recipes."""

import math
from collections.abc import Iterator, Mapping

from kernelarc.agents.pipeline import MOVES
from kernelarc.agents.protocol import Proposal, View
from kernelarc.agents.site_search import ProblemSites
from kernelarc.agents.space import Space, describe, recipe_key
from kernelarc.store.names import SITE_AGENT
from kernelarc.store.records import Conclusion, Line

_PATIENCE = 12


class SiteAgent:
    name = SITE_AGENT
    is_author = False
    fruitless_drafts = 0.0

    def __init__(self, sites: ProblemSites, space: Space, eager: Mapping[int, float], margin: float) -> None:
        """`eager` has the reference's seconds on each shape."""
        self.sites = sites
        self._space = space
        self._eager = eager
        self._margin = margin
        self._choices: dict[tuple[int, str], str] = {}  # the choice that an attempt has on a site

    def first_line(self) -> Line:
        return Line(agent=self.name, number=0, label="each site's best kernel", role="exploit", moves=())

    def patience(self, line: Line) -> int:
        return _PATIENCE

    def draft(self, view: View) -> Line | None:
        return None

    def propose(self, line: Line, view: View) -> list[Proposal]:
        """Returns nothing while the sites' times promise no gain. They may do so later."""
        promises = sorted(self._promises(view), key=lambda promise: promise[0])
        for base in {base.attempt: base for _, base in promises}.values():
            recipe = self.sites.on_top_of(base.recipe)
            if recipe_key(recipe) not in view.tried:
                return [Proposal(recipe, self._space.render(recipe), f"tuned sites: {describe(recipe)}", base.attempt)]
        return []

    def _promises(self, view: View) -> Iterator[tuple[float, Conclusion]]:
        """Yields each recipe that tuned sites should make a shape's leader, with its time as a share of the lead's."""
        recipes = [one for one in view.conclusions if one.recipe.keys() <= MOVES.keys()]
        for shape, eager in self._eager.items():
            ranked = sorted((one for one in recipes if shape in one.speedups), key=lambda one: -one.speedups[shape])
            # A sibling's better structure may trail this agent's own recipes only for want of tuned sites.
            siblings = [one for one in ranked if one.agent != self.name]
            for base in ranked[:1] + siblings[:1]:
                lead = eager / max(ranked[0].speedups[shape], 1.0)
                share = (eager / base.speedups[shape] - self._saving(base, shape)) / lead
                if share < 1 - self._margin:
                    yield share, base

    def _saving(self, base: Conclusion, shape: int) -> float:
        saving = 0.0
        for search in self.sites.searches():
            if shape in search.counts and search.best:
                key = (base.attempt, search.site.key)
                if key not in self._choices:
                    self._choices[key] = search.choice_under(base.recipe)
                if math.isfinite(seconds := search.estimate(self._choices[key])):
                    saving += search.counts[shape] * (seconds - search.best_seconds)
        return saving
