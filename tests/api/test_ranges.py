"""Plans for ranges of sizes."""

import random
import re

import pytest
import torch
from torch import nn

import kernelarc
from kernelarc.capture import sizes
from kernelarc.device.target import described_target
from tests.support.planning import plan

pytestmark = pytest.mark.filterwarnings("ignore:KernelArc runs the original")


@pytest.fixture(autouse=True)
def uncompiled():
    torch.manual_seed(0)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (layer(x).view(batch, length, 2, 4).transpose(1, 2) for layer in (self.q, self.k, self.v))
        hidden = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        weights = (q @ k.mT / 2).masked_fill(hidden, -torch.inf).softmax(-1)
        return (weights @ v).transpose(1, 2).reshape(batch * length, 8) * torch.arange(8.0, device=x.device)


def assert_agrees(kernel, *args, planned=True):
    before = kernel.fallbacks
    torch.testing.assert_close(kernel(*args), kernel.original(*args), atol=2e-3, rtol=2e-3)
    assert kernel.fallbacks == before + (not planned)


def test_every_move_is_right_at_sizes_that_it_never_saw(device):
    planned = plan(Attention().to(device), torch.randn(3, 20, 8, device=device), dynamic={"seq": (2, 60)})
    assert {"sdpa", "merge_projections", "inductor", "hoist_constants"} <= planned.space.knobs.keys()
    assert "cuda_graph" not in planned.space.knobs
    recipes = [{name: priors[0]} for name, priors in planned.space.priors.items()]
    for recipe in [*recipes, {"sdpa": planned.space.priors["sdpa"][0], "hoist_constants": {}, "inductor": {}}]:
        kernel = planned.kernel(recipe)
        for length in (2, 3, 8, 33, 59):
            assert_agrees(kernel, torch.randn(3, length, 8, device=device))
    for shape in ((3, 1, 8), (3, 61, 8), (4, 20, 8)):
        assert_agrees(kernel, torch.randn(shape, device=device), planned=False)


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, past):
        q, k = (layer((x * 2).tanh()).transpose(0, 1) for layer in (self.q, self.k))
        last = past[:, -1:].cos().sin() + 1  # of one shape, but cut from what grows
        keys = torch.cat([past, k.transpose(0, 1)], 1)
        attended = nn.functional.scaled_dot_product_attention(q.transpose(0, 1), keys, keys)
        return x + nn.functional.silu(self.out((attended + last).tanh())), keys


def graphed_stand_in(function):
    """It insists on what a graph takes for granted, and copies the results as one does."""
    layouts = set()

    def replay(*inputs):
        layouts.add(tuple((tensor.shape, tensor.stride()) for tensor in inputs))
        assert len(layouts) == 1
        return torch.utils._pytree.tree_map(torch.clone, function(*inputs))

    return replay


@pytest.mark.parametrize("beside", [(), ("inductor",), ("hopper_gemm", "inductor")], ids=str)
def test_what_a_step_does_at_every_size_is_graphed_and_may_have_kernels(beside, device):
    module = Step().to(device).half()
    is_gpu = device.type == "cuda"

    def inputs(length):
        return tuple(torch.randn(2, rows, 16, device=device).half() for rows in (1, length))

    target = None if is_gpu else described_target(90)
    planned = plan(module, inputs(9), dynamic={"seq": (2, 40)}, axes={"past": {1: "seq"}}, target=target)
    moves = [move for move in (*beside, "cuda_graph") if move in planned.space.priors]
    result = planned.result({move: planned.space.priors[move][0] for move in moves})
    text = result.source.files["solution.py"]
    solution = result.kernel.plans.solution
    assert text.count("@graphed") == 2 and ("hopper." in text) == ("hopper_gemm" in moves)
    for name in [] if is_gpu else [name for name in vars(solution) if re.fullmatch(r"plan_\d_fixed_\d", name)]:
        setattr(solution, name, graphed_stand_in(getattr(solution, name).__wrapped__))
    for length in (2, 17, 40):
        limit = 4e-3 if beside else 0
        given = inputs(length)
        torch.testing.assert_close(result.kernel(*given), module(*given), atol=limit, rtol=limit)
    assert not result.kernel.fallbacks


