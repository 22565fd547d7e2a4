"""What a user chooses about one run. None means the campaign's own earlier choice, or else the default."""

from dataclasses import dataclass
from pathlib import Path

from kernelarc.problem.candidate import Candidate
from kernelarc.store.records import Objective, Strictness


@dataclass(frozen=True)
class Authors:
    llm: str | None = None
    address: str | None = None
    command: str | None = None
    count: int = 3  # of each of those two kinds
    turn_seconds: float = 600.0  # of a command
    effort: str | None = None  # of a model that thinks
    reply_tokens: int | None = None  # None is what suits the effort
    max_tokens: int | None = None
    max_dollars: float | None = None
    price: tuple[float, float] | None = None  # dollars for a million tokens, in and out


@dataclass(frozen=True)
class Settings:
    budget: float = 300.0
    is_budget_firm: bool = True  # if not, each built-in agent's first ideas are judged even past it
    candidates: int | None = None
    target: float | None = None  # a speed-up over eager
    device: str | None = None  # one, or several
    ray: str | None = None  # a cluster's address
    objective: Objective | None = None
    precision: Strictness | None = None
    max_extra_bytes: int | None = None  # or UNLIMITED
    deterministic: bool | None = None
    sanitize: bool = False
    builds_libraries: bool = True  # of a function's result, so that it loads without a compiler
    is_hurried: bool = False  # if so, there is no `torch.compile` baseline, and a CPU's default plan is a library
    waits_for_baseline: bool = True  # if not, `torch.compile` is judged only if that takes no time beyond the search's
    seed: int | None = None
    start: Candidate | None = None
    retention: int | None = None  # how many conclusions agents see; None is all
    strategies: Path | None = None
    authors: Authors = Authors()
    learn_from: tuple[Path, ...] = ()
    sites: int = 0  # how many of the hottest are offered to authors, in place of the whole problem
    libraries: tuple[Path, ...] = ()  # none means those of the environment. The first is written to
