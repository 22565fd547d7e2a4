"""Outside agents: their briefs, their submissions and the verdicts on those."""

import shlex
import time

import torch

from kernelarc.agents.authors import lines
from kernelarc.agents.authors.brief import Brief
from kernelarc.agents.authors.intake import make_proposal
from kernelarc.agents.authors.layout import table
from kernelarc.campaign import run
from kernelarc.campaign.archive import ReadOnly
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.site_standings import present_sites, site_folder, summarize_sites, wins_of
from kernelarc.campaign.submissions import SubmissionReport, report_on
from kernelarc.campaign.summary import OFFERED_HEADERS, current_setup, offered_rows, summarize
from kernelarc.campaign.team import playbooks_of, searching
from kernelarc.guard.devices import choose_device
from kernelarc.guard.judge.syntax import inspect_source
from kernelarc.guard.tools.dry_run import DryRun, dry_run
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import InputError
from kernelarc.store.folder import Store, read_campaign
from kernelarc.store.names import EAGER, is_reserved
from kernelarc.store.ownership import is_searching, right_to_judge
from kernelarc.store.records import Line, QueuedSubmission

MAX_NAME = 40
_POLL_SECONDS = 0.2
_NAMED = 5
_HOW = """Write solution.py and the files that it needs, in a folder of your own. Then run:

    kernelarc submit {folder} solution.py --agent {agent} --idea "what you change, and which cost it should lower"

The others see the first 160 characters of the idea. Where the device is on another machine, add `--queue`: you may
queue several, and their verdicts are in your next brief once the queue has been drained there. Each is first
compiled for that GPU, and run on this CPU as far as Triton's interpreter and a CUDA emulator allow.

    kernelarc brief {folder} --agent {agent} --show 12    # the source and profile of attempt #12
    kernelarc brief {folder} --agent {agent} -o FOLDER    # as files: this brief, the sources, any helper"""
_SITES = """You can also take one site of the graph, as a small problem of its own: add `--site NAME` to both commands.

{table}"""


