"""All that an author needs for its next attempt. Every part has a cap, so a brief does not grow with its campaign."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelarc.agents.authors import lines
from kernelarc.agents.authors.layout import abridged, clipped, fenced, listing, microseconds, table
from kernelarc.agents.authors.profiles import profile_text
from kernelarc.agents.drafting import score
from kernelarc.agents.protocol import Archive, View
from kernelarc.agents.strategy import MAX_PLAYBOOK, Strategy
from kernelarc.guard.verdict import best_estimates, passed_times
from kernelarc.problem.candidate import ENTRY, Candidate
from kernelarc.problem.gathering import CUDA_HELPER, cuda_helper
from kernelarc.problem.model import Tolerance
from kernelarc.store.names import is_as_written, is_authored
from kernelarc.store.records import Attempt, Conclusion, Line

# Characters, in a brief of full size.
_REFERENCE = 16_000
_SOURCE = 40_000
_TABLE = 5000
_PROFILES = 9000
_HISTORY = 6000
_CONCLUSIONS = 7000
_OTHERS = 3000
_HOPPER = 90
_OWN_ATTEMPTS = 8
_OTHER_SOURCES = 12
_ROLES = {
    "exploit": "Exploit a win: start from {}, and attack the largest cost that is left in it.",
    "near-miss": "Revive near-misses: start from {}. If they lower different costs, combine them before dropping one.",
    "structural": "This line is structural: find an algorithm, language or layout of your own. It may lose at first.",
}


def prompt(name: str) -> str:
    return (Path(__file__).parent / "prompts" / f"{name}.md").read_text(encoding="utf-8").strip()


def _right_if(tolerance: Tolerance) -> str:
    if tolerance.source == "none":
        return "it is as accurate as the reference, against float64, on every element"
    return (
        f"|yours - reference| <= {tolerance.atol:g} + {tolerance.rtol:g} |reference| "
        f"on {tolerance.matched_ratio:.0%} of the elements"
    )


def _section(title: str, *parts: str) -> str:
    return "\n\n".join([f"# {title}", *filter(None, parts)]) if any(parts) else ""


def _bullets(items: Iterable[str], limit: float) -> str:
    return clipped("\n".join(f"- {item}" for item in items), limit)


class Brief:
    def __init__(self, archive: Archive, strategies: Sequence[Strategy], line: Line, view: View) -> None:
        self._archive = archive
        self._strategies = strategies
        self._line = line
        self._view = view
        self._setup = archive.setup
        self._standing = archive.standing()
        self.history = sorted(view.history, key=lambda attempt: attempt.number)
        self.working = lines.working_attempt(line, view.history)
        self.how = ""  # to answer
        self.complaint = ""  # about the last answer
        self._shown: int | None = None

    def show(self, number: int) -> None:
        """Raises InputError."""
        self._shown = self._archive.attempt(number).number
        self.complaint = ""

    def source(self, number: int | None) -> Candidate:
        if number is None:
            return Candidate(files={ENTRY: self._archive.problem.reference})
        return self._archive.source(number)

    def files(self) -> dict[str, str]:
        """For an author that works in a folder: its working source, and the others' best."""
        files = self.source(self.working).files | ({CUDA_HELPER: cuda_helper()} if self._setup.is_gpu else {})
        others = [*self._line.sources, *self._standing.holders.values(), *(b.attempt for b in self._view.best.values())]
        for number in list(dict.fromkeys(others))[:_OTHER_SOURCES]:
            files |= {f"attempts/{number}/{path}": text for path, text in self.source(number).files.items()}
        return files

    def text(self, room: float = 1.0) -> str:
        """`room` scales every cap. What can best be spared shrinks fastest."""
        spare = room**2
        sections = [
            _section("Task", prompt("rules"), prompt("gpu" if self._setup.is_gpu else "cpu") if room > 0.1 else ""),
            _section("Parts to build on", prompt("parts")) if self._setup.capability == _HOPPER and room > 0.3 else "",
            self._problem(room),
            self._strategy(spare),
            self._times(room),
            _section("Where the time goes", clipped("\n\n".join(self._profiles()), _PROFILES * spare)),
            self._conclusions(spare),
            self._earlier(spare),
            self._others(spare),
            self._own_attempts(room),
            self._working_source(room),
            "" if self._shown is None else self.attempt_text(self._shown, room),
            _section("Your last answer was not timed", self.complaint),
            _section("How to answer", self.how),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"

    def drafting_text(self, room: float = 1.0) -> str:
        taken = [f"{line.agent}: {line.label}" for line in reversed(self._view.lines) if line.playbook]
        books = [f"{strategy.name}: {strategy.label}" for strategy in self._strategies]
        sections = [
            self._problem(room),
            self._times(room),
            _section("Where the time goes", clipped("\n\n".join(self._profiles()), _PROFILES * room**2)),
            self._conclusions(room),
            _section("Strategies, live and retired", _bullets(taken, _CONCLUSIONS * room)),
            _section("Playbooks", _bullets(books, _OTHERS)),
            _section("Your last draft was turned down", self.complaint),
            _section("Draft a new strategy", self._role(), prompt("draft")),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"

    def attempt_text(self, number: int, room: float = 1.0) -> str:
        attempt = self._archive.attempt(number)
        profile = clipped(profile_text(attempt), _PROFILES * room**2)
        source = listing(self.source(number), _SOURCE * room)
        return _section(f"Attempt #{number}, by {attempt.agent}", self._verdict(attempt), profile, source)

    def _problem(self, room: float) -> str:
        problem = self._archive.problem
        setup = self._setup
        shapes = [f"shape {index}, {shape.label}: {shape.inputs}" for index, shape in enumerate(setup.shapes)]
        shapes += [f"checked but not timed: {load.label}" for load in problem.workloads if not load.timed]
        limits = dict.fromkeys(_right_if(workload.tolerance) for workload in problem.workloads)
        rule = f"`{problem.checker}` accepts it" if problem.checker else ", or by shape ".join(list(limits)[:3])
        shortened = abridged if self._archive.is_site else clipped
        facts = [
            f"`run({', '.join(problem.input_names)})` returns {', '.join(problem.outputs) or 'nothing'}.",
            f"It also updates {', '.join(problem.updates)} in place." if problem.updates else "",
            f"An answer is right if {rule}.",
            "Lower precision than the reference's is rejected." if setup.precision == "strict" else "",
        ]
        return _section(
            f"Problem: {problem.name[:200]}",
            clipped(problem.description, _OTHERS * room),
            fenced(shortened(problem.reference, _REFERENCE * room), "python"),
            clipped(" ".join(filter(None, facts)), _OTHERS),
            _bullets(shapes, _TABLE * room),
        )

    def _role(self) -> str:
        return _ROLES[self._line.role].format(" and ".join(f"#{number}" for number in self._line.sources))

    def _strategy(self, room: float) -> str:
        line = self._line
        books = [book.playbook_for(self._setup.capability) for book in self._strategies if book.name == line.playbook]
        playbook = clipped(books[0], MAX_PLAYBOOK * room) if books and room > 0.01 else ""
        return _section(f"Your strategy: {line.label}", line.plan, self._role(), playbook)

    def _times(self, room: float) -> str:
        setup = self._setup
        standing = self._standing
        working = None if self.working is None else self._archive.attempt(self.working)
        own = passed_times(working.evidence) if working else {}
        columns = standing.baselines | ({f"#{self.working}, yours": own} if own else {})
        rows = [
            [
                index,
                *(microseconds(times.get(index)) for times in columns.values()),
                f"{microseconds(standing.times[index])} (#{standing.holders[index]})",
                microseconds(shape.streaming),
                microseconds(shape.floor),
                f"{shape.floor / standing.times[index]:.0%}",
            ]
            for index, shape in enumerate(setup.shapes)
        ]
        rates = "".join(f", {rate / 1e12:.3g} TFLOP/s in {dtype}" for dtype, rate in setup.flop_per_second.items())
        versions = ", ".join(f"{name} {version}" for name, version in setup.versions.items())
        return _section(
            "Device and times",
            f"{setup.device}; {setup.facts or 'no more is known of it'}; {versions}. "
            f"Measured: {setup.bytes_per_second / 1e9:,.0f} GB/s{rates}. Times are microseconds, by {setup.clock}. "
            "They come from different moments and inputs, so they can disagree by a few percent. The floor is the "
            "roofline's time; the copy is one pointwise call that moves as many bytes, timed as a candidate is. To be "
            f"kept, a candidate must beat the best by over {setup.margin:.1%} on at least one shape, in interleaved "
            "pairs. The result gives each shape to its best, so a candidate may specialise.",
            clipped(table(["shape", *columns, "best", "copy", "floor", "floor / best"], rows), _TABLE * room),
        )

    def _profiles(self) -> list[str]:
        """Of its own latest work, and then of the best on each shape."""
        numbers = [self.working, *(attempt.number for attempt in self.history[:-3:-1])]
        own = [number for number in dict.fromkeys(numbers) if number is not None]
        texts = [profile_text(self._archive.attempt(number)) for number in own]
        holders = self._standing.holders
        for number in dict.fromkeys(number for number in holders.values() if number not in own):
            held = [shape for shape, holder in holders.items() if holder == number]
            texts.append(profile_text(self._archive.attempt(number), held))
        return list(filter(None, texts))

    def _verdict(self, attempt: Attempt) -> str:
        verdict = attempt.verdict
        if attempt.evidence.failure:
            return f"rejected, {verdict.status}: {verdict.reason}"
        return f"{verdict.outcome}, {verdict.reason}; {self._by_shape(attempt)}"

    def _by_shape(self, attempt: Attempt) -> str:
        times = best_estimates(attempt.evidence)
        return "us by shape: " + ", ".join(microseconds(times.get(shape)) for shape in range(len(self._setup.shapes)))

    def _own_attempts(self, room: float) -> str:
        latest = self.history[: -_OWN_ATTEMPTS - 1 : -1]
        told = [f"#{attempt.number} ({attempt.hypothesis[:240]}): {self._verdict(attempt)}" for attempt in latest]
        return _section("Your attempts, latest first", _bullets(told, _HISTORY * room))

    def _conclusions(self, room: float) -> str:
        """The best wins, what authors tried lately, the tuning of its working source, and the best of the rest."""
        own = {attempt.number for attempt in self.history[-_OWN_ATTEMPTS:]}
        ranked = sorted((c for c in self._view.conclusions if c.attempt not in own), key=score, reverse=True)
        written = [c for c in ranked if is_as_written(c.recipe)]
        families = {(c.kind, frozenset(c.recipe)): c for c in reversed(ranked) if not is_as_written(c.recipe)}
        wins = [c for c in ranked if c.kind == "win"][:6]
        latest = sorted(written, key=lambda c: -c.attempt)[:14]
        working = {} if self.working is None else self._archive.attempt(self.working).recipe
        tuned = [c for c in ranked if is_authored(working) and c.recipe.keys() == working.keys()][:10]
        rest = sorted(families.values(), key=score, reverse=True)[:8]
        chosen = {conclusion.attempt: conclusion for conclusion in (*wins, *latest, *tuned, *rest)}
        return _section("What the others found", _bullets(map(self._told, chosen.values()), _CONCLUSIONS * room))

    def _earlier(self, room: float) -> str:
        told = [f"{one.kind} on {one.device}: {one.label}; {one.reflection[:300]}" for one in self._archive.earlier]
        return _section("What earlier campaigns found on this graph", _bullets(reversed(told), _CONCLUSIONS * room))

    def _told(self, conclusion: Conclusion) -> str:
        attempt = self._archive.attempt(conclusion.attempt)
        outcome = conclusion.reflection[:300] if attempt.evidence.failure else self._by_shape(attempt)
        return f"{conclusion.kind} #{conclusion.attempt}, {conclusion.agent}: {conclusion.label}; {outcome}"

    def _others(self, room: float) -> str:
        live = {line.agent: line.label for line in self._view.lines}
        ranked = sorted(self._view.best.items(), key=lambda item: -item[1].speedup)
        told = [
            f"{agent} ({live.get(agent, 'retired')}): #{best.attempt}, {best.speedup:.2f} times eager"
            for agent, best in ranked
            if agent != self._line.agent
        ]
        return _section("The others' best, whose source you may read", _bullets(told, _OTHERS * room))

    def _working_source(self, room: float) -> str:
        if self.working is None:
            return _section("Your working source", "The reference above, as solution.py.")
        return _section(f"Your working source: #{self.working}", listing(self.source(self.working), _SOURCE * room))
