"""Runs the agents side by side until a plateau of all of them, a target, or a limit."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from kernelarc.agents.protocol import Agent, Proposal
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.standings import EAGER
from kernelarc.campaign.trial import try_out
from kernelarc.guard.fault import Cancelled
from kernelarc.guard.judge import Judge
from kernelarc.guard.lock import Cost
from kernelarc.moves.space import recipe_key
from kernelarc.store.records import Line

FRUITLESS_DRAFTS = 3  # since the campaign's last keep; after these an agent rests until there is another
_TICK_SECONDS = 0.1


class Coordinator:
    def __init__(self, judge: Judge, ledger: Ledger, agents: Sequence[Agent], settings: Settings) -> None:
        self._judge, self._ledger, self._agents, self._settings = judge, ledger, agents, settings
        self._pending: set[str] = set()  # the keys of recipes before the judge
        self._resting: dict[str, int] = {}  # agent -> how many attempts there were when it ran out of ideas
        self._stopping = False

    def search(self, reserve: Callable[[], float]) -> str:
        """Says why it stopped. `reserve` gives the seconds of the budget that the closing measurement needs."""
        if reason := self._reason_to_stop(reserve):
            return reason
        with ThreadPoolExecutor(len(self._agents)) as threads:
            working = [threads.submit(self._work, agent) for agent in self._agents]
            try:
                while not (reason := self._reason_to_stop(reserve)):
                    for finished in wait(working, _TICK_SECONDS, FIRST_EXCEPTION).done:
                        finished.result()
            finally:
                with self._ledger.changed:
                    self._stopping = True
                    self._ledger.changed.notify_all()
                self._judge.pool.cancel()
        self._judge.pool.resume()
        return reason

    def _reason_to_stop(self, reserve: Callable[[], float]) -> str:
        ledger, settings = self._ledger, self._settings
        with ledger.changed:
            if settings.candidates is not None and ledger.standings.candidates >= settings.candidates:
                return "the candidate limit"
            if settings.target is not None and ledger.standings.speedups()[EAGER] >= settings.target:
                return "the target"
            if ledger.budget.left <= reserve():
                return "the time limit"
            all_rest = all(self._resting.get(agent.name) == ledger.attempts for agent in self._agents)
            return "a plateau of all agents" if all_rest else ""

    def _work(self, agent: Agent) -> None:
        ledger = self._ledger
        earlier = [line for line in ledger.lines if line.agent == agent.name]
        line: Line | None = earlier[-1] if earlier else ledger.add_line(agent.first_line())
        try:
            while line:
                self._pursue(agent, line)
                line = self._draft(agent, line)
        except Cancelled:
            pass

    def _pursue(self, agent: Agent, line: Line) -> None:
        """Returns at the line's plateau."""
        while (fruitless := self._ledger.history(line.agent, line.number).fruitless) < agent.patience(line):
            with self._judge.lock.turn(Cost(), compiling=True):  # on a CPU, thinking would disturb a timing
                proposals = agent.propose(line, self._ledger.view(line))
            if not proposals:
                break
            self._submit(agent, line, proposals)
        if fruitless >= agent.patience(line):
            cause = f"{fruitless} attempts without a keep"
        else:
            cause = "nothing left to try" if line.moves or line.base else "none of its moves applies here"
        self._ledger.log(agent.name, "plateau", f"{line.label}: {cause}")

    def _submit(self, agent: Agent, line: Line, proposals: list[Proposal]) -> None:
        ledger, limit = self._ledger, self._settings.candidates
        with ledger.changed:
            if self._stopping:
                raise Cancelled
            keyed = {recipe_key(proposal.recipe): proposal for proposal in proposals}
            fresh = [key for key in keyed if key not in self._pending and key not in ledger.tried]
            if limit is not None:
                undecided = sum(key not in ledger.tried for key in self._pending)
                fresh = fresh[: max(0, limit - ledger.standings.candidates - undecided)]
            if not fresh:  # a sibling has the same recipe before the judge, or the last places are taken
                ledger.changed.wait(_TICK_SECONDS)
                return
            self._pending.update(fresh)
        with ThreadPoolExecutor(len(fresh)) as threads:
            list(threads.map(lambda key: try_out(self._judge, ledger, agent.name, line.number, keyed[key]), fresh))
        with ledger.changed:
            self._pending.difference_update(fresh)

    def _draft(self, agent: Agent, retired: Line) -> Line | None:
        """Waits for conclusions that suggest a new line."""
        ledger = self._ledger
        while True:
            # Inside the ledger's mutex, so that two agents never draft the same line.
            with self._judge.lock.turn(Cost(), compiling=True), ledger.changed:
                recent = [line for line in ledger.lines if line.number and line.born > ledger.standings.last_keep]
                may_draft = sum(line.agent == agent.name for line in recent) < FRUITLESS_DRAFTS
                if self._stopping:
                    return None
                if may_draft and (line := agent.draft(ledger.view(retired))):
                    self._resting.pop(agent.name, None)
                    return ledger.add_line(line)
                self._resting[agent.name] = ledger.attempts
            with ledger.changed:
                ledger.changed.wait_for(lambda: self._stopping or self._resting[agent.name] < ledger.attempts)