def test_a_product_without_a_bias_traces_over_a_range():
    kernel = plan(nn.Linear(8, 8, bias=False), torch.randn(1, 20, 8), dynamic={"seq": (2, 30)}).kernel()
    assert_agrees(kernel, torch.randn(1, 7, 8))


def test_two_ranges_and_sizes_of_one():
    kernel = plan(Attention(), torch.randn(3, 20, 8), dynamic={"batch": (1, 9), "seq": (1, 30)}).kernel()
    for batch, length in ((1, 1), (1, 17), (7, 1), (9, 30), (4, 4)):
        assert_agrees(kernel, torch.randn(batch, length, 8))


@pytest.mark.parametrize("recipe", [{"inductor": {}}, {"torch_compile": {}}])
def test_nothing_compiles_after_one_call(recipe):
    planned = plan(Attention(), torch.randn(3, 20, 8), dynamic={"seq": (1, 300)})
    kernel = planned.kernel(recipe)
    graphs = []
    runs = []

    def backend(graph, _, **settings):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    with torch.compiler.set_stance("default", force_backend=backend):
        assert_agrees(kernel, torch.randn(3, 5, 8))
        compiled = len(graphs)
        before = len(runs)
        for length in (lengths := (1, 2, 4, 8, 16, 37, 38, 64, 299)):
            assert_agrees(kernel, x := torch.randn(3, length, 8))
    assert len(graphs) == compiled and len(runs) == before + len(lengths)
    assert not vars(x)  # no mark is left on the caller's tensor


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 + 1 if x.shape[0] != 14 else x * 3,
        lambda x: x * 2 + 1 if x.shape[0] % 10 != 4 else x * 3,
        lambda x: sum(row.exp() for row in x),
    ],
)
def test_a_bucket_with_other_graphs_inside_it_keeps_only_its_tuned_size(function):
    planned = plan(function, torch.randn(6, 4), dynamic={"rows": (2, 15)})
    kernel = planned.kernel()
    assert_agrees(kernel, torch.randn(6, 4))
    assert_agrees(kernel, torch.randn(14, 4), planned=False)
    with pytest.raises(ValueError, match="no graph was traced for such inputs"):  # as a Python export would
        planned.reference.function(torch.randn(14, 4))


@pytest.mark.parametrize("function", [lambda x: x.exp() / x.shape[0] ** 0.5, lambda x: x[:30].exp() + 1])
def test_a_graph_that_computes_with_its_size_is_right_at_every_size(function):
    kernel = plan(function, torch.randn(20, 4), dynamic={"rows": (2, 40)}, traced=None).kernel()
    for rows in (13, 39):
        assert_agrees(kernel, torch.randn(rows, 4))


