"""`kernelarc report`, on made-up verdicts, in a real browser."""

import html
import os
import re
import shutil
import subprocess
import time

import pytest

from kernelarc.agents.protocol import Proposal
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.ledger import Ledger
from kernelarc.problem.errors import InputError
from kernelarc.report import rows
from kernelarc.report.history import History
from kernelarc.report.page import render, write_report
from kernelarc.store.folder import Store
from kernelarc.store.names import BASELINE, EAGER
from kernelarc.store.records import Duel, Evidence, Failure, Line, Setup, ShapeFacts
from tests.support.helpers import candidate, kernelarc, problem

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "</script><!--<img src=x onerror='document.body.remove()'>{{ 7 * 7 }}$\\frac$&amp;"


def blank(folder):
    store = Store(folder)
    example = problem("def run(x):\n    return -x", {"x": [4]}, name=MARKUP, description=MARKUP)
    store.save_problem(example)
    shapes = [ShapeFacts(label=label, workloads=[0], floor=0.1) for label in ("small", MARKUP)]
    facts = {"margin": 0.01, "bytes_per_second": 1, "flop_per_second": {}, "versions": {MARKUP: MARKUP}}
    setup = store.add_setup(Setup(device=MARKUP, clock="script", precision="tolerance", shapes=shapes, **facts))
    store.save_setting("setup", setup)
    return Ledger(store, setup, Budget(60, time.monotonic()), None, lambda _: None)


def record(ledger, agent, line, times, parent=None, hypothesis="an idea"):
    standings = ledger.standings
    evidence = Evidence(failure=Failure(status="RUNTIME_ERROR", reason=MARKUP))
    if times:
        duels = [
            Duel(shape=shape, incumbent=holder.candidate, pairs=[(times[shape], standings.times[shape])] * 4)
            for shape, holder in standings.holders.items()
        ]
        known = {"screened": dict(enumerate(times)), "standing": dict(standings.times), "duels": duels}
        evidence = Evidence(complete=True, margin=0.01, **known)
    source = candidate(f"# {MARKUP}\nVERSION = {ledger.attempts}\n")
    ledger.record(agent, line, Proposal({"move": {"n": ledger.attempts}}, source, hypothesis, parent), evidence)


@pytest.fixture
def ledger(tmp_path):
    ledger = blank(tmp_path)
    record(ledger, BASELINE, None, (4, 4), hypothesis=EAGER)
    for agent in ("ann", MARKUP):
        ledger.add_line(Line(agent=agent, number=0, label=f"first: {MARKUP}", role="structural", moves=()))
    record(ledger, "ann", 0, (1, 4))
    record(ledger, MARKUP, 0, None, hypothesis=MARKUP)
    record(ledger, MARKUP, 0, (9, 9))
    ledger.log(MARKUP, "plateau", f"first: {MARKUP}: 2 attempts without a keep")
    ledger.add_line(Line(agent=MARKUP, number=1, label="second", role="exploit", moves=(), sources=(1,)))
    record(ledger, MARKUP, 1, (4, 1), parent=1, hypothesis=MARKUP)
    return ledger


def test_the_course_of_each_agent_and_of_all(ledger):
    store = ledger.store
    attempts = list(ledger.store.attempts(1))
    history = History(ledger.setup, attempts, store.lines(1), store.events(1))

    def rounded(points):
        return [(candidates, round(seconds, 6)) for candidates, seconds in points]

    assert rounded(history.overall) == [(0, 4), (1, 2), (2, 2), (3, 2), (4, 1)]
    ann, other = history.courses.values()
    assert (rounded(ann.best), ann.plateaus, ann.drafts) == ([(1, 2)], [], [])
    assert rounded(other.best) == [(2, 4), (3, 4), (4, 2)] and rounded(other.tried) == [(3, 9), (4, 2)]
    assert [rounded(marks) for marks in (other.plateaus, other.drafts, other.keeps)] == [[(3, 4)], [(4, 2)], [(4, 2)]]
    assert [attempt.number for attempt in history.lineage(attempts[4])] == [1, 4]


def in_browser(path, fragment):
    """The page once its script has run, without the script and its data."""
    options = ["--headless", "--disable-gpu", "--no-first-run", *OFFLINE]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    command = [BROWSER, *options, f"--user-data-dir={path.parent / 'profile'}", "--dump-dom", path.as_uri() + fragment]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return re.sub(r"(?s)<script.*?</script>", "", shown)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_shows_attempts_and_diffs_and_text_stays_text(ledger, tmp_path):
    page = in_browser(write_report(ledger.store, tmp_path / "ré sumé"), "#attempt-4")
    assert "<img" not in page and "<!--<" not in page and "not closed" in page
    assert "Wins 2" in page and "Traps 1" in page and "Rejected 1" in page and "1 to 5 of 5" in page
    assert f"RUNTIME_ERROR: {html.escape(MARKUP, quote=False)}</small>" in page
    assert '<span class="removed">-VERSION = 1</span><span class="added">+VERSION = 4</span>' in page


def test_past_the_limit_winners_and_then_rejections_keep_their_source(ledger, monkeypatch):
    for number in range(20):
        record(ledger, "ann", 0, None if number == 7 else (5, 5))
    monkeypatch.setattr(rows, "MOST_SOURCES", 4)
    attempts = list(ledger.store.attempts(1))
    assert list(rows.Sources(ledger.store, attempts, History(ledger.setup, attempts, [], [])).by_attempt) == [
        1,
        4,
        0,
        12,
    ]


def test_a_campaign_with_no_baselines_is_told_so(tmp_path):
    with pytest.raises(InputError, match="no baselines yet"):
        render(blank(tmp_path).store)


def test_the_command_reports_a_closed_campaign_and_loads_nothing(campaign):
    assert kernelarc("report", campaign).returncode == 0
    page = (campaign / "report.html").read_text()
    assert "The result's source" in page and "the result is the reference" in page and "full precision" in page
    assert not re.findall(r"""(?:src|href)=["'](?!#|data:)|url\((?!#)""", page)
