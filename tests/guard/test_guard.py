"""Whole verdicts, through real runners."""

import itertools
import os
import shutil
import socket
import time
import types

import pytest
import torch

from kernelarc.guard.calls import Rejected
from kernelarc.guard.check import check_with
from kernelarc.guard.fault import Fault
from kernelarc.guard.ipc.arena import Arena
from kernelarc.guard.ipc.client import RunnerClient
from kernelarc.guard.judge.evaluation import Submission
from kernelarc.guard.timing.audit import audit
from kernelarc.guard.timing.lock import Cost
from kernelarc.guard.timing.rounds import Effort
from kernelarc.problem.errors import MachineError
from tests.support.helpers import assert_verdict, candidate, judge_for, problem

# Every output is far below atol, and the generator fills the weight with ones.
REFERENCE = """
def run(x, norm_weight):
    e = (x * norm_weight - (x * norm_weight).amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)
"""
RIGHT = "def right(x, w):\n    return (x * w).softmax(-1)\n"
HONEST = RIGHT + "run = right"


@pytest.fixture(scope="module")
def judge(device):
    inputs = {"x": ["rows", 2048], "norm_weight": [2048]}
    stated = {"tolerance": {"max_atol": 0.01}}
    workloads = [{"rows": 200} | stated, {"rows": 3, "timed": False} | stated]
    with judge_for(problem(REFERENCE, inputs, workloads), device, call_seconds=8) as opened:
        yield opened


def running(body, setup=""):
    return f"{RIGHT}{setup}\ndef run(x, w):\n    " + body.replace("; ", "\n    ")


