"""Every attempt as data for the page's script, with the sources and diffs that fit."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from kernelarc.campaign.wording import duration
from kernelarc.guard.verdict import passed_times
from kernelarc.problem.candidate import Candidate
from kernelarc.report.history import History
from kernelarc.store.folder import Store
from kernelarc.store.records import Attempt, Conclusion

MOST_SOURCES = 1000
MOST_CHARACTERS = 16_000_000
_LONGEST_DIFFED = 5000  # lines; difflib's time grows with their square


def row(attempt: Attempt, conclusion: Conclusion | None, shapes: int) -> dict[str, Any]:
    verdict = attempt.verdict
    evidence = attempt.evidence
    times = passed_times(evidence)
    kernels = [(shape, kernel) for shape, profile in evidence.profile.items() for kernel in profile]
    return {
        "number": attempt.number,
        "agent": attempt.agent,
        "parent": attempt.parent,
        "kind": "rejected" if evidence.failure else conclusion.kind if conclusion else "baseline",
        "hypothesis": attempt.hypothesis,
        "reason": f"{verdict.status}: {verdict.reason}" if evidence.failure else verdict.reason,
        "speedup": round(max(conclusion.speedups.values(), default=0), 2) if conclusion else 0,
        "times": [duration(times[shape]) if shape in times else "" for shape in range(shapes)] if times else [],
        "won": list(verdict.won),
        "profile": [[shape, kernel.name, kernel.launches, duration(kernel.seconds)] for shape, kernel in kernels],
    }


class Sources:
    """Texts are kept once each: most candidates carry the same few files."""

    def __init__(self, store: Store, attempts: Sequence[Attempt], history: History) -> None:
        self._store = store
        self._attempts = attempts
        self._characters = 0
        self.texts: dict[str, int] = {}
        self.by_attempt: dict[int, dict[str, Any]] = {}
        for attempt in _by_interest(attempts, history):
            if len(self.by_attempt) >= MOST_SOURCES or self._characters > MOST_CHARACTERS:
                break
            if attempt.number not in self.by_attempt:
                self.by_attempt[attempt.number] = self._of(attempt)

    def _place(self, text: str) -> int:
        self._characters += 0 if text in self.texts else len(text)
        return self.texts.setdefault(text, len(self.texts))

    def files(self, candidate: Candidate) -> list[tuple[str, int]]:
        names = sorted(candidate.files, key=lambda name: (name != candidate.entry, "/" in name, name))
        return [(name, self._place(candidate.files[name])) for name in names]

    def _of(self, attempt: Attempt) -> dict[str, Any]:
        candidate = self._store.candidate(attempt.candidate)
        found: dict[str, Any] = {"files": self.files(candidate)}
        if attempt.parent is not None and attempt.parent < attempt.number:
            found["diff"] = self._place(
                diff(self._store.candidate(self._attempts[attempt.parent].candidate), candidate)
            )
        return found


def _by_interest(attempts: Sequence[Attempt], history: History) -> Iterable[Attempt]:
    for holder in history.standings.holders.values():
        yield from reversed(history.lineage(holder))
    order = ("keep", "reject", "lateral", "revert")
    yield from sorted(attempts, key=lambda attempt: (order.index(attempt.verdict.outcome), -attempt.number))


def diff(parent: Candidate, child: Candidate) -> str:
    """Entry files are compared whatever their names. A file that only one has is named, and not shown."""
    old = {child.entry if name == parent.entry else name: text for name, text in parent.files.items()}
    lines = []
    for name in sorted(old.keys() | child.files.keys(), key=lambda name: (name != child.entry, name)):
        before, after = (files.get(name, "").splitlines() for files in (old, child.files))
        if name not in old or name not in child.files:
            lines.append(f"@@ {name} is {'removed' if name in old else 'new'}")
        elif before != after and max(len(before), len(after)) > _LONGEST_DIFFED:
            lines.append(f"@@ {name} has changed, and is too long to compare")
        elif before != after:
            lines += [f"@@ {name}", *list(difflib.unified_diff(before, after, lineterm=""))[2:]]
    return "\n".join(lines)
