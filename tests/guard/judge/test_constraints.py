"""`--max-extra-memory` and `--deterministic`."""

import pytest
import torch

from kernelarc.campaign.values import parse_bytes
from kernelarc.guard.judge.evaluation import Rules
from kernelarc.guard.judge.judge import open_judge
from kernelarc.guard.runner import memory
from kernelarc.problem.errors import InputError
from kernelarc.runtime.cuda.cuda_graph import graphed
from kernelarc.store.names import UNLIMITED
from kernelarc.store.records import Constraints
from tests.support.helpers import assert_verdict, problem

RULES = Rules(constraints=Constraints(max_extra_bytes=1_000_000, deterministic=True))
DOUBLING = "def run(x):\n    return x * 2"


def test_the_guard_holds_a_candidate_to_both(device):
    def hungry(size):
        return f"def run(x):\n    return x * 2 + x.new_zeros({size // 4})[0]"

    with open_judge(problem(DOUBLING, {"x": ["n"]}, [{"n": 64}]), device, RULES) as judge:
        assert_verdict(judge, hungry(900_000), "PASSED")
        assert_verdict(judge, hungry(1_200_000), "RUNTIME_ERROR", "takes 1.2 MB", "1.0 MB more is allowed")
        noisy = "def run(x):\n    return x * 2 + torch.rand_like(x) * 1e-6"
        assert_verdict(judge, noisy, "INCORRECT_NUMERICAL", "not deterministic")


def test_a_reference_that_is_not_deterministic_is_named():
    noisy = problem(f"{DOUBLING} + torch.rand_like(x) * 1e-6", {"x": ["n"]}, [{"n": 64}])
    with (
        pytest.raises(InputError, match="reference itself gives other bits"),
        open_judge(noisy, torch.device("cpu"), RULES),
    ):
        pass


def test_a_peak_is_the_most_that_is_held_at_once(device):
    x = torch.ones(1 << 16, device=device)
    assert memory.peak_bytes(lambda: x.exp().exp().exp(), device) == 2 * x.nbytes


@pytest.mark.gpu
def test_a_graph_s_pool_is_found():
    x, before = torch.ones(1 << 24, device="cuda"), memory.graph_pools(torch.device("cuda"))
    (replay := graphed(lambda x: x.exp().sum()))(x)
    assert sum(size for at, size in memory.graph_pools(x.device).items() if at not in before) >= x.nbytes and replay


def test_sizes_as_people_write_them():
    sizes = {"0": 0, "512": 512, "512MB": 512 * 10**6, " 1.5 GiB": 3 << 29, "4g": 4 * 10**9, "None": UNLIMITED}
    assert {text: parse_bytes(text) for text in sizes} == sizes
    for text in ("", "-1", "1 bit", "1e9", "2iB"):
        with pytest.raises(InputError, match="is a size"):
            parse_bytes(text)
