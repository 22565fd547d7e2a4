"""Replies, briefs, lines and strategies. The verdicts here are scripted."""

import random
import textwrap
import threading
import time
import types

import pytest

from kernelarc.agents.authors import lines
from kernelarc.agents.authors.author import Answer, Author, TooLong
from kernelarc.agents.authors.command import CommandWriter, anchored
from kernelarc.agents.authors.intake import make_proposal
from kernelarc.agents.authors.reply import Unusable, apply_reply, read_reply
from kernelarc.agents.protocol import Proposal
from kernelarc.agents.sources import source_name
from kernelarc.agents.strategy import built_in_strategies, read_strategies, with_built_in
from kernelarc.campaign.archive import ReadOnly
from kernelarc.campaign.budget import Budget
from kernelarc.campaign.ledger import Ledger
from kernelarc.campaign.outside import Desk
from kernelarc.campaign.team import searching
from kernelarc.problem.candidate import Candidate, load_candidate
from kernelarc.problem.errors import InputError
from kernelarc.store.folder import Store
from kernelarc.store.records import Duel, Evidence, Failure, Line, Setup, ShapeFacts
from tests.support.helpers import candidate, problem

RUN = "def run(x):\n    return x\n"
BASE = Candidate(files={"solution.py": "import old\nA = 1  \nB = 1\n" + RUN, "old.py": ""})


def applied(text):
    return apply_reply(read_reply(text), BASE).files


@pytest.mark.parametrize(
    "text",
    [
        f"FILE solution.py\n```python\n{RUN}```",
        f"Sure!\n```\npip install x\n```\n```python\n{RUN}```\nDone.",
        f"### **File: `solution.py`**\n\n~~~\n{RUN}~~~".replace("\n", "\r\n"),
        f"<think>\n```python\ndef run(): draft\n</think>```python fast.py\n{RUN}```",
        f"FILE solution.py\n```\n{RUN}```\nIt replaces:\n```\ndef run(x): ...\n```",
        "1. FILE solution.py\n" + textwrap.indent(f"```python\n{RUN}```", "    "),
        f"```markdown\nFILE solution.py\n```python\n{RUN}```\n```",
    ],
)
def test_a_whole_file_is_found_however_a_model_dresses_it(text):
    assert applied(text) == {"solution.py": RUN}


def test_a_cuda_file_and_the_launcher_travel_with_a_solution(tmp_path):
    solution = f'from kernelarc_cuda import Kernel\nk = Kernel("kernel.cu", "k")\nNOT = "../up.cu"\n{RUN}'
    kernel = '#include "parts/a.cuh"\n__global__ void k() {}\n'
    files = applied(f"```python\n{solution}```\n```cuda\n{kernel}```\n```\n// parts/a.cuh\n```")
    assert set(files) == {"solution.py", "kernel.cu", "parts/a.cuh", "kernelarc_cuda.py"}
    Candidate(files=files | {"unused.cu": "", "../up.cu": ""}).write(tmp_path / "mine")
    assert load_candidate(tmp_path / "mine").files == files


def edits(*pairs):
    return "".join(f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n" for old, new in pairs)


@pytest.mark.parametrize("form", ["EDIT solution.py\n```\n{}```\nSo now:\n```\ndef run(x): ...\n```", "{}"])
def test_edits_apply_in_turn_and_forgive_trailing_spaces(form):
    files = applied(form.format(edits(("A = 1\nB = 1", r"A = '\1'"), ("return x", "return A"))))
    assert files == {"solution.py": "import old\nA = '\\1'\ndef run(x):\n    return A\n", "old.py": ""}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (edits(("= 1", "= 2")), "stands there 2 times"),
        (edits(("", "x")), "nothing to search for"),
        ("EDIT new.py\n" + edits(("a", "b")), "the files are: solution.py, old.py"),
        ("```\n<<<<<<< SEARCH\nA\n```", "lacks its"),
        ("```python\ndef run(", "cut off"),
        ("FILE ../x.py\n```\n```", "not a path inside"),
    ],
)
def test_a_reply_that_cannot_be_used_says_why(text, reason):
    with pytest.raises(Unusable, match=reason):
        applied(text)


