"""Machines as users have them: other CUDAs, shared disks and devices, and GPUs that cannot be used."""

import fcntl
import importlib.util
import os
import stat
import tomllib
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver
from packaging.requirements import Requirement

import kernelarc
from kernelarc.api import search
from kernelarc.campaign.resume import reconcile_start
from kernelarc.cli import doctor
from kernelarc.guard import devices
from kernelarc.guard.compiler_caches import mended_caches
from kernelarc.guard.ipc.launcher import runner_environment
from kernelarc.guard.runner import builds
from kernelarc.guard.timing.lock import Cost, DeviceLock
from kernelarc.problem.candidate import Candidate
from kernelarc.runtime.cuda import nvrtc
from kernelarc.store.ownership import is_searching, own_campaign, removed_if_refused
from tests.support.helpers import kernelarc as command
from tests.support.helpers import write_problem

CPU = torch.device("cpu")


def test_no_dependency_ties_torch_to_one_cuda():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    needs = {need.name: need.specifier for need in map(Requirement, project["dependencies"])}
    assert [name for name in needs if name.startswith(("cuda", "cupti", "nvidia"))] == ["cuda-bindings"]
    assert "12.9.4" in needs["cuda-bindings"] and "13.0.3" in needs["cuda-bindings"]


@pytest.mark.parametrize(("major", "wheel"), [(12, "cuda_runtime"), (13, "cu13")])
def test_headers_are_those_of_nvrtc_s_own_cuda(major, wheel, tmp_path, monkeypatch):
    for name in ("cuda_runtime", "cu13"):
        (tmp_path / name / "include").mkdir(parents=True)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "none"))
    monkeypatch.setattr(nvrtc, "version", lambda: (major, 0))
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: SimpleNamespace(submodule_search_locations=[tmp_path]))
    assert nvrtc._header_folders.__wrapped__() == [str(tmp_path / wheel / "include")]


def test_runners_find_the_users_models_and_none_of_their_secrets(tmp_path, monkeypatch):
    kept = {"HF_HOME": "/models", "HF_HUB_CACHE": "/hub", "HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": "/c"}
    secret = {
        "HF_TOKEN": "a",
        "HF_TOKEN_PATH": "/b",
        "HUGGINGFACE_API_KEY": "c",
        "HF_ENDPOINT": "https://me:d@hub.test",
    }
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name, text in (kept | secret | {"HF_DATASETS_CACHE": "data"}).items():
        monkeypatch.setenv(name, text)
    found = runner_environment("cpu")
    assert kept.items() <= found.items() and not secret.keys() & found.keys()
    assert found["HF_DATASETS_CACHE"] == str(tmp_path / "data")


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


def test_the_device_lock_is_for_all_users_under_any_umask(umask, monkeypatch):
    monkeypatch.setenv("KERNELARC_CPU_LOCK", uuid.uuid4().hex)
    lock = DeviceLock(CPU)
    path = Path(lock._path)
    umask(0o077)
    try:
        for _ in range(2):
            with lock.turn(Cost()):
                assert stat.S_IMODE(path.stat().st_mode) == 0o666
            path.chmod(0o600)
    finally:
        path.unlink()


