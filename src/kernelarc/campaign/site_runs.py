"""Runs the campaigns of a problem's sites: to measure each, to judge the library's kernels, and for the authors."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from kernelarc.agents.authors.meter import Meter
from kernelarc.agents.space import recipe_key
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.cutting import Cutter, graphs_of, ranked_structures
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.site_kernels import proposals_of
from kernelarc.campaign.site_standings import present_sites, site_folder, summarize_sites, wins_of
from kernelarc.campaign.wording import duration
from kernelarc.device.target import present_target
from kernelarc.guard.devices import versions
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.problem.errors import InputError, MachineError, NoRoom, one_line
from kernelarc.problem.model import Problem
from kernelarc.store.folder import Store, read_campaign
from kernelarc.store.library import Entry, entries_for
from kernelarc.store.names import DEFAULT

_MEASURED = 2  # sites for each that authors get: the built-in plan may leave little of what eager code wastes
_AUTHORS_SHARE = 0.7  # of the budget. The rest is for the whole


@dataclasses.dataclass(frozen=True)
class SiteRuns:
    store: Store
    settings: Settings
    device: torch.device
    entries: Sequence[Entry]
    run: Callable[[Problem, Path, Settings], object]  # a site's campaign
    note: Callable[[str], None]

    def cut(self, problem: Problem) -> None:
        """Makes campaigns of the hottest sites, and of those that the library has a kernel for."""
        known = {site.structure for site in present_sites(self.store)}
        count = _MEASURED * self.settings.sites
        wanted = [entry.card.structure for entry in self.entries]
        ranked = self.store.setting("sites ranked") or 0
        if count <= ranked and known.issuperset(wanted):
            return
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()
        try:
            with on_device, DeviceLock(self.device).turn(Cost(), timing=True):
                graphs = graphs_of(problem, self.device)
                if count > ranked:
                    wanted[:0] = ranked_structures(graphs, self.device)[:count]
                cutter = Cutter(graphs, problem.input_names, problem.flags)
                for structure in dict.fromkeys(wanted):
                    if structure not in known and (site := cutter.cut(structure, self.store.folder)):
                        self.store.add_site(site)
            self.store.save_setting("sites ranked", max(count, ranked))
        except (InputError, MachineError):
            raise
        except Exception as error:  # such as a lack of memory. The search of the whole does not need them
            self.note(f"no more sites are cut out: {one_line(error)}")
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        if count and not self.store.sites():
            self.note("it has no site for authors: that takes a graph of fixed sizes, which does not train")

    @property
    def _for_measuring(self) -> Settings:
        """The rules are the campaign's, but for the objective: a plan's CUDA graph hides a site's launches."""
        return Settings(
            candidates=0,
            device=self.settings.device and str(self.device),
            objective="device",
            precision=self.store.setting("precision"),
            deterministic=self.store.setting("deterministic"),
            seed=self.store.setting("seed"),
            retention=self.settings.retention,
        )

    def _is_measured(self, folder: Path) -> bool:
        with read_campaign(folder) as own:
            wins = wins_of(own)
            site = own.site()
            if not (wins and site and any(agent == DEFAULT for agent, _ in wins.standings.outcomes)):
                return False
            tried = {recipe_key(attempt.recipe) for attempt in own.attempts(wins.setup_id)}
        here = (present_target(self.device).name, versions(self.device), self.store.setting("precision"))
        due = [proposal for entry in entries_for(self.entries, site.structure) for proposal in proposals_of(entry)]
        is_here = (wins.setup.device, wins.setup.versions, wins.setup.precision) == here
        return is_here and all(recipe_key(proposal.recipe) in tried for proposal in due)

    def _run(self, name: str, settings: Settings) -> None:
        folder = site_folder(self.store.folder, name)
        try:
            with read_campaign(folder, writes=True) as own:
                own.save_setting("strategies", self.store.setting("strategies"))
                problem = own.problem()
            assert problem
            self.run(problem, folder, settings)
        except (InputError, NoRoom) as error:
            self.note(f"the site {name} is left out: {error}")

    def measure(self) -> None:
        """Has the default plan and the library's entries judged on each site."""
        for site in present_sites(self.store):
            if not self._is_measured(site_folder(self.store.folder, site.name)):
                self.note(f"measuring the site {site.name}, apart from the budget")
                self._run(site.name, self._for_measuring)

    def let_authors_work(self, budget: Budget, meter: Meter | None) -> bool:
        """Gives the hottest sites time and money by how far each is above its roofline. Says whether there are any."""
        hottest = [site for site in summarize_sites(self.store)[: self.settings.sites] if site.room]
        kept_for_the_whole = (1 - _AUTHORS_SHARE) * budget.left
        for position, site in enumerate(hottest):
            share = site.room / sum(later.room for later in hottest[position:])
            if (seconds := share * (budget.left - kept_for_the_whole)) <= 0:
                break
            with read_campaign(site_folder(self.store.folder, site.name)) as own:
                spent = own.spending(own.setting("setup")).seconds
            settings = dataclasses.replace(
                self._for_measuring, budget=spent + seconds, candidates=self.settings.candidates
            )
            self.note(f"authors work on the site {site.name}, which is {duration(site.room)} above its roofline")
            with meter.limited_to(share) if meter else contextlib.nullcontext():
                self._run(site.name, settings)
        return bool(hottest)
