"""Several judges: in processes of this machine, and on a Ray cluster."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from kernelarc.agents.protocol import Proposal
from kernelarc.campaign import judge_pool, run
from kernelarc.campaign.coordinator import Coordinator
from kernelarc.campaign.judge_pool import JudgePool
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.trial import try_out
from kernelarc.guard import devices
from kernelarc.guard.fault import Cancelled
from kernelarc.guard.judge.evaluation import Evaluation
from kernelarc.guard.remote import connect
from kernelarc.guard.remote.transport import Lost
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.problem.errors import InputError
from kernelarc.problem.locate import load_problem
from kernelarc.store.records import Duel, Evidence, Failure
from tests.agents.test_agents import Script, space  # noqa: F401
from tests.support.cluster import ADDRESS, can_isolate, isolated_cluster
from tests.support.helpers import COMMAND, candidate, sleepy, source, write_problem
from tests.support.processes import recorded, wait_until

TUNABLE = """
import time
KNOBS = {"TICKS": [20, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 5]}
TICKS = 20
def run(x):
    time.sleep(TICKS * 4e-4)
    return x * 2
"""


class ScriptedService:
    """Its device takes `pace` times the seconds that a candidate's source names. The times are made up."""

    def __init__(self, pace=1.0, fails=None, lost_at=None):
        self.pace = pace
        self.fails = fails
        self.lost_at = lost_at
        self.evaluations = {}

    def _step(self, name):
        if name == self.lost_at:
            raise Lost("scripted")

    def time(self, submission, shape):
        named = submission.candidate.files["solution.py"].rpartition("# takes ")
        return self.pace * (float(named[2]) if named[1] else 1.0)

    def begin_evaluation(self, number, submission):
        self._step("begin_evaluation")
        self.evaluations[number] = Evaluation(submission, None, Cost(), Evidence(margin=0.01))

    def screen(self, number, standing, focus, whole):
        self._step("screen")
        evaluation = self.evaluations[number]
        failure = self.fails and Failure(status=self.fails, reason="scripted")
        times = {shape: self.time(evaluation.submission, shape) for shape in standing}
        evaluation.note(screened=times, standing=standing, complete=True, failure=failure)
        return evaluation

    def confirm(self, number, incumbents, floors):
        self._step("confirm")
        evaluation = self.evaluations[number]
        duels = [
            Duel(
                shape=shape,
                incumbent=held.submission.candidate.id,
                pairs=[(self.time(evaluation.submission, shape), self.time(held.submission, shape))] * 4,
            )
            for shape, held in incumbents.items()
        ]
        evaluation.note(duels=tuple(duels))
        return evaluation

    def profile(self, number):
        self._step("profile")
        return self.evaluations[number]

    def end_evaluation(self, number):
        self._step("end_evaluation")

    def capacity(self):
        return 2

    terms = set_margin = cancel = resume = lambda *_: None
    device_seconds = lambda _: 0.0  # noqa: E731


