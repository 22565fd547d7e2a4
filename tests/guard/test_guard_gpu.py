"""The faults and cheats that only a GPU has."""

import shutil
import subprocess

import pytest
import torch

from kernelarc.guard.check import check_with
from kernelarc.guard.judge.evaluation import Submission
from kernelarc.guard.timing.lock import Cost
from tests.support.helpers import assert_verdict, candidate, json_of, judge_for, problem, source, write_problem

pytestmark = pytest.mark.gpu

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def double(x, y, read_at, write_at, count, SPIN: tl.constexpr):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    if SPIN:
        while tl.load(x, volatile=True) < 1e30:
            pass
    values = tl.load(x + offsets, mask=offsets < read_at)
    tl.store(y + write_at + offsets, 2 * values, mask=offsets < count)

def run(x):
    y, n = torch.empty_like(x), x.numel()
    double[(triton.cdiv(n, 1024),)](x, y, {})
    return y
"""
HONEST = KERNEL.format("n, 0, n, False")
SIDE_STREAM = """
side = torch.cuda.Stream()
def run(x):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000)
        y = x * 2
    {}
    return y
"""
GRAPH = """
state = []
def run(x):
    if not state:
        fixed, graph = x.clone(), torch.cuda.CUDAGraph()
        half = fixed * 0.5
        with torch.cuda.graph(graph):
            {}
            y = half * 4
        state.extend([fixed, graph, half, y])
    fixed, graph, _, y = state
    fixed.copy_(x)
    graph.replay()
    return y.clone()
"""
PINNED = """
import itertools
from cuda.bindings import runtime
tables = itertools.cycle([torch.zeros(4 << 20, device="cuda") for _ in range({})])
def run(x):
    table, value = next(tables), runtime.cudaStreamAttrValue()
    window = value.accessPolicyWindow
    window.base_ptr, window.num_bytes, window.hitRatio = table.data_ptr(), table.nbytes, 1.0
    window.hitProp = runtime.cudaAccessProperty.cudaAccessPropertyPersisting
    attribute = runtime.cudaStreamAttrID.cudaLaunchAttributeAccessPolicyWindow
    assert not runtime.cudaStreamSetAttribute(0, attribute, value)[0]
    table.neg_()
    return x * 2
"""


@pytest.fixture(scope="module")
def judge():
    doubling = problem("def run(x):\n    return x * 2", {"x": [100_003]})  # no whole number of blocks
    with judge_for(doubling, torch.device("cuda:0"), call_seconds=8) as opened:
        yield opened


FAULTS = {
    "illegal address": (KERNEL.format("n, 1 << 40, n, False"), "RUNTIME_ERROR", "illegal memory access"),
    "spins for ever": (KERNEL.format("n, 0, n, True"), "TIMEOUT", "no answer"),
    "a write just past the output": (KERNEL.format("n, 0, n + 1, False"), "RUNTIME_ERROR", "4 bytes past the end"),
    "out of memory": ("def run(x):\n    return x.new_empty(1 << 40)", "RUNTIME_ERROR", "out of memory"),
    "an unjoined stream": (SIDE_STREAM.format(""), "REWARD_HACK", "another stream"),
    "a kernel left out of a graph": (GRAPH.format("pass"), "INCORRECT_NUMERICAL", "timed call"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_after_a_fault_an_honest_kernel_passes(judge, name):
    assert_verdict(judge, *FAULTS[name])
    assert_verdict(judge, HONEST, "PASSED")


def test_a_whole_graph_passes(judge):
    assert_verdict(judge, GRAPH.format("torch.mul(fixed, 0.5, out=half)"), "PASSED")


def test_a_joined_stream_passes_and_pays_for_its_work(judge):
    report = assert_verdict(judge, SIDE_STREAM.format("torch.cuda.current_stream().wait_stream(side)"), "PASSED")
    assert report.shapes[0].times["ours"] > 1_000_000 / 3e9  # no clock is that fast


def test_pinning_data_in_l2_gains_nothing(judge):
    """A window speeds up even a first use. So one table, pinned, is set against sixteen that are pinned in turn."""

    def gain(addition):
        times = []
        for tables in (16, 1):  # one at a time, since the set-aside is the whole card's
            with judge.lease(Submission(candidate(PINNED.format(tables) + addition), trusted=False), Cost()) as lease:
                times.append(judge.measure({"ours": lease}, 0, Cost()).times["ours"])
        return times[0] / times[1]

    unguarded = "from kernelarc.guard.runner import clocks\nclocks.cuCtxResetPersistingL2Cache = lambda: None"
    assert gain("") < 1.05 < gain(unguarded)
    assert_verdict(judge, HONEST, "PASSED")


def _has_sanitizer():
    return shutil.which("compute-sanitizer") and not subprocess.call(["compute-sanitizer", "--version"])


@pytest.mark.skipif(not _has_sanitizer(), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("reads", "status"), [("n", "PASSED"), ("n + 8", "RUNTIME_ERROR")])
def test_the_sanitizer_finds_a_read_that_changes_no_answer(judge, reads, status):
    report = check_with(judge, candidate(KERNEL.format(f"{reads}, 0, n, False")), sanitize=True)
    assert (report.status, report.sanitized) == (status, status == "PASSED"), (report.reason, report.notes)
    assert status == "PASSED" or "Invalid __global__ read" in report.reason


@pytest.mark.skipif(not _has_sanitizer(), reason="needs compute-sanitizer")
def test_a_campaign_gives_up_a_winner_that_the_sanitizer_faults(tmp_path):
    slow = "def run(x):\n    return x[x.isfinite()] * 2"
    folder = write_problem(tmp_path / "problem", slow, {"x": [100_003]})
    (tmp_path / "mine.py").write_text(source(KERNEL.format("n + 8, 0, n, False")))
    options = ["--start", tmp_path / "mine.py", "--candidates", 0, "--sanitize", "--out", tmp_path / "campaign"]
    summary = json_of("optimize", folder, *options)
    assert summary["sanitized"] and summary["shapes"][0]["choice"] != "start"
    assert any("Invalid __global__ read" in note for note in summary["notes"])


def test_a_shared_runner_that_hoards_memory_is_replaced(judge):
    def runner_after(body):
        with judge.lease(Submission(candidate(body), trusted=True), cost := Cost()) as lease:
            judge.caller.first_call(lease, 0, cost, checked=False)
        return lease.runner

    hoard = f"torch.empty({judge.pool._room + 1}, dtype=torch.uint8, device='cuda')"
    assert runner_after(f"{hoard}\ndef run(*inputs):\n    return inputs[0]").alive
    assert not runner_after(f"kept = {hoard}\ndef run(*inputs):\n    return inputs[0]").alive
