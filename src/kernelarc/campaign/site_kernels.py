"""A kernel's way from the library to a site's verdict, and from there into the plan of the whole."""

import collections
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from kernelarc.agents.authors.intake import make_proposal
from kernelarc.agents.declared import declared_knobs, with_knobs
from kernelarc.agents.default_plan import DefaultAgent
from kernelarc.agents.pipeline import MOVES
from kernelarc.agents.protocol import Proposal
from kernelarc.agents.space import Space, describe, recipe_key
from kernelarc.campaign.judge_pool import JudgePool
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.site_standings import Wins, site_wins
from kernelarc.campaign.site_tuning import kernel_table
from kernelarc.campaign.team import strategies_of
from kernelarc.campaign.trial import try_out
from kernelarc.compiler.sites import SITES, choice_text
from kernelarc.compiler.sites.authored import AuthoredKernels
from kernelarc.guard.judge.syntax import inspect_source
from kernelarc.guard.verdict import passed_times
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.problem.recipe import Knobs, Recipe
from kernelarc.store.folder import Store
from kernelarc.store.library import Entry
from kernelarc.store.names import DEFAULT, LIBRARY_AGENT, SITE_AGENT, holds_a_source
from kernelarc.store.records import Setup, SiteRecord

_MOST_SETTINGS = 3  # of an entry's knobs, beside the source as it stands
_MOST_BASES = 3  # recipes that kernels are put into
_INDUCTOR = "inductor"


def proposals_of(entry: Entry) -> list[Proposal]:
    """Its source as it stands, and then with the knobs that have won."""
    try:
        written = make_proposal(entry.kernel, f"{entry.name}, by {entry.card.author}: {entry.card.idea}")
    except InputError as error:
        raise InputError(f"the library's entry {entry.name} cannot be used: {error}") from error
    [name] = written.recipe
    settings = {recipe_key({name: one.knobs}): one.knobs for one in entry.card.evidence if one.knobs}
    declared = declared_knobs(written.candidate) if settings and not inspect_source(written.candidate) else {}
    usable = [knobs for knobs in settings.values() if knobs.keys() == declared.keys()][:_MOST_SETTINGS]
    tuned = [written._replace(recipe={name: one}, candidate=with_knobs(written.candidate, one)) for one in usable]
    return [written, *tuned]


def _default_recipe(ledger: Ledger, space: Space) -> Recipe:
    [strategy] = [strategy for strategy in strategies_of(ledger.store) if strategy.name == DEFAULT]
    line = DefaultAgent(strategy, space, 0, kernel_table(ledger)).first_line()
    return line.base if line else {}


def judge_the_known(judge_pool: JudgePool, ledger: Ledger, space: Space, entries: Sequence[Entry]) -> None:
    """In a site's campaign: the default plan, which an author must beat, and then the library's entries."""
    recipe = _default_recipe(ledger, space)
    if recipe_key(recipe) not in ledger.tried:
        try_out(judge_pool, ledger, DEFAULT, None, Proposal(recipe, space.render(recipe), "the default plan"))
    if entries:
        ledger.store.save_earlier_conclusions([one for entry in entries for one in entry.card.conclusions])
    for proposal in (proposal for entry in entries for proposal in proposals_of(entry)):
        if recipe_key(proposal.recipe) not in ledger.tried:
            try_out(judge_pool, ledger, LIBRARY_AGENT, None, proposal)


def source_of(sources: Callable[[str], Candidate], choice: str) -> Candidate:
    [(name, knobs)] = json.loads(choice).items()
    return with_knobs(sources(name), knobs)


def offer_kernels(store: Store, space: Space) -> None:
    """Lets recipes name the kernels of the campaign's sites."""
    if sites := store.sites():
        kernels = AuthoredKernels([site.structure for site in sites], functools.partial(source_of, store.source))
        kernels.offer_to(space.programs)


def choices_of(site: SiteRecord, wins: Wins) -> dict[str, str]:
    """Returns the kernel for each size at which one has beaten the built-in plan, by the key of its places."""
    shapes = wins.setup.shapes
    return {site.keys[shapes[shape].workloads[0]]: choice_text(holder.recipe) for shape, holder in wins.held.items()}


def _is_alike(one: Setup, other: Setup) -> bool:
    return (one.device, one.versions, one.precision) == (other.device, other.versions, other.precision)


def _winners(ledger: Ledger) -> list[dict[str, str]]:
    """Returns the choices of each site that has any. The campaign keeps their sources."""
    found = []
    for site, own, wins in site_wins(ledger.store):
        if wins.held and _is_alike(wins.setup, ledger.setup):
            for name in {name for holder in wins.held.values() for name in holder.recipe}:
                ledger.store.save_source(name, own.source(name))
            found.append(choices_of(site, wins))
    return found


def _bases(ledger: Ledger, space: Space) -> list[tuple[Recipe, int | None]]:
    """Returns the built-in recipes that lead on the most shapes, each with its attempt."""
    attempts = ledger.store.attempts(ledger.setup_id)
    passed = [
        one
        for one in attempts
        if one.recipe and one.recipe.keys() <= MOVES.keys() and one.evidence.complete and not holds_a_source(one.recipe)
    ]
    leaders = collections.Counter[int]()
    for shape in range(space.shape_count):
        times = {at: passed_times(one.evidence).get(shape, math.inf) for at, one in enumerate(passed)}
        if math.isfinite(min(times.values(), default=math.inf)):
            leaders[min(times, key=times.__getitem__)] += 1
    chosen = [passed[at] for at, _ in leaders.most_common(_MOST_BASES)]
    return [(one.recipe, one.number) for one in chosen] or [(_default_recipe(ledger, space), None)]


def _with_kernels(base: Recipe, choices: Mapping[str, str], space: Space) -> Iterator[Recipe]:
    kernels: Knobs = {**base.get(SITES, {}), **choices}
    recipe = space.without_idle_moves(base | {SITES: kernels})
    if SITES not in recipe:
        return
    yield recipe
    # The graph may have been too long for Inductor, or a kernel may now take the calls that it was slow at.
    if _INDUCTOR not in base and (priors := space.priors.get(_INDUCTOR)):
        yield from filter(space.is_valid, [recipe | {_INDUCTOR: priors[0]}])


def put_kernels_back(judge_pool: JudgePool, ledger: Ledger, space: Space) -> None:
    """Has the guard judge the leading recipes with the sites' kernels. If those lose together, each site gets a try."""
    if not (winners := _winners(ledger)):
        return

    def is_kept(recipe: Recipe, parent: int | None) -> bool:
        if recipe_key(recipe) not in ledger.tried:
            proposal = Proposal(recipe, space.render(recipe), f"authors' kernels: {describe(recipe)}", parent)
            verdict = try_out(judge_pool, ledger, SITE_AGENT, None, proposal).verdict
            if not verdict.won:
                ledger.log(
                    SITE_AGENT, "verdict", f"the whole with authors' kernels: {verdict.outcome}, {verdict.reason}"
                )
        return any(holder.recipe == recipe for holder in ledger.standings.holders.values())

    together = {key: choice for choices in winners for key, choice in choices.items()}
    for base, parent in _bases(ledger, space):
        kept = [is_kept(recipe, parent) for recipe in _with_kernels(base, together, space)]
        for choices in [] if any(kept) else winners:
            for recipe in _with_kernels(base, choices, space):
                is_kept(recipe, parent)