def test_no_reply_raises_anything_else():
    rng = random.Random(0)
    pieces = [*edits(("A = 1", "B")).split("\n"), "```", "````py", RUN, "FILE a.py", "EDIT solution.py", "Base: 9"]
    pieces += ["Hypothesis:", "KNOBS = {1", "KNOBS = 3", "\0", "\ud800", "  x", "(" * 300, "import a", "'''"]
    made = 0
    for _ in range(3000):
        try:
            reply = read_reply("\n".join(rng.choices(pieces, k=rng.randrange(14))))
            proposal = make_proposal(apply_reply(reply, BASE), reply.hypothesis)
        except (Unusable, InputError):
            continue
        made += bool(proposal.candidate.model_dump_json() and proposal.hypothesis.encode())
    assert made > 10


def test_comments_and_spacing_make_no_new_source_but_indentation_does():
    plain = source_name(candidate("if 1:\n  a=1\nb=2\n"))
    assert plain == source_name(candidate("if 1:  # why\n\n    a = 1\nb = 2"))
    assert plain != source_name(candidate("if 1:\n  a=1\n  b=2\n"))


class Scripted:
    def __init__(self, folder):
        shapes = [ShapeFacts(label="only", workloads=[0], floor=0.1)]
        facts = {"versions": {}, "margin": 0.01, "bytes_per_second": 1, "flop_per_second": {}, "capability": 90}
        self.store = store = Store(folder)
        store._database.execute("PRAGMA synchronous = OFF")
        store.save_problem(problem(RUN, {"x": [4]}))
        setup = store.add_setup(Setup(device="made up", clock="script", precision="tolerance", shapes=shapes, **facts))
        store.save_setting("setup", setup)
        self.ledger = Ledger(store, setup, Budget(60, time.monotonic()), None, lambda _: None)
        self.ledger.record("baseline", None, Proposal({}, candidate(RUN), "eager"), self.evidence(1.0))
        self.books = [book for book in built_in_strategies() if book.playbook]

    def evidence(self, seconds):
        if seconds is None:
            return Evidence(failure=Failure(status="RUNTIME_ERROR", reason="scripted " * 200))
        times = self.ledger.standings.times
        holders = self.ledger.standings.holders
        duels = [
            Duel(shape=0, incumbent=holder.candidate, pairs=[(seconds, times[0])] * 4) for holder in holders.values()
        ]
        return Evidence(screened={0: seconds}, standing=dict(times), complete=True, duels=duels, margin=0.01)

    def record(self, agent, seconds, lines_of_code=1):
        if not any(line.agent == agent for line in self.ledger.lines):
            self.ledger.add_line(lines.line_of(agent, self.books[len(self.ledger.lines)]))
        source = candidate(f"N = {self.ledger.attempts}\n" * lines_of_code + RUN)
        return self.ledger.record(agent, 0, make_proposal(source, "idea " * 300), self.evidence(seconds)).number

    def brief(self, agent):
        return Desk(self.store, agent).brief()


def test_a_brief_stays_bounded_however_long_the_campaign(tmp_path):
    script = Scripted(tmp_path)
    rng = random.Random(0)
    sizes = []
    for count in (60, 500):
        for _ in range(count):
            script.record(rng.choice("abc"), rng.choice([None, rng.random()]))
        script.record("a", 0.001 / count, lines_of_code=20_000)
        sizes.append(len(script.brief("a").text()))
    assert sizes[1] < 1.1 * sizes[0] < 80_000
    assert len(script.brief("a").text(1 / 16)) < 8000


def test_the_working_source_is_mended_twice_and_then_the_best_returns(tmp_path):
    script = Scripted(tmp_path)
    best = script.record("a", 0.5)
    working = [(script.record("a", seconds), script.brief("a").working) for seconds in (0.9, None, None, None, 0.505)]
    assert [found for _, found in working] == [best, working[1][0], working[2][0], best, working[4][0]]


def test_after_plateaus_exploit_near_miss_and_structural_lines_are_all_alive(tmp_path):
    script = Scripted(tmp_path)
    win = script.record("a", 0.5)
    near = {script.record("b", 0.51), script.record("c", 0.52)}
    for agent, book in zip("abc", script.books[3:], strict=False):
        script.ledger.add_line(lines.line_of(agent, book, script.ledger.view(agent, None)))
    drafted = [(line.role, set(line.sources)) for line in script.ledger.lines[3:]]
    assert drafted == [("exploit", {win}), ("near-miss", near), ("structural", set())]


