"""Who works in a run. All that can be wrong with the user's choices is found before any work starts."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelarc.agents.authors.author import Author, Writer
from kernelarc.agents.authors.command import CommandWriter, anchored
from kernelarc.agents.authors.endpoint import find_endpoint
from kernelarc.agents.authors.meter import Meter, Price
from kernelarc.agents.builtin import BuiltInAgent
from kernelarc.agents.default_plan import DefaultAgent
from kernelarc.agents.protocol import Agent
from kernelarc.agents.recall import RecallAgent, applicable
from kernelarc.agents.site_agent import SiteAgent
from kernelarc.agents.source_tuner import SourceTuner
from kernelarc.agents.space import Space
from kernelarc.agents.strategy import Strategy, built_in_strategies, read_strategies, with_built_in
from kernelarc.campaign.archive import ReadOnly
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.site_tuning import kernel_table
from kernelarc.campaign.warm_start import read_warm_starts
from kernelarc.problem.errors import InputError
from kernelarc.store.folder import Store
from kernelarc.store.library import named_libraries, read_libraries
from kernelarc.store.names import DEFAULT, EAGER, is_reserved
from kernelarc.store.records import Line, Setup

_NEEDS_A_GPU = "architecture-native"
_LARGE_GRAPH_NODES = 300  # as in a whole model: each try takes seconds, and no one strategy catches the default plan
_REPLY_TOKENS = 32_000  # thoughts count too, and OpenAI advises 25,000 at least
_REPLY_TOKENS_BY_EFFORT = {"high": 64_000, "xhigh": 64_000, "max": 64_000}


def strategies_of(store: Store) -> list[Strategy]:
    return with_built_in(map(Strategy.model_validate, store.setting("strategies") or []))


def searching(store: Store, lines: Sequence[Line] = ()) -> list[Strategy]:
    """Those that have a built-in agent, under that agent's name. An author who had the name first keeps it."""
    authors = {line.agent for line in lines if line.playbook}
    found = [strategy for strategy in strategies_of(store) if strategy.moves and strategy.name not in authors]
    return [one.model_copy(update={"name": f"own-{one.name}"}) if is_reserved(one.name) else one for one in found]


def playbooks_of(store: Store, setup: Setup) -> list[Strategy]:
    return [book for book in strategies_of(store) if book.playbook and (setup.is_gpu or book.name != _NEEDS_A_GPU)]


def _per_token(per_million: Sequence[float]) -> Price:
    return Price(*(dollars / 1e6 for dollars in per_million))


class Team:
    def __init__(self, settings: Settings, folder: Path) -> None:
        """Raises InputError."""
        self._warm_starts = read_warm_starts(settings.learn_from, folder)
        self.libraries = named_libraries(settings.libraries)
        self.entries = read_libraries(self.libraries)
        self._chosen = chosen = settings.authors
        self._strategies = settings.strategies and read_strategies(settings.strategies, built_in_strategies())
        self._command = None if chosen.command is None else anchored(chosen.command)
        self._endpoint = None
        if chosen.llm is not None:
            price = _per_token(chosen.price) if chosen.price else None
            needs_price = chosen.max_dollars is not None
            self._endpoint = find_endpoint(chosen.llm, chosen.address, price, needs_price=needs_price)

    def join(self, store: Store) -> Meter | None:
        """The user's strategies become part of the campaign. Gives a meter if a model is to work in it."""
        if self._strategies:
            store.save_setting("strategies", [strategy.model_dump() for strategy in self._strategies])
        if not self._endpoint:
            return None
        chosen = self._chosen
        limits = store.setting("model limits") or {}  # a resume that names none keeps those that it had
        given = {"tokens": chosen.max_tokens, "dollars": chosen.max_dollars, f"price of {chosen.llm}": chosen.price}
        limits |= {name: value for name, value in given.items() if value is not None}
        if price := limits.get(f"price of {chosen.llm}"):
            self._endpoint = dataclasses.replace(self._endpoint, price=_per_token(price))
        if "dollars" in limits and not self._endpoint.price:
            raise InputError(f"this campaign has a --max-cost, and the price of {chosen.llm} is unknown: give --price")
        store.save_setting("model limits", limits)
        return Meter(store.usage(), limits.get("tokens"), limits.get("dollars"), store.save_usage)

    @property
    def has_authors(self) -> bool:
        return bool(self._endpoint or self._command)

    def built_in_agents(self, ledger: Ledger, space: Space, seed: int) -> list[Agent]:
        own = {strategy["name"] for strategy in ledger.store.setting("strategies") or []}
        absent = {one.name for one in built_in_strategies() if not any(map(space.is_for_this_device, one.moves))} - own
        present = [strategy for strategy in searching(ledger.store, ledger.lines) if strategy.name not in absent]
        is_large = any(len(program.nodes) > _LARGE_GRAPH_NODES for program in space.programs)
        agents: list[Agent] = [
            BuiltInAgent(strategy, space, seed, is_frugal=is_large and strategy.name not in own) for strategy in present
        ]
        agents.append(SourceTuner(strategies_of(ledger.store), space, seed))
        if warm_starts := applicable(self._warm_starts, space):
            agents.insert(0, RecallAgent(warm_starts, space, seed))
        [opening] = [strategy for strategy in strategies_of(ledger.store) if strategy.name == DEFAULT]
        default = DefaultAgent(opening, space, seed, kernel_table(ledger))
        eager = dict(ledger.standings.baseline_times[EAGER])
        agents[:0] = [default, SiteAgent(default.sites, space, eager, ledger.setup.margin)]
        return agents

    def authors(self, ledger: Ledger, meter: Meter | None, stop: threading.Event) -> list[Agent]:
        agents: list[Agent] = []
        writers: dict[str, Callable[..., Writer]] = {}
        if (endpoint := self._endpoint) and meter:
            from kernelarc.agents.authors.model import ModelWriter  # an optional extra

            effort = self._chosen.effort
            reply_tokens = self._chosen.reply_tokens or _REPLY_TOKENS_BY_EFFORT.get(effort or "", _REPLY_TOKENS)
            writers["llm"] = functools.partial(ModelWriter, endpoint, reply_tokens, meter, stop, effort=effort)
        if command := self._command:
            writers["command"] = lambda report, author: CommandWriter(command, self._chosen.turn_seconds, stop)
        playbooks = playbooks_of(ledger.store, ledger.setup)
        archive = ReadOnly(ledger)
        used = [line.playbook for line in ledger.lines]
        for kind, writer in writers.items():
            for name in (f"{kind}-{number + 1}" for number in range(self._chosen.count)):
                first = min(playbooks, key=lambda book: used.count(book.name))
                used += [] if any(line.agent == name for line in ledger.lines) else [first.name]
                report = functools.partial(ledger.log, name, "turn")
                agents.append(Author(name, first, playbooks, writer(report, author=name), archive, report))
        return agents
