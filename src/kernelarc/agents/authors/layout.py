"""Markdown for briefs."""

import re
from collections.abc import Iterable, Sequence

from kernelarc.problem.candidate import Candidate
from kernelarc.problem.gathering import CUDA_HELPER

_CARRIED = re.compile(rf"lib_[0-9a-f]{{8}}/|reference_[0-9a-f]{{8}}\.py|{re.escape(CUDA_HELPER)}")  # not worth reading


def clipped(text: str, limit: float) -> str:
    """At the end of a line, if there is one near."""
    if len(text) <= limit:
        return text
    kept = text[: int(limit)]
    kept = kept.rpartition("\n")[0] if "\n" in kept[len(kept) // 2 :] else kept
    return f"{kept}\n[{len(text) - len(kept):,} more characters are left out]"


def abridged(text: str, limit: float) -> str:
    """Keeps its ending too, where an unrolled loop is over."""
    if len(text) <= limit:
        return text
    ending = text[-int(limit / 4) :].partition("\n")[2]
    return f"{clipped(text.removesuffix(ending), limit * 3 / 4)}\n{ending}"


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:.{1 if seconds >= 1e-5 else 2}f}"


def listing(candidate: Candidate, limit: float) -> str:
    """The entry file comes first."""
    parts = []
    unshown = []
    for path in sorted(candidate.files, key=lambda path: path != candidate.entry):
        if _CARRIED.match(path) or limit <= 0:
            unshown.append(path)
            continue
        text = clipped(candidate.files[path], limit)
        parts.append(f"FILE {path}\n{fenced(text, 'python' if path.endswith('.py') else 'cuda')}")
        limit -= len(text)
    if unshown:
        parts.append(clipped(f"It also carries {', '.join(unshown)}.", 500))
    if candidate.destination_passing or candidate.function != "run":
        passing = ", and is given its outputs to fill after its inputs" if candidate.destination_passing else ""
        parts.append(f"Its entry point is `{candidate.function}`{passing}. A whole new solution.py follows the rules.")
    return "\n\n".join(parts)
