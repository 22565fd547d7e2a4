"""The backend gives plans to what lies around a Triton launch, a branch, FlexAttention and a collective."""

import pytest
import torch

import kernelarc
from kernelarc.api.backend import backend
from kernelarc.api.backend.pieces import split_because
from kernelarc.capture.graph import DynamoGraph
from kernelarc.problem.reference import import_source
from tests.compiler.test_foreign_calls import CALLS, KERNELS, RUN, assert_same, drawn, unfused_on_a_cpu  # noqa: F401
from tests.support.helpers import source

pytestmark = [pytest.mark.filterwarnings("error:KernelArc runs"), pytest.mark.usefixtures("inductor", "one_process")]


@pytest.mark.parametrize("call", CALLS)
def test_the_graph_around_a_call_gets_plans(call, device):
    if device.type == "cpu" and call in ("launched", "tuned"):
        pytest.skip("Dynamo takes no interpreted Triton kernel")
    reference = import_source(source(KERNELS + RUN.format(call))).run
    compiled = torch.compile(reference, backend=backend, fullgraph=True)
    assert_same(compiled, reference, device)
    graphs = kernelarc.explain(compiled).graphs
    assert len(graphs) >= 2 and "which runs as it is" in str(kernelarc.explain(compiled))
    kinds = [route.kind for graph in graphs for route in graph.routes]
    assert kinds[0] == kinds[-1] == "default plan" and (call == "flexed" or len(set(kinds)) == 1)


def test_a_collective_runs_once_in_each_call():
    reference = import_source(source(KERNELS + RUN.format("reduced"))).run
    compiled = torch.compile(reference, backend=backend, dynamic=True)
    group = torch.distributed.group.WORLD
    x, *rest = drawn("cpu")
    for rows in (12, 9):
        before = group._get_sequence_number_for_group()
        found = compiled(x[:rows], *rest)
        assert group._get_sequence_number_for_group() == before + 1
        torch.testing.assert_close(found, reference(x[:rows], *rest))
    routes = [route for graph in kernelarc.explain(compiled).graphs for route in graph.routes]
    assert [(route.kind, route.calls) for route in routes] == [("default plan", 2)] * 2


@pytest.mark.gpu
def test_a_graph_that_trains_knows_what_its_launch_updates():
    reference = import_source(source(KERNELS + RUN.format("launched"))).run
    graphs = []
    inputs = drawn("cuda")
    inputs[2].requires_grad_()
    with torch.enable_grad():
        torch.compile(reference, backend=lambda *given: graphs.append((DynamoGraph(*given), given[1])) or given[0])(
            *inputs
        )
    [(graph, given)] = graphs
    assert [given[place] is inputs[4] for place in graph.updated] == [True]


@pytest.mark.parametrize(("rows", "is_split"), [(4, False), (512, True)])
def test_many_light_pieces_are_left_to_inductor(rows, is_split):
    def layers(x, w):
        for _ in range(5):
            x = x @ w
            torch.distributed.all_reduce(x)
        return x

    causes = []
    recording = lambda *given: causes.append(split_because(*given)) or given[0]  # noqa: E731
    torch.compile(layers, backend=recording)(torch.ones(rows, 256), torch.ones(256, 256))
    assert list(map(bool, causes)) == [is_split]
