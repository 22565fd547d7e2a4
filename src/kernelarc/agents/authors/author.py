"""An agent that writes source. Each turn stands alone: it gets a brief, and nothing is carried over but verdicts."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from kernelarc.agents.authors import lines
from kernelarc.agents.authors.brief import Brief, prompt
from kernelarc.agents.authors.intake import cleaned, make_proposal, one_paragraph
from kernelarc.agents.authors.reply import Reply, Unusable, apply_reply, read_reply
from kernelarc.agents.drafting import FRUITLESS_DRAFTS, alike, repeats
from kernelarc.agents.protocol import Archive, Finished, Proposal, View
from kernelarc.agents.strategy import Strategy
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.store.records import MAX_LABEL, MAX_REFLECTION, Line

WASTED_TURNS = 4  # in a row make a plateau
_DRAFT_TRIES = 2
_SMALLEST_BRIEF = 1 / 16


class Answer(NamedTuple):
    text: str
    written: Candidate | None = None  # by a writer that works on files


class TooLong(Exception):
    """The prompt does not fit the model's context."""


class Writer(Protocol):
    works_on_files: bool

    def ask(self, text: str, files: Mapping[str, str]) -> Answer:
        """Raises Unusable, TooLong, Paused, Finished or Cancelled."""


class Author:
    is_author = True
    fruitless_drafts: float = FRUITLESS_DRAFTS

    def __init__(
        self,
        name: str,
        first: Strategy,
        strategies: Sequence[Strategy],
        writer: Writer,
        archive: Archive,
        report: Callable[[str], None],
    ) -> None:
        self.name = name
        self._first = first
        self._strategies = strategies
        self._writer = writer
        self._archive = archive
        self._report = report
        self._room = 1.0  # the share of a full brief that fits the writer
        self._undrafted_at: dict[int, int] | None = None

    def first_line(self) -> Line:
        return lines.line_of(self.name, self._first)

    def patience(self, line: Line) -> int:
        return lines.PATIENCE[line.role]

    def _ask(self, write: Callable[[float], str], files: Mapping[str, str]) -> Answer:
        while True:
            try:
                answer = self._writer.ask(write(self._room), files)
                return answer._replace(text=cleaned(answer.text))
            except TooLong as error:
                if self._room <= _SMALLEST_BRIEF:
                    raise Finished(f"even the shortest brief does not fit the model's context: {error}") from error
                self._room /= 2
                self._report("the brief does not fit the model's context, so it is shortened")

    def propose(self, line: Line, view: View) -> list[Proposal]:
        brief = Brief(self._archive, self._strategies, line, view)
        brief.how = prompt("folder" if self._writer.works_on_files else "reply")
        for _ in range(WASTED_TURNS):
            try:
                answer = self._ask(brief.text, brief.files() if self._writer.works_on_files else {})
                if proposal := self._read(answer, brief):
                    return [proposal]
            except (Unusable, InputError) as error:
                brief.complaint = one_paragraph(str(error), MAX_REFLECTION)
                self._report(f"not timed: {brief.complaint}")
        return []

    def _read(self, answer: Answer, brief: Brief) -> Proposal | None:
        """None if it asks to read a source first."""
        reply = Reply(prose=answer.text) if answer.written else read_reply(answer.text)
        wanted = reply.attempt("read")
        if wanted is not None and not (answer.written or reply.files or reply.edits):
            brief.show(wanted)
            return None
        parent = brief.working if (base := reply.attempt("base")) is None else base
        candidate = answer.written or apply_reply(reply, brief.source(parent))
        proposal = make_proposal(candidate, reply.hypothesis, parent)
        if (earlier := self._archive.first_verdict(proposal.recipe)) is not None:
            verdict = self._archive.attempt(earlier).verdict
            raise Unusable(f"that is a duplicate of #{earlier} ({verdict.outcome}: {verdict.reason})")
        return proposal

    def draft(self, view: View) -> Line | None:
        if self._undrafted_at == (holders := self._archive.standing().holders):
            return None  # nothing has changed that it could draft from, and asking costs tokens
        line = lines.line_of(self.name, self._first, view)
        brief = Brief(self._archive, self._strategies, line, view)
        for _ in range(_DRAFT_TRIES):
            try:
                return self._drafted(line, self._ask(brief.drafting_text, {}).text, view)
            except Unusable as error:
                brief.complaint = str(error)
                self._report(f"draft turned down: {error}")
        if (strategy := lines.unused(self._strategies, view.lines)) is not None:
            line = lines.line_of(self.name, strategy, view)
            if not repeats(line, view.lines):
                return line
        self._undrafted_at = holders
        return None

    def _drafted(self, line: Line, text: str, view: View) -> Line:
        reply = Reply(prose=text.rpartition("</think>")[2].replace("```", "\n"))
        if not (label := one_paragraph(reply.value("strategy"), MAX_LABEL)):
            raise Unusable("your answer has no `Strategy:` line")
        if same := [other for other in view.lines if other.playbook and alike(label, other.label)]:
            raise Unusable(f"{label!r} is too much like {same[0].agent}'s {same[0].label!r}")
        named = [strategy.name for strategy in self._strategies if strategy.name in reply.value("playbook").lower()]
        plan = one_paragraph(reply.value("plan"), MAX_REFLECTION)
        return line.model_copy(update={"label": label, "plan": plan, "playbook": (*named, line.playbook)[0]})
