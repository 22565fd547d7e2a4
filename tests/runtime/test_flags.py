"""Torch's global flags are the caller's: in the search, in its identity, and for each call of its kernel."""

import json
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelarc.capture.capture import Capture
from kernelarc.guard.judge.evaluation import Rules, Submission, eager_submission
from kernelarc.guard.judge.judge import open_judge
from kernelarc.problem.candidate import Candidate
from kernelarc.problem.model import Tolerance
from kernelarc.runtime.flags import read_flags, set_flags
from tests.support.planning import plan

backends = torch.backends
CHANGES = [
    lambda: torch.set_default_dtype(torch.float64),
    lambda: torch.set_float32_matmul_precision("high"),
    lambda: torch.set_float32_matmul_precision("medium"),
    lambda: torch.use_deterministic_algorithms(True, warn_only=True),
    lambda: torch.set_flush_denormal(True),
    lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    lambda: setattr(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    lambda: setattr(backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", (False, False)),
    lambda: setattr(backends.cuda.matmul, "allow_fp16_accumulation", True),
    lambda: setattr(backends.cudnn, "allow_tf32", False),
    lambda: setattr(backends.cudnn, "deterministic", True),
    lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    lambda: setattr(backends.mkldnn, "enabled", False),
    lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
    lambda: backends.cuda.enable_flash_sdp(False),
    lambda: backends.cuda.allow_fp16_bf16_reduction_math_sdp(True),
    lambda: backends.mha.set_fastpath_enabled(False),
]


@pytest.fixture(autouse=True)
def usual():
    before = read_flags()
    yield before
    set_flags(before)
    assert read_flags() == before


def test_any_mixture_of_flags_can_be_carried_as_json(usual):
    rng = random.Random(0)
    for _ in range(50):
        for change in rng.sample(CHANGES, rng.randint(1, 5)):
            change()
        wanted = read_flags()
        set_flags(usual)
        assert read_flags() == usual != wanted
        set_flags(json.loads(json.dumps(wanted)))
        assert read_flags() == wanted
        assert backends.cuda.matmul.allow_tf32 == (wanted["cuda.matmul.fp32_precision"] == "tf32")
        set_flags(usual)


@pytest.mark.filterwarnings("ignore:KernelArc runs the original")
def test_a_kernel_runs_the_original_under_other_flags(usual):
    def function(x):
        return x * 2, torch.arange(3) / 7

    kernel = plan(function, x := torch.ones(3)).kernel({"inductor": {}})
    with torch.compiler.set_stance("force_eager"):
        for count, change in enumerate(CHANGES, 1):
            kernel(x)
            change()
            torch.testing.assert_close(kernel(x), function(x))
            set_flags(usual)
            assert kernel.fallbacks == count
        with torch.device("meta"):
            assert kernel(x)[1].is_meta
        with sdpa_kernel(SDPBackend.MATH):
            kernel(x)
        kernel(x)
    assert kernel.fallbacks == len(CHANGES) + 2


def test_the_judge_and_its_runners_work_under_the_callers_flags(usual, tmp_path):
    def function(x):
        return x + torch.arange(4) / 7 + torch._C._get_cudnn_allow_tf32()

    x = torch.randn(4)
    plain = Capture(function, x).problem(tmp_path, Tolerance())
    torch.set_default_dtype(torch.float64)
    backends.cudnn.allow_tf32 = False
    problem = Capture(function, x).problem(tmp_path, Tolerance())
    assert problem.model_dump() != plain.model_dump()
    set_flags(usual)
    # It gives the right answer under any flags, so it passes only if the judge has the caller's.
    spelled_out = "import torch\ndef run(x):\n    return x + torch.arange(4, dtype=torch.float64) / 7"
    submissions = [Submission(Candidate(files={"solution.py": spelled_out}), trusted=True), eager_submission(problem)]
    with open_judge(problem, x.device, Rules()) as judge:
        assert [judge.compile(submission) for submission in submissions] == [None, None]


@pytest.mark.gpu
def test_the_default_device_is_the_callers():
    def function(x):
        return x + torch.arange(3)

    x = torch.ones(3, device="cuda")
    with torch.device("cuda"):
        planned = plan(function, x)
        torch.testing.assert_close((kernel := planned.kernel())(x), function(x))
    assert kernel.fallbacks == 0 and planned.reference.function(x).tolist() == [1, 2, 3]