def test_every_lock_is_one_that_nfs_shares(tmp_path, monkeypatch):
    flock = fcntl.flock
    taken = set()

    def as_on_nfs(fd, mode):
        assert stat.S_ISREG(os.fstat(fd).st_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
        taken.add(os.fstat(fd).st_ino)
        flock(fd, mode)

    monkeypatch.setenv("KERNELARC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with own_campaign(tmp_path / "campaign", print) as store, DeviceLock(CPU).turn(Cost()), mended_caches():
        assert is_searching(store)
        (build := builds._BuildLock(str(tmp_path / "lock"))).try_acquire()
        build.release()
    assert len(taken) == 5 and not is_searching(store)


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """A card on the bus, and no driver."""
    (card := tmp_path / "bus" / "0000:01:00.0").mkdir(parents=True)
    (card / "class").write_text("0x030200\n")
    (card / "vendor").write_text("0x10de\n")
    monkeypatch.setattr(devices, "_PCI_DEVICES", card.parent)
    monkeypatch.setattr(devices.shutil, "which", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return card


def test_only_a_gpu_that_is_there_is_missed(unusable_gpu):
    with pytest.raises(kernelarc.MachineError, match="torch cannot use the machine's GPU"):
        doctor._gpu(CPU)
    (unusable_gpu / "vendor").write_text("0x8086\n")
    assert not devices.unusable_gpu()


def test_a_command_says_first_that_torch_cannot_use_the_gpu(tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\n")
    tool.chmod(0o755)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "mine.txt").touch()
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    for options, is_said in (([], True), (["--device", "cpu"], False)):
        done = command("optimize", "demo", "--out", tmp_path / "taken", *options, env=environment)
        assert ("torch cannot use the machine's GPU" in done.stdout) == is_said
        assert done.returncode == 2 and os.listdir(tmp_path / "taken") == ["mine.txt"]


def refuse(folder, options):
    raise kernelarc.InputError("refused")


def test_the_api_says_so_too(unusable_gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(search, "_run", refuse)
    with pytest.raises(kernelarc.InputError):
        kernelarc.optimize(torch.nn.ReLU().eval(), torch.ones(2), out=tmp_path / "campaign")
    assert "torch cannot use the machine's GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mode", "has_mps", "message"), [(0, 0, None), (3, 1, None), (3, 0, "exclusive-process"), (2, 0, "prohibited")]
)
def test_a_compute_mode_that_shuts_runners_out_is_named(mode, has_mps, message, monkeypatch):
    names = driver.CUdevice_attribute
    answers = {names.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: mode, names.CU_DEVICE_ATTRIBUTE_MPS_ENABLED: has_mps}
    monkeypatch.setattr(driver, "cuInit", lambda _: (0,))
    monkeypatch.setattr(driver, "cuDeviceGet", lambda index: (0, index))
    monkeypatch.setattr(driver, "cuDeviceGetAttribute", lambda name, _: (0, answers[name]))
    if message is None:
        assert devices.require_shareable(torch.device("cuda", 0)) is None
    else:
        with pytest.raises(kernelarc.MachineError, match=message):
            doctor._gpu(torch.device("cuda", 0))


def test_weights_are_private_ignored_and_gone_after_a_refusal(umask, tmp_path, monkeypatch):
    def look_and_refuse(folder, options):
        assert list(folder.glob("data/*.safetensors")) and (folder / ".gitignore").read_text() == "*\n"
        assert not any(
            path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")] if path.name != ".gitignore"
        )
        refuse(folder, options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "_run", look_and_refuse)
    with pytest.raises(kernelarc.InputError, match="refused"):
        kernelarc.optimize(torch.nn.Linear(2, 2).eval(), torch.ones(2))
    assert not list(tmp_path.iterdir())


def test_a_refusal_leaves_the_users_folder_and_files(tmp_path, monkeypatch):
    def add_and_refuse(folder, options):
        (folder / "data" / "mine.txt").touch()
        refuse(folder, options)

    monkeypatch.setattr(search, "_run", add_and_refuse)
    with pytest.raises(kernelarc.InputError, match="refused"):
        kernelarc.optimize(torch.nn.Linear(2, 2).eval(), torch.ones(2), out=tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["data", "mine.txt"]


def test_a_problem_that_the_command_refuses_leaves_no_campaign(tmp_path):
    problem = write_problem(tmp_path / "problem", "def run(x):\n    return x.missing", {"x": [4]})
    done = command("optimize", problem, "--device", "cpu", "--out", tmp_path / "new" / "campaign")
    assert done.returncode == 2 and "missing" in done.stderr and not (tmp_path / "new").exists()


def test_an_error_never_takes_verdicts_or_an_earlier_campaign_away(campaign, tmp_path):
    with pytest.raises(kernelarc.InputError), removed_if_refused(tmp_path / "new"):
        refuse(campaign.rename(tmp_path / "new"), {})
    with own_campaign(tmp_path / "earlier", print):
        pass
    with pytest.raises(kernelarc.InputError), removed_if_refused(tmp_path / "earlier"):
        refuse(tmp_path / "earlier", {})
    assert (tmp_path / "new" / "campaign.db").exists() and (tmp_path / "earlier" / "campaign.db").exists()


def test_a_start_is_the_same_whichever_release_it_carries(tmp_path):
    def start(own, carried):
        return Candidate(files={"solution.py": own, "kernelarc_cuda.py": carried})

    with own_campaign(tmp_path, print) as store:
        first = reconcile_start(store, start("mine", "older"))
        assert reconcile_start(store, start("mine", "newer")).id == reconcile_start(store, None).id == first.id
        with pytest.raises(kernelarc.InputError, match="another --start"):
            reconcile_start(store, start("edited", "older"))
