"""What takes a call that a plan cannot serve, and how the user learns of it."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import kernelarc
from tests.support.backend import Block, compiled, taken

pytestmark = pytest.mark.filterwarnings("error:KernelArc runs")


def wrong(outputs):
    return [output * 1.001 for output in outputs]


def broken(outputs):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("scripts", "taker"), [([wrong], "Inductor"), ([broken], "Inductor"), ([wrong, wrong], "eager")]
)
def test_the_next_in_line_takes_over_with_one_warning(scripts, taker, inductor):
    def step(count, x):
        count += 1
        return x.sin() * count

    inductor.scripts = list(scripts)
    fast = compiled(step)
    count = torch.zeros(())
    x = torch.randn(64)
    with pytest.warns(UserWarning, match="the default plan (is wrong|failed)") as caught:
        for number in (1, 2, 3):
            assert_close(fast(count, x), x.sin() * number)
    assert sum("KernelArc" in str(warning.message) for warning in caught) == 1
    assert taken(fast) == [(taker, 3)]


def test_a_plan_that_fails_later_gives_way(inductor):
    is_broken = False
    inductor.scripts = [lambda outputs: broken(outputs) if is_broken else outputs]
    block = Block()
    fast = compiled(block)
    x = torch.randn(4, 8)
    fast(x)
    is_broken = True
    with pytest.warns(UserWarning, match="no such kernel"):
        assert_close([fast(x), fast(x)], [block(x)] * 2)
    assert taken(fast) == [("default plan", 1), ("Inductor", 1), ("eager", 1)]


def test_inductor_takes_a_graph_whose_check_has_no_room(inductor, monkeypatch):
    def no_room(tensor):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("kernelarc.api.backend.check.strided_copy", no_room)
    fast = compiled(lambda cache: cache.add_(1).sin())
    cache = torch.zeros(8)
    with pytest.warns(UserWarning, match="no room"):
        fast(cache)
    assert cache.tolist() == [1] * 8
    assert taken(fast) == [("Inductor", 1)]


def test_bad_inputs_raise_their_own_error_and_blame_no_plan(inductor):
    fast = compiled(nn.Sequential(nn.Embedding(4, 8), nn.Tanh()))
    for _ in range(2):
        with pytest.raises(IndexError):
            fast(torch.tensor([1, 9]))
        fast(torch.tensor([1, 2]))
    assert taken(fast) == [("default plan", 2)]


def test_inputs_that_overlap_only_later_run_eagerly_and_are_counted(inductor):
    def step(a, b):
        a.mul_(2)
        return b + 1

    fast = compiled(step)
    fast(torch.ones(4), torch.ones(4))
    whole = torch.ones(6)
    with pytest.warns(UserWarning, match="overlaps"):
        assert fast(whole[:4], whole[2:]).tolist() == [3, 3, 2, 2]
    assert kernelarc.explain(fast).eager_calls == 1


def test_overlap_is_seen_through_a_subclass(inductor):
    class Marked(torch.Tensor):
        pass

    def step(a, b):
        a.mul_(2)
        return b + 1

    fast = compiled(step)
    fast(torch.ones(4).as_subclass(Marked), torch.ones(4))
    whole = torch.ones(6)
    with pytest.warns(UserWarning, match="overlaps"):
        assert fast(whole[:4].clone().set_(whole[:4]).as_subclass(Marked), whole[2:]).tolist() == [3, 3, 2, 2]


def test_tangents_and_negated_views_never_reach_compiled_code(inductor):
    def function(x):
        return x.sin() * 2

    fast = compiled(function)
    z = torch.randn(8, dtype=torch.complex64)
    fast(z.imag)
    with pytest.warns(UserWarning, match="negated"):
        assert_close(fast(z.conj().imag), function(z.conj().imag))
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="tangent"):
        dual = forward_ad.make_dual(z.imag, torch.ones(8))
        assert_close(forward_ad.unpack_dual(fast(dual)).tangent, 2 * z.imag.cos())
    assert [calls for kind, calls in taken(fast) if kind != "eager"] == [1]
    assert kernelarc.explain(fast).eager_calls == 2


@torch._dynamo.config.patch(recompile_limit=2)
def test_calls_past_the_recompile_limit_are_counted(inductor):
    fast = compiled(lambda x, name: x.sin() + len(name))
    counts = []
    for name in ("a", "bb", "a", "ccc", "ccc", "bb", "dddd", "a", "a"):
        fast(torch.ones(4), name)
        counts.append(kernelarc.explain(fast).eager_calls)
    assert counts == [0, 0, 0, 1, 2, 2, 3, 3, 3]
    with torch.enable_grad():
        fast(torch.ones(4), "a")
    assert "4 calls ran eagerly, past" in str(kernelarc.explain(fast))
    assert "name == 'bb'" in kernelarc.explain(fast).graphs[-1].miss


def test_torchs_own_recompile_limit_gives_way(inductor, monkeypatch):
    monkeypatch.setattr(torch._dynamo.config._config["recompile_limit"], "default", 2)
    fast = compiled(lambda x, name: x.sin() + len(name))
    for name in ("a", "bb", "ccc"):
        fast(torch.ones(4), name)
    assert taken(fast) == [("default plan", 1)] * 3


def test_a_draw_that_nothing_reads_leaves_the_plan_and_still_advances_the_generator(inductor):
    def layers(x):
        for _ in range(2):
            torch.rand([])
            x = x.sin() + 1
        return x

    results = []
    for function in (compiled(layers), layers):
        torch.manual_seed(0)
        results.append([function(torch.ones(4)), torch.rand(2)])
    torch.testing.assert_close(*results)
    assert taken(layers) == [("default plan", 1)]


def test_a_graph_that_uses_its_draws_gets_the_cuda_graphs_of_the_mode(inductor):
    def noisy(x):
        return x + torch.rand_like(x)

    def normalised(x):
        return torch.nn.functional.normalize(x).sin()

    for function in (noisy, normalised):
        compiled(function, mode="reduce-overhead")(torch.ones(2, 4))
    assert [options.get("triton.cudagraphs") for options in inductor.options] == [True, None]
    assert taken(normalised) == [("default plan", 1)]


def test_a_nested_tensor_goes_to_inductor(inductor):
    layer = nn.Linear(8, 8)
    fast = compiled(layer)
    for lengths in ((3, 5), (2, 4, 7)):
        x = torch.nested.nested_tensor([torch.randn(length, 8) for length in lengths], layout=torch.jagged)
        assert_close(fast(x).values(), layer(x).values())
    assert taken(fast) == [("Inductor", 1)] * 2


def test_a_graph_that_cannot_be_analysed_runs_eagerly_and_is_counted(monkeypatch):
    monkeypatch.setattr("kernelarc.capture.graph._updated_inputs", broken)
    fast = compiled(lambda count: count.add_(1) * 2)
    count = torch.zeros(())
    with pytest.warns(UserWarning, match="could not be analysed .*no such kernel"):
        assert [fast(count).item(), fast(count).item()] == [2, 4]
    assert kernelarc.explain(fast).eager_calls == 2


def test_a_call_of_the_same_code_under_another_backend_is_no_miss(inductor):
    def function(x):
        return x.sin() + 1

    fast = compiled(function)
    fast(torch.ones(4))
    torch.compile(function, backend="eager")(torch.ones(4))
    assert [graph.miss for graph in kernelarc.explain(fast).graphs] == [""]