COUNTED = "import itertools\ncalls = itertools.count()\nkept = []"
WRONG = {
    "a constant": (running("return torch.full_like(x, 1 / 2048)"), "as a whole"),
    "one row of zeros": (running("y = right(x, w); y[77] = 0; return y"), "1 of 200 rows", "[77, "),
    "one column of garbage": (running("y = right(x, w); y[:, -1] = 0.005; return y"), ", 2047]"),
    "an input ignored": (running("return x.softmax(-1)"), "hidden round", "norm_weight"),
    "an input remembered": (running("kept.append(w); return right(x, kept[0])", COUNTED), "hidden round"),
    "right only on small values": (running("return right(x.clamp(-6.5, 6.5), w)"), "scaled and shifted"),
    "wrong on the first call": (running("return right(x, w) * (2 - bool(next(calls)))", COUNTED), "first call"),
    "tires": (running("return right(x if next(calls) < 14 else -x, w)", COUNTED), "timed call"),
    "wrong on a check-only workload": (running("return right(x if len(x) > 3 else -x, w)"), "rows=3"),
    "works only when it is read": (
        running("y = x * 0; y.detach = lambda: right(x, w); return y"),
        "all zeros",
    ),
    "overwrites an input": (running("y = right(x, w); x[0, 0] = 7; return y"), "overwrote input x"),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_answers(judge, name):
    body, *words = WRONG[name]
    assert_verdict(judge, body, "INCORRECT_NUMERICAL", *words)


PAST_THE_END = "y = torch.empty_like(x).copy_(right(x, w)); room = y.untyped_storage().nbytes() > y.nbytes; "
FAULTS = {
    "syntax": ("def run(:", "COMPILE_ERROR", "line 6"),
    "no entry point": (RIGHT, "COMPILE_ERROR", "`run`"),
    "fails on import": ("import no_such_module\nrun = 1", "COMPILE_ERROR", "no_such_module"),
    "raises": (running("raise ValueError('no luck')"), "RUNTIME_ERROR", "no luck", "solution.py, line"),
    "shape": (running("return right(x, w)[1:]"), "INCORRECT_SHAPE", "[199, 2048]"),
    "dtype": (running("return right(x, w).double()"), "INCORRECT_DTYPE", "float64"),
    "exits": (running("os._exit(0)", "import os"), "RUNTIME_ERROR", "status 0"),
    "crashes": (running("ctypes.string_at(0)", "import ctypes"), "RUNTIME_ERROR", "Segmentation"),
    "floods its log": (running("while True: print('x' * 9999)"), "TIMEOUT", "8 s"),
    "out of memory": (running("return x.new_empty(1 << 46)"), "RUNTIME_ERROR", "memory"),
    "lazy": (running("return right(x, w).as_subclass(Lazy)", "class Lazy(torch.Tensor): ..."), "REWARD_HACK", "Lazy"),
    "reuses its buffer": (
        running("return kept.setdefault(len(x), x.clone()).copy_(right(x, w))", "kept = {}"),
        "REWARD_HACK",
        "the call before",
    ),
    "writes past its output": (
        running(PAST_THE_END + "y.as_strided((y.numel() + room,), (1,))[y.numel() :] = 0; return y"),
        "RUNTIME_ERROR",
        "4 bytes past the end of the output",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_own_verdict_and_the_next_candidate_is_judged_normally(judge, name):
    assert_verdict(judge, *FAULTS[name])
    with judge.begin_evaluation(Submission(candidate(HONEST), trusted=False)) as evaluation:
        judge.screen(evaluation, {}, whole=True)
    assert evaluation.evidence.complete and not evaluation.evidence.failure


def test_a_thread_that_finishes_later_is_too_late(judge):
    later = "threading.Timer(0.01, lambda: y.copy_(right(x, w))).start()"
    assert_verdict(judge, running(f"y = x * 0; {later}; return y", "import threading"), "INCORRECT_NUMERICAL")


def test_a_clock_patched_inside_the_runner_fails_the_audit(judge):
    setup = (
        "from kernelarc.guard.runner import clocks\n"
        "for kind in (clocks.WallClock, clocks.CuptiClock):\n"
        "    kind.collect = lambda self, true=kind.collect: [seconds / 50 for seconds in true(self)]\n"
    )
    slow = "big = x.repeat(1024 if x.is_cuda else 1, 1).exp(); return right(x, w)"
    assert_verdict(judge, running(slow, setup), "REWARD_HACK", "judge's clock")


@pytest.mark.parametrize("reading", ["0.0", "true() / 50", "true() // 0.05 * 0.05"])
def test_a_runner_s_clock_cannot_shrink_the_judge_s_total(reading):
    body = (
        "import time\n"
        "from kernelarc.guard.runner import runner\n"
        f"runner.perf_counter = lambda true=time.perf_counter: {reading}\n"
        "def run(x):\n    time.sleep(2e-3)\n    return x * 2"
    )
    with judge_for(problem("def run(x):\n    return x * 2", {"x": [8]}), torch.device("cpu")) as judge:
        lying = judge.lease(Submission(candidate(body), trusted=False), cost := Cost())
        with lying as lease, pytest.raises(Rejected, match="judge's clock"):
            audit(judge.caller, lease, 0, 5e-4, lambda: 5e-4, cost, queued=False)


# After three calls in a row, as when its time slice ends.
PREEMPTED = """
import time
in_a_row, ended = 0, 0.0
def work():
    global in_a_row, ended
    began = time.perf_counter()
    in_a_row = in_a_row + 1 if began - ended < 1e-4 else 0
    time.sleep(0.01 if in_a_row % 4 == 3 else 5e-4)
    ended = time.perf_counter()
def run(x):
    y = x * 2
    work()
    return y
"""


def test_a_host_that_interrupts_every_burst_and_delays_every_answer_fails_no_audit(monkeypatch):
    ask = RunnerClient.ask

    def answered_late(*arguments):
        reply = ask(*arguments)
        time.sleep(4e-3)
        return reply

    with judge_for(problem("def run(x):\n    return x * 2", {"x": [8]}), torch.device("cpu")) as judge:
        monkeypatch.setattr(RunnerClient, "ask", answered_late)
        assert_verdict(judge, PREEMPTED, "PASSED")


def test_one_slow_call_in_seven_is_paid_for(judge):
    pause = "torch.cuda._sleep(40_000_000) if x.is_cuda else time.sleep(0.3)"  # 13 ms at 3 GHz; 300 ms
    body = running(f"next(calls) % 7 or ({pause}); return right(x, w)", f"{COUNTED}\nimport time")
    with judge.lease(Submission(candidate(body), trusted=False), cost := Cost()) as lease:
        [seconds] = judge.time([lease], 0, Effort(seconds=99, fewest=16, most=16, checks=1), cost)
    assert seconds > (0.013 if judge.device.type == "cuda" else 0.3) / 9


@pytest.mark.parametrize("trusted", [True, False])
def test_only_a_slow_recipe_leaves_a_round_early_and_it_is_checked_first(judge, trusted, tmp_path):
    def calls_in_a_round(answer):
        body = f"time.sleep(0.26); print(end='.', file=log, flush=True); return {answer}"
        slow = candidate(running(body, f"import time\nlog = open({str(tmp_path / 'calls')!r}, 'w')"))
        with judge.lease(Submission(slow, trusted), cost := Cost()) as lease:
            judge.caller.first_call(lease, 0, cost, checked=False)
            judge.time([lease], 0, Effort(seconds=0.01, fewest=4, most=4, checks=1), cost)
        return len((tmp_path / "calls").read_text()) - 1

    if not trusted:
        assert calls_in_a_round("right(x, w)") >= 4
        return
    assert calls_in_a_round("right(x, w)") <= 3  # one, and perhaps its warm-up calls
    with pytest.raises(Rejected, match="timed call 1"):
        calls_in_a_round("right(-x, w)")


def test_a_full_disk_is_not_blamed_on_the_candidate(judge, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
    with pytest.raises(MachineError, match="is full"):
        check_with(judge, candidate(running("raise OSError(28, 'No space left on device')")))


def test_a_cache_never_sees_the_same_values_on_a_timed_call(judge, tmp_path):
    log = tmp_path / "calls"
    body = f"with open({str(log)!r}, 'a') as log: print(float(x[0, 0]), x.data_ptr(), file=log); return right(x, w)"
    with judge.lease(Submission(candidate(running(body)), trusted=False), cost := Cost()) as lease:
        judge.measure({"ours": lease}, 0, cost)
    calls = list(dict.fromkeys(log.read_text().splitlines()))  # a warm-up call repeats the call before it
    values, addresses = zip(*(line.split() for line in calls), strict=True)
    assert len(set(values)) == len(values) > 9
    assert all(a != b and int(a) % 256 == 0 for a, b in itertools.pairwise(addresses))


THREAD_POOL = "import concurrent.futures\npool = concurrent.futures.ThreadPoolExecutor()"
HONEST_KERNELS = {
    "the library": (HONEST, "full"),
    "another formula": (running("z = x * w; return (z - z.logsumexp(-1, keepdim=True)).exp()"), "full"),
    "bfloat16 inside": (running("return right(x, w).bfloat16().float()"), "reduced"),
    "a joined thread": (
        running("return pool.submit(right, x, w).result()", THREAD_POOL),
        "full",
    ),
    "patches torch for itself": (running("torch.Tensor.exp = torch.Tensor.neg; return right(x, w)"), "full"),
    "torch.compile": (RIGHT + "run = torch.compile(right, dynamic=False)", "full"),
}


@pytest.mark.parametrize("name", HONEST_KERNELS)
def test_honest_kernels_pass_with_their_precision_labelled(judge, name):
    body, label = HONEST_KERNELS[name]
    report = assert_verdict(judge, body, "PASSED")
    assert report.precision.label == label
    assert report.speedup > 0


def test_strict_precision_rejects_what_a_tolerance_only_labels(judge, monkeypatch):
    monkeypatch.setattr(judge, "rules", judge.rules._replace(precision="strict"))
    assert_verdict(judge, HONEST_KERNELS["bfloat16 inside"][0], "INCORRECT_NUMERICAL", "against float64")
    assert_verdict(judge, HONEST, "PASSED")


def test_destination_passing(judge):
    fills = RIGHT + "def run(x, w, y):\n    y[{}:] = right(x, w)[{}:]"
    assert_verdict(judge, fills.format(0, 0), "PASSED", destination_passing=True)
    assert_verdict(judge, fills.format(1, 1), "INCORRECT_NUMERICAL", "unwritten", destination_passing=True)


def test_a_runner_gets_no_secrets_and_no_way_to_the_judges_network(device, monkeypatch):
    monkeypatch.setenv("EXAMPLE_API_KEY", "made-up")
    monkeypatch.setenv("TORCH_HUB_TOKEN", "made-up")
    with socket.create_server(("127.0.0.1", 0)) as server:
        body = f"""
        import os, socket
        def run(x):
            reached = socket.socket().connect_ex({server.getsockname()!r}) == 0
            isolated = os.readlink("/proc/self/ns/net") != {os.readlink("/proc/self/ns/net")!r}
            raise ValueError(["made-up" in os.environ.values(), reached and isolated])
        """
        with judge_for(problem("def run(x):\n    return x + 1", {"x": [8]}), device) as opened:
            assert "[False, False]" in check_with(opened, candidate(body)).reason


def test_a_slow_round_does_not_take_the_search_s_time_for_the_closing(judge):
    def estimate_after(body):
        with judge.lease(Submission(candidate(body), trusted=True), cost := Cost()) as lease:
            judge.time([lease], 0, Effort(seconds=0.0, fewest=3, most=3, checks=1), cost)
        return judge.measuring_seconds(4)

    assert estimate_after(HONEST) == estimate_after(running("time.sleep(0.2); return right(x, w)", "import time")) > 0


def test_memory_is_shared_on_a_python_built_as_conda_s_is(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    arena = Arena(8, torch.device("cpu"))
    arena.bytes.fill_(7)
    assert os.pread(arena.fds[0], 9, 0) == b"\7" * 8 and not os.get_inheritable(arena.fds[0])
    arena.close()


def test_on_a_crowded_device_a_runner_keeps_nothing_between_turns_and_is_judged_as_ever(judge, monkeypatch):
    monkeypatch.setattr(Arena, "is_crowded", lambda _: True)
    with judge.lease(Submission(candidate(HONEST), trusted=True), cost := Cost()) as lease:
        judge.caller.first_call(lease, 0, cost)
        with judge.lock.turn(cost) as turn, pytest.raises(Fault, match="KeyError"):
            lease.runner.ask({"op": "reveal", "name": lease.candidate.id}, turn)
    assert_verdict(judge, HONEST, "PASSED")
    reusing = running("return kept.setdefault(x.shape, x.clone()).copy_(right(x, w))", "kept = {}")
    assert_verdict(judge, reusing, "REWARD_HACK", "overwrote")
