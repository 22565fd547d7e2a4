"""Checks and times one site's kernel in a runner. Its times only choose what to propose: no verdict rests on them."""

import contextlib
from collections.abc import Iterator, Sequence
from statistics import median

import torch

from kernelarc.compiler.sites import Site
from kernelarc.guard.fault import Fault
from kernelarc.guard.ipc.client import MEMORY_BYTES, RunnerClient
from kernelarc.guard.judge.judge import Judge
from kernelarc.guard.timing.lock import Cost
from kernelarc.problem.candidate import Candidate

_CALLS = 7
MOST_CALLS = 2 + 2 * _CALLS  # of one try
_CALL_SECONDS = 10.0
_COMPILE_SECONDS = 60.0
# As a share of the largest value: a few roundings in 16 bits or TF32; in FP32, any order of the sum.
_ALLOWED_ERROR = {"bfloat16": 2**-5, "float16": 2**-8, "tfloat32": 2**-8, "float32": 2**-14}


def time_site(judge: Judge, kernel: Candidate, plain: Candidate, site: Site, to_beat: float, cost: Cost) -> float:
    """Returns the kernel's seconds. Raises Fault if it fails, or if its values are not those of the plain calls."""
    request = {"name": kernel.id, "operands": site.operands}
    on_device = torch.cuda.device(judge.device) if judge.device.type == "cuda" else contextlib.nullcontext()
    with on_device, judge.pool.borrow(cost, shared=True) as runner, _loaded(judge, runner, [kernel, plain], cost):
        with judge.lock.turn(cost) as turn:
            errors = runner.ask({"op": "compare_site", "plain": plain.id, **request}, turn)["errors"]
        if not all(error <= _ALLOWED_ERROR[site.dtype] for error in errors):
            raise Fault("INCORRECT_NUMERICAL", f"it differs from the plain calls by {max(errors):.1e} of their range")

        def reading() -> float:
            with judge.lock.turn(cost, timing=True) as turn:
                reply = runner.ask({"op": "time_site", "clock": judge.clock, "calls": _CALLS, **request}, turn)
            return float(median(reply["seconds"]))

        seconds = reading()
        # The least of many noisy readings is a lucky one, so a new leader must repeat its time.
        return max(seconds, reading()) if seconds < to_beat else seconds


@contextlib.contextmanager
def _loaded(judge: Judge, runner: RunnerClient, candidates: Sequence[Candidate], cost: Cost) -> Iterator[None]:
    """Unloads them afterwards, or they would push out the plans that the runner keeps loaded."""
    by_name = {candidate.id: candidate for candidate in candidates}
    limits = runner.limits
    runner.limits = limits._replace(call_seconds=_CALL_SECONDS, compile_seconds=_COMPILE_SECONDS)
    runner.loads += 1
    loaded = []
    try:
        with judge.lock.turn(cost, compiling=True) as turn:
            for name, candidate in by_name.items():
                runner.ask({"op": "load", "name": name, "candidate": candidate.model_dump()}, turn)
                loaded.append(name)
        yield
    finally:
        runner.limits = limits
        if runner.alive:
            with judge.lock.turn(cost, compiling=True) as turn:
                runner.ask({"op": "forget", "names": loaded, "room": MEMORY_BYTES}, turn)