@pytest.fixture
def scripted(space, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(judge_pool, "JudgeService", lambda _: ScriptedService())
    script = Script(tmp_path, space)
    script.judge_pool = judge_pool.JudgePool(
        SimpleNamespace(margin=0.01, lock=DeviceLock(torch.device("cpu"))), script.ledger
    )
    return script


@contextlib.contextmanager
def sent_abroad(script, service, close=lambda: None):
    """The home judge is the busier, so the next candidate goes to the other."""
    (opened := Future()).set_result(service)
    transport = SimpleNamespace(name="other", close=close)
    with script.judge_pool.joined_by([connect.Connection(transport, opened)]), script.judge_pool.acquire(at_home=True):
        yield


def judged(script, seconds):
    proposal = Proposal({"addmm": {"takes": seconds}}, candidate(f"# takes {seconds}"), "scripted")
    return try_out(script.judge_pool, script.ledger, "library", 0, proposal)


@pytest.mark.parametrize("pace", [0.5, 2.0])
def test_a_verdict_rests_on_the_times_of_one_device(scripted, pace):
    with sent_abroad(scripted, ScriptedService(pace)):
        slower = judged(scripted, 1.5)
        faster = judged(scripted, 0.8)
    assert (slower.evidence.judge, slower.evidence.standing[0], slower.verdict.outcome) == ("other", pace, "revert")
    assert (faster.evidence.judge, faster.verdict.outcome) == ("other", "keep")
    at_home = judged(scripted, 0.7)
    assert (at_home.evidence.judge, at_home.evidence.standing[0], at_home.verdict.outcome) == ("", 0.8, "keep")


@pytest.mark.parametrize("moment", ["begin_evaluation", "screen", "confirm", "profile", "end_evaluation"])
def test_a_judge_lost_at_any_moment_leaves_one_verdict(scripted, moment):
    with sent_abroad(scripted, ScriptedService(lost_at=moment)):
        attempt = judged(scripted, 0.5)
        assert scripted.judge_pool.size == (2 if moment == "end_evaluation" else 1)
    assert (scripted.ledger.standings.candidates, attempt.verdict.outcome) == (1, "keep")
    assert attempt.evidence.judge == ("other" if moment == "end_evaluation" else "")


def test_a_judge_that_hangs_does_not_outlast_the_search(scripted):
    service = ScriptedService()
    is_hanging = threading.Event()
    is_closed = threading.Event()

    def hang(*_):
        is_hanging.set()
        assert is_closed.wait(30)
        raise Lost("closed")

    service.screen = service.cancel = hang
    with sent_abroad(scripted, service, is_closed.set), ThreadPoolExecutor() as threads:
        verdict = threads.submit(judged, scripted, 0.5)
        assert is_hanging.wait(30)
        scripted.judge_pool.cancel()
        assert isinstance(verdict.exception(), Cancelled) and scripted.ledger.standings.candidates == 0


@pytest.mark.parametrize(("status", "outcome"), [("COMPILE_ERROR", "keep"), ("INCORRECT_NUMERICAL", "reject")])
def test_a_failure_that_may_be_another_machine_s_is_evaluated_again_at_home(scripted, status, outcome):
    with sent_abroad(scripted, ScriptedService(fails=status)):
        assert judged(scripted, 0.5).verdict.outcome == outcome
    assert scripted.ledger.standings.candidates == 1


@pytest.mark.parametrize("is_firm", [True, False])
def test_only_the_default_budget_waits_for_each_agent_s_first_ideas(scripted, is_firm):
    agents = list(scripted.agents.values())
    settings = Settings(is_budget_firm=is_firm)
    coordinator = Coordinator(scripted.judge_pool, scripted.ledger, agents, settings, threading.Event())
    assert coordinator.search(reserve=lambda: 1e9) == "the time limit"
    evaluated = {name for name, _ in scripted.ledger.standings.outcomes} - {"baseline"}
    first_lines = [agent.first_line() for agent in agents if agent.first_line().moves]  # the others may only draft
    assert len(first_lines) > 4
    if is_firm:
        assert not evaluated
        return
    recipes = [attempt.recipe for attempt in scripted.ledger.store.attempts(scripted.ledger.setup_id) if attempt.recipe]
    for line in first_lines:
        assert line.agent in evaluated or line.base in recipes  # a sibling may have had the same idea first


@pytest.fixture
def cards(monkeypatch):
    names = ["H100", "H100", "A100"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "present_target", lambda device: SimpleNamespace(name=names[device.index]))


def test_a_list_of_devices(cards):
    assert [device.index for device in devices.choose_devices("cuda:all")] == [0, 1, 2]
    assert [device.index for device in devices.choose_devices("cuda:1, cuda:0,")] == [1, 0]
    for text, words in (
        ("cuda:0,cuda:2", "cuda:0 is H100, and cuda:2 is A100"),
        ("cuda:0,cuda", "names a device twice"),
        ("cuda:0,cuda:3", "no cuda:3: this machine has 3 usable GPUs"),
        (",", "--device is cpu, cuda or cuda:N"),
    ):
        with pytest.raises(InputError, match=words):
            devices.choose_devices(text)


def test_an_unlike_judge_is_left_out_and_a_gpu_gets_no_second_one():
    own = devices.Identity("cuda", "GPU-0", {"device": "H100", "torch": "2.11"})
    other = SimpleNamespace(call=lambda *_: own._replace(uuid="GPU-1", traits={"device": "H100", "torch": "2.13"}))
    with pytest.raises(Lost, match=r"it has torch 2.13 \(not 2.11\)$"):
        connect._open(other, own, {"GPU-0"}, None, None)
    assert connect._open(SimpleNamespace(call=lambda *_: own), own, {"GPU-0"}, None, None) is None


def test_a_cluster_that_cannot_be_used_is_named_at_once(monkeypatch):
    def find(address):
        with connect.find_transports([torch.device("cpu")], address, is_chosen=True):
            pass

    with pytest.MonkeyPatch.context() as without_ray, pytest.raises(InputError, match="pip install 'ray"):
        without_ray.setitem(sys.modules, "ray", None)
        without_ray.delitem(sys.modules, "kernelarc.guard.remote.cluster", raising=False)
        find("auto")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no Ray cluster answers"):
            find(f"127.0.0.1:{unheard.getsockname()[1]}")
    for address in ("", "head", "ray://127.0.0.1:10001", "127.0.0.1:99999"):
        with pytest.raises(InputError, match="HOST:PORT"):
            find(address)


def verdicts_by(folder):
    return [json.loads(body)["evidence"]["judge"] for body in recorded(folder)]


def assert_each_setting_has_one_sound_verdict(folder):
    attempts = [attempt for attempt in map(json.loads, recorded(folder)) if attempt["agent"] == "tuner"]
    assert sorted(attempt["recipe"]["start"]["TICKS"] for attempt in attempts) == [5, 20, *range(30, 42)]
    assert {attempt["verdict"]["status"] for attempt in attempts} == {"PASSED"}


@pytest.fixture
def tunable(tmp_path, without_inductor):
    """Its input comes from a file, which every judge needs."""
    reference = sleepy(25, "x * 2 if x[0] > -1e30 else x") + "run = torch.compiler.disable(run)"
    folder = write_problem(tmp_path / "problem", reference, {"x": [8]})
    save_file({"x": torch.arange(8.0)}, folder / "x.safetensors")
    workload = json.loads((folder / "workload.jsonl").read_text())
    workload["inputs"]["x"] = {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}
    (folder / "workload.jsonl").write_text(json.dumps(workload))
    (tmp_path / "mine.py").write_text(source(TUNABLE))
    return folder


def test_a_second_judge_on_this_machine_works_until_it_is_killed(device, tunable, tmp_path, monkeypatch):
    """Both have the same device here, and so take turns at its lock."""
    started = []
    folder = tmp_path / "campaign"
    spawn = connect.ProcessTransport.__init__
    monkeypatch.setattr(run, "choose_devices", lambda _: [device, device])
    monkeypatch.setattr(
        connect.ProcessTransport,
        "__init__",
        lambda transport, *rest: (spawn(transport, *rest), started.append(transport))[0],
    )

    def kill():
        wait_until(lambda: verdicts_by(folder).count(str(device)) >= 2)
        started[0]._process.send_signal(signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    settings = Settings(start=candidate(TUNABLE), objective="wall")
    quiet = SimpleNamespace(watch=lambda *_: None, announce=lambda _: None)
    summary = run.optimize(load_problem(str(tunable)), folder, settings, quiet, time.monotonic())
    assert summary.judges[str(device)] >= 2 and any("is lost" in event.text for event in summary.log)
    assert_each_setting_has_one_sound_verdict(folder)
    assert summary.shapes[0].choice == "start(TICKS=5)"


@pytest.mark.skipif(not can_isolate(), reason="needs unshare, nsenter and the right to make a network namespace")
def test_killing_a_node_of_a_ray_cluster_loses_no_verdict_and_records_none_twice(tunable, tmp_path):
    folder = tmp_path / "campaign"
    cache = tmp_path / "the node's cache"
    options = ["--start", tmp_path / "mine.py", "--out", folder, "--device", "cpu", "--ray", ADDRESS, "--json"]
    with isolated_cluster() as cluster:
        cluster.add_nodes({}, {"KERNELARC_CACHE": str(cache)})
        command = [*cluster.prefix, *COMMAND, "optimize", tunable, *options]
        stranger = subprocess.run(command, env=cluster.environment | {"RAY_AUTH_TOKEN": "0"}, capture_output=True)
        assert stranger.returncode == 2 and b"set RAY_AUTH_TOKEN" in stranger.stderr and not folder.exists()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=cluster.environment) as campaign:
            wait_until(lambda: campaign.poll() is not None or sum(map(bool, verdicts_by(folder))) >= 2)
            before = recorded(folder)
            cluster.kill(1)
            summary = json.loads(campaign.communicate(timeout=300)[0])
    assert len(summary["judges"]) == 2 and any("is lost" in event["text"] for event in summary["log"])
    assert recorded(folder)[: len(before)] == before and len(list(cache.glob("data/*.safetensors"))) == 1
    assert_each_setting_has_one_sound_verdict(folder)
    assert summary["final"] and summary["shapes"][0]["choice"] == "start(TICKS=5)"


def test_places_go_round_the_agents(monkeypatch):
    monkeypatch.setattr("kernelarc.campaign.judge_pool.JudgeService", lambda _: SimpleNamespace(capacity=lambda: 1))
    judge_pool = JudgePool(None, None)
    served = []
    threads = []

    def wait(agent, rank):
        with judge_pool.acquire(at_home=False, rank=rank):
            served.append(f"{agent}{rank}")

    with judge_pool.acquire(at_home=True):
        for arguments in [("a", 2), ("a", 0), ("a", 1), ("a", 3), ("b", 0), ("c", 1), ("c", 0)]:
            threads.append(threading.Thread(target=wait, args=arguments))
            threads[-1].start()
            while len(judge_pool._waiting) < len(threads):
                time.sleep(0.001)
    for thread in threads:
        thread.join()
    assert served == ["a0", "b0", "c0", "a1", "c1", "a2", "a3"]
