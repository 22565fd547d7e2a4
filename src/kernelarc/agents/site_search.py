"""What to try on each site of a problem, and which kernel is best there so far."""

import collections
import functools
import json
import math
import threading
from collections.abc import Callable, Iterator

from kernelarc.agents.pipeline import MOVES, apply_to_site, site_moves
from kernelarc.agents.space import Space, standalone
from kernelarc.compiler.move import KnobValues
from kernelarc.compiler.program import Program
from kernelarc.compiler.sites import SITES, Site, choice_text
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.recipe import Knobs, Recipe
from kernelarc.store.kernel_table import KernelTable

PLAIN = choice_text({})
_PROMISING = 1.5  # times the best: a family's first few priors are tried
_FEW_PRIORS = 4
_CLOSE = 1.1  # times the best: all its priors are tried, and then each of its knobs is varied
_VALUES_OF_A_KNOB = 12


def family_of(choice: str) -> str:
    """Returns the move that makes a choice's kernel, or nothing for the plain library call."""
    return next((name for name in json.loads(choice) if not MOVES[name].needs), "")


class SiteSearch:
    """One distinct site. A choice is a recipe for it alone, as text."""

    def __init__(self, site: Site, within: Program) -> None:
        self.site = site
        self.counts = collections.Counter[int]()  # how often each shape has it
        self.times: dict[str, float] = {}  # infinite for a choice that failed
        self.is_compared = False  # every family that takes it has had a try
        self._program = site.alone(within)
        self._apply = functools.partial(apply_to_site, type(site))
        self._started: set[str] = set()
        self._sources: set[str] = set()

    @property
    def best(self) -> str | None:
        times = self.times.copy()
        best = min(times, key=times.__getitem__, default=PLAIN)
        return best if self.is_compared and math.isfinite(times[best]) else None

    @property
    def best_seconds(self) -> float:
        return min(self.times.copy().values(), default=math.inf)

    def render(self, choice: str) -> Candidate | None:
        """Returns the site alone under that choice, or None if a move of the choice changes nothing."""
        program = self._program.copy()
        recipe = json.loads(choice)
        return standalone(program) if self._apply(program, recipe) == recipe.keys() else None

    def choice_under(self, recipe: Recipe) -> str:
        """Returns the choice that gives this site the kernel that it has in a plan of `recipe`."""
        if (own := recipe.get(SITES, {}).get(self.site.key)) is not None:
            recipe = json.loads(str(own))
        applied = self._apply(self._program.copy(), recipe)
        return choice_text({name: recipe[name] for name in applied})

    def estimate(self, choice: str) -> float:
        """Returns its seconds if it was timed, else those of its family's best, else those of the plain call."""
        times = self.times.copy()
        kin = [seconds for other, seconds in times.items() if family_of(other) == family_of(choice)]
        return times.get(choice, min(kin, default=times.get(PLAIN, math.inf)))

    @functools.cached_property
    def _options(self) -> dict[str, tuple[KnobValues, list[Knobs]]]:
        """Each move's knobs and priors. None trades precision, since campaigns under any rules share the table."""
        moves = site_moves(type(self.site), self._program.target) if self.site.is_tuned else []
        return {move.name: move.options([self._program], strict=True) for move in moves}

    @functools.cached_property
    def _openings(self) -> list[str]:
        """The plain call, and the first prior of each family that takes the site."""
        found = [PLAIN]
        for name, (_, priors) in self._options.items():
            if not MOVES[name].needs:
                taken = (prior for prior in priors if self._apply(self._program.copy(), {name: prior}))
                if (first := next(taken, None)) is not None:
                    found.append(choice_text({name: first}))
        return found if len(found) > 1 else []

    def _ideas(self) -> Iterator[str]:
        yield from self._openings
        if not self.best:
            return
        leaders: dict[str, str] = {}  # each family's best choice, the quickest first
        for choice in sorted(self.times, key=self.times.__getitem__):
            if (name := family_of(choice)) and self.times[choice] < _PROMISING * self.best_seconds:
                leaders.setdefault(name, choice)
        close = {name: choice for name, choice in leaders.items() if self.times[choice] < _CLOSE * self.best_seconds}
        for rank in range(max((len(self._options[name][1]) for name in leaders), default=0)):
            for name in leaders if rank < _FEW_PRIORS else close:
                yield from (choice_text({name: prior}) for prior in self._options[name][1][rank : rank + 1])
        for name, choice in close.items():
            yield from map(choice_text, self._variations(name, json.loads(choice)))

    def _variations(self, family: str, centre: Recipe) -> Iterator[Recipe]:
        """Yields `centre` with one knob changed, and then with the priors of each move that adjusts its kernel."""
        for knob, values in self._options[family][0].items():
            for other in values[:_VALUES_OF_A_KNOB]:
                yield centre | {family: centre[family] | {knob: other}}
        for name, (_, priors) in self._options.items():
            if MOVES[name].needs == family:
                yield from (centre | {name: prior} for prior in priors)

    def start_next(self) -> tuple[str, Candidate] | None:
        """Returns an untried choice with its source. There may be another once those in hand have their times."""
        for choice in self._ideas():
            if choice in self._started or choice in self.times:
                continue
            self._started.add(choice)
            candidate = self.render(choice)
            # Other knobs often give the same kernel. Each opening needs a time, though.
            if candidate and (candidate.id not in self._sources or choice in self._openings):
                self._sources.add(candidate.id)
                return choice, candidate
        return None

    def record(self, choice: str, seconds: float) -> dict[str, float]:
        """Returns the times that the table lacks. It gets none until a winner would have beaten every family."""
        self.times[choice] = seconds
        news = {choice: seconds} if self.is_compared else self.times
        self.is_compared = self.is_compared or all(opening in self.times for opening in self._openings)
        return {one: time for one, time in news.items() if math.isfinite(time) and self.is_compared}


def searches_of(space: Space, recipes: dict[int, Recipe], table: KernelTable) -> dict[str, SiteSearch]:
    """Returns the distinct sites of these shapes under their recipes, by key, with what the table knows of each."""
    searches: dict[str, SiteSearch] = {}
    for shape, recipe in recipes.items():
        for site, program in space.sites(recipe, shape):
            if site.key not in searches:
                searches[site.key] = SiteSearch(site, program)
            searches[site.key].counts[shape] += 1
    for key, times in table.times(searches).items():
        searches[key].times = times
        searches[key].is_compared = True
    return searches


class ProblemSites:
    """The sites of a problem's default plan. They are found on first use, which any thread may make."""

    def __init__(self, space: Space, recipe: Callable[[], Recipe], table: KernelTable) -> None:
        self.table = table
        self._space = space
        self._recipe = recipe
        self._mutex = threading.Lock()
        self._searches: list[SiteSearch] | None = None

    def searches(self) -> list[SiteSearch]:
        with self._mutex:
            if self._searches is None:
                recipes = dict.fromkeys(range(self._space.shape_count), self._recipe())
                self._searches = list(searches_of(self._space, recipes, self.table).values())
            return self._searches

    def on_top_of(self, recipe: Recipe) -> Recipe:
        """Returns `recipe` with the best known kernel on each site, and without the moves that this leaves idle."""
        choices: Knobs = {search.site.key: best for search in self.searches() if (best := search.best)}
        if not choices:
            return recipe
        return self._space.without_idle_moves(recipe | {SITES: recipe.get(SITES, {}) | choices})
