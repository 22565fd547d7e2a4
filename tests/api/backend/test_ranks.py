"""Two processes under DistributedDataParallel and FSDP2. Each runs this file, with a cache of its own."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import kernelarc
from tests.support.backend import compiled
from tests.support.steps import BUDGET, without_searching

RANKS = 2
WIDTH = 512  # a layer then fills a bucket


class Layer(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.25)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(WIDTH, WIDTH), Layer(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, labels):
        logits = self.head(self.layers(x).tanh())
        return nn.functional.cross_entropy(logits, labels), logits


def step(call, rank):
    torch.manual_seed(rank)
    loss, logits = call(torch.randn(6, WIDTH, requires_grad=True), torch.randint(WIDTH, (6,)))
    loss.backward()
    return logits


def in_buckets(model):
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    return compiled(parallel, options=BUDGET | {"fused_loss": True})


def sharded(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in model.layers:
        layer.compile(backend="kernelarc", options=BUDGET)
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run_a_rank(rank, folder):
    """Prints how many searches it made, and the routes of its calls."""
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    patch = pytest.MonkeyPatch()
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    patch.setattr("torch._inductor.compile", lambda graph, inputs, _: aot_eager(graph, inputs))
    patch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph.forward)
    searches = without_searching(patch)
    torch.manual_seed(0)
    original = Classifier()
    logits = [step(original, one) for one in range(RANKS)]
    routes = {}
    for wrap in (in_buckets, sharded):
        model = copy.deepcopy(original)
        model.zero_grad()
        fast = wrap(model)
        assert_close(step(fast, rank).detach(), logits[rank])
        for weight, expected in zip(model.parameters(), original.parameters(), strict=True):
            assert_close(weight.grad.full_tensor() if wrap is sharded else weight.grad, expected.grad / RANKS)
        graphs = kernelarc.explain(fast).graphs
        routes[wrap.__name__] = [
            [one.digest, bool(route.recipe)] for one in graphs for route in one.routes if route.calls
        ]
    print(json.dumps({"searches": len(searches), "routes": routes}))
    distributed.destroy_process_group()


def test_ranks_share_each_search_and_average_eager_code_s_gradients(tmp_path):
    def start(rank):
        own = {"GLOO_SOCKET_IFNAME": "lo", "KERNELARC_CACHE": str(tmp_path / f"cache-{rank}"), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-W", "error:KernelArc runs", "-m", __name__, str(rank), str(tmp_path)]
        return subprocess.Popen(command, env=os.environ | own, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE)

    processes = list(map(start, range(RANKS)))
    try:
        first, second = (json.loads(process.communicate(timeout=300)[0]) for process in processes)
    finally:
        for process in processes:
            process.kill()
    routes = first["routes"]
    assert routes == second["routes"]
    assert len(routes["in_buckets"]) > 1
    assert len(routes["sharded"]) == 1
    assert all(has_a_plan for listed in routes.values() for _, has_a_plan in listed)
    assert first["searches"] + second["searches"] == len({digest for listed in routes.values() for digest, _ in listed})


if __name__ == "__main__":
    run_a_rank(int(sys.argv[1]), sys.argv[2])
