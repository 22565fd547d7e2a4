import contextlib
import functools
import gc
import importlib
import logging
import os
import shutil
from unittest import mock

import pytest

# Read as torch loads. A worker's idle threads would otherwise spin on the cores that the other workers need.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
# Inductor would try out the processor's vector instructions in each process, with a build and a new interpreter.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
import torch

from tests.support import warm_server

# Imports and traces make millions of objects. At Python's own thresholds, collecting is up to a quarter of the work.
gc.set_threshold(50_000, 20, 20)
# Pytest gives a handler to each logger that does not propagate, and torch would then write out every graph for it.
logging.getLogger("torch.__trace").propagate = True
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import of one


# These run whole campaigns, or build many kernels. They start first, so that no worker ends alone on one.
LONGEST = [
    "test_outside.py",
    "test_qr.py",  # it keeps a core busy while its neighbours wait
    "test_models.py",
    "test_judge_pool.py",
    "test_campaign.py",
    "test_durability.py",
    "test_cli.py",
    "test_whole_models.py",
]
# The tests in these folders gain nothing from a second thread, and would wait for it to get a core.
SMALL_TENSORS = {"compiler", "families", "frontend", "integrations", "kernels", "passes"}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: LONGEST.index(item.path.name) if item.path.name in LONGEST else len(LONGEST))
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.freeze()  # no later collection walks the imported modules


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        own = tmp_path_factory.getbasetemp()
        folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"  # workers share theirs
        folder.mkdir(exist_ok=True)
        patch.setenv("KERNELARC_CACHE", str(folder))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
        # Imports and emulators load the cores anyway, so one lock for all workers would only make them wait.
        patch.setenv("KERNELARC_CPU_LOCK", os.environ.get("PYTEST_XDIST_WORKER", ""))
        from kernelarc.guard.compiler_caches import mended_caches  # not before TRITON_INTERPRET is set

        # Tests compile in this process too. A judge that thought itself alone would remove their unfinished files.
        with mended_caches(), contextlib.nullcontext() if HAS_GPU else warm_server.serving(patch):
            yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def one_process(monkeypatch):
    """A process group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # Gloo listens, by default at the host's own address
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def without_inductor(monkeypatch):
    """Commands and runners take `torch.compile` to mean eager code."""
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")


@pytest.fixture(scope="session")
def set_up_once(tmp_path_factory):
    from tests.support.helpers import json_of, sleepy, write_problem  # not before TRITON_INTERPRET is set

    folder = tmp_path_factory.mktemp("sleepy")
    reference = sleepy(20, "x * 2 if x[0] > -1e30 else x") + "run = torch.compiler.disable(run)"  # nothing to compile
    problem = write_problem(folder / "problem", reference, {"x": ["n"]}, [{"n": 8}, {"n": 16}])
    assert json_of("optimize", problem, "--device", "cpu", "--out", folder / "campaign", "--candidates", 0)["final"]
    return folder / "campaign"


@pytest.fixture
def campaign(set_up_once, without_inductor, tmp_path):
    """Baselines and nothing more, on a problem where no built-in move helps."""
    return shutil.copytree(set_up_once, tmp_path / "a campaign")


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    from tests.support.interpreter import quickened

    with quickened():
        yield


@pytest.fixture(scope="session", autouse=True)
def untimed_guards():
    """For a line of its log, Dynamo flushes the processor's caches and times the guards of each graph."""
    with mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0):
        yield


@pytest.fixture(autouse=True)
def threads(request):
    if request.path.parent.name in SMALL_TENSORS:
        request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(1)


@pytest.fixture
def kernel_device():
    """Where Triton kernels run: on the GPU, or else in the interpreter, with BF16 as a GPU has it."""
    from tests.support.interpreter import mended

    with mended():
        yield torch.device("cuda:0" if HAS_GPU else "cpu")


@pytest.fixture
def bundled():
    """The module of a bundled problem's reference."""
    return lambda name: importlib.import_module(f"kernelarc.problem.bundled.{name}.reference")