def test_a_cache_is_written_in_place_at_every_size():
    def function(x, cache, w, v):
        length = x.shape[0]
        cache[:length] = x @ w + x @ v
        return cache[: length // 2].sum(0) / length

    def example(length):
        return torch.randn(length, 8), torch.ones(40, 8), torch.randn(8, 8), torch.randn(8, 8)

    # The example is as long as it is wide, which no other size is.
    planned = plan(function, example(8), dynamic={"n": (4, 30)}, axes={"x": {0: "n"}})
    kernel = planned.kernel({"merge_projections": {}, "inductor": {}})
    assert "merge_projections" in planned.space.knobs
    for length in (4, 8, 29):
        given = example(length)
        twins = [tensor.clone() for tensor in given]
        torch.testing.assert_close((kernel(*given), given[1]), (function(*twins), twins[1]), atol=1e-4, rtol=1e-4)
    assert not kernel.fallbacks


def test_axes_come_from_the_examples_or_by_name():
    def attend(past, new, mask):
        return torch.cat([past, new]).T.exp() * mask

    def example(length):
        return torch.randn(4, length).T, torch.randn(1, 4), torch.rand(length + 1).expand(4, -1)

    for given, axes in (([example(4), example(9)], None), (example(4), {"past": {0: "n"}, "mask": {-1: "n"}})):
        assert_agrees(plan(attend, given, dynamic={"n": (2, 20)}, axes=axes).kernel(), *example(15))
    kernel = plan(attend, example(4), dynamic={"n": (2, 20)}, make_inputs=lambda n: example(n)).kernel()
    assert_agrees(kernel, *example(15))


def test_warming_up_updates_nothing():
    total = torch.zeros(4)
    kernel = plan(lambda x: total.add_(x.sum(0)) * 2, torch.ones(5, 4), dynamic={"rows": (1, 99)}).kernel()
    assert kernel(torch.ones(7, 4)).tolist() == [14] * 4 and total.tolist() == [7] * 4 and not kernel.fallbacks


@pytest.mark.parametrize("seed", range(20))
def test_buckets_cover_a_range_and_are_checked_at_their_ends(seed):
    chance = random.Random(seed)
    low, high = sorted(int(2 ** chance.uniform(0, 16)) for _ in range(2))
    example = {"x": torch.empty(chance.randint(max(low, 2), max(high, 2)), 0)}
    samples = sizes.plan_samples([example], {"n": (low, high := max(high, 2))}, None, False)
    buckets = sorted(sample.bucket["n"] for sample in samples if sample.timed)
    assert [start for start, _ in buckets] == [low, *(end + 1 for _, end in buckets[:-1])] and buckets[-1][1] == high
    assert {end for bucket in buckets for end in bucket} <= {sample.sizes["n"] for sample in samples}
    assert all(sample.bucket["n"][0] <= sample.sizes["n"] <= sample.bucket["n"][1] for sample in samples)


X = torch.randn(2, 4, 4)


@pytest.mark.parametrize(
    ("examples", "options", "words"),
    [
        (X, {"dynamic": (1, 8)}, "dynamic is a dict"),
        (X, {"dynamic": {"seq": (8, 1)}}, "the range seq is two whole numbers"),
        (X, {"dynamic": {"a b": (1, 8)}}, "cannot name a range"),
        (X, {"dynamic": dict.fromkeys("abcd", (1, 8))}, "may have 3"),
        (X, {"dynamic": {"seq": (5, 8)}}, "example 0 has seq = 4, outside its range"),
        (X, {"dynamic": {"seq": (1, 8)}}, "It took axis 1 of x for seq, axis 2 of x for seq; `axes`"),
        (X[:, :1], {"dynamic": {"seq": (1, 8)}}, "do not show which axes are seq"),
        (X, {"dynamic": {"a": (1, 8), "b": (1, 8)}}, "does not tell a from b"),
        ([X, X[:1, :2]], {"dynamic": {"seq": (1, 8)}}, "change in 2 ways"),
        (X, {"dynamic": {"seq": (1, 8)}, "axes": {"y": {1: "seq"}}}, "the examples' tensors are x"),
        (X, {"dynamic": {"seq": (1, 8)}, "axes": {"x": {3: "seq"}}}, "no axis 3"),
        (X, {"axes": {"x": {1: "seq"}}}, "which dynamic lacks"),
        (X, {"dynamic": {"seq": (1, 8)}, "make_inputs": lambda: X}, "make_inputs takes seq"),
        (X, {"dynamic": {"seq": (1, 1 << 30)}, "axes": {"x": {1: "seq"}}}, "narrow the range"),
    ],
)
def test_a_range_that_cannot_be_used_is_named(examples, options, words):
    with pytest.raises(kernelarc.InputError, match=re.escape(words)):
        kernelarc.optimize(lambda x: x @ torch.ones(4), examples, **options)
