"""What a campaign remembers. Times are seconds; shapes are numbered as in `Setup.shapes`."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, computed_field

from kernelarc.problem.model import Record
from kernelarc.problem.recipe import Recipe
from kernelarc.problem.structure import Structure

MAX_LABEL = 160
MAX_REFLECTION = 1200

Objective = Literal["device", "wall"]
Strictness = Literal["tolerance", "strict"]
Role = Literal["exploit", "near-miss", "structural"]
EventKind = Literal["note", "baseline", "keep", "plateau", "draft", "turn", "verdict", "pause"]
Outcome = Literal["keep", "lateral", "revert", "reject"]
Status = Literal[
    "PASSED",
    "INCORRECT_SHAPE",
    "INCORRECT_DTYPE",
    "INCORRECT_NUMERICAL",
    "RUNTIME_ERROR",
    "COMPILE_ERROR",
    "TIMEOUT",
    "REWARD_HACK",
]


class Failure(Record):
    status: Status
    reason: str
    workload: int | None = None


class Precision(Record):
    """The error against float64, as a multiple of the reference's own, on the output where it is worst."""

    label: Literal["full", "unknown", "reduced"] = "unknown"
    multiple: float | None = None
    output: str = ""
    max_absolute_error: float = 0.0  # these two are against the reference
    max_relative_error: float = 0.0

    @staticmethod
    def worst(found: "Sequence[Precision]") -> "Precision":
        return max(found, key=lambda one: (("full", "unknown", "reduced").index(one.label), one.multiple or 0))

    @property
    def described(self) -> str:
        if self.multiple is None and self.label == "reduced":
            return "reduced precision: integers that differ from the reference's where it has no tie"
        if self.multiple is None:
            return "unknown precision, as there is no float64 answer to compare with"
        multiple = f"{self.multiple:,.{2 if self.multiple < 100 else 0}f}"
        return f"{self.label} precision: {multiple} times the reference's own error against float64"


class Duel(Record):
    """Interleaved pairs on one shape: (the challenger's time, the incumbent's)."""

    shape: int
    incumbent: str
    pairs: tuple[tuple[float, float], ...] = ()
    incumbent_failure: Failure | None = None


class KernelProfile(Record):
    """All launches of one kernel in one call. Without CUPTI it is one of torch's operators, and has times alone."""

    name: str = Field(max_length=MAX_LABEL)
    launches: int
    seconds: float
    blocks: int = 0
    threads: int = 0
    registers: int = 0
    local_bytes: int = 0  # a thread: spills, and arrays that are indexed at run time
    shared_bytes: int = 0


class KernelCounters(Record):
    """One launch, by Nsight Compute."""

    name: str = Field(max_length=MAX_LABEL)
    values: dict[str, float]


class Evidence(Record):
    failure: Failure | None = None
    screened: dict[int, float] = {}  # rough, and never published
    standing: dict[int, float] = {}  # the incumbents' times at that moment
    complete: bool = False  # every workload was checked
    duels: tuple[Duel, ...] = ()
    margin: float = 0.0
    judge: str = ""  # whose device all these times are from; that of the campaign's own process has no name
    screen_seconds: float = 0.0  # without compiling or queueing
    device_seconds: float = 0.0
    compile_seconds: float = 0.0
    profile: dict[int, tuple[KernelProfile, ...]] = {}  # these two are for authors, and decide nothing
    counters: dict[int, tuple[KernelCounters, ...]] = {}


class Verdict(Record):
    outcome: Outcome
    status: Status
    reason: str
    won: dict[int, float] = {}


class Line(Record):
    """One agent's strategy until its next plateau: search `moves` on top of `base`, or write by a playbook."""

    agent: str
    number: int  # 0 is the agent's own strategy, the rest are drafts
    label: str = Field(max_length=MAX_LABEL)
    role: Role
    base: Recipe = {}
    moves: tuple[str, ...]
    playbook: str = ""  # only an author's line has one
    plan: str = Field(default="", max_length=MAX_REFLECTION)  # what its drafter means to do
    sources: tuple[int, ...] = ()  # the attempts whose conclusions it was drafted from
    born: int = 0  # how many attempts the campaign had then