class Desk:
    """One outside agent's way into a campaign. It reads what a judge has recorded, and writes only to the queue."""

    def __init__(self, store: Store, agent: str, whole: Store | None = None) -> None:
        """For a site's campaign, `whole` is the one that it was cut from."""
        if not (0 < len(agent := agent.strip()) <= MAX_NAME and agent.isprintable()):
            raise InputError(f"an agent's name has 1 to {MAX_NAME} printable characters")
        if (setup := current_setup(store)) is None:
            raise self._unready(store)
        self._store = store
        self._whole = whole
        self._called = agent
        self._ledger = Ledger(store, setup, Budget(0, 0), store.setting("retention"), lambda _: None)
        if EAGER not in self._ledger.standings.baseline_times:
            raise self._unready(store)
        inside = [strategy.name for strategy in searching(store, self._ledger.lines)]
        self._name = f"outside-{agent}" if agent in inside or is_reserved(agent) else agent
        self.problem = ReadOnly(self._ledger).problem
        self._playbooks = playbooks_of(store, self._ledger.setup)

    @staticmethod
    def _unready(store: Store) -> InputError:
        command = f"kernelarc optimize {shlex.quote(str(store.folder))} --candidates 0"
        return InputError(f"the campaign in {store.folder} has no baselines yet: wait for them, or run `{command}`")

    def _line(self, wanted: str | None = None, *, may_turn: bool = False) -> Line:
        """The line that it was last given. A brief gives it another at a plateau, or if it asks for one."""
        ledger = self._ledger
        setting = f"outside {self._ledger.setup_id}"
        with self._store.editing(setting) as given:
            judged = ledger.last_line(self._name)
            line = Line.model_validate(given[self._name]) if self._name in given else judged
            line = judged if judged and line and judged.number > line.number else line
            is_flat = (
                may_turn and line and ledger.history(self._name, line.number).fruitless >= lines.PATIENCE[line.role]
            )
            named = {book.name: book for book in self._playbooks}
            if wanted is not None and wanted not in named:
                raise InputError(f"there is no strategy {wanted!r}; the strategies are {', '.join(named)}")
            if not line or (line.playbook != wanted if wanted else is_flat):
                used = [known.playbook for known in (*ledger.lines, *map(Line.model_validate, given.values()))]
                others = [book for book in named.values() if not line or book.name != line.playbook]
                least_used = min(others, key=lambda book: used.count(book.name))
                strategy = named.get(wanted or ("" if line else self._called), least_used)
                line = lines.line_of(self._name, strategy, ledger.view(self._name, None))
            given[self._name] = line.model_dump(mode="json")
        return line

    def _brief(self, line: Line) -> Brief:
        return Brief(ReadOnly(self._ledger), self._playbooks, line, self._ledger.view(self._name, line.number))

    def brief(self, strategy: str | None = None) -> Brief:
        last = self._ledger.last_line(self._name)
        retired = self._brief(last).history if last else []
        line = self._line(strategy, may_turn=True)
        brief = self._brief(line)
        queued = [s for s in self._store.queue().values() if s.line.agent == self._name]
        brief.history = brief.history or retired  # it may not have heard their verdicts yet
        notes = [
            f"You have left {last.label!r}. Change your algorithm, language or layout, as your new strategy says."
            if last and last.number < line.number
            else "",
            f"{len(queued)} of your submissions are in the queue." if queued else "",
            _HOW.format(folder=self._address(), agent=shlex.quote(self._called)),
            _SITES.format(table=table(OFFERED_HEADERS, rows))
            if (rows := offered_rows(summarize_sites(self._store)))
            else "",
        ]
        brief.how = "\n\n".join(filter(None, notes))
        return brief

    def _address(self) -> str:
        if self._whole:
            return f"{shlex.quote(str(self._whole.folder))} --site {self._store.folder.name}"
        return shlex.quote(str(self._store.folder))

    def show(self, number: int) -> str:
        return self._brief(lines.line_of(self._name, self._playbooks[0])).attempt_text(number)

    def queue(self, candidate: Candidate, idea: str, *, tries_it: bool = False) -> SubmissionReport:
        """A duplicate, and source that does not parse, need no device and are answered at once.

        If it `tries_it`, so is one for an absent GPU that does not compile, or that is wrong on the CPU.
        """
        if candidate.destination_passing and self._store.site():
            raise InputError("a site's kernel returns its results, and is not given them to fill")
        proposal = make_proposal(candidate, idea)
        ledger = self._ledger
        if (earlier := ledger.first_verdict(proposal.recipe)) is not None:
            return report_on(self._store, ledger.setup_id, earlier, is_duplicate=True)
        tried = DryRun(inspect_source(proposal.candidate), "not yet compiled or run")
        if tries_it and not tried.failure and ledger.setup.capability and not torch.cuda.is_available():
            tried = dry_run(self.problem, proposal.candidate, ledger.setup.capability)
        if failure := tried.failure:
            return SubmissionReport(status=failure.status, reason=failure.reason, outcome="reject", agent=self._name)
        line = self._line()
        submission = QueuedSubmission(
            line=line,
            setup=ledger.setup_id,
            candidate=proposal.candidate.id,
            hypothesis=proposal.hypothesis,
            parent=self._brief(line).working,
        )
        number = self._store.enqueue(submission, proposal.candidate)
        names = sorted(proposal.candidate.files, key=len)
        waiting = len(self._store.queue())
        files = ", ".join(sorted(names[:_NAMED])) + (
            f" and {len(names) - _NAMED} more files" if len(names) > _NAMED else ""
        )
        reason = f"{files}, {tried.note}; {waiting} in the queue, which `kernelarc drain` judges"
        return SubmissionReport(status="QUEUED", reason=reason, agent=self._name, submission=number)

    def submit(
        self, candidate: Candidate, idea: str, device: str | None, observer: run.Observer, *, tries_it: bool = False
    ) -> SubmissionReport:
        """Waits for whoever is judging in the campaign; if no one is, it judges."""
        if device:
            choose_device(device)  # a wrong one is refused before anything is queued
        store = self._store
        queued = self.queue(candidate, idea, tries_it=tries_it and not device)

        def settled() -> SubmissionReport | None:
            """A keep must be in the result too, unless a running search will see to that."""
            report = queued if queued.submission is None else _report(store, queued.submission)
            is_due = report and report.is_kept and not store.site()
            return None if is_due and not (summarize(store).final or is_searching(store)) else report

        while not (report := settled()):
            with right_to_judge(store) as is_free:
                if is_free and not settled():
                    run.drain(store, device, 0, observer)
                    continue
            time.sleep(_POLL_SECONDS)
        if self._whole and report.is_kept:
            return report.model_copy(update={"whole": _judge_the_whole(self._whole, device, observer)})
        return report


def _judge_the_whole(store: Store, device: str | None, observer: run.Observer) -> str:
    """Says what the sites' kernels have done for it."""
    while not is_searching(store):
        with right_to_judge(store) as is_free:
            if is_free:
                before = summarize(store)
                run.drain(store, device, 0, observer)
                after = summarize(store)
                if after.shapes == before.shapes:
                    return "The whole is not measurably faster with it, so the result stays as it was."
                return f"The whole now runs at {after.speedup[EAGER]:.2f}x eager."
        time.sleep(_POLL_SECONDS)
    return "The running search will judge the whole with it, before it ends."


def _report(store: Store, submission: int) -> SubmissionReport | None:
    if not (receipt := store.receipt(submission)):
        return None
    report = report_on(store, receipt.setup, receipt.attempt, is_duplicate=receipt.is_duplicate)
    return report.model_copy(update={"submission": submission})


def drain(store: Store, device: str | None, tuning_seconds: float, observer: run.Observer) -> list[SubmissionReport]:
    """The reports on all that is in the queues now, the sites' first. A running `optimize` gives them just as well."""
    reports = []
    for site in present_sites(store):
        with read_campaign(site_folder(store.folder, site.name), writes=True) as own:
            if own.queue() or (tuning_seconds and (wins := wins_of(own)) and wins.written):
                reports += drain(own, device, tuning_seconds, observer)
    waiting = list(store.queue())
    while True:
        with right_to_judge(store) as is_free:
            if is_free:
                run.drain(store, device, tuning_seconds, observer)
        if all(map(store.receipt, waiting)):
            return reports + [report for number in waiting if (report := _report(store, number))]
        time.sleep(_POLL_SECONDS)
