"""Shares a limit of candidates. Built-in agents are so much quicker that they would take every place."""

import sys
from collections.abc import Callable, Sequence

from kernelarc.agents.protocol import Agent
from kernelarc.campaign.ledger import Ledger


class Places:
    def __init__(
        self, ledger: Ledger, agents: Sequence[Agent], limit: int | None, is_at_work: Callable[[Agent], bool]
    ) -> None:
        self._ledger, self._limit, self._is_at_work = ledger, limit, is_at_work
        self._authors = [agent for agent in agents if agent.is_author]
        self._before = ledger.standings.candidates, self._written()
        self.writing: set[str] = set()  # each has a place waiting, so that no paid answer is thrown away

    def _written(self) -> int:
        names = {author.name for author in self._authors}
        return sum(count for (name, _), count in self._ledger.standings.outcomes.items() if name in names)

    def free(self, agent: Agent) -> int:
        """While an author is at work, half of this run's places are kept for authors. Needs the ledger's mutex."""
        if self._limit is None:
            return sys.maxsize
        ledger, (earlier, written_earlier) = self._ledger, self._before
        left = self._limit - ledger.standings.candidates - sum(key not in ledger.tried for key in ledger.pending)
        at_work = [author for author in self._authors if self._is_at_work(author)]
        kept = len(self.writing)
        if at_work and not agent.is_author:
            kept = max(kept, (self._limit - earlier + 1) // 2 - (self._written() - written_earlier))
        return max(0, left - kept)