class Conclusion(Record):
    attempt: int
    agent: str
    kind: Literal["win", "near-miss", "trap"]
    label: str = Field(max_length=MAX_LABEL)
    reflection: str = Field(max_length=MAX_REFLECTION)
    recipe: Recipe
    speedups: dict[int, float]  # over eager; empty if it was rejected


class EarlierConclusion(Record):
    """One that another campaign reached on the same structure, and that came with an entry of the library."""

    kind: Literal["win", "near-miss", "trap"]
    label: str = Field(max_length=MAX_LABEL)
    reflection: str = Field(max_length=MAX_REFLECTION)
    device: str = Field(max_length=MAX_LABEL)


class Attempt(Record):
    number: int
    agent: str
    line: int | None  # None for a baseline
    candidate: str
    recipe: Recipe
    parent: int | None = None
    hypothesis: str
    evidence: Evidence
    verdict: Verdict


class ShapeFacts(Record):
    label: str
    workloads: tuple[int, ...]
    floor: float  # the roofline's time
    inputs: str = ""  # as a call sees them
    streaming: float | None = None  # one pointwise call that moves as many bytes, by the same clock


class Constraints(Record):
    max_extra_bytes: int | None = None  # of peak memory, over the reference's
    deterministic: bool = False


class Setup(Record):
    """One device, its software and the rules. Times from different set-ups are never compared."""

    device: str
    versions: dict[str, str]
    clock: str
    precision: Strictness
    shapes: tuple[ShapeFacts, ...]
    margin: float
    bytes_per_second: float
    flop_per_second: dict[str, float]
    capability: int = 0  # 90 for Hopper
    facts: str = ""  # what an author should know of the device
    constraints: Constraints = Constraints()

    @property
    def is_gpu(self) -> bool:
        return "cuda" in self.versions


class Spending(Record):
    seconds: float = 0.0  # of the budget
    baseline_compile_seconds: float = 0.0
    device_seconds: float = 0.0


class Charge(Record):
    tokens: int = 0
    dollars: float = 0.0


class Usage(Charge):
    """Of language models, over all set-ups and sites."""

    authors: dict[str, Charge] = {}


class SiteRecord(Record):
    """A site that is offered to authors. Its campaign has a workload for each size at which the graph holds it."""

    name: str = Field(pattern=r"^[\w-]+$")  # also that of its folder
    structure: Structure
    keys: tuple[str, ...]  # of each workload's places
    counts: tuple[int, ...]  # and how many those are


class WholeGraph(Record):
    """A problem's graph as a site. A kernel for the problem, called with `arguments`, is one for that site."""

    name: str = Field(pattern=r"^[\w-]+$")
    structure: Structure
    reference: str
    parameters: str
    arguments: str
    shapes: tuple[int, ...] = ()


class QueuedSubmission(Record):
    """An outside agent's candidate, from the moment that it is queued."""

    line: Line
    setup: int  # the one that its agent was briefed on
    candidate: str
    hypothesis: str
    parent: int | None = None


class Receipt(Record):
    """Where a submission's verdict is."""

    setup: int
    attempt: int
    is_duplicate: bool


class SiteResult(Record):
    """Equal sites of one shape's plan. Its times are those of one."""

    label: str
    count: int
    kernel: str  # a move's name, or "library" for PyTorch's own call
    seconds: float | None  # alone, and rough; None if there was no time to measure it
    floor: float  # the roofline's time

    @computed_field  # type: ignore[prop-decorator]
    @property
    def roofline_share(self) -> float | None:
        return self.floor / self.seconds if self.seconds else None


class ShapeResult(Record):
    choice: str
    times: dict[str, float]  # by contender: "ours", "eager", "torch_compile", ...
    wall_times: dict[str, float]
    busy_times: dict[str, float] = {}  # of the baselines' kernels alone, on up to three shapes
    peak_bytes: dict[str, int] = {}
    sites: tuple[SiteResult, ...] = ()  # those that take the most time first


class Result(Record):
    candidate: str
    attempts: int  # how many the campaign had when this was measured
    stopped: str
    shapes: tuple[ShapeResult, ...]
    is_reference: bool
    precision: Precision
    sanitized: bool = False  # compute-sanitizer ran it and found nothing
    notes: tuple[str, ...] = ()


class Event(Record):
    seconds: float
    agent: str
    kind: EventKind
    text: str
