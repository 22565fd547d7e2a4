"""Inductor's code, called without Dynamo. Where only the calling is at stake, the graph stands in for that code."""

import pytest
import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import LambdaFuture

from kernelarc.runtime.inductor.jit import compiled
from kernelarc.runtime.torch_compat.core import compiling_forbidden, dry_run
from tests.compiler.test_moves import assert_equivalent
from tests.support.helpers import load, space_of
from tests.support.references import reference_problem


@pytest.fixture
def graph_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: lambda *given: calls.append(1) or graph(*given))
    return calls


def test_later_calls_do_not_pass_through_dynamo(device, tmp_path):
    reference, space = space_of(reference_problem("gated").select([0]), device)
    recipe = {"merge_projections": {}, "inductor": {"direct": True}}
    assert_equivalent(reference, space, recipe, tmp_path)
    run = load(space.render(recipe), tmp_path).run
    inputs = reference.draw(reference.problem.workloads[0])
    first = run(*inputs)
    torch._dynamo.reset()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(again := run(*inputs), first) and again is not first


def test_inputs_and_outputs_keep_their_places(graph_calls):
    def function(unused, pair, scale, weights):
        total = weights["b"] - pair[1] * scale + pair[0] / weights["a"]
        return {"twice": (total, total), "given": [pair[1], None], "size": 3}

    code = compiled(direct=True)(function)
    same = torch.rand(3)
    for a, b, c, d in ([same] * 4, torch.rand(4, 3)):
        inputs = torch.zeros(1), (a, b), 2.0, {"a": c, "b": d}
        torch.testing.assert_close(code(*inputs), function(*inputs))
    assert len(graph_calls) == 2


def test_shared_memory_and_autocast_run_the_function_itself(graph_calls):
    code = compiled(direct=True, mutates=True)(lambda a, b: a.add_(1) @ b)
    x = torch.zeros(2, 2)
    assert code(x, torch.ones(2, 2)).tolist() == [[2, 2]] * 2
    assert code(x, x.T).tolist() == [[8, 8]] * 2
    with torch.autocast("cpu"):
        assert code(x, torch.ones(2, 2)).dtype == torch.bfloat16
    assert len(graph_calls) == 1


def test_it_runs_where_compiling_is_switched_off(graph_calls):
    code = compiled(direct=True)(lambda x: x + 1)
    with torch._dynamo.config.patch(disable=True):
        assert [code(torch.tensor(start)).item() for start in (1, 5)] == [2, 6] and not graph_calls
    assert code(torch.tensor(7)) == 8 and graph_calls


def test_only_a_search_that_counts_the_host_s_time_tries_it():
    space = space_of(reference_problem("gated").select([0]), torch.device("cpu"))[1]
    assert [prior["direct"] for prior in space.priors["inductor"]] == [True, False]
    space.ignore_the_host()
    assert space.priors["inductor"] == [{"direct": False}] and space.knobs["inductor"]["direct"] == [False]


@pytest.mark.parametrize("name", ["reads_back", "updates_input", "shared_product"])
def test_plans_that_read_back_update_or_nest(name, graph_calls, tmp_path):
    reference, space = space_of(reference_problem(name).select([0]), torch.device("cpu"))
    assert_equivalent(reference, space, {"inductor": {"direct": True}}, tmp_path)
    assert len(graph_calls) == 2


def test_moving_sizes_compile_again_only_where_a_guard_or_the_layout_says(monkeypatch):
    compiled_for = []

    def compile_graph(graph, examples, _):
        compiled_for.append(examples[-1].stride())
        return graph

    def function(x):
        return x * 2 if x.shape[0] > 8 else x * 3

    monkeypatch.setattr(torch._inductor, "compile", compile_graph)
    code = compiled(direct=True, moving={0: {0: "rows", 1: "columns"}})(function)
    dense = [torch.rand(shape) for shape in [(3, 4), (5, 5), (9, 4), (20, 2), (1, 4), (1, 7)]]
    others = [torch.rand(4, 3).T, torch.rand(6, 5).T, torch.rand(3, 9)[:, :4], torch.rand(4, 7)[:, :2]]
    counts = []
    for x in dense + others:
        assert torch.equal(code(x), function(x))
        counts.append(len(compiled_for))
    assert counts == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_inductors_code_serves_other_sizes(device):
    def function(x, ruler):
        return (x.view(ruler.shape[0], -1, 4).sum(1) + 1).relu()

    code = compiled(direct=True, moving={0: {0: "rows * length"}, 1: {0: "rows", 1: "length"}})(function)
    for rows, length in [(3, 5), (4, 4), (2, 40)]:
        inputs = torch.randn(rows * length, 4, device=device), torch.empty(rows, length, device=device)
        torch.testing.assert_close(code(*inputs), function(*inputs))


def test_another_number_of_threads_compiles_again(monkeypatch):
    compilations = []
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: compilations.append(1) or graph)
    code = compiled(direct=True)(torch.sum)
    for threads in (2, 4, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert code(torch.ones(3)) == 3
    assert len(compilations) == 2


def test_a_capture_may_call_what_is_compiled_but_not_compile(graph_calls):
    double = compiled(direct=True)(lambda x: x * 2)
    with compiling_forbidden(), pytest.raises(RuntimeError, match="cannot be captured"):
        double(torch.ones(3))
    double(torch.ones(3))
    with compiling_forbidden():
        assert double(torch.ones(3)).tolist() == [2, 2, 2]


def test_a_dry_run_starts_every_build_and_waits_for_none(monkeypatch):
    events = []

    def compile_graph(graph, *_):
        events.append("started")
        scope = {"kernel": LambdaFuture(lambda: events.append("awaited") or graph)}
        AsyncCompile().wait(scope)
        return lambda *given: scope["kernel"](*given)

    monkeypatch.setattr(torch._inductor, "compile", compile_graph)
    monkeypatch.setattr("torch._inductor.async_compile.get_compile_threads", lambda: 2)
    first = compiled(direct=True)(lambda x: x + 1)
    second = compiled(direct=True)(lambda x: x * 2)
    with dry_run():
        assert second(first(torch.ones(1))) == 4
    assert events == ["started", "started"]
    assert [second(first(torch.ones(1))) for _ in range(2)] == [4, 4]
    assert events == ["started", "started", "awaited", "awaited"]
