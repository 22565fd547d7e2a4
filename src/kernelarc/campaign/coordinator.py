"""Runs the agents side by side until a plateau of all of them, a target, or a limit."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait

from kernelarc.agents.drafting import repeats
from kernelarc.agents.protocol import Agent, Finished, Paused, Proposal, View
from kernelarc.agents.site_agent import SiteAgent
from kernelarc.agents.space import recipe_key
from kernelarc.campaign.inbox import Inbox
from kernelarc.campaign.judge_pool import JudgePool
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.scheduler import CandidateQuota, Thought, in_time
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.site_tuning import SiteTuner
from kernelarc.campaign.trial import try_out
from kernelarc.guard.fault import Cancelled
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.errors import InputError, MachineError, one_line
from kernelarc.store.names import DEFAULT, EAGER
from kernelarc.store.records import Attempt, Line

_TICK_SECONDS = 0.1
_SITE_POLL_SECONDS = 0.5
_WAIT_FOR_THE_DEFAULT = 1 / 3  # of the budget that is left; a slow compilation must not keep all others out
_DEFAULT_PLACES = 2
_OVERTIME_SECONDS = 40.0
_TIME_LIMIT = "the time limit"
_LONGEST_PAUSE = 300.0
_PAUSES_WAITED_FOR = 3  # in a row; after these, the campaign may end without the agent


def _tick(working: Sequence[Future[None]]) -> None:
    """Waits a moment, and raises whatever has ended one of the threads."""
    for finished in wait(working, _TICK_SECONDS, FIRST_EXCEPTION).done:
        finished.result()


class Coordinator:
    def __init__(
        self, judge_pool: JudgePool, ledger: Ledger, agents: Sequence[Agent], settings: Settings, stop: threading.Event
    ) -> None:
        self._judge_pool = judge_pool
        self._ledger = ledger
        self._agents = agents
        self._settings = settings
        self._stop = stop
        self._resting: dict[str, int] = {}  # agent -> how many attempts there were when it ran out of ideas
        self._pauses: dict[str, float] = {}  # agent -> how many in a row; infinitely many once it has finished
        self._earlier_lines = len(ledger.lines)
        evaluated = {name for name, _ in ledger.standings.outcomes}
        self._unevaluated = {agent.name for agent in agents if not agent.is_author and agent.name not in evaluated}
        self._quota = CandidateQuota(ledger, agents, settings.candidates, self._is_at_work)
        has_default = any(agent.name == DEFAULT and self._quota.free(agent) for agent in agents)
        self._default_is_due = has_default and DEFAULT not in evaluated  # until the default plan has its verdict
        self._is_overtime = False

    def search(self, reserve: Callable[[], float]) -> str:
        """Says why it stopped. `reserve` gives the seconds of the budget that the closing measurement needs."""
        reason = self._reason_to_stop(reserve)
        if reason and not self._needs_overtime(reason):
            return reason
        with ThreadPoolExecutor(len(self._agents) + 2) as threads:
            try:
                working = [threads.submit(Inbox(self._judge_pool, self._ledger).serve, self._stop)]
                for agent in self._agents:
                    if isinstance(agent, SiteAgent):
                        tuner = SiteTuner(self._judge_pool, self._ledger, agent.sites, self._stop)
                        if not self._places(agent):  # nothing that it found would be judged
                            tuner.call_off()
                        working += [threads.submit(tuner.run), threads.submit(self._follow_sites, agent, tuner)]
                    else:
                        working.append(threads.submit(self._work, agent))
                while not (reason := self._reason_to_stop(reserve)):
                    _tick(working)
                if self._needs_overtime(reason):
                    self._work_overtime(working)
            finally:
                with self._ledger.changed:
                    self._stop.set()
                    self._ledger.changed.notify_all()
                self._judge_pool.cancel()
        self._judge_pool.resume()
        return reason

    def _needs_overtime(self, reason: str) -> bool:
        """On a GPU, cold compilers can take all of a short budget, and the likeliest winner would go unjudged."""
        return reason == _TIME_LIMIT and self._ledger.setup.is_gpu and self._default_is_due

    def _work_overtime(self, working: Sequence[Future[None]]) -> None:
        self._is_overtime = True
        self._ledger.log(DEFAULT, "note", "waiting for the default plan's verdict, apart from the budget")
        budget = self._ledger.budget
        deadline = budget.now() + _OVERTIME_SECONDS
        with budget.aside():
            while self._default_is_due and budget.now() < deadline:
                _tick(working)

    def _is_idle(self, agent: Agent) -> bool:
        is_absent = self._pauses.get(agent.name, 0) > _PAUSES_WAITED_FOR
        return is_absent or self._resting.get(agent.name) == self._ledger.attempts

    def _is_at_work(self, agent: Agent) -> bool:
        return agent.name not in self._pauses and agent.name not in self._resting

    def _reason_to_stop(self, reserve: Callable[[], float]) -> str:
        ledger = self._ledger
        settings = self._settings
        with ledger.changed:
            if settings.candidates is not None and ledger.standings.candidates >= settings.candidates:
                return "the candidate limit"
            if settings.target is not None and ledger.standings.speedups()[EAGER] >= settings.target:
                return "the target"
            if ledger.budget.left <= reserve() and (settings.is_budget_firm or not self._unevaluated):
                return _TIME_LIMIT
            all_rest = all(map(self._is_idle, self._agents)) and not (ledger.awaits_baseline or ledger.store.queue())
            return "a plateau of all agents" + (" that could still work" if self._pauses else "") if all_rest else ""

    def _wait_for_the_default_plan(self) -> None:
        budget = self._ledger.budget
        deadline = budget.now() + max(_WAIT_FOR_THE_DEFAULT * budget.left, _TICK_SECONDS)
        while self._default_is_due and budget.now() < deadline:
            if self._stop.wait(_TICK_SECONDS / 5):
                return

    def _has_had_a_turn(self, agent: Agent) -> None:
        self._unevaluated.discard(agent.name)
        if agent.name == DEFAULT:
            self._default_is_due = False

    def _follow_sites(self, agent: SiteAgent, tuner: SiteTuner) -> None:
        """Lets the agent propose whenever the tuner or a sibling may have given it something new."""
        ledger = self._ledger
        line = agent.first_line()
        self._has_had_a_turn(agent)  # no campaign runs past its budget for this agent's sake
        self._wait_for_the_default_plan()
        tuner.go_first()
        try:
            while ledger.history(agent.name, line.number).fruitless < agent.patience(line):
                known = ledger.attempts
                was_tuning = tuner.is_running
                if (fresh := self._next(agent, line)) is not None:
                    if not ledger.last_line(agent.name):
                        ledger.add_line(line)
                    self._judge(agent, line, fresh)
                elif was_tuning:
                    self._stop.wait(_SITE_POLL_SECONDS)
                else:
                    self._rest(agent, known)
        except Cancelled:
            return
        except (InputError, MachineError):
            raise
        except Exception as error:
            ledger.log(agent.name, "note", f"tuned sites are proposed no further: {one_line(error)}")
        while not self._stop.is_set():
            self._rest(agent, ledger.attempts)

    def _rest(self, agent: Agent, known: int) -> None:
        """Waits until there are more attempts than the agent knows of."""
        with self._ledger.changed:
            self._resting[agent.name] = known
            self._ledger.changed.wait_for(lambda: self._stop.is_set() or known < self._ledger.attempts)

    def _work(self, agent: Agent) -> None:
        ledger = self._ledger
        if agent.name != DEFAULT:
            self._wait_for_the_default_plan()
        line = ledger.last_line(agent.name)
        if not line and (first := self._first_line(agent)):
            line = ledger.add_line(first)
        try:
            while True:
                if line:
                    self._pursue(agent, line)
                self._has_had_a_turn(agent)
                line = self._draft(agent)
        except Finished as cause:
            ledger.log(agent.name, "pause", f"stops for this run: {cause}")
            self._has_had_a_turn(agent)
            self._pauses[agent.name] = math.inf
        except Cancelled:
            pass

    def _first_line(self, agent: Agent) -> Line | None:
        """Whether `exact_fusion` is worth trying depends on the verdict on `torch.compile`, so such a line waits."""
        ledger = self._ledger
        line = agent.first_line()
        if not (line and "exact_fusion" in line.moves):
            return line
        with ledger.changed:
            ledger.changed.wait_for(lambda: self._stop.is_set() or not ledger.awaits_baseline)
        return None if self._stop.is_set() else agent.first_line()

    def _patiently(self, agent: Agent, step: Callable[[], Thought]) -> Thought:
        """Waits out pauses."""
        while True:
            try:
                thought = step()
            except Paused as pause:
                self._pauses[agent.name] = pauses = self._pauses.get(agent.name, 0) + 1
                seconds = min(max(pause.seconds, 2.0 ** min(pauses, 16)), _LONGEST_PAUSE)
                self._ledger.log(agent.name, "pause", f"{pause}; it tries again in {seconds:.0f} s")
                if self._stop.wait(seconds):
                    raise Cancelled from None
            else:
                self._pauses.pop(agent.name, None)
                return thought

    def _think(self, agent: Agent, think: Callable[[View], Thought], line: int | None) -> Thought:
        if agent.is_author:
            return think(self._ledger.view(agent.name, line))
        with self._judge_pool.judge.lock.turn(Cost(), compiling=True):  # on a CPU, its thinking would disturb a timing
            return in_time(
                functools.partial(think, self._ledger.view(agent.name, line, self._judge_pool.size)), self._stop
            )

    def _next(self, agent: Agent, line: Line) -> dict[str, Proposal] | None:
        """Proposals that may go to the judge. None once the line is exhausted."""
        with self._place(agent):
            proposals = self._think(agent, functools.partial(agent.propose, line), line.number)
            return self._claim(agent, proposals) if proposals else None

    def _judge(self, agent: Agent, line: Line, fresh: dict[str, Proposal]) -> None:
        with self._ledger.releasing(fresh), ThreadPoolExecutor(len(fresh) or 1) as threads:
            judge = functools.partial(try_out, self._judge_pool, self._ledger, agent.name, line.number)
            attempts = list(threads.map(judge, fresh.values(), range(len(fresh))))
        if attempts and not self._gets_another_turn(agent, line, attempts[0]):
            self._has_had_a_turn(agent)

    def _gets_another_turn(self, agent: Agent, line: Line, attempt: Attempt) -> bool:
        """On a GPU, a default plan that is rejected has a cautious one to follow it."""
        ledger = self._ledger
        with ledger.changed:
            is_first = agent.name == DEFAULT and ledger.history(agent.name, line.number).count == 1
            return is_first and bool(attempt.evidence.failure and ledger.setup.is_gpu and self._quota.free(agent))

    def _pursue(self, agent: Agent, line: Line) -> None:
        """Returns at the line's plateau."""
        while (fruitless := self._ledger.history(line.agent, line.number).fruitless) < agent.patience(line):
            if (fresh := self._patiently(agent, lambda: self._next(agent, line))) is None:
                break
            self._judge(agent, line, fresh)
        if fruitless >= agent.patience(line):
            cause = f"{fruitless} attempts without a keep"
        elif agent.is_author:
            cause = "its answers cannot be used"
        else:
            cause = "nothing left to try" if line.moves or line.base else "none of its moves applies here"
        self._ledger.log(agent.name, "plateau", f"{line.label}: {cause}")

    def _places(self, agent: Agent) -> int:
        """While the default plan is due, other built-in agents leave places for it and for the cautious one."""
        must_wait = self._default_is_due and agent.name != DEFAULT and not agent.is_author
        return max(self._quota.free(agent) - (_DEFAULT_PLACES if must_wait else 0), 0)

    def _may_propose(self, agent: Agent) -> bool:
        return bool(self._places(agent)) and (agent.name == DEFAULT or not self._is_overtime)

    @contextlib.contextmanager
    def _place(self, agent: Agent) -> Iterator[None]:
        with self._ledger.changed:
            while not (self._stop.is_set() or self._may_propose(agent)):
                self._ledger.changed.wait(_TICK_SECONDS)
            if self._stop.is_set():
                raise Cancelled
            if agent.is_author:
                self._quota.writing.add(agent.name)
        try:
            yield
        finally:
            with self._ledger.changed:
                self._quota.writing.discard(agent.name)

    def _claim(self, agent: Agent, proposals: list[Proposal]) -> dict[str, Proposal]:
        ledger = self._ledger
        with ledger.changed:
            keyed = {recipe_key(proposal.recipe): proposal for proposal in proposals}
            keys = [key for key in keyed if key not in ledger.pending and key not in ledger.tried]
            keys = keys if agent.is_author else keys[: self._places(agent)]
            if self._judge_pool.judge.lock.guards_large_inputs and not agent.is_author:
                keys = keys[: self._judge_pool.size]  # the rest would wait long, and be evaluated in any order
            if not keys:  # a sibling has the same recipe before the judge, or the last places are taken
                ledger.changed.wait(_TICK_SECONDS)
            ledger.pending.update(keys)
            return {key: keyed[key] for key in keys}

    def _draft(self, agent: Agent) -> Line:
        """Waits for conclusions that suggest a new line."""
        ledger = self._ledger
        while not self._stop.is_set():
            with ledger.changed:
                known = ledger.attempts
                first = self._earlier_lines * agent.is_author  # it may be another model now
                may_draft = ledger.fruitless_drafts(agent.name, first) < agent.fruitless_drafts
            line = self._patiently(agent, lambda: self._think(agent, agent.draft, None)) if may_draft else None
            with ledger.changed:
                if line and not repeats(line, ledger.lines):  # a sibling may have drafted the same meanwhile
                    self._resting.pop(agent.name, None)
                    return ledger.add_line(line)
                if not line:
                    self._rest(agent, known)
        raise Cancelled