def test_an_outside_agent_on_a_plateau_is_given_another_strategy_and_keeps_it(tmp_path):
    script = Scripted(tmp_path)
    last = [script.record("a", 2.0) for _ in range(lines.PATIENCE["structural"])][-1]
    text = script.brief("a").text()
    assert f"# Your strategy: {script.books[1].label}" in text and "You have left" in text and f"- #{last} (" in text
    assert script.brief("a").text() == text
    assert f"# Your strategy: {script.books[3].label}" in script.brief("b").text()


def test_a_brief_shrinks_until_it_fits_a_small_model(tmp_path):
    class Small:
        works_on_files = False

        def ask(self, text, files):
            if len(text) > 4000:
                raise TooLong
            return Answer(f"```\n{RUN}```" if "# How to answer" in text and "def run" in text else "")

    script = Scripted(tmp_path)
    author = author_with(script, Small())
    assert author.propose(author.first_line(), script.ledger.view("a", 0))


def author_with(script, writer, report=lambda _: None):
    return Author("a", script.books[0], script.books, writer, ReadOnly(script.ledger), report)


def test_a_program_is_judged_by_its_files_whatever_it_prints_and_cannot_spoil_a_draft(tmp_path, monkeypatch):
    (tmp_path / "my.sh").write_text(
        "if [ -f solution.py ]; then echo A = 1 >> solution.py; else printf '\\351' > solution.py; fi\n"
        "printf 'Hypothesis: a constant\\nStrategy: do without\\n\\n~~~~\\n'"
    )
    monkeypatch.chdir(tmp_path)
    script = Scripted(tmp_path)
    author = author_with(script, CommandWriter(anchored("sh my.sh|cat"), 60, threading.Event()))
    [proposal] = author.propose(author.first_line(), script.ledger.view("a", 0))
    assert proposal.hypothesis == "a constant" and proposal.candidate.files["solution.py"].endswith("A = 1\n")
    assert author.draft(script.ledger.view("a", None)).label == "do without"


def test_no_part_of_an_echoed_key_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", key := "made-up-" * 20)
    echo = types.SimpleNamespace(works_on_files=False, ask=lambda *_: Answer(edits((key, ""))))
    reports = []
    author = author_with(script := Scripted(tmp_path), echo, reports.append)
    assert author.propose(author.first_line(), script.ledger.view("a", 0)) == []
    assert reports and not any("made-up" in report for report in reports)


def test_nine_playbooks_each_show_only_the_card_at_hand():
    books = [book for book in built_in_strategies() if book.playbook]
    assert len(books) == 9
    for book in books:
        hopper, blackwell, cpu = map(book.playbook_for, (90, 100, 0))
        assert "## Hopper" in hopper and "## Blackwell" not in hopper and "## Blackwell" in blackwell
        assert "## Moves" in cpu and "## Hopper" not in cpu


@pytest.mark.parametrize("name", ["baseline", "recall", "tuner", "llm-1"])
def test_a_strategy_cannot_take_the_name_of_one_of_kernelarc_s_own(name, tmp_path):
    (store := Store(tmp_path)).save_setting("strategies", [{"name": name, "label": "mine", "moves": ["addmm"]}])
    assert searching(store)[0].name == f"own-{name}"


def test_an_author_keeps_a_name_that_a_built_in_agent_got_later(tmp_path):
    line = Line(agent="precision", number=0, label="mine", role="structural", moves=(), playbook="fusion")
    names = [{strategy.name for strategy in searching(Store(tmp_path), lines)} for lines in ([], [line])]
    assert names[0] - names[1] == {"precision"}


def test_a_user_overrides_and_adds_strategies(tmp_path):
    (tmp_path / "fusion.md").write_bytes("\ufeff# mine\r\nFuse it all.\r\n".encode())
    (tmp_path / "my way.md").write_text("Just do it.")
    (tmp_path / "tuner.toml").write_text("patience = 5")
    books = {book.name: book for book in with_built_in(read_strategies(tmp_path, built_in_strategies()))}
    assert list(books)[:3] == ["fusion", "my-way", "tuner"] and len(books) == 13
    assert (books["tuner"].patience, books["tuner"].batch) == (5, 4)
    assert (books["fusion"].label, books["fusion"].playbook) == ("mine", "Fuse it all.")
    assert "inductor" in books["fusion"].moves
    for text, message in (("moves = ['magic']", "no 'magic'"), ("patiense = 3", "field patiense"), ("=", "TOML")):
        (tmp_path / "fusion.toml").write_text(text)
        with pytest.raises(InputError, match=f"fusion.toml.*{message}"):
            read_strategies(tmp_path, [])
