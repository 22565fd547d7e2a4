"""How often the guard keeps a copy of the incumbent, and how often it keeps a candidate that is truly 3% faster.

The kernel is a matrix product. The incumbent runs it and then idles, for a time set to make the gain 3%.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, median

import torch

from kernelarc.device.target import present_target
from kernelarc.guard import verdict
from kernelarc.guard.judge.confirmation import confirm, contested
from kernelarc.guard.judge.evaluation import Incumbent, Rules, Submission, eager_submission
from kernelarc.guard.judge.judge import PUBLISH, Judge, open_judge
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.errors import MachineError
from kernelarc.problem.model import Input, Problem, Record, Workload
from kernelarc.store.records import Evidence

GAIN = 0.03
COPIES = 100
GAINS = 10
_REPORT_EVERY = 10
_SOURCE = """import time

import torch

from kernelarc.runtime.torch_compat.measuring import spin

IDLE_SECONDS = {idle!r}  # variant {variant}


def run(a, weight):
    product = a @ weight.T
    if IDLE_SECONDS and a.is_cuda:
        spin(int(IDLE_SECONDS * 2e9))
    elif IDLE_SECONDS:
        until = time.perf_counter() + IDLE_SECONDS
        while time.perf_counter() < until:
            pass
    return product
"""


class NoiseRow(Record):
    candidates: str
    processes: str
    kept: int
    tried: int


class NoiseReport(Record):
    device: str
    clock: str
    incumbent_seconds: float
    margin: float
    true_gain: float
    rows: list[NoiseRow]


def _submission(idle: float, variant: int = 0, trusted: bool = True) -> Submission:
    return Submission(Candidate(files={"solution.py": _SOURCE.format(idle=idle, variant=variant)}), trusted)


def _problem(device: torch.device) -> Problem:
    size = 4096 if device.type == "cuda" else 512
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    inputs = tuple(Input(name=name, kind="random", shape=(size, size), dtype=dtype) for name in ("a", "weight"))
    workload = Workload(id="0", label=f"{size} cubed", axes={}, inputs=inputs)
    source = _SOURCE.format(idle=0, variant=0)
    return Problem(name="product", reference=source, outputs={"product": dtype}, workloads=(workload,))


def _long_run(judge: Judge, idle: float, rounds: int) -> tuple[float, float]:
    """Returns the incumbent's time, and the share of it that the plain product saves."""
    submissions = {"incumbent": _submission(idle), "plain": _submission(0, variant=-1)}
    cost = Cost()
    with judge.lease_together(submissions, "plain", cost, 0) as leases:
        pairs = [judge.time(list(leases.values()), 0, PUBLISH, cost) for _ in range(rounds)]
    return median(slow for slow, _ in pairs), fmean(1 - quick / slow for slow, quick in pairs)


def _evaluate(judge: Judge, submission: Submission, incumbent: Incumbent) -> Evidence:
    with judge.begin_evaluation(submission) as evaluation:
        judge.screen(evaluation, {0: incumbent.seconds})
        confirm(judge, evaluation, contested(evaluation, {0: incumbent}, always=False), floors=[0.0])
    failure = evaluation.evidence.failure
    if failure:
        raise MachineError(f"the guard rejected an honest product: {failure.reason}")
    return evaluation.evidence


def _mistake(evidence: Evidence) -> str:
    shares = [f"{mine / theirs:.3f}" for duel in evidence.duels for mine, theirs in duel.pairs]
    screened = evidence.screened[0] / evidence.standing[0]
    return f"misjudged: {screened:.3f} of the incumbent's time in screening; in its duel, {' '.join(shares) or 'none'}"


def _count_kept(
    judge: Judge,
    submissions: list[Submission],
    incumbent: Incumbent,
    progress: Callable[[str], None],
    *,
    are_faster: bool,
) -> int:
    with ThreadPoolExecutor(judge.pool.size) as threads:
        try:
            kept = 0
            evaluated = threads.map(lambda submission: _evaluate(judge, submission, incumbent), submissions)
            for done, evidence in enumerate(evaluated, 1):
                is_kept = verdict.decide(evidence).outcome == "keep"
                if is_kept:
                    kept += 1
                if is_kept != are_faster:
                    progress(_mistake(evidence))
                if done % _REPORT_EVERY == 0:
                    progress(f"kept {kept} of {done}")
            return kept
        except BaseException:
            judge.pool.cancel()  # or Ctrl-C would wait for the duels in hand
            raise


def _tune_idle(judge: Judge) -> tuple[float, float, float]:
    """Returns the idle time, the incumbent's time and the gain. It iterates, because idling costs a launch too."""
    seconds, _ = _long_run(judge, 0, rounds=1)
    idle = 0.0
    gain = 0.0
    for _ in range(8):
        idle = max(idle + (GAIN - gain) * seconds, 1e-9)
        seconds, gain = _long_run(judge, idle, rounds=5)
        if abs(gain - GAIN) < GAIN / 20:
            break
    return idle, seconds, gain


def measure_noise(device: torch.device, progress: Callable[[str], None]) -> NoiseReport:
    problem = _problem(device)
    rows = []
    with open_judge(problem, device, Rules()) as judge:
        judge.calibrate(eager_submission(problem))
        idle, seconds, gain = _tune_idle(judge)
        progress(f"the gain measures {gain:.2%} of {seconds * 1e6:.0f} us, and the margin is {judge.margin:.2%}")
        incumbent = Incumbent(_submission(idle), seconds)
        for name, own_idle, count in ((f"{GAIN:.0%} faster", 0, GAINS), ("identical", idle, COPIES)):
            for trusted, processes in ((True, "shared, as for recipes"), (False, "new for every pair")):
                submissions = [_submission(own_idle, variant + 1, trusted) for variant in range(count)]
                progress(f"{name}, processes {processes}:")
                kept = _count_kept(judge, submissions, incumbent, progress, are_faster=not own_idle)
                rows.append(NoiseRow(candidates=name, processes=processes, kept=kept, tried=count))
    return NoiseReport(
        device=present_target(device).name,
        clock=judge.clock,
        incumbent_seconds=seconds,
        margin=judge.margin,
        true_gain=gain,
        rows=rows,
    )
