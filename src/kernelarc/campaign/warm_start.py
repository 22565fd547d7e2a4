"""The recipes that won in other campaigns. Their times count for nothing here: the guard judges each one anew."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelarc.agents.recall import WarmStart
from kernelarc.agents.space import MOVES
from kernelarc.campaign.standings import Standings
from kernelarc.campaign.summary import current_setup
from kernelarc.problem.errors import InputError
from kernelarc.store.folder import Store, is_campaign, read_campaign

OPERATORS = "operators"  # the setting that holds a campaign's structure


def read_warm_starts(places: Iterable[Path], own: Path) -> list[WarmStart]:
    """Each place is a campaign, or a folder of them."""
    folders = dict.fromkeys(folder.resolve() for place in places for folder in _campaigns_in(place))
    folders.pop(own.resolve(), None)
    warm_starts: list[WarmStart] = []
    for folder in folders:
        with read_campaign(folder) as store:
            warm_starts += _winners(store)
    return warm_starts


def _campaigns_in(place: Path) -> list[Path]:
    if not (found := [place] if is_campaign(place) else sorted(filter(is_campaign, place.glob("*")))):
        raise InputError(f"--learn-from takes a campaign or a folder of campaigns, and {place} is neither")
    return found


def _winners(store: Store) -> Iterator[WarmStart]:
    if not (problem := store.problem()) or (setup := current_setup(store)) is None:
        return
    standings = Standings(store.setups()[setup])
    operators = frozenset(store.setting(OPERATORS) or ())
    for attempt in store.attempts(setup):
        standings.add(attempt)
    recipes = {holder.number: holder.recipe for holder in standings.holders.values()}
    for number, shapes in Counter(holder.number for holder in standings.holders.values()).items():
        if recipes[number] and recipes[number].keys() <= MOVES.keys():
            yield WarmStart(problem.name, operators, recipes[number], shapes)
